"""Every call to Slurm's programs.

A busy controller drops requests and replies, so each call has a timeout and is retried.
"""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from rankwise.core.console import log
from rankwise.errors import UserError
from rankwise.slurm import env, records
from rankwise.slurm.records import Partition, QueueEntry, SlurmJob, SlurmNode

TIMEOUT_SECONDS = 60.0
RETRY_PAUSES: tuple[float, ...] = (1, 3, 10)  # the seconds to wait before each retry
JOB_ID = re.compile(r"[0-9]+(?:[_+][0-9]+)?")
MAX_JOB_ID = 2**32 - 3

# What Slurm's programs print.
SUBMITTED_ID = re.compile(r"^([0-9]+)(?:;\S+)?$", re.MULTILINE)
TRANSIENT_ERROR = re.compile(
    r"Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted|temporarily unavailable"
    r"|Connection (refused|reset|timed out)|Communication connection failure|Transport endpoint|in standby mode"
    r"|Unexpected message received|Message (send|receive) failure|persistent connection|RPC rate limit exceeded",
    re.IGNORECASE,
)
NO_CONFIGURATION = re.compile(r"Could not establish a configuration source|Unable to process configuration file")
UNKNOWN_JOB = re.compile(r"Invalid job id|Job \S+ not found")
ENDED_JOB = re.compile(r"Invalid job id|already complet")

# Users set these variables to filter and format Slurm's output, so they could hide jobs from us.
OUTPUT_VARIABLE_PREFIXES = ("SQUEUE_", "SACCT_", "SCONTROL_", "SCANCEL_")
# These variables say how to reach the cluster.
CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
# An SBATCH_* variable may set these options, unless the script sets them.
INHERITED_OPTIONS = ("partition", "account", "qos", "reservation", "constraint", "wckey", "clusters")


class Refused(UserError):
    """Slurm answered, and refused the request."""


class Unreachable(UserError):
    """Slurm is missing or does not answer, so nothing is known."""


class Absent(Unreachable):
    """This machine is not part of a cluster."""


def submit(script: Path, *options: str) -> str:
    """Queue a script exactly once, and return its job id. `options` go to sbatch, and override the script's own."""
    script = script.resolve()
    # If sbatch's reply is lost, the job may or may not be queued. It is queued if a new job has this script.
    earlier_jobs = _job_ids_with_script(script)
    for retries, pause in enumerate(RETRY_PAUSES):
        try:
            job_id = _submit_without_retry(script, options)
            break
        except Unreachable as error:
            log.debug("sbatch gave no reply: %s", error)
            time.sleep(pause)
            new_jobs = _job_ids_with_script(script) - earlier_jobs
            if new_jobs:
                job_id = min(new_jobs, key=int)
                break
            if retries == len(RETRY_PAUSES) - 1:
                raise
    if retries > 0:
        # The controller may have handled an earlier request only after we had checked for it.
        for duplicate in _job_ids_with_script(script) - earlier_jobs - {job_id}:
            cancel(duplicate)
    return job_id


def check(script: Path, *options: str) -> str:
    """Raise Refused if sbatch would refuse the script. Return Slurm's estimate of the start time, which may be empty.

    Most sites accept a time above the partition's limit, and then never start the job. Check `partitions` for that.
    """
    reply = _sbatch(script, "--test-only", *options, retry_pauses=RETRY_PAUSES)
    estimate = re.search(r"to start at .*", reply.stderr)
    if estimate is None:
        return ""
    return estimate[0]


def queue(*, timeout: float | None = None) -> dict[str, QueueEntry]:
    """Return the user's jobs that have not ended, by id. With `timeout`, the call is not retried."""
    command = ("squeue", "--me", "--all", "--array", "--noheader", f"--format={records.QUEUE_FORMAT}")
    if timeout:
        reply = _call(*command, timeout=timeout, retry_pauses=())
    else:
        reply = _call(*command)
    return records.parse_queue(reply.stdout)


def queued_with(script: Path) -> list[QueueEntry]:
    """Return the user's jobs that were submitted with this script and have not ended."""
    job_ids = _job_ids_with_script(script.resolve())
    return [entry for entry in queue().values() if entry.id in job_ids]


def job(job_id: str) -> SlurmJob | None:
    """Return the job, or None if Slurm does not know it or has forgotten it."""
    candidates = jobs(job_id)
    if not candidates:
        return None
    for candidate in candidates:
        if job_id in (candidate.id, candidate.number):
            return candidate
    return candidates[0]


