"""Queueing many training runs as one job array. Each task is a run's ordinary job, and recovers as any other."""

import os
from collections.abc import Callable
from dataclasses import replace

from rankwise import files, slurm
from rankwise.cluster.submit import Order, Sent, training_script, try_out, write_scoring_script
from rankwise.rundir import RunDir

USUAL_ARRAY_SIZE = 1001


def submit_array(order: Order, runs: list[RunDir], most_parallel: int | None, set_up: Callable[[], None]) -> list[Sent]:
    """`order.run` is the folder that holds the runs. More than the site allows in an array take several, in turn."""
    folder, ranks = order.run, order.ranks or 1
    size = USUAL_ARRAY_SIZE if order.dry_run else _largest_array()
    batches = [runs[first : first + size] for first in range(0, len(runs), size)]
    scripts = [training_script(order, ranks, batch, most_parallel) for batch in batches]
    if order.dry_run:
        return [Sent(text, None) for text in scripts]
    try_out(order.site, order.seconds, folder.path, scripts[:1])
    set_up()
    folder.logs.mkdir(exist_ok=True)
    sent: list[Sent] = []
    for batch, text in zip(batches, scripts, strict=True):
        for run in batch:  # for a successor, where the site forbids requeueing
            files.write_atomic(run.script_file, training_script(replace(order, run=run), ranks))
            write_scoring_script(replace(order, run=run))
            run.logs.mkdir(exist_ok=True)
        files.write_atomic(folder.script_file, text)
        after = [f"--dependency=afterany:{sent[-1].job_id}"] if sent and most_parallel else []
        sent.append(Sent(text, array := slurm.submit(folder.script_file, *after)))
        for index, run in enumerate(batch):
            job_id = f"{array}_{index}"
            run.note_submission(job_id, ranks)
            run.slurm_log(job_id).unlink(missing_ok=True)
            run.slurm_log(job_id).symlink_to(os.path.relpath(folder.slurm_log(job_id), run.logs))
    return sent


def _largest_array() -> int:
    settings = slurm.settings()
    limits = [settings.get("MaxArraySize", "")]
    limits += [
        part.partition("=")[2]
        for part in settings.get("SchedulerParameters", "").split(",")
        if "max_array_tasks" in part
    ]
    return max(1, min((int(limit) for limit in limits if limit.isdecimal()), default=USUAL_ARRAY_SIZE))
