"""A fit on Slurm: an array with a task for each shard, and a merge that runs when they have all ended."""

from collections.abc import Sequence
from pathlib import Path

from rankwise import children, lock
from rankwise.cluster import arrays, commands, script
from rankwise.cluster.site import Site
from rankwise.cluster.submit import try_out
from rankwise.errors import UserError
from rankwise.lens import planning, results
from rankwise.lens.folder import Folder, Plan
from rankwise.lens.outcomes import Fitted, Queued
from rankwise.lens.request import Options
from rankwise.lens.source import Source
from rankwise.lens.worker import WORKER

WARNING_SECONDS = 180  # before the time limit, for the block in hand and a save
MERGE_SECONDS = 3600


def submit(
    model: str, data: Sequence[Path], folder: Folder, options: Options, site: Site, seconds: int | None, dry_run: bool
) -> Queued:
    if ":" in (options.device or ""):
        raise UserError(f"--device {options.device} names a GPU, and Slurm picks each shard's. Leave --device out.")
    script.time_limit(site, seconds)
    corpus = planning.open_corpus(data, options)

    def plan_fit() -> Plan:
        device = options.device or ("cuda" if site.gpus_per_node else "cpu")
        return planning.make_plan(Source(model, options.tokenizer), corpus, folder, options, options.ranks or 1, device)

    if dry_run:
        return Queued(scripts=_render(folder, plan_fit(), site, seconds), job_ids=[])
    with lock.claim(folder.path):
        refuse_if_queued(folder)
        planning.take_over(folder)
        plan = plan_fit()
        if not (scripts := _render(folder, plan, site, seconds)):
            folder.write_plan(plan)
            results.finish(folder, plan, {})
            return Queued(scripts=[], job_ids=[])
        try_out(site, seconds, folder.path, scripts)
        planning.set_up(folder, plan, sharded=True)
        shards, merge = folder.path / "fit-shards.sbatch", folder.path / "fit-merge.sbatch"
        job_ids = arrays.submit(shards, merge, scripts, folder.jobs_file)
    return Queued(scripts=scripts, job_ids=job_ids)


def wait(folder: Folder) -> Fitted:
    if not folder.plan_file.exists():
        raise UserError(f"No fit was queued in {folder.path}. Check the path.")
    arrays.wait(folder.jobs_file)
    with lock.claim(folder.path):
        return results.finish(folder, folder.plan(), {})


def refuse_if_queued(folder: Folder) -> None:
    arrays.refuse_if_queued(folder.jobs_file, f"A fit in {folder.path}")


def _render(folder: Folder, plan: Plan, site: Site, seconds: int | None) -> list[str]:
    if not plan.shards:
        return []
    folder = Folder(folder.path.absolute())
    name, path, here = folder.path.name, str(folder.path), Path.cwd()
    shards = script.Request(
        name,
        1,
        folder.log("shard-%a"),
        here,
        children.python(WORKER, "array", path),
        seconds=seconds,
        warning=WARNING_SECONDS,
        array=script.Array(len(plan.shards)),
    )
    merge = script.Request(
        f"{name}-merge",
        1,
        folder.log("merge"),
        here,
        children.python(WORKER, "merge", path),
        seconds=min(script.time_limit(site, seconds) or MERGE_SECONDS, MERGE_SECONDS),
        cpu_only=bool(site.cpu_partition),  # many GPU partitions refuse a job without a GPU
    )
    scripts = [script.render(site, shards), script.render(site, merge)]
    commands.refuse_secrets("".join(scripts))
    return scripts
