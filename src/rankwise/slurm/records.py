"""Parsing what Slurm's programs print.

We read their plain text, because it has kept its format from version 22.05 to 25, and `--json` has not.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwise.slurm.parse import expand_node_list, parse_time

ENDED = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
)
UNUSABLE_NODE_STATES = frozenset({"DOWN", "DRAIN", "FAIL", "NOT_RESPONDING", "INVALID_REG", "FUTURE"})
UNSET_VALUES = ("", "(null)", "None", "None assigned", "N/A", "n/a", "ALL")

# scontrol prints `Key=value` words. The values of some keys are free text, which runs to the end of the line.
KEY_AND_VALUE = re.compile(r"([^\s=]+)=(\S*)")
KEY_AND_FREE_TEXT = re.compile(
    r"(?:^\s*(?=(?:Command|WorkDir|Std\w+|\w*Comment|Extra|SubmitLine|OS|Reason)=)"  # these keys start a line
    r"|\s(?=JobName=))"  # this key follows other keys
    r"(\w+)=(.*)",
    re.DOTALL,
)

NO_ARRAY_INDEX = "4294967294"  # Slurm's number for "none"

QUEUE_FORMAT = "%i|%A|%T %P|%L|%N|%r"  # id, number, state and partitions, time left, nodes and reason
QUEUE_COLUMNS = len(QUEUE_FORMAT.split("|"))

BASIC_ACCOUNTING_FIELDS = (
    "JobID", "JobIDRaw", "State", "ExitCode", "Reason", "End", "NodeList", "User", "JobName", "WorkDir",
)  # fmt: skip
ALL_ACCOUNTING_FIELDS = (*BASIC_ACCOUNTING_FIELDS, "StdOut", "StdErr", "FailedNode")  # from Slurm 24.05
SEPARATOR = "\x1f"  # sacct's usual separator is |, which names and paths may contain


@dataclass(frozen=True)
class QueueEntry:
    """A job as squeue shows it."""

    id: str  # 12, or 12_3 for a task of an array
    number: str  # SLURM_JOB_ID; a task of an array gets its own when it starts
    state: str
    reason: str  # empty if there is none
    seconds_left: int | None
    nodes: list[str]
    partitions: Sequence[str] = ()  # a pending job may have several to choose from


@dataclass(frozen=True)
class SlurmJob:
    """A job as scontrol or sacct shows it."""

    id: str  # 12, or 12_3 for a task of an array; the tasks that have not started are one job, with the array's id
    number: str  # SLURM_JOB_ID
    name: str
    user: str
    state: str  # until its last process is gone, this is COMPLETING and does not say how the job ended
    reason: str
    exit_status: int
    exit_signal: int
    end_time: float | None  # in seconds since the epoch; for a running job, when it reaches its time limit
    nodes: list[str]
    failed_node: str | None  # from Slurm 23.02
    workdir: Path | None
    stdout: str | None  # as Slurm shows it, with some patterns such as %N left in
    stderr: str | None
    # Only the controller knows these.
    command: str | None
    requeue: bool
    restarts: int
    preempted: bool  # the job is in its grace time, or ended after it
    excluded: list[str]
    partitions: list[str]
    account: str | None
    qos: str | None
    resources: str  # what it asks for, as in cpu=8,mem=16G,gres/gpu=2
    max_parallel: int | None  # the most tasks of its array that may run at once
    # Only the accounting database knows these.
    cancelled_by: str | None
    step_states: list[str]


@dataclass(frozen=True)
class SlurmNode:
    """A node as scontrol shows it."""

    name: str
    state: list[str]  # such as IDLE and DRAIN
    reason: str
    partitions: list[str]
    cpus: int  # without those that are reserved for the system
    memory_mib: int  # without what is reserved for the system
    gpus: dict[str, int]  # the count of each type; the type is "" if the site gives none
    cpus_per_core: int = 1  # more than 1 if Slurm counts hardware threads as CPUs

    @property
    def cores(self) -> int:
        return self.cpus // self.cpus_per_core

    @property
    def usable(self) -> bool:
        """Whether a new job can start on the node."""
        return UNUSABLE_NODE_STATES.isdisjoint(self.state)


@dataclass(frozen=True)
class Partition:
    """A partition as scontrol shows it."""

    name: str
    default: bool
    up: bool
    max_seconds: int | None
    max_memory_per_cpu_mib: int | None
    accounts: list[str]  # empty if all are allowed
    qos: list[str]  # empty if all are allowed
    own_qos: str | None = None  # a QOS whose limits hold for every job in the partition
    denied_accounts: Sequence[str] = ()
    denied_qos: Sequence[str] = ()


def parse_queue(text: str) -> dict[str, QueueEntry]:
    """Parse squeue's output in QUEUE_FORMAT, and return the jobs by id."""
    entries = {}
    for line in text.split("\n"):
        columns = line.split("|", QUEUE_COLUMNS - 1)  # the last column may contain a |
        if len(columns) < QUEUE_COLUMNS:
            continue
        job_id, number, state_and_partitions, time_left, node_list, reason = columns
        state, _, partitions = state_and_partitions.partition(" ")
        entries[job_id] = QueueEntry(
            id=job_id,
            number=number,
            state=state,
            reason=_text(reason) or "",
            seconds_left=_seconds(time_left),
            nodes=_node_names(node_list),
            partitions=_names(partitions),
        )
    return entries


