"""Diagnosing the folder of any kind of job. A job with parts gets the verdict of the part that failed."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from rankwise.doctor.causes import verdict
from rankwise.doctor.single_job import diagnose_single_job
from rankwise.doctor.slurm_job import diagnose_job_state, diagnose_obstacle, diagnose_waiting, look_at_queue
from rankwise.doctor.task_log import diagnose_task_log
from rankwise.slurm.pending import find_obstacle
from rankwise.store.array_job import ArrayAttempt, ArrayFolder
from rankwise.store.events import EndState
from rankwise.store.folder import JobFolder
from rankwise.store.single_job import SingleJobFolder
from rankwise.store.task import MERGE, TaskFolder
from rankwise.verdict import CauseId, Verdict

# For these, the only advice to a task's user is to resume.
JUST_RESUME = (CauseId.UNKNOWN, CauseId.USER_EXCEPTION, CauseId.CANCELLED, CauseId.PREEMPTED, CauseId.NODE_FAILURE)
MAX_LISTED = 8


def diagnose_job_folder(folder: JobFolder) -> Verdict:
    if isinstance(folder, SingleJobFolder):
        found = diagnose_single_job(folder)
        return replace(found, evidence=[*found.evidence, *_failed_side_tasks(folder)])
    if isinstance(folder, ArrayFolder):
        return _diagnose_array(folder)
    return _diagnose_sweep(folder)


def diagnose_task(task: TaskFolder, *, ask_slurm: bool = True) -> Verdict:
    """Diagnose one task that has not done its work. Its number stands in the place of a rank."""
    history = task.history()
    last = history.last
    if last and last.verdict and not history.awaits_attempt and not ask_slurm:
        found = last.verdict
    elif last and not history.awaits_attempt:
        found = diagnose_single_job(task)
    else:
        found = diagnose_task_log(task, _slurm_state(task) if ask_slurm else None)
    found = adapt_advice(task, found)
    if task.log.exists():
        found = replace(found, evidence=[*found.evidence, f"its log is {task.log}"])
    return found


def adapt_advice(task: TaskFolder, found: Verdict) -> Verdict:
    """Replace the table's fix and symptoms, which are those of training, by the advice for this kind of job."""
    owner = task.owner
    found = replace(found, symptoms="")
    if task.index is not None:
        found = replace(found, rank=task.index)
    if not found.fix:  # the summary is a message of ours, which gives the fix
        return replace(found, fix=owner.resume_advice)
    if found.fix != verdict(found.cause, suspects=found.suspects).fix or found.cause is CauseId.HEALTHY:
        return found
    if found.cause in JUST_RESUME:
        return replace(found, fix=owner.resume_advice)
    return replace(found, fix=f"{owner.fixes.get(found.cause, found.fix)} {owner.resume_advice}")


def _failed_side_tasks(folder: SingleJobFolder) -> list[str]:
    """Describe the failed tasks of a run, such as scoring. They do not change the run's own verdict."""
    lines = []
    for task in folder.children():
        if isinstance(task, TaskFolder):
            last = task.history().last
            if last and last.verdict and last.state is EndState.FAILED:
                lines.append(f"{task.name} failed ({last.cause}): {last.verdict.summary} Its log is {task.log}")
    return lines


def _diagnose_array(folder: ArrayFolder) -> Verdict:
    attempt = folder.attempt()
    if folder.is_finished():
        return verdict(CauseId.HEALTHY, summary=f"{folder.activity} finished.")
    if attempt and attempt.verdict and not folder.stop_file.exists():
        return attempt.verdict
    if folder.is_running():
        return verdict(CauseId.HEALTHY, summary=f"{folder.activity} is running.")
    if folder.stop_file.exists():
        return verdict(CauseId.HEALTHY, summary=f"{folder.activity} was stopped by `rankwise stop`.")
    if attempt and attempt.ending:
        summary = f"{folder.activity} was running normally when a signal stopped it."
        return Verdict(CauseId.CANCELLED, summary, folder.resume_advice)
    return _diagnose_array_without_end(folder, attempt)


