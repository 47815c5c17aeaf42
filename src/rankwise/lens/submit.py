"""A fit on Slurm: an array with a task for each shard, and a merge that runs when they have all ended."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rankwise.core import lock
from rankwise.core.console import log, plural
from rankwise.errors import UserError
from rankwise.jobs.job_limit import fit_array
from rankwise.jobs.scripts import SubmitOptions, render_task
from rankwise.jobs.submit import JobSpec, SubmitResult, submit
from rankwise.jobs.wait import wait_for_array
from rankwise.lens import planning, results
from rankwise.lens.folder import FitFolder
from rankwise.lens.options import Options
from rankwise.lens.outcomes import Fitted
from rankwise.lens.source import ModelSource
from rankwise.slurm import script
from rankwise.store.task import MERGE

MERGE_SECONDS = 3600


def submit_fit(
    model: str, data: Sequence[Path], folder: FitFolder, options: Options, queueing: SubmitOptions
) -> SubmitResult:
    if options.device and ":" in options.device:
        raise UserError(f"--device {options.device} names a GPU, but Slurm chooses the GPUs. Leave --device out.")
    device = options.device or ("cuda" if queueing.site.gpus_per_node else "cpu")
    corpus = planning.open_corpus(data, options)

    def check() -> JobSpec:
        if not queueing.dry_run:
            planning.wait_for_earlier_shards(folder)
        source = ModelSource(model, options.tokenizer, trust_code=options.trust_code)
        ranks, merge_in_task = fit_array(options.ranks or 1, queueing)
        if ranks < (options.ranks or 1):
            log.info(f"With max_jobs={queueing.site.max_jobs}, the fit has {plural(ranks, 'shard')}.")
        plan = planning.make_plan(source, corpus, folder, options, ranks, device)
        if plan.shards:
            scripts = _render(folder, len(plan.shards), queueing)
            return JobSpec(scripts, lambda: planning.set_up(folder, plan, sharded=True), merge_in_task=merge_in_task)
        if not queueing.dry_run:  # all prompts are done, and at most the lens is missing
            folder.write_plan(plan)
            results.finish(folder, plan)
        return JobSpec([], set_up=None)

    return submit(folder, queueing, check)


def wait(folder: FitFolder) -> Fitted:
    if not folder.plan_file.exists():
        raise UserError(f"No fit was queued in {folder.path}. Check the path.")
    wait_for_array(folder)
    with lock.claim(folder.path):
        return results.finish(folder, folder.plan())


def _render(folder: FitFolder, shards: int, queueing: SubmitOptions) -> list[str]:
    site = queueing.site
    merge_on_cpus = site.describes_cpu_jobs  # many GPU partitions refuse a job without a GPU
    merge_seconds = script.short_time_limit(site, queueing.seconds, MERGE_SECONDS, cpu_only=merge_on_cpus)
    return [
        render_task(queueing, folder.task("0"), cpu_only=False, array_size=shards),
        render_task(replace(queueing, seconds=merge_seconds), folder.task(MERGE), cpu_only=merge_on_cpus),
    ]