def parse_jobs(text: str) -> list[SlurmJob]:
    """Parse the output of `scontrol show job`."""
    jobs = []
    for record in _parse_records(text, first_key="JobId"):
        if "ArrayTaskId" in record:
            job_id = f"{record['ArrayJobId']}_{record['ArrayTaskId']}"
        else:
            job_id = record["JobId"]
        jobs.append(_build_job(job_id, record, step_states=[]))
    return jobs


def parse_accounting(text: str) -> list[SlurmJob]:
    """Parse sacct's output. It has a row for each job, and rows such as 12.batch and 12.0 for the job's steps."""
    job_rows = []
    step_states: dict[str, list[str]] = {}
    for line in text.split("\n"):
        values = line.split(SEPARATOR)
        if len(values) < len(BASIC_ACCOUNTING_FIELDS):
            continue
        row = dict(zip(ALL_ACCOUNTING_FIELDS, values, strict=False))
        job_id, is_step, _ = row["JobID"].partition(".")
        if is_step:
            state = row["State"].partition(" ")[0]
            step_states.setdefault(job_id, []).append(state)
        else:
            job_rows.append(row)

    jobs = []
    for row in job_rows:
        # scontrol has other names for these fields.
        renamed = {"JobId": row["JobIDRaw"], "JobState": row["State"], "UserId": row["User"], "EndTime": row["End"]}
        jobs.append(_build_job(row["JobID"], row | renamed, step_states.get(row["JobID"], [])))
    return jobs


def parse_nodes(text: str) -> dict[str, SlurmNode]:
    """Parse the output of `scontrol show nodes`, and return the nodes by name."""
    nodes = {}
    for record in _parse_records(text, first_key="NodeName"):
        state = record.get("State", "").replace("*", "+NOT_RESPONDING")
        nodes[record["NodeName"]] = SlurmNode(
            name=record["NodeName"],
            state=re.findall(r"[A-Z_]+", state),
            reason=record.get("Reason", ""),
            partitions=_names(record.get("Partitions")),
            cpus=int(record.get("CPUEfctv") or record["CPUTot"]),
            memory_mib=int(record["RealMemory"]) - int(record.get("MemSpecLimit", 0)),
            gpus=_count_gpus(record.get("Gres", "")),
            cpus_per_core=_count_cpus_per_core(record),
        )
    return nodes


def parse_partitions(text: str) -> dict[str, Partition]:
    """Parse the output of `scontrol show partitions`, and return the partitions by name."""
    partitions = {}
    for record in _parse_records(text, first_key="PartitionName"):
        partitions[record["PartitionName"]] = Partition(
            name=record["PartitionName"],
            default=record.get("Default") == "YES",
            up=record.get("State") == "UP",
            max_seconds=_seconds(record.get("MaxTime", "")),
            max_memory_per_cpu_mib=_number(record.get("MaxMemPerCPU")),
            accounts=_names(record.get("AllowAccounts")),
            qos=_names(record.get("AllowQos")),
            own_qos=_text(record.get("QoS")),
            denied_accounts=_names(record.get("DenyAccounts")),
            denied_qos=_names(record.get("DenyQos")),
        )
    return partitions


def parse_settings(text: str) -> dict[str, str]:
    """Parse the output of `scontrol show config`."""
    return dict(re.findall(r"^(\w+) += (.*)$", text, re.MULTILINE))


