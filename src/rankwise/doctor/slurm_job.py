"""Diagnosing a Slurm job by its id: what Slurm remembers of the job, together with the job's log."""

import glob
import os
import re
import signal
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rankwise import slurm
from rankwise.doctor.causes import verdict
from rankwise.doctor.log_folder import LOG_NAME
from rankwise.doctor.logs.diagnose import LogFile, diagnose_logs
from rankwise.doctor.own_job import fit_advice_to_log
from rankwise.errors import UserError, ignore
from rankwise.slurm.pending import Obstacle, find_obstacle, first_obstacle, foresee_obstacle
from rankwise.slurm.records import NO_ARRAY_INDEX
from rankwise.verdict import CauseId, Verdict

CAUSE_OF_STATE = {
    "TIMEOUT": CauseId.TIME_LIMIT,
    "DEADLINE": CauseId.TIME_LIMIT,
    "PREEMPTED": CauseId.PREEMPTED,
    "NODE_FAIL": CauseId.NODE_FAILURE,
    "BOOT_FAIL": CauseId.NODE_FAILURE,
    "OUT_OF_MEMORY": CauseId.HOST_OOM,
    "CANCELLED": CauseId.CANCELLED,
    "COMPLETED": CauseId.HEALTHY,
}
FAILED_STATES = slurm.ENDED - {"COMPLETED", "CANCELLED"}
LAUNCH_FAILED_SIGNAL = 53  # what Slurm records when it cannot open a job's files
KILLED_STATUS = 128 + signal.SIGKILL  # how a shell reports a command that was killed
# A log's path consists of patterns, such as %j or %5j, and plain text.
LOG_PATH_PIECE = re.compile(r"%(?P<width>\d?\d?)(?P<letter>[A-Za-z%])|[^%]+")
MAX_NODES_SHOWN = 8
MAX_LOGS_SHOWN = 4
MAX_ERROR_LENGTH = 200


def diagnose_job(job_id: str) -> Verdict:
    """Diagnose a job from its state and its logs. For an array, diagnose its first task that failed."""
    try:
        job = _find_job(job_id)
    except (slurm.Unreachable, slurm.Refused) as error:
        first_sentence = str(error).partition(". ")[0][:MAX_ERROR_LENGTH].rstrip(".")
        return _diagnose_without_slurm(job_id, f"Job {job_id} cannot be looked up ({first_sentence})")
    if job is None:
        return _diagnose_without_slurm(job_id, f"Slurm does not know job {job_id}, or has forgotten it")

    state_verdict = _diagnose_state(job)
    if _has_never_started(job) or state_verdict.cause in (CauseId.MISSING_LOG_DIR, CauseId.SLURM_REFUSED):
        return state_verdict
    logs = _find_logs(job)
    if any(log.stat().st_size > 0 for log in logs):
        return fit_advice_to_log(_diagnose_with_logs(job, state_verdict, logs), logs[0])
    if job.state == "PENDING":
        return state_verdict
    subject = f"Its log, {job.stdout}," if job.stdout else "Its log"
    return replace(state_verdict, summary=f"{state_verdict.summary} {subject} is empty, deleted or not on this host.")


def diagnose_job_state(job_id: str) -> Verdict | None:
    """Diagnose a job from Slurm's state alone. A queued or running job is `healthy`.

    Return None if Slurm cannot be reached or does not know the job.
    """
    with ignore(UserError):
        job = _find_job(job_id)
        if job is not None:
            return _diagnose_state(job)
    return None


def diagnose_obstacle(obstacle: Obstacle, evidence: Sequence[str] = ()) -> Verdict:
    """Return the verdict for a job that will not start."""
    return Verdict(CauseId.SLURM_REFUSED, obstacle.summary, obstacle.fix, evidence=list(evidence))


def look_at_queue() -> dict[str, slurm.QueueEntry]:
    """Return the user's jobs that have not ended, or nothing if Slurm cannot be reached."""
    with ignore(UserError):
        return slurm.queue()
    return {}


def diagnose_waiting(job_ids: Sequence[str]) -> Verdict | None:
    """Return a verdict if one of these jobs, or a task of one of these arrays, will not start."""
    entries = [entry for entry in look_at_queue().values() if {entry.id, entry.id.partition("_")[0]} & set(job_ids)]
    obstacle = first_obstacle(entries)
    return diagnose_obstacle(obstacle) if obstacle else None


def _has_never_started(job: slurm.SlurmJob) -> bool:
    if job.restarts:
        return False
    return job.state == "PENDING" or (job.state == "CANCELLED" and not job.nodes)