def _diagnose_array_without_end(folder: ArrayFolder, attempt: ArrayAttempt | None) -> Verdict:
    merge = folder.task(MERGE)
    if folder.submitted_jobs():
        blocked = diagnose_waiting(folder.job_ids())
        if blocked:
            return blocked
        slurm_says = _slurm_state(merge)
        last = merge.history().last
        merge_has_ended = last is not None and last.state is not None and not merge.history().awaits_attempt
        if slurm_says and slurm_says.cause is CauseId.HEALTHY and not merge_has_ended:
            return replace(slurm_says, summary="Its jobs are queued or running.")
        return diagnose_task(_first_unfinished(folder, attempt) or merge)
    task = _first_unfinished(folder, attempt)
    if task and (task.is_job() or task.log.exists()):
        return diagnose_task(task)
    summary = f"{folder.activity} ended and left no message, as after SIGKILL or a dead machine."
    return Verdict(CauseId.UNKNOWN, summary, folder.resume_advice, rank=task.index if task else None)


def _first_unfinished(folder: ArrayFolder, attempt: ArrayAttempt | None) -> TaskFolder | None:
    if attempt is None or folder.merge_repairs:
        return None
    for task, units in zip(folder.numbered_tasks(), folder.units_left(attempt), strict=True):
        if units > 0:
            return task
    return None


def _slurm_state(task: TaskFolder) -> Verdict | None:
    job_id = task.history().job_id
    if job_id is None and isinstance(task.owner, ArrayFolder):  # version 0.1.0 stored only the array's ids
        jobs = task.owner.submitted_jobs()
        if jobs:
            job_id = jobs[-1] if task.index is None else f"{jobs[0]}_{task.index}"
    return diagnose_job_state(job_id) if job_id else None


def _diagnose_sweep(sweep: JobFolder) -> Verdict:
    """Name the first trial that failed, and list the other failures."""
    trials = [trial for trial in sweep.children() if isinstance(trial, SingleJobFolder)]
    failures = []
    queue = cache(look_at_queue)  # one question for all the trials that are queued or running
    for trial in trials:
        history = trial.history()
        if history.last is None and history.job_id is None:  # it has not had its turn
            continue
        if history.withdrawn:
            continue
        if history.last and history.last.state is EndState.FINISHED and not history.awaits_attempt:
            continue
        entry = queue().get(history.job_id) if history.job_id and not history.released else None
        obstacle = find_obstacle(entry) if entry else None
        if obstacle:
            found = diagnose_obstacle(obstacle)
        elif entry and history.expects_attempt:
            continue
        else:
            found = diagnose_single_job(trial, ask_slurm=entry is None and not history.released)
        if found.cause is not CauseId.HEALTHY:
            failures.append((trial, found))
    if not failures:
        return verdict(CauseId.HEALTHY, summary="No trial has failed.")

    failures.sort(key=lambda pair: (pair[1].cause is CauseId.CANCELLED, pair[1].cause is CauseId.UNKNOWN))
    trial, found = failures[0]
    evidence = [*found.evidence, f"its log is {_trial_log(trial)}"]
    for other, other_verdict in failures[1 : 1 + MAX_LISTED]:
        evidence.append(f"trial {other.path.name} failed too: {other_verdict.cause}")
    evidence.append(f"{len(failures)} of the {len(trials)} trials failed; `rankwise doctor TRIAL` explains each")
    return replace(found, summary=f"Trial {trial.path.name}: {found.summary}", evidence=evidence)


def _trial_log(trial: SingleJobFolder) -> Path:
    job_id = trial.history().job_id
    candidates = [trial.slurm_log(job_id)] if job_id else []
    candidates += [trial.logs / "sweep.log", trial.logs / "train.log"]
    return next((path for path in candidates if path.exists()), trial.logs)
