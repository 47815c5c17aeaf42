"""Every call to Slurm's programs. A busy controller drops requests and replies, so each has a timeout and a retry."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from rankwise.errors import UserError
from rankwise.slurm import records
from rankwise.slurm.parse import format_memory, format_time, parse_memory, parse_time
from rankwise.slurm.records import ENDED, Partition, QueueEntry, SlurmJob, SlurmNode

__all__ = [
    "ENDED",
    "Partition",
    "QueueEntry",
    "SlurmJob",
    "SlurmNode",
    "format_memory",
    "format_time",
    "parse_memory",
    "parse_time",
]  # fmt: skip

TIMEOUT = 60.0
PAUSES: tuple[float, ...] = (1, 3, 10)  # before each further try
JOB_ID = re.compile(r"[0-9]+(?:[_+][0-9]+)?")
TRANSIENT = re.compile(
    r"Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted|temporarily unavailable"
    r"|Connection (refused|reset|timed out)|Communication connection failure|Transport endpoint|in standby mode"
    r"|Unexpected message received|Message (send|receive) failure|persistent connection|RPC rate limit exceeded",
    re.IGNORECASE,
)
NO_CONFIGURATION = re.compile(r"Could not establish a configuration source|Unable to process configuration file")
UNKNOWN_JOB = re.compile(r"Invalid job id|Job \S+ not found")


class Refused(UserError):
    """Slurm answered, and said no."""


class Unreachable(UserError):
    """Slurm is absent or silent, so nothing is known."""


class Absent(Unreachable):
    """This machine is not part of a cluster."""


def submit(script: Path, *options: str) -> str:
    """Queue a script once, and return its job id. `options` go to sbatch, and win over the script's own."""
    script = script.resolve()
    # A lost reply does not say whether the job was queued. Ours is the new one with this script.
    before = _jobs_of(script)
    for tries, pause in enumerate(PAUSES):
        try:
            reply = _sbatch(script, "--parsable", *options).stdout
            if not (ours := re.findall(r"^([0-9]+)(?:;\S+)?$", reply, re.MULTILINE)):
                raise Refused(f"sbatch printed {reply.strip()!r} and no job id. Check `squeue --me` before retrying.")
            break
        except Unreachable:
            time.sleep(pause)
            if ours := sorted(_jobs_of(script) - before, key=int):
                break
            if tries == len(PAUSES) - 1:
                raise
    if tries:  # the controller may have got to an earlier request only after we looked
        for twin in _jobs_of(script) - before - {ours[0]}:
            cancel(twin)
    return ours[0]


def check(script: Path, *options: str) -> str:
    """Raise Refused if sbatch would. Returns its estimate of the start, a sentence that may be empty.

    Most sites accept a time above the partition's limit here, and then never start the job: see `partitions`.
    """
    reply = _sbatch(script, "--test-only", *options, pauses=PAUSES).stderr
    return found[0] if (found := re.search(r"to start at .*", reply)) else ""


def queue(*, timeout: float | None = None) -> dict[str, QueueEntry]:
    """The user's jobs that have not ended, by id, from one call. With `timeout` there is no second try."""
    words = ("squeue", "--me", "--all", "--array", "--noheader", f"--format={records.QUEUE_FORMAT}")
    return records.parse_queue(_call(*words, timeout=timeout, pauses=() if timeout else None).stdout)


def queued_with(script: Path) -> list[QueueEntry]:
    """Those of the user's jobs that have not ended and were submitted with this script."""
    ours = _jobs_of(script.resolve())
    return [job for job in queue().values() if job.id in ours]


def job(job_id: str) -> SlurmJob | None:
    """None if Slurm does not know the job, or no longer does."""
    found = jobs(job_id)
    return next((one for one in found if job_id in (one.id, one.number)), found[0] if found else None)


def jobs(job_id: str) -> list[SlurmJob]:
    """The job, or each task of an array, from the controller or else from accounting."""
    try:
        return records.parse_jobs(_call("scontrol", "show", "job", _checked(job_id)).stdout)
    except Refused as error:
        if not UNKNOWN_JOB.search(str(error)):
            raise
    return accounted(job_id)


def accounted(job_id: str) -> list[SlurmJob]:
    """The job's last attempt according to sacct. Empty where there is no accounting database."""
    for fields in (records.ACCOUNTING_FIELDS + records.ACCOUNTING_FIELDS_24, records.ACCOUNTING_FIELDS):
        words = ("--noheader", "--parsable2", f"--delimiter={records.SEPARATOR}", f"--format={','.join(fields)}")
        try:
            reply = _call("sacct", f"--jobs={_checked(job_id)}", *words, pauses=PAUSES[:1])
            return records.parse_accounting(reply.stdout)
        except (Refused, Unreachable) as error:
            if "Invalid field" not in str(error):
                break
    return []


def poll_pause(waited: float, least: float = 1, most: float = 30) -> float:
    """Seconds until a waiting process asks again: a tenth of its wait so far, since everybody shares the controller."""
    return min(max(waited / 10, least), most)


def cancel(job_id: str) -> None:
    """Does nothing to a job that has ended."""
    try:
        _call("scancel", _checked(job_id))
    except Refused as error:
        if not re.search(r"Invalid job id|already complet", str(error)):
            raise


