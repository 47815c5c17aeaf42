"""Queueing a sweep's trials as one job array. Each task is an ordinary training job, and recovers as any other."""

import os
from collections.abc import Callable

from rankwise import slurm
from rankwise.core import files
from rankwise.jobs.scripts import SubmitOptions
from rankwise.jobs.submit import SubmitResult, try_scripts
from rankwise.jobs.submit_third_party import check_metrics_nodes
from rankwise.slurm import script
from rankwise.store.sweep import SweepFolder
from rankwise.train.submit import render_run, render_training, write_scoring_script
from rankwise.train.validation import ValidatedRun

USUAL_ARRAY_SIZE = 1001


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
    batches = [trials[first : first + size] for first in range(0, len(trials), size)]
    scripts = [_render_array(folder, batch, ranks, max_parallel, options) for batch in batches]
    if options.dry_run:
        return [SubmitResult([text]) for text in scripts]
    try_scripts(options, folder.path, scripts[:1])
    set_up()
    folder.logs.mkdir(exist_ok=True)

    results: list[SubmitResult] = []
    for batch, text in zip(batches, scripts, strict=True):
        for trial in batch:  # a successor needs a script of its own, where the site forbids requeueing
            files.write_atomic(trial.run.script_file, render_run(trial.run, trial.manifest.config, ranks, options))
            write_scoring_script(trial.run, options)
            trial.run.logs.mkdir(exist_ok=True)
        files.write_atomic(folder.script_file, text)
        dependency = []
        if results and max_parallel:
            dependency.append(f"--dependency=afterany:{results[-1].job_ids[0]}")
        array_id = slurm.submit(folder.script_file, *dependency)
        results.append(SubmitResult([text], [array_id]))
        for index, trial in enumerate(batch):
            job_id = f"{array_id}_{index}"
            trial.run.record_submission(job_id, ranks)
            link = trial.run.slurm_log(job_id)
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.relpath(folder.slurm_log(job_id), trial.run.logs))
    return results


def _render_array(
    folder: SweepFolder, trials: list[ValidatedRun], ranks: int, max_parallel: int | None, options: SubmitOptions
) -> str:
    array = script.SbatchArray(len(trials), max_parallel, [trial.run.path for trial in trials])
    configs = [trial.manifest.config for trial in trials]
    log = folder.slurm_log("%A_%a")
    return render_training(script.TASK_FOLDER, configs, ranks, options, name=folder.path.name, log=log, array=array)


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