def _diagnose_without_slurm(job_id: str, problem: str) -> Verdict:
    """Diagnose the logs in the current folder that have the job's id in their name."""
    logs = _find_logs_by_name(job_id, Path.cwd())
    if not logs:
        raise UserError(f"{problem}, and no log in this folder has that id in its name. Give the log's path instead.")
    return fit_advice_to_log(diagnose_logs(LogFile(log) for log in logs), logs[0])


def _diagnose_with_logs(job: slurm.SlurmJob, state_verdict: Verdict, logs: list[Path]) -> Verdict:
    """Diagnose the job's logs, and add what Slurm knows to the result."""
    log_files = [LogFile(log) for log in logs]
    if job.state in slurm.ENDED:
        found = diagnose_logs(log_files, slurm_says=state_verdict)
    else:
        found = diagnose_logs(log_files)
    log_shows_nothing = found.cause == CauseId.UNKNOWN and not found.evidence
    if log_shows_nothing and state_verdict.cause == CauseId.HEALTHY:  # the program simply prints little
        found = state_verdict

    host = found.host
    if not host and found.cause == state_verdict.cause:
        host = state_verdict.host
    evidence = list(found.evidence)
    evidence += [line for line in state_verdict.evidence if line not in found.evidence]
    evidence.append(f"read from {', '.join(str(log) for log in logs[:MAX_LOGS_SHOWN])}")
    return replace(found, host=host, evidence=evidence)


def _find_job(job_id: str) -> slurm.SlurmJob | None:
    """Return the job with this id, or the most informative task if the id names an array."""
    jobs = slurm.jobs(job_id)
    if not jobs:
        return None
    matches = [job for job in jobs if job_id in (job.id, job.id.partition("_")[0])]
    job = _choose_task(matches or jobs)
    if job.state in slurm.ENDED and not job.step_states:
        # Only the accounting database knows who cancelled a job, and whether one of its steps ran out of memory.
        for accounted in slurm.accounted(job.id):
            if accounted.id == job.id:
                job = replace(job, cancelled_by=accounted.cancelled_by, step_states=accounted.step_states)
    return job


def _choose_task(tasks: list[slurm.SlurmJob]) -> slurm.SlurmJob:
    """Return the first task that failed, will not start, was cancelled or has started, in this order of preference."""
    tasks = sorted(tasks, key=lambda task: [int(number) for number in re.findall(r"\d+", task.id)])
    failed = [task for task in tasks if task.state in FAILED_STATES]
    blocked = [task for task in tasks if find_obstacle(task)]
    cancelled = sorted((task for task in tasks if task.state == "CANCELLED"), key=_has_never_started)
    started = [task for task in tasks if task.state != "PENDING"]
    return (failed or blocked or cancelled or started or tasks)[0]


def _diagnose_state(job: slurm.SlurmJob) -> Verdict:
    """Return the verdict that follows from what Slurm says, without reading any log."""
    description = _describe_job(job)
    obstacle = foresee_obstacle(job)
    if obstacle:
        return diagnose_obstacle(obstacle, [description])
    if job.state == "CANCELLED" and _has_never_started(job):
        summary = "The job, or a part of its array, was cancelled while it waited in the queue."
        fix = "Nothing has failed. `scancel` and `rankwise stop` both do this. Submit the job again to run it."
        return Verdict(CauseId.CANCELLED, summary, fix, evidence=[description])
    if job.state not in slurm.ENDED:
        summary = f"The job has not ended: it is {job.state.lower()}."
        return verdict(CauseId.HEALTHY, summary=summary, evidence=[description])
    if "OUT_OF_MEMORY" in job.step_states and job.state != "OUT_OF_MEMORY":
        evidence = [f"{description}, and one of its steps is OUT_OF_MEMORY"]
        return verdict(CauseId.HOST_OOM, host=_only_node(job), evidence=evidence)
    if job.state == "FAILED":
        problem = _find_log_problem(job)
        if problem:
            return verdict(CauseId.MISSING_LOG_DIR, evidence=[description, problem])
    if job.preempted and job.state != "COMPLETED":
        return verdict(CauseId.PREEMPTED, evidence=[description])
    if job.state not in CAUSE_OF_STATE:
        return _unknown_failure(job, description)

    cause = CAUSE_OF_STATE[job.state]
    host = None
    if cause is CauseId.NODE_FAILURE:
        host = job.failed_node or _only_node(job) or _only_unusable_node(job)
    elif cause is CauseId.HOST_OOM:
        host = _only_node(job)
    return verdict(cause, host=host, evidence=[description])


def _unknown_failure(job: slurm.SlurmJob, description: str) -> Verdict:
    if job.exit_signal:
        summary = f"The job was ended by signal {job.exit_signal}."
    else:
        summary = f"The job exited with status {job.exit_status}."
    suspects = []
    if job.exit_signal == signal.SIGKILL or job.exit_status == KILLED_STATUS:
        suspects.append(CauseId.HOST_OOM)
    return verdict(CauseId.UNKNOWN, summary=summary, evidence=[description], suspects=suspects)


