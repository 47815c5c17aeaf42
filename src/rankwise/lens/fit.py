"""A local fit: one shard in this process, or a process for each shard. Then the shards are merged."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rankwise.core import device
from rankwise.core.console import Progress, format_duration, plural
from rankwise.errors import UserError
from rankwise.jobs import queued
from rankwise.jobs.in_process import run_in_process
from rankwise.jobs.local import run_array
from rankwise.lens import planning, results, shard
from rankwise.lens.folder import FitFolder, FitPlan
from rankwise.lens.options import Options
from rankwise.lens.outcomes import Fitted
from rankwise.lens.source import ModelSource
from rankwise.model.load import check_device
from rankwise.watch.options import WatchOptions, check_options


def fit(model: str, data: Sequence[Path], folder: FitFolder, options: Options) -> Fitted:
    ranks = _count_ranks(options)
    watch = check_options(stall_after=options.stall_after)
    corpus = planning.open_corpus(data, options)
    with queued.claim(folder):
        planning.wait_for_earlier_shards(folder)
        source = ModelSource(model, options.tokenizer, trust_code=options.trust_code)
        plan = planning.make_plan(source, corpus, folder, options, ranks, options.device)
        while plan.shards:
            _run_shards(folder, plan, source, watch)
            if not folder.enough.exists():
                break
            plan = planning.replan_after_goal_met(folder, plan)
        return results.finish(folder, plan)


def _run_shards(folder: FitFolder, plan: FitPlan, source: ModelSource, watch: WatchOptions) -> None:
    is_sharded = len(plan.shards) > 1
    planning.set_up(folder, plan, sharded=is_sharded)
    with _progress(plan) as show:
        if is_sharded:
            run_array(folder, watch, show)
            return
        own = folder.shard(0) if folder.shard_checkpoints() else folder
        own.path.mkdir(exist_ok=True)
        with run_in_process(folder, watch.stall_after, show) as task:
            shard.work(task, plan, source, folder, own, sharers=1)


def _count_ranks(options: Options) -> int:
    kind, index = check_device(options.device)
    ranks = options.ranks or 1
    if index is not None and ranks > 1:
        raise UserError(f"--device {options.device} is one GPU, and --ranks is {ranks}. Give --device cuda.")
    if kind == "cpu" or index is not None:
        return ranks
    gpus = device.count_gpus()
    if options.ranks is None:
        return gpus
    if ranks > gpus:
        raise UserError(f"--ranks {ranks} needs as many GPUs, and {gpus} are visible. Lower it, or give --site.")
    return ranks


@contextmanager
def _progress(plan: FitPlan) -> Iterator[Callable[[float], None]]:
    """Yield a function that shows how many prompts are done. It takes the number that this start has done."""
    planned = sum(map(len, plan.shards))
    done_earlier = plan.prompts - planned
    started = time.monotonic()
    with Progress(100 * plan.prompts, 100 * done_earlier) as progress:

        def show(done: float) -> None:
            all_done = done_earlier + done
            text = f"{int(all_done):,} of {plural(plan.prompts, 'prompt')} done ({int(100 * all_done / plan.prompts)}%)"
            if done:
                seconds_left = (time.monotonic() - started) * (planned / done - 1)
                text += f", about {format_duration(seconds_left)} left"
            progress.update(int(100 * all_done), text)

        yield show
