"""A fit on this machine: one shard in this process, or a process for each shard and then the merge."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rankwise import children, device, lock
from rankwise.console import Progress, log, roughly
from rankwise.doctor.lensfit import diagnose_error
from rankwise.errors import JobFailed, UserError
from rankwise.lens import planning, results, shard
from rankwise.lens.folder import Folder, Plan
from rankwise.lens.outcomes import Fitted
from rankwise.lens.queueing import refuse_if_queued
from rankwise.lens.request import Options
from rankwise.lens.source import Source, check_device
from rankwise.lens.worker import PROGRESS, WORKER
from rankwise.train.hardware import cpu_threads


def fit(model: str, data: Sequence[Path], folder: Folder, options: Options) -> Fitted:
    ranks = _count_ranks(options)
    corpus = planning.open_corpus(data, options)
    with lock.claim(folder.path):
        refuse_if_queued(folder)
        planning.take_over(folder)
        source = Source(model, options.tokenizer)
        plan = planning.make_plan(source, corpus, folder, options, ranks, options.device)
        endings: dict[int, str] = {}
        while plan.shards:
            endings = _run(folder, plan, source)
            if not folder.enough.exists():
                break
            plan = planning.after_enough(folder, plan)
        return results.finish(folder, plan, endings)


def _run(folder: Folder, plan: Plan, source: Source) -> dict[int, str]:
    endings = {}
    planning.set_up(folder, plan, sharded=len(plan.shards) > 1)
    with shard.stop_signals() as signals, _progress(plan) as progress, suppress(shard.Stop):

        def show(done: float) -> None:
            if not signals and folder.stop_file.exists():
                signals.append(signal.SIGTERM)
            progress(done)

        if len(plan.shards) > 1:
            endings = _run_processes(folder, len(plan.shards), show, signals)
        else:
            _run_here(folder, plan, source, show, signals)
    if signals:
        folder.note_end("stopped")
        name = "`rankwise stop`" if folder.stop_file.exists() else signal.Signals(signals[0]).name
        raise JobFailed(f"Stopped by {name}. The finished prompts are saved, and the same command goes on.")
    return endings


def _count_ranks(options: Options) -> int:
    kind, index = check_device(options.device)
    if index is not None and (options.ranks or 1) > 1:
        raise UserError(f"--device {options.device} is one GPU, and --ranks is {options.ranks}. Give --device cuda.")
    if kind == "cpu" or index is not None:
        return options.ranks or 1
    if (options.ranks or 0) > (gpus := device.count_gpus()):
        raise UserError(
            f"--ranks {options.ranks} needs as many GPUs, and {gpus} are visible. Lower it, or give --site."
        )
    return options.ranks or gpus


@contextmanager
def _progress(plan: Plan) -> Iterator[Callable[[float], None]]:
    total, started = sum(map(len, plan.shards)), time.monotonic()
    with Progress(100 * total) as progress:

        def show(done: float) -> None:
            left = f", about {roughly((time.monotonic() - started) * (total / done - 1))} left" if done else ""
            progress.update(int(100 * done), f"{done:,.1f} of {total:,} prompts{left}")

        yield show


def _run_here(folder: Folder, plan: Plan, source: Source, show: Callable[[float], None], signals: list[int]) -> None:
    def report(done: float) -> None:
        if signals:
            raise shard.Stop
        show(done)

    own = folder.shard(0) if folder.shard_checkpoints() else folder
    own.path.mkdir(exist_ok=True)
    try:
        shard.work(plan, source, 0, folder, own, report, sharers=1)
    except shard.Stop:
        raise
    except Exception as error:
        folder.note_end("failed", diagnose_error(error))
        raise


def _run_processes(folder: Folder, count: int, show: Callable[[float], None], signals: list[int]) -> dict[int, str]:
    """A shard that fails does not stop the others. Returns how those ended that were killed."""
    done, said = [0.0] * count, set()

    def listen(number: int, process: subprocess.Popen[bytes]) -> None:
        for raw in process.stdout or ():
            if raw.startswith(PROGRESS.encode()):
                done[number] = float(raw.split()[1])
                continue
            with suppress(OSError), folder.log(f"shard-{number}").open("ab") as file:
                file.write(raw)
            if (line := raw.decode(errors="replace").rstrip()) not in said:
                said.add(line)
                log.info(f"shard {number}: {line}")

    with ExitStack() as stack:
        processes = [stack.enter_context(_started(folder, number, count)) for number in range(count)]
        listeners = [threading.Thread(target=listen, args=pair, daemon=True) for pair in enumerate(processes)]
        for listener in listeners:
            listener.start()
        while alive := [listener for listener in listeners if listener.is_alive()]:
            for process in processes if signals else ():
                process.terminate()
            alive[0].join(0.25)
            show(sum(done))
        statuses = [process.wait() for process in processes]
    return {number: children.death("It", status) for number, status in enumerate(statuses) if status < 0}


@contextmanager
def _started(folder: Folder, number: int, count: int) -> Iterator[subprocess.Popen[bytes]]:
    words = children.python(WORKER, "here", folder.path.absolute(), number)
    env = {"OMP_NUM_THREADS": str(cpu_threads(count)), **os.environ}
    with children.start(words, env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            yield process
        finally:
            process.kill()
