"""Fitting a job array into the site's `max_jobs`. Slurm counts each task of an array as a job, also while it waits."""

from rankwise import slurm
from rankwise.jobs.scripts import SubmitOptions

SCORING_JOBS = 2  # of one run: one that runs, and one that waits


def free_places(options: SubmitOptions) -> int | None:
    """Return how many more jobs the user may queue, or None if the site has no limit.

    This is at least 1. A site may count each partition apart, so only sbatch can tell that the queue is full.
    """
    limit = options.site.max_jobs
    if limit is None or options.dry_run:
        return limit
    return max(1, limit - len(slurm.queue()))


def fit_sweep(trials: int, options: SubmitOptions, *, is_scored: bool) -> int:
    """Return how many jobs a sweep with so many trials can have."""
    places = free_places(options)
    if places is None:
        return trials
    places_of_job = _places_of_job(options)
    if is_scored:
        places_of_job += SCORING_JOBS
    return max(1, min(trials, places // places_of_job))


def fit_array(tasks: int, options: SubmitOptions) -> tuple[int, bool]:
    """Return how many of these tasks an array can have, and whether its merge must run in the job of its only task."""
    places = free_places(options)
    if places is None:
        return tasks, False
    beside_merge = (places - 1) // _places_of_job(options)
    if beside_merge == 0:
        return 1, True
    return min(tasks, beside_merge), False


def _places_of_job(options: SubmitOptions) -> int:
    if options.site.requeue:
        return 1
    return 2  # a job submits its successor while it still runs
