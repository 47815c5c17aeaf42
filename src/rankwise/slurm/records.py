"""Reading what Slurm's programs print. Their plain text has kept its form from 22.05 to 25, and `--json` has not."""

import re
from dataclasses import dataclass
from pathlib import Path

from rankwise.slurm.parse import expand, parse_time

ENDED = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
)
# scontrol prints `Key=value` words, but these values are free text and run to the end of their line.
FREE_TEXT = re.compile(
    r"(?:^\s*(?=(?:Command|WorkDir|Std\w+|\w*Comment|Extra|SubmitLine|OS|Reason)=)|\s(?=JobName=))(\w+)=(.*)", re.DOTALL
)
QUEUE_FORMAT = "%i|%A|%T|%L|%N|%r"
ACCOUNTING_FIELDS = (
    "JobID", "JobIDRaw", "State", "ExitCode", "Reason", "End", "NodeList", "User", "JobName", "WorkDir",
)  # fmt: skip
ACCOUNTING_FIELDS_24 = ("StdOut", "StdErr", "FailedNode")
SEPARATOR = "\x1f"  # names and paths may hold sacct's usual |


@dataclass(frozen=True)
class QueueEntry:
    id: str  # 12, or 12_3 for a task of an array
    number: str  # SLURM_JOB_ID, which a task of an array gets when it starts
    state: str
    reason: str  # empty if there is none
    seconds_left: int | None
    nodes: list[str]


@dataclass(frozen=True)
class SlurmJob:
    id: str
    number: str
    name: str
    user: str
    state: str  # COMPLETING hides how it ended until its last process is gone
    reason: str
    exit_status: int
    exit_signal: int
    end_time: float | None  # seconds since the epoch; while it runs, its time limit
    nodes: list[str]
    failed_node: str | None  # from 23.02
    workdir: Path | None
    stdout: str | None  # as Slurm shows it, with some patterns such as %N left in
    stderr: str | None
    # Only the controller knows these.
    command: str | None
    requeue: bool
    restarts: int
    preempted: bool  # it is in its grace time, or ended after it
    excluded: list[str]
    # Only the accounting database knows these.
    cancelled_by: str | None
    step_states: list[str]


@dataclass(frozen=True)
class SlurmNode:
    name: str
    state: list[str]  # such as IDLE and DRAIN
    reason: str
    partitions: list[str]
    cpus: int  # these two leave out what is reserved for the system
    memory_mib: int
    gpus: dict[str, int]  # by type, which is empty if the site gives none

    @property
    def usable(self) -> bool:
        return not {"DOWN", "DRAIN", "FAIL", "NOT_RESPONDING", "INVALID_REG", "FUTURE"} & set(self.state)


@dataclass(frozen=True)
class Partition:
    name: str
    default: bool
    up: bool
    max_seconds: int | None
    max_memory_per_cpu_mib: int | None
    accounts: list[str]  # empty if all are allowed
    qos: list[str]


def parse_queue(text: str) -> dict[str, QueueEntry]:
    rows = (line.split("|", 5) for line in text.split("\n") if line.count("|") >= 5)
    return {
        job_id: QueueEntry(job_id, number, state, _given(reason) or "", _limit(left), _node_list(node_list))
        for job_id, number, state, left, node_list, reason in rows
    }


def parse_jobs(text: str) -> list[SlurmJob]:
    found = []
    for record in _records(text, "JobId"):
        task = "ArrayTaskId" in record and f"{record['ArrayJobId']}_{record['ArrayTaskId']}"
        found.append(_job(task or record["JobId"], record, []))
    return found


def parse_accounting(text: str) -> list[SlurmJob]:
    """A row for each job, followed by rows such as 12.batch and 12.0 for its steps."""
    names = ACCOUNTING_FIELDS + ACCOUNTING_FIELDS_24
    rows = [dict(zip(names, line.split(SEPARATOR), strict=False)) for line in text.split("\n")]
    rows = [row for row in rows if len(row) >= len(ACCOUNTING_FIELDS)]
    return [
        _job(
            row["JobID"],
            row | {"JobId": row["JobIDRaw"], "JobState": row["State"], "UserId": row["User"], "EndTime": row["End"]},
            [step["State"].partition(" ")[0] for step in rows if step["JobID"].startswith(f"{row['JobID']}.")],
        )
        for row in rows
        if "." not in row["JobID"]
    ]