def _describe_job(job: slurm.SlurmJob) -> str:
    """Write what Slurm says about the job as one line of evidence."""
    text = f"Slurm: job {job.id} is {job.state}"
    if job.cancelled_by:
        text += f" by {job.cancelled_by}"
    if job.state in slurm.ENDED:
        text += f", exit code {job.exit_status}:{job.exit_signal}"
    if job.reason:
        text += f", reason {job.reason}"
    if job.nodes:
        text += f", on {','.join(job.nodes[:MAX_NODES_SHOWN])}"
    if len(job.nodes) > MAX_NODES_SHOWN:
        text += ",..."
    return text


def _only_node(job: slurm.SlurmJob) -> str | None:
    """Return the job's node, if it had exactly one."""
    if len(job.nodes) == 1:
        return job.nodes[0]
    return None


def _only_unusable_node(job: slurm.SlurmJob) -> str | None:
    """Return the node of the job that is now out of service, if there is exactly one."""
    if not job.nodes:
        return None
    with ignore(UserError):
        unusable = [name for name, node in slurm.nodes(job.nodes).items() if not node.usable]
        if len(unusable) == 1:
            return unusable[0]
    return None


def _log_patterns(job: slurm.SlurmJob) -> list[Path]:
    """Return the paths of the job's output and error logs, which may still have patterns such as %N in them."""
    workdir = job.workdir or Path()
    return [workdir / pattern for pattern in (job.stdout, job.stderr) if pattern]


def _find_log_problem(job: slurm.SlurmJob) -> str | None:
    """Say why a failed job could not open its log. Return None if that is not why it failed."""
    launch_failed = job.exit_signal == LAUNCH_FAILED_SIGNAL or f"RaisedSignal:{LAUNCH_FAILED_SIGNAL}" in job.reason
    # Some versions of Slurm record only exit status 1. Then only a missing folder shows what happened.
    may_have_failed_to_launch = job.exit_status == 1 and job.exit_signal == 0
    if not launch_failed and not may_have_failed_to_launch:
        return None
    for pattern in _log_patterns(job):
        folder = pattern.parent
        if "%" in str(folder):
            continue
        # Unlike Path.is_dir, os.path.isdir does not raise an error if a parent folder may not be read.
        if not os.path.isdir(folder):  # noqa: PTH112
            return f"{folder} does not exist"
        if launch_failed and not os.access(folder, os.W_OK):
            return f"{folder} is not writable"
    if launch_failed:
        return "the job never wrote to its log"
    return None


def _find_logs(job: slurm.SlurmJob) -> list[Path]:
    """Return the job's readable logs."""
    paths = []
    for pattern in _log_patterns(job):
        if _is_readable(pattern):  # scontrol has already filled in most patterns
            paths.append(pattern)
        else:
            matches = glob.glob(_to_glob(pattern, job))  # noqa: PTH207
            paths += sorted(Path(match) for match in matches)
    logs = [path for path in dict.fromkeys(paths) if _is_readable(path)]
    if logs:
        return logs
    # Before Slurm 24.05, the accounting database does not keep the log's path.
    folder = job.workdir or Path.cwd()
    return _find_logs_by_name(job.id, folder) or _find_logs_by_name(job.number, folder)


def _to_glob(pattern: Path, job: slurm.SlurmJob) -> str:
    """Turn a log's path into a glob. Slurm's patterns get their values where those are known, and otherwise a *."""
    array_id, _, index = job.id.partition("_")
    values = {"j": job.number, "A": array_id, "a": index or NO_ARRAY_INDEX, "u": job.user, "x": job.name, "%": "%"}

    def convert(piece: re.Match[str]) -> str:
        letter = piece["letter"]
        if letter is None:
            return glob.escape(piece[0])
        if letter not in values:
            return "*"
        width = int(piece["width"] or 0)
        return glob.escape(values[letter].zfill(width))

    return LOG_PATH_PIECE.sub(convert, str(pattern))


def _find_logs_by_name(job_id: str, folder: Path) -> list[Path]:
    """Return the logs with the job's id in their name, from the folder itself or else from its direct subfolders."""
    exact_id = re.compile(rf"(?<!\d){re.escape(job_id)}(?!\d)")
    for pattern in (f"*{job_id}*", f"*/*{job_id}*"):
        with ignore(OSError):
            paths = [path for path in folder.glob(pattern) if exact_id.search(path.name)]
            logs = [path for path in paths if LOG_NAME.search(path.name) and _is_readable(path)]
            if logs:
                return sorted(logs)
    return []


def _is_readable(path: Path) -> bool:
    return os.access(path, os.R_OK) and path.is_file()
