"""Diagnosing a run or a task: by its supervisor's own verdict, or else by what it left behind when it was killed."""

from dataclasses import replace

from rankwise.core.console import format_bytes
from rankwise.doctor.causes import verdict
from rankwise.doctor.logs.diagnose import LogFile, diagnose_logs
from rankwise.doctor.own_job import fit_advice
from rankwise.doctor.slurm_job import diagnose_job, diagnose_job_state
from rankwise.store.events import EndState
from rankwise.store.history import Attempt, History
from rankwise.store.single_job import SingleJobFolder
from rankwise.store.task import TaskFolder
from rankwise.verdict import CauseId, Verdict

NO_FAULT_FOUND = (CauseId.HEALTHY, CauseId.UNKNOWN)
NEARLY_FULL = 0.9


def diagnose_single_job(folder: SingleJobFolder, *, ask_slurm: bool = True) -> Verdict:
    history = folder.history()
    found = _diagnose_last_attempt(folder, history, ask_slurm)
    if history.submission and not isinstance(folder, TaskFolder):  # a task gets the advice of its kind of job
        found = fit_advice(found)
    return replace(found, evidence=[*found.evidence, *_background(history)])


def _diagnose_last_attempt(folder: SingleJobFolder, history: History, ask_slurm: bool) -> Verdict:
    if history.withdrawn:
        return Verdict(
            CauseId.CANCELLED, "`rankwise stop` took the job out of the queue.", "Submit it again to resume."
        )
    has_final_verdict = history.last and history.last.verdict and not history.awaits_attempt
    slurm_says = None
    if history.job_id and ask_slurm and not has_final_verdict:
        slurm_says = diagnose_job_state(history.job_id)
    if slurm_says and slurm_says.cause is CauseId.SLURM_REFUSED and not history.released:
        return slurm_says
    if slurm_says and history.waits_for_turn and slurm_says.cause is not CauseId.UNKNOWN:
        return slurm_says  # the job's log is about the other folders
    slurm_sees_fault = slurm_says is not None and slurm_says.cause is not CauseId.HEALTHY
    if history.awaits_attempt and history.job_id and slurm_sees_fault:
        return diagnose_job(history.job_id)
    last = history.last
    if last is None or (history.awaits_attempt and not last.recovery):
        return slurm_says or Verdict(CauseId.UNKNOWN, "No attempt has begun.", f"Read the logs in {folder.logs}.")
    return _diagnose_attempt(folder, last, slurm_says)


def _diagnose_attempt(folder: SingleJobFolder, last: Attempt, slurm_says: Verdict | None) -> Verdict:
    if last.verdict:
        return last.verdict
    slurm_sees_fault = slurm_says is not None and slurm_says.cause is not CauseId.HEALTHY
    if last.state is None and folder.is_running() and not slurm_sees_fault:
        return last.suspected_hang or verdict(CauseId.HEALTHY, summary="The job is running.")
    if slurm_says and slurm_says.cause in NO_FAULT_FOUND:
        slurm_says = None
    return _diagnose_orderly_end(last, slurm_says) or _diagnose_kill(folder, last, slurm_says)


def _diagnose_orderly_end(attempt: Attempt, slurm_says: Verdict | None) -> Verdict | None:
    end = attempt.end
    if end is None or end.state is EndState.FAILED:
        return None
    at = "" if end.step is None else f" at step {end.step}"
    if end.state is EndState.FINISHED:
        return verdict(CauseId.HEALTHY, summary=f"The job finished{at}.")
    if attempt.pruned:
        return verdict(CauseId.HEALTHY, summary=f"The sweep pruned this trial{at}. `rankwise train --out` resumes it.")
    if end.requested:
        return verdict(CauseId.HEALTHY, summary=f"The job was stopped{at} by `rankwise stop`.")
    summary = f"The job was running normally when it received {end.signal or 'a signal'}{at}."
    return slurm_says or Verdict(CauseId.CANCELLED, summary, "Run the same command to resume.")


def _diagnose_kill(folder: SingleJobFolder, attempt: Attempt, slurm_says: Verdict | None) -> Verdict:
    """Diagnose an attempt whose supervisor did not live to record its end."""
    declared = folder.declared_verdict()
    if declared:
        return declared
    # A time limit or a cancellation is only a symptom if the job was hanging already.
    if attempt.suspected_hang and (slurm_says is None or slurm_says.cause in (CauseId.TIME_LIMIT, CauseId.CANCELLED)):
        return attempt.suspected_hang
    log = _main_log(folder, attempt)
    if log:
        found = diagnose_logs([log])
        if found.cause not in NO_FAULT_FOUND:
            return found
    summary = "The job and its supervisor ended together and left no message, as after SIGKILL or a dead machine."
    unexplained = verdict(CauseId.UNKNOWN, summary=summary, suspects=[CauseId.HOST_OOM, CauseId.NODE_FAILURE])
    return slurm_says or _diagnose_full_memory(folder) or unexplained


def _main_log(folder: SingleJobFolder, attempt: Attempt) -> LogFile | None:
    """Find the attempt's output. A rank's own log is not used, since it holds earlier attempts too."""
    paths = []
    if attempt.job_id:
        paths.append(folder.slurm_log(attempt.job_id))
    if attempt.start and attempt.start.log:
        paths.append(folder.path / attempt.start.log)
    return next((LogFile(path) for path in paths if path.is_file()), None)


def _diagnose_full_memory(folder: SingleJobFolder) -> Verdict | None:
    """Return host-oom if the last readings show the job at its limit."""
    readings = {rank: row for rank, row in folder.newest_telemetry().items() if "job_memory" in row}
    newest = max((row["time"] for row in readings.values()), default=0)
    full = {
        rank: row
        for rank, row in readings.items()
        if row["job_memory"] >= NEARLY_FULL * row["memory_limit"] and row["time"] > newest - 60
    }
    if not full:
        return None
    rank = max(full, key=lambda rank: full[rank]["memory"] + full[rank]["worker_memory"])
    row = full[rank]
    in_workers = format_bytes(row["worker_memory"])
    evidence = [
        f"last reading: {format_bytes(row['job_memory'])} in use, of {format_bytes(row['memory_limit'])}",
        f"rank {rank} held the most: {format_bytes(row['memory'])}, and {in_workers} in its loader workers",
    ]
    summary = "The job was killed, with its supervisor, while it was at its limit of host memory."
    return verdict(CauseId.HOST_OOM, rank=rank, host=row.get("host"), summary=summary, evidence=evidence)


def _background(history: History) -> list[str]:
    """List the last warnings, the causes of earlier failures, and what the supervisor did about the last one."""
    last = history.last
    if last is None:
        return []
    lines = [f"warned: {text}" for text in last.warnings[-4:]]
    causes = [f"{number}: {each.cause}" for number, each in enumerate(history.attempts[:-1], 1) if each.cause]
    if causes:
        lines.append(f"earlier attempts ended with {', '.join(causes[-8:])}")
    if last.recovery and last.recovery.message:
        lines.append(last.recovery.message)
    return lines
