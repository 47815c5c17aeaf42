"""Tokenizing on Slurm: an array of CPU tasks that share the parts, and a merge, which also does any part left over.

python -m rankwise.cluster.tokenizing OUT WORKERS [TASKS]    is a task of that array or, without TASKS, the merge
"""

import os
import sys
from pathlib import Path

from rankwise import children
from rankwise.cluster import arrays, commands, script
from rankwise.cluster.site import Site
from rankwise.cluster.submit import try_out
from rankwise.console import log
from rankwise.data import tokenize
from rankwise.data.folder import TokenFolder, read_manifest
from rankwise.data.inputs import is_stream
from rankwise.data.parts import run_parts
from rankwise.data.plan import Plan, Work
from rankwise.data.tokenizer import load_tokenizer
from rankwise.errors import JobFailed, UserError
from rankwise.exits import reporting
from rankwise.jobsfile import read_jobs
from rankwise.tokendir import MANIFEST, MERGE_LOG

MAX_TASKS = 32  # more would only wait for the file system
WORKERS = 4  # a task's cores, unless --workers says otherwise
MEMORY_MIB = 4096


def submit(request: tokenize.Request, site: Site, seconds: int | None, dry_run: bool) -> tuple[str, str | None]:
    """The two scripts, and the id of the merge; None for a dry run and for a folder that is finished."""
    if streams := [name for name in request.inputs if is_stream(name)]:
        raise UserError(f"The input {streams[0]} is a stream, which a Slurm job cannot read. Save it as a file first.")
    script.time_limit(site, seconds)
    work, tokenizer = Work(request.out), load_tokenizer(request.tokenizer)
    if dry_run:
        plan = tokenize.make_plan(request, tokenizer)
        finished = tokenize.check_folder(work, plan, tokenizer)
        return "" if finished else "".join(_render(work, plan, site, seconds, request.workers)), None
    known = read_jobs(work.jobs_file)
    refuse_if_queued(work)
    with tokenize.holding(work):
        if read_jobs(work.jobs_file) != known:  # another submission had the lock before us
            refuse_if_queued(work)
        plan = tokenize.make_plan(request, tokenizer)
        if tokenize.check_folder(work, plan, tokenizer):
            return "", None
        scripts = _render(work, plan, site, seconds, request.workers)
        on_cpus = site.model_copy(update={"partition": site.cpu_partition or site.partition})
        try_out(on_cpus, seconds, work.out.absolute(), scripts)
        tokenize.set_up(work, plan, tokenizer)
        (work.out / MERGE_LOG).parent.mkdir(exist_ok=True)
        (work.out / MERGE_LOG).unlink(missing_ok=True)
        job_ids = arrays.submit(work.path / "parts.sbatch", work.path / "merge.sbatch", scripts, work.jobs_file)
    log.info(f"Job {job_ids[0]} tokenizes, and job {job_ids[1]} merges. Their logs go to {work.out / 'logs'}.")
    return "".join(scripts), job_ids[1]


def wait(out: Path) -> TokenFolder:
    arrays.wait(Work(out).jobs_file)
    if (out / MANIFEST).exists():
        return read_manifest(out)
    if not Work(out).path.exists() and not (out / MERGE_LOG).exists():
        raise UserError(f"No tokenizing was queued in {out}. Check the path.")
    lines = (out / MERGE_LOG).read_text(errors="replace").splitlines() if (out / MERGE_LOG).exists() else []
    last = f"The merge ended with: {lines[-1].removeprefix('rankwise: ')}" if lines else "The merge did not run."
    raise JobFailed(f"{out} is not finished. {last}\nThe same command goes on from the last whole shard.")


def refuse_if_queued(work: Work) -> None:
    arrays.refuse_if_queued(work.jobs_file, f"Tokenizing into {work.out}")


def _render(work: Work, plan: Plan, site: Site, seconds: int | None, workers: int | None) -> list[str]:
    out, tasks, workers = work.out.absolute(), min(max(1, len(plan.parts)), MAX_TASKS), workers or WORKERS
    # With a CPU partition the script asks for no memory, and gets that partition's share for its cores.
    memory = site.memory_per_gpu and min(site.memory_per_gpu, MEMORY_MIB)
    site = site.model_copy(update={"cpus_per_gpu": workers, "memory_per_gpu": memory})
    command = children.python("rankwise.cluster.tokenizing", out, workers)

    def render(name: str, log: str, command: list[str], array: script.Array | None = None) -> str:
        request = script.Request(name, 1, out / log, Path.cwd(), command, seconds=seconds, cpu_only=True, array=array)
        commands.refuse_secrets(text := script.render(site, request))
        return text

    return [
        render(out.name, "logs/task-%a.log", [*command, str(tasks)], script.Array(tasks)),
        render(f"{out.name}-merge", MERGE_LOG, command),
    ]


def _main(out: str, workers: str, tasks: str = "") -> None:
    work = Work(Path(out))
    if tasks:
        plan = work.plan()
        mine = range(int(os.environ["SLURM_ARRAY_TASK_ID"]), len(plan.parts), int(tasks))
        run_parts(work, plan, tokenize.saved_engine(work, plan, int(workers)), mine)
        log.info(f"This task's parts are done: {len(mine)} of the {len(plan.parts)}.")
        return
    with tokenize.holding(work):
        if not (work.out / MANIFEST).exists():
            plan = work.plan()
            tokenize.complete(work, plan, tokenize.saved_engine(work, plan, int(workers)))
    log.info(f"{out} is finished.")


if __name__ == "__main__":
    sys.exit(reporting(lambda: _main(*sys.argv[1:])))