def jobs(job_id: str) -> list[SlurmJob]:
    """Return the job, or each task of an array. Ask the controller first, and then the accounting database."""
    _validate_job_id(job_id)
    try:
        return records.parse_jobs(_call("scontrol", "show", "job", job_id).stdout)
    except Refused as error:
        if not UNKNOWN_JOB.search(str(error)):
            raise
    return accounted(job_id)


def accounted(job_id: str) -> list[SlurmJob]:
    """Return the job's last attempt according to sacct, or [] if the cluster has no accounting database."""
    _validate_job_id(job_id)
    command = ("sacct", f"--jobs={job_id}", "--noheader", "--parsable2", f"--delimiter={records.SEPARATOR}")
    # An older sacct refuses the newer fields. In that case, ask again without them.
    for fields in (records.ALL_ACCOUNTING_FIELDS, records.BASIC_ACCOUNTING_FIELDS):
        try:
            reply = _call(*command, f"--format={','.join(fields)}", retry_pauses=RETRY_PAUSES[:1])
            return records.parse_accounting(reply.stdout)
        except (Refused, Unreachable) as error:
            log.debug("sacct failed: %s", error)
            if "Invalid field" not in str(error):
                break
    return []


def poll_pause(waited: float, min_seconds: float = 1, max_seconds: float = 30) -> float:
    """Return the seconds that a waiting process should sleep before it asks Slurm again.

    All users share the controller, so the pause grows: it is a tenth of the time waited so far.
    """
    return min(max(waited / 10, min_seconds), max_seconds)


def cancel(job_id: str) -> None:
    """Cancel a job. Do nothing if it has already ended."""
    _validate_job_id(job_id)
    try:
        _call("scancel", job_id)
    except Refused as error:
        if not ENDED_JOB.search(str(error)):
            raise


def requeue(job_id: str, exclude: Iterable[str] = ()) -> bool:
    """Send a running job back to the queue, and make it avoid the nodes in `exclude` from now on.

    Return False if the job is no longer running, because scontrol would revive a job that somebody has cancelled.
    Raise Refused if requeueing is forbidden. A job that requeues itself gets SIGTERM when this function returns, and
    SIGKILL after the site's KillWait.
    """
    current = job(job_id)
    if current is None or current.state != "RUNNING":
        return False
    # Only a pending job's excluded nodes can be changed, and by then Slurm is already ending this process.
    # So block SIGTERM until both calls are done. scontrol inherits the blocked signal.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        _request_requeue(job_id)
        exclude_nodes(job_id, exclude)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    return True


def exclude_nodes(job_id: str, names: Iterable[str]) -> None:
    """Add to the nodes that a pending job avoids. A requeued job counts as pending while it is still COMPLETING."""
    excluded = set(names)
    if not excluded:
        return
    current = job(job_id)
    if current is None:
        return
    excluded.update(current.excluded)
    _call("scontrol", "update", f"JobId={job_id}", f"ExcNodeList={','.join(sorted(excluded))}")


def nodes(names: Sequence[str] = ()) -> dict[str, SlurmNode]:
    """Return the named nodes, or all nodes if no name is given."""
    command = ["scontrol", "--all", "show", "nodes"]
    if names:
        command.append(",".join(names))
    return records.parse_nodes(_call(*command).stdout)


def partitions() -> dict[str, Partition]:
    """Return the partitions that the user can see."""
    return records.parse_partitions(_call("scontrol", "show", "partitions").stdout)


def settings() -> dict[str, str]:
    """Return the settings in the cluster's slurm.conf, such as JobRequeue and KillWait."""
    return records.parse_settings(_call("scontrol", "show", "config").stdout)


def _validate_job_id(job_id: str) -> None:
    # scontrol takes an empty id or 0 to mean every job, and a number that is too large wraps around.
    number = re.split("[_+]", job_id)[0]
    if not JOB_ID.fullmatch(job_id) or not 1 <= int(number) <= MAX_JOB_ID:
        raise UserError(f"{job_id!r} is not a Slurm job id. An id looks like 1234, or 1234_5 for a task of an array.")


def _job_ids_with_script(script: Path) -> set[str]:
    """Return the ids of the user's jobs, in any state, that were submitted with this script."""
    reply = _call("squeue", "--me", "--all", "--states=all", "--noheader", "--format=%F|%o")
    job_ids = set()
    for line in reply.stdout.split("\n"):
        job_id, _, command = line.partition("|")
        if command == str(script):
            job_ids.add(job_id)
    return job_ids