def parse_nodes(text: str) -> dict[str, SlurmNode]:
    found = {}
    for record in _records(text, "NodeName"):
        gpus: dict[str, int] = {}
        gres = re.sub(r"\(.*?\)|:no_consume", "", record.get("Gres", ""))  # as in gpu:a100:4(S:0,1),shard:8
        for kind, count in re.findall(r"(?:^|,)gpu:(?:([^:,]*):)?([0-9]+)(?=,|$)", gres):
            gpus[kind] = gpus.get(kind, 0) + int(count)
        found[record["NodeName"]] = SlurmNode(
            name=record["NodeName"],
            state=re.findall(r"[A-Z_]+", record.get("State", "").replace("*", "+NOT_RESPONDING")),
            reason=record.get("Reason", ""),
            partitions=_words(record.get("Partitions")),
            cpus=int(record.get("CPUEfctv") or record["CPUTot"]),
            memory_mib=int(record["RealMemory"]) - int(record.get("MemSpecLimit", 0)),
            gpus=gpus,
        )
    return found


def parse_partitions(text: str) -> dict[str, Partition]:
    return {
        record["PartitionName"]: Partition(
            name=record["PartitionName"],
            default=record.get("Default") == "YES",
            up=record.get("State") == "UP",
            max_seconds=_limit(record.get("MaxTime", "")),
            max_memory_per_cpu_mib=_number(record.get("MaxMemPerCPU")),
            accounts=_words(record.get("AllowAccounts")),
            qos=_words(record.get("AllowQos")),
        )
        for record in _records(text, "PartitionName")
    }


def _records(text: str, first_key: str) -> list[dict[str, str]]:
    records: list[dict[str, str]] = []
    for line in text.split("\n"):
        if line.startswith(f"{first_key}="):
            records.append({})
        if records:
            free = FREE_TEXT.search(line)
            pairs = re.findall(r"([^\s=]+)=(\S*)", line[: free.start()] if free else line)
            records[-1] = dict(pairs) | ({free[1]: free[2]} if free else {}) | records[-1]
    return records


def _job(job_id: str, record: dict[str, str], step_states: list[str]) -> SlurmJob:
    state, _, cancelled_by = record["JobState"].partition(" by ")
    status, _, signal_number = record.get("ExitCode", "").partition(":")
    workdir = _given(record.get("WorkDir"))
    return SlurmJob(
        id=job_id,
        number=record["JobId"],
        name=record.get("JobName", ""),
        user=record.get("UserId", "").partition("(")[0],
        state=state,
        reason=_given(record.get("Reason")) or "",
        exit_status=_number(status) or 0,
        exit_signal=_number(signal_number) or 0,
        end_time=_number(record.get("EndTime")),
        nodes=_node_list(record.get("NodeList")),
        failed_node=_given(record.get("FailedNode")),
        workdir=Path(workdir) if workdir else None,
        stdout=_given(record.get("StdOut")),
        stderr=_given(record.get("StdErr")),
        command=_given(record.get("Command")),
        requeue=record.get("Requeue") == "1",
        restarts=_number(record.get("Restarts")) or 0,
        preempted=bool(_given(record.get("PreemptTime"))),
        excluded=_node_list(record.get("ExcNodeList")),
        cancelled_by=cancelled_by or None,
        step_states=step_states,
    )


def _given(value: str | None) -> str | None:
    return None if value in ("", "(null)", "None", "None assigned", "N/A", "n/a", "ALL") else value


def _number(value: str | None) -> int | None:
    return int(value) if value and value.isdecimal() else None


def _words(value: str | None) -> list[str]:
    return value.split(",") if (value := _given(value)) else []


def _node_list(value: str | None) -> list[str]:
    return expand(_given(value) or "")


def _limit(text: str) -> int | None:
    try:
        return parse_time(text)
    except ValueError:  # UNLIMITED, NOT_SET, or INVALID once the limit has passed
        return None