def _parse_records(text: str, first_key: str) -> list[dict[str, str]]:
    """Split scontrol's output into records. If a key occurs on several lines of a record, the first line counts."""
    records: list[dict[str, str]] = []
    for line in text.split("\n"):
        if line.startswith(f"{first_key}="):
            records.append({})
        if records:
            for key, value in _parse_line(line).items():
                records[-1].setdefault(key, value)
    return records


def _parse_line(line: str) -> dict[str, str]:
    free_text = KEY_AND_FREE_TEXT.search(line)
    if free_text is None:
        return dict(KEY_AND_VALUE.findall(line))
    fields = dict(KEY_AND_VALUE.findall(line[: free_text.start()]))
    fields[free_text[1]] = free_text[2]
    return fields


def _build_job(job_id: str, record: dict[str, str], step_states: list[str]) -> SlurmJob:
    state, _, cancelled_by = record["JobState"].partition(" by ")
    exit_status, _, exit_signal = record.get("ExitCode", "").partition(":")
    workdir = _text(record.get("WorkDir"))
    return SlurmJob(
        id=_without_unstarted_tasks(job_id),
        number=record["JobId"],
        name=record.get("JobName", ""),
        user=record.get("UserId", "").partition("(")[0],
        state=state,
        reason=_text(record.get("Reason")) or "",
        exit_status=_number(exit_status) or 0,
        exit_signal=_number(exit_signal) or 0,
        end_time=_number(record.get("EndTime")),
        nodes=_node_names(record.get("NodeList")),
        failed_node=_text(record.get("FailedNode")),
        workdir=Path(workdir) if workdir else None,
        stdout=_text(record.get("StdOut")),
        stderr=_text(record.get("StdErr")),
        command=_text(record.get("Command")),
        requeue=record.get("Requeue") == "1",
        restarts=_number(record.get("Restarts")) or 0,
        preempted=_text(record.get("PreemptTime")) is not None,
        excluded=_node_names(record.get("ExcNodeList")),
        partitions=_names(record.get("Partition")),
        account=_text(record.get("Account")),
        qos=_text(record.get("QOS")),
        resources=record.get("ReqTRES") or record.get("TRES", ""),
        max_parallel=_number(record.get("ArrayTaskThrottle")) or None,
        cancelled_by=cancelled_by or None,
        step_states=step_states,
    )


def _without_unstarted_tasks(job_id: str) -> str:
    """Turn an id such as 12_[3-9%2] or 12_4294967294, which is not that of one task, into the array's id."""
    array_id, _, index = job_id.partition("_")
    if index.isdecimal() and index != NO_ARRAY_INDEX:
        return job_id
    return array_id


def _count_cpus_per_core(node: dict[str, str]) -> int:
    """ThreadsPerCore does not tell, because a site may count only the cores of a node that has threads."""
    cores = (_number(node.get("Sockets")) or 0) * (_number(node.get("CoresPerSocket")) or 0)
    if not cores:
        return 1
    return max(int(node["CPUTot"]) // cores, 1)


def _count_gpus(gres: str) -> dict[str, int]:
    """Count the GPUs of each type in a node's Gres field, such as `gpu:a100:4(S:0,1),shard:8`."""
    resources = re.sub(r"\(.*?\)|:no_consume", "", gres)
    counts: dict[str, int] = {}
    for gpu_type, count in re.findall(r"(?:^|,)gpu:(?:([^:,]*):)?([0-9]+)(?=,|$)", resources):
        counts[gpu_type] = counts.get(gpu_type, 0) + int(count)
    return counts


def _text(value: str | None) -> str | None:
    """Return the value, or None if it is one of Slurm's ways to say that there is none."""
    if value in UNSET_VALUES:
        return None
    return value


def _number(value: str | None) -> int | None:
    if value is None or not value.isdecimal():
        return None
    return int(value)


def _names(value: str | None) -> list[str]:
    text = _text(value)
    if text is None:
        return []
    return text.split(",")


def _node_names(value: str | None) -> list[str]:
    return expand_node_list(_text(value) or "")


def _seconds(value: str) -> int | None:
    try:
        return parse_time(value)
    except ValueError:  # UNLIMITED, NOT_SET, or INVALID once the time limit has passed
        return None
