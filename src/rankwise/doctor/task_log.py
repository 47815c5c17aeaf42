"""Diagnosing a task that recorded no attempt, from its log and Slurm's state.

Either its script failed before rankwise started, or version 0.1.0 ran it.
"""

from dataclasses import replace

from rankwise.core.files import read_tail
from rankwise.doctor.causes import verdict
from rankwise.doctor.logs.diagnose import LogFile, diagnose_logs, diagnose_text
from rankwise.store.array_job import ArrayFolder
from rankwise.store.task import TaskFolder
from rankwise.verdict import CauseId, Verdict

SIGNATURE = "rankwise:"
# Version 0.1.0 stored a task's failure only as the last line of its log. So these words are a stored format.
STORED_PHRASES = {
    "does not fit on cuda": CauseId.CUDA_OOM,
    "does not fit on cpu": CauseId.HOST_OOM,
    "Stopped by the time limit": CauseId.TIME_LIMIT,
    "Stopped by SIG": CauseId.CANCELLED,
}
TAIL_BYTES = 2**14
MAX_SUMMARY = 400


def diagnose_task_log(task: TaskFolder, slurm_says: Verdict | None) -> Verdict:
    if slurm_says and slurm_says.cause is CauseId.HEALTHY:
        slurm_says = None
    slurm_knows = slurm_says is not None and slurm_says.cause is not CauseId.UNKNOWN
    log = LogFile(task.log, _log_start(task))
    last_line = read_tail(log.path, TAIL_BYTES, start=log.start).strip().rpartition("\n")[2]
    if not last_line:
        if slurm_says and slurm_knows:
            return slurm_says
        return verdict(CauseId.UNKNOWN, summary="The task has not started.")
    if last_line.startswith(SIGNATURE) and not slurm_knows:
        return _from_own_message(last_line.removeprefix(SIGNATURE).strip())
    found = diagnose_logs([log], slurm_says)
    summary = f"The task's log ends: {last_line[:MAX_SUMMARY]}"
    if found.cause in (CauseId.UNKNOWN, CauseId.HEALTHY):
        return verdict(CauseId.UNKNOWN, summary=summary, evidence=found.evidence)
    if found.cause is CauseId.USER_EXCEPTION:
        return replace(found, summary=summary)
    return found


def _from_own_message(message: str) -> Verdict:
    causes = [cause for phrase, cause in STORED_PHRASES.items() if phrase in message]
    cause = causes[0] if causes else diagnose_text(message).cause
    return Verdict(cause, message[:MAX_SUMMARY], fix="")


def _log_start(task: TaskFolder) -> int:
    """Return where the job's latest start begins in the task's log."""
    attempt = task.owner.attempt() if isinstance(task.owner, ArrayFolder) else None
    if attempt is None or task.index is None or task.index >= len(attempt.log_starts):
        return 0
    return attempt.log_starts[task.index]
