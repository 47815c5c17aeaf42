"""Queueing a sweep's trials as one job array. Each trial is an ordinary training job, and recovers as any other.

If the site allows fewer jobs than there are trials, each task of the array trains several: see jobs/turns.py.
"""

from collections.abc import Callable

from rankwise import slurm
from rankwise.core import files
from rankwise.core.console import log, plural
from rankwise.jobs.job_limit import fit_sweep
from rankwise.jobs.scripts import SubmitOptions
from rankwise.jobs.submit import SubmitResult, submit_script, try_scripts, undo_if_refused
from rankwise.jobs.submit_third_party import check_metrics_nodes
from rankwise.slurm import script
from rankwise.store.sweep import SweepFolder
from rankwise.train.submit import render_training, write_scoring_script
from rankwise.train.validation import ValidatedRun

USUAL_ARRAY_SIZE = 1001

Group = list[ValidatedRun]  # the trials of one Slurm job


def submit_trials(
    folder: SweepFolder,
    trials: list[ValidatedRun],
    ranks: int,
    max_parallel: int | None,
    options: SubmitOptions,
    set_up: Callable[[], None],
) -> list[SubmitResult]:
    """Queue the trials. If there are more than the site allows in one array, they take several arrays."""
    check_metrics_nodes(options, ranks)
    size = USUAL_ARRAY_SIZE if options.dry_run else _largest_array()
    groups = _share_jobs(trials, min(size, max_parallel or size), options)
    is_shared = len(groups) < len(trials)
    if is_shared:
        log.info(f"With max_jobs={options.site.max_jobs}, the trials take turns in {plural(len(groups), 'job')}.")
        max_parallel = None  # there are no more jobs than that
    arrays = [groups[first : first + size] for first in range(0, len(groups), size)]
    scripts = [_render_array(folder, array, ranks, max_parallel, options) for array in arrays]
    if options.dry_run:
        return [SubmitResult([text]) for text in scripts]
    try_scripts(options, folder.path, scripts[:1])
    with undo_if_refused(folder):
        set_up()
        folder.logs.mkdir(exist_ok=True)
        results = [_queue_array(folder, arrays[0], scripts[0], ranks, options, is_shared=is_shared)]
    for array, text in zip(arrays[1:], scripts[1:], strict=True):
        after = results[-1].job_ids[0] if max_parallel else None
        results.append(_queue_array(folder, array, text, ranks, options, is_shared=is_shared, after=after))
    return results


def _queue_array(
    folder: SweepFolder,
    array: list[Group],
    text: str,
    ranks: int,
    options: SubmitOptions,
    *,
    is_shared: bool,
    after: str | None = None,
) -> SubmitResult:
    """Queue one array with its script. It waits for the job `after`, if there is one."""
    for group in array:
        _write_own_scripts(group, ranks, options)
    files.write_atomic(folder.script_file, text)
    dependency = [f"--dependency=afterany:{after}"] if after else []
    array_id = submit_script(folder.script_file, *dependency)
    for index, group in enumerate(array):
        job_id = f"{array_id}_{index}"
        for trial in group:
            trial.run.record_submission(job_id, ranks, shared=is_shared)
            trial.run.link_slurm_log(job_id, folder.slurm_log(job_id))
    return SubmitResult([text], [array_id])


def _share_jobs(trials: list[ValidatedRun], max_shared_jobs: int, options: SubmitOptions) -> list[Group]:
    """Return the trials of each Slurm job."""
    is_scored = any(trial.manifest.config.eval.tasks for trial in trials)
    jobs = fit_sweep(len(trials), options, is_scored=is_scored)
    if jobs < len(trials):
        jobs = min(jobs, max_shared_jobs)
    return [trials[first::jobs] for first in range(jobs)]


def _write_own_scripts(group: Group, ranks: int, options: SubmitOptions) -> None:
    """Store each trial's own script, which a successor runs where the site forbids requeueing."""
    configs = [trial.manifest.config for trial in group]
    for trial in group:
        run = trial.run
        text = render_training(str(run.path), configs, ranks, options, name=run.path.name, log=run.slurm_log("%j"))
        files.write_atomic(run.script_file, text)
        write_scoring_script(run, options)
        run.logs.mkdir(exist_ok=True)


def _render_array(
    folder: SweepFolder, groups: list[Group], ranks: int, max_parallel: int | None, options: SubmitOptions
) -> str:
    array = script.SbatchArray(len(groups), max_parallel, [group[0].run.path for group in groups])
    configs = [trial.manifest.config for group in groups for trial in group]
    log_file = folder.slurm_log("%A_%a")
    return render_training(
        script.TASK_FOLDER, configs, ranks, options, name=folder.path.name, log=log_file, array=array
    )


def _largest_array() -> int:
    """Return the most tasks that this cluster allows in one array."""
    settings = slurm.settings()
    limits = [settings.get("MaxArraySize", "")]
    for parameter in settings.get("SchedulerParameters", "").split(","):
        name, _, value = parameter.partition("=")
        if name.strip() == "max_array_tasks":
            limits.append(value)
    smallest = min((int(limit) for limit in limits if limit.isdecimal()), default=USUAL_ARRAY_SIZE)
    return max(1, smallest)