def requeue(job_id: str, exclude: Iterable[str] = ()) -> bool:
    """Send a running job back to the queue, to avoid `exclude` from now on. Raises Refused where that is forbidden.

    False if the job was no longer running: scontrol would revive one that somebody has cancelled.
    A job that requeues itself gets SIGTERM as this returns, and SIGKILL after the site's KillWait.
    """
    current = job(job_id)
    if current is None or current.state != "RUNNING":
        return False
    # Only a pending job's exclusions can change, and by then Slurm is ending ours. scontrol inherits this mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        try:
            _call("scontrol", "requeue", job_id)
        except Refused as error:
            if "pending execution" not in str(error):  # which answers a retry whose first reply was lost
                raise
        exclude_nodes(job_id, exclude)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return True


def exclude_nodes(job_id: str, names: Iterable[str]) -> None:
    """Add to the nodes that a pending job avoids. One that was requeued counts as pending while it is COMPLETING."""
    if (names := set(names)) and (current := job(job_id)):
        _call("scontrol", "update", f"JobId={job_id}", f"ExcNodeList={','.join(sorted(names | {*current.excluded}))}")


def nodes(names: Sequence[str] = ()) -> dict[str, SlurmNode]:
    """The named nodes, or all of them."""
    return records.parse_nodes(
        _call("scontrol", "--all", "show", "nodes", *([",".join(names)] if names else [])).stdout
    )


def partitions() -> dict[str, Partition]:
    """Those that the user can see."""
    return records.parse_partitions(_call("scontrol", "show", "partitions").stdout)


def settings() -> dict[str, str]:
    """The cluster's slurm.conf, such as JobRequeue and KillWait."""
    return dict(re.findall(r"^(\w+) += (.*)$", _call("scontrol", "show", "config").stdout, re.MULTILINE))


def _checked(job_id: str) -> str:
    # scontrol takes an empty id or 0 to mean every job, and wraps a larger one around.
    if not JOB_ID.fullmatch(job_id) or not 0 < int(re.split("[_+]", job_id)[0]) < 2**32 - 2:
        raise UserError(f"{job_id!r} is not a Slurm job id. One looks like 1234, or 1234_5 for a task of an array.")
    return job_id


def _jobs_of(script: Path) -> set[str]:
    listing = _call("squeue", "--me", "--all", "--states=all", "--noheader", "--format=%F|%o").stdout
    rows = (line.partition("|") for line in listing.split("\n"))
    return {job_id for job_id, _, command in rows if command == str(script)}


def _sbatch(script: Path, *options: str, pauses: Sequence[float] = ()) -> subprocess.CompletedProcess[str]:
    """The job inherits this environment, less what would override the script or describes the job that submits."""
    directives = script.read_text(errors="replace")
    wanted = ("account", "qos", "reservation", "constraint", "wckey", "clusters")
    keep = {f"SBATCH_{key.upper()}" for key in wanted if f"#SBATCH --{key}=" not in directives}
    keep |= {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS"}
    drop = ("SBATCH_", "SLURM", "SRUN_") if "SLURM_JOB_ID" in os.environ else ("SBATCH_",)
    env = {name: value for name, value in os.environ.items() if name in keep or not name.startswith(drop)}
    return _call("sbatch", *options, str(script), env=env, pauses=pauses)


def _call(
    *words: str, timeout: float | None = None, pauses: Sequence[float] | None = None, env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    program, timeout = words[0], timeout or TIMEOUT
    if (conf := os.environ.get("SLURM_CONF")) and not Path(conf).is_file():  # or each program retries for a minute
        raise Unreachable(f"SLURM_CONF names {conf}, which is not a file. Correct or unset it.")
    if env is None:
        # People set these to filter and format what they read, and they would hide jobs from us.
        personal = ("SQUEUE_", "SACCT_", "SCONTROL_", "SCANCEL_")
        env = {name: value for name, value in os.environ.items() if not name.startswith(personal)}
        env["SLURM_TIME_FORMAT"] = "%s"
    for pause in (0, *(PAUSES if pauses is None else pauses)):
        time.sleep(pause)
        try:
            raw = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout, env=env)
        except FileNotFoundError:
            raise Absent(f"Slurm's {program} is not on PATH. Run this on a cluster's login node.") from None
        except subprocess.TimeoutExpired:
            problem = f"no reply in {timeout:g} s"
            continue
        done = subprocess.CompletedProcess(words, raw.returncode, os.fsdecode(raw.stdout), os.fsdecode(raw.stderr))
        if done.returncode == 0:
            return done
        lines = (re.sub(rf"^{program}: (error: )?", "", line) for line in (done.stderr or done.stdout).splitlines())
        problem = "; ".join(line.strip().rstrip(".") for line in lines if line.strip()) or f"status {done.returncode}"
        if NO_CONFIGURATION.search(problem):
            raise Absent(
                f"Slurm's {program} finds no cluster configuration that it can read. Run this on a cluster's login "
                "node, or set SLURM_CONF to its slurm.conf."
            )
        if done.returncode > 0 and not TRANSIENT.search(problem):
            way_out = " Check the site file against `sinfo`, and the ranks and time." if program == "sbatch" else ""
            raise Refused(f"{program} refused: {problem}.{way_out}")
    raise Unreachable(f"Slurm does not answer {program} ({problem}). See `scontrol ping`, and try again later.")