def _submit_without_retry(script: Path, options: Sequence[str]) -> str:
    output = _sbatch(script, "--parsable", *options, retry_pauses=()).stdout
    match = SUBMITTED_ID.search(output)
    if match is None:
        raise Refused(f"sbatch printed {output.strip()!r} and no job id. Check `squeue --me` before you try again.")
    return match[1]


def _request_requeue(job_id: str) -> None:
    try:
        _call("scontrol", "requeue", job_id)
    except Refused as error:
        # A retry gets this answer if the first request worked and only its reply was lost.
        if "pending execution" not in str(error):
            raise


def _sbatch(script: Path, *options: str, retry_pauses: Sequence[float]) -> subprocess.CompletedProcess[str]:
    return _call("sbatch", *options, str(script), environment=_job_environment(script), retry_pauses=retry_pauses)


def _job_environment(script: Path) -> dict[str, str]:
    """Return the environment for sbatch, which the job inherits.

    It lacks the variables that would override the script, and those that describe the job that is submitting.
    """
    text = script.read_text(errors="replace")
    kept = set(CONNECTION_VARIABLES)
    for option in INHERITED_OPTIONS:
        if f"#SBATCH --{option}=" not in text:
            kept.add(f"SBATCH_{option.upper()}")
    dropped_prefixes: tuple[str, ...] = ("SBATCH_",)
    if env.job_id():
        dropped_prefixes += ("SLURM", "SRUN_")
    return {name: value for name, value in os.environ.items() if name in kept or not name.startswith(dropped_prefixes)}


def _query_environment() -> dict[str, str]:
    """Return the environment for all programs but sbatch."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(OUTPUT_VARIABLE_PREFIXES)}
    environment["SLURM_TIME_FORMAT"] = "%s"  # seconds since the epoch
    return environment


def _call(
    *command: str,
    timeout: float | None = None,
    retry_pauses: Sequence[float] | None = None,
    environment: dict[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run one of Slurm's programs, and retry it after a timeout or a transient error."""
    program = command[0]
    if timeout is None:
        timeout = TIMEOUT_SECONDS
    if retry_pauses is None:
        retry_pauses = RETRY_PAUSES
    if environment is None:
        environment = _query_environment()
    conf_file = env.text("CONF")
    if conf_file and not Path(conf_file).is_file():  # the program itself would keep trying for a minute
        raise Unreachable(f"SLURM_CONF names {conf_file}, which is not a file. Correct it or unset it.")

    for pause in (0, *retry_pauses):
        time.sleep(pause)
        try:
            result = _run(command, timeout, environment)
        except subprocess.TimeoutExpired:
            problem = f"no reply in {timeout:g} s"
        else:
            if result.returncode == 0:
                return result
            problem = _error_text(program, result)
            _raise_unless_transient(program, problem, result.returncode)
        log.debug("%s failed: %s", program, problem)
    raise Unreachable(f"Slurm does not answer {program} ({problem}). Check `scontrol ping`, and try again later.")


def _run(command: Sequence[str], timeout: float, environment: dict[str, str]) -> subprocess.CompletedProcess[str]:
    try:
        raw = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout, env=environment)
    except FileNotFoundError:
        raise Absent(f"Slurm's {command[0]} is not on PATH. Run this command on a cluster's login node.") from None
    # The output holds paths, which may have any bytes in them.
    return subprocess.CompletedProcess(command, raw.returncode, os.fsdecode(raw.stdout), os.fsdecode(raw.stderr))


def _error_text(program: str, result: subprocess.CompletedProcess[str]) -> str:
    """Return a failed program's messages as one line."""
    messages = []
    for line in (result.stderr or result.stdout).splitlines():
        message = re.sub(rf"^{program}: (error: )?", "", line).strip()
        if message:
            messages.append(message.rstrip("."))
    return "; ".join(messages) or f"status {result.returncode}"


def _raise_unless_transient(program: str, problem: str, status: int) -> None:
    if NO_CONFIGURATION.search(problem):
        raise Absent(
            f"Slurm's {program} finds no cluster configuration that it can read. Run this command on a cluster's "
            "login node, or set SLURM_CONF to the cluster's slurm.conf."
        )
    was_killed = status < 0
    if was_killed or TRANSIENT_ERROR.search(problem):
        return
    message = f"{program} refused: {problem}."
    if program == "sbatch":
        message += " Compare the site file with `sinfo`, and check --ranks and --time."
    raise Refused(message)
