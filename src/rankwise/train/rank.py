"""The process of one rank. Either `launch.py` starts it, with this as its main module, or torchrun does.

This module imports torch only inside functions, so that the signal handlers are set before that slow import.
"""

import faulthandler
import gc
import importlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from rankwise.core import redact
from rankwise.core.console import format_traceback, log, show_notices
from rankwise.core.exit_status import REFUSED
from rankwise.core.processes import STOP_SIGNALS, has_slurm_driver
from rankwise.doctor.foreseen import diagnose_file_error, diagnose_own_error
from rankwise.errors import JobFailed, UserError, fault, ignore
from rankwise.jobs.supervisor import StopSignals
from rankwise.slurm import caches
from rankwise.train import network
from rankwise.train.checksums import ChecksumRequest
from rankwise.train.job import Outcome, RankArgs, RankFailure, TrainPlan, TrainRequest, node_fault
from rankwise.train.prepare import prepare
from rankwise.train.supervise import record_end

if TYPE_CHECKING:
    from rankwise.train.distributed import Communicator

TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


# A rank that our own launcher has started.


def _main(launcher: Connection) -> None:
    """Get the arguments from the launcher, train, and send back the result."""
    signals = _catch_stop_signals()
    faulthandler.enable(sys.stdout)  # which is this rank's log
    arguments = launcher.recv()
    may_exit = threading.Event()
    threading.Thread(target=_listen, args=(launcher, may_exit), daemon=True).start()
    show_notices()

    result: Outcome | RankFailure
    try:
        result = _join_and_train(arguments, signals)
    except (UserError, JobFailed) as error:
        result = RankFailure(time.time(), "", diagnose_own_error(error))
    except Exception as error:
        result = RankFailure(time.time(), format_traceback(error), None)
        with ignore(OSError):
            print(result.traceback)
    with ignore(OSError):
        sys.stdout.flush()
    launcher.send(result)
    # The launcher kills this process once it has every rank's result. Exiting sooner would break the other ranks'
    # connections, and tearing down a process group can hang after a failure.
    may_exit.wait()


def _join_and_train(arguments: RankArgs, signals: StopSignals) -> Outcome:
    os.environ.update(caches.cache_variables())
    with importing():
        from rankwise.core import device
        from rankwise.train.distributed import join

    device.tune_allocators()
    check_device(arguments.device)
    world = join(arguments.address, arguments.listener, arguments.stall_after)
    plan = world.broadcast(arguments.plan)
    assert plan is not None
    return _train(plan, world, signals)


def _listen(launcher: Connection, may_exit: threading.Event) -> None:
    """Kill this rank if the launcher dies. The run's lock is gone by then, so the rank must not write any more."""
    with ignore(EOFError, OSError):
        while launcher.recv():  # its only further message allows a normal exit
            may_exit.set()
    os.killpg(0, signal.SIGKILL)  # this rank, and any compiler processes of its own


# A rank that torchrun has started.


def under_torchrun() -> bool:
    """Tell whether torchrun, or a launcher that sets the same variables, started this process."""
    return all(name in os.environ for name in TORCHRUN_VARIABLES)


def train_as_rank(request: TrainRequest) -> Outcome:
    """Train as one of torchrun's ranks. There is no launcher of ours, so rank 0 holds the lock and prepares the job."""
    size = int(os.environ["WORLD_SIZE"])
    node_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if request.ranks not in (None, size):
        raise UserError(f"--ranks is {request.ranks}, but torchrun started {size}. Leave --ranks out.")
    request = replace(request, ranks=size, tasks=size, node_tasks=node_size)

    signals = _catch_stop_signals()
    os.environ.update(caches.cache_variables())
    if node_size < size:
        os.environ.update(network.gloo_settings(os.environ["MASTER_ADDR"]))
    with importing():
        import torch.distributed as dist

        from rankwise.core import device
        from rankwise.train.distributed import join

    device.tune_allocators()
    world = join()
    with ExitStack() as run_lock:
        result = _prepare_on_rank_0(request, world, run_lock)
        if isinstance(result, TrainPlan):
            result = _train_under_torchrun(result, world, signals)
    # An exception skips this on purpose: it could wait for ranks that are stuck, and so hide the cause.
    dist.destroy_process_group()
    if isinstance(result, Outcome):
        return result
    if world.rank == 0:
        raise result
    raise SystemExit(REFUSED)  # rank 0 says why


def _prepare_on_rank_0(
    request: TrainRequest, world: "Communicator", run_lock: ExitStack
) -> TrainPlan | Outcome | Exception:
    """Return on every rank the plan, the outcome of a finished run, or the error with which the job is refused."""
    if world.rank > 0:
        return _wait_for_rank_0(world)
    result: TrainPlan | Outcome | Exception
    try:
        result = run_lock.enter_context(prepare(request, partial(_check_together, world)))
    except (UserError, JobFailed, OSError) as error:
        result = error
    return world.broadcast(result)


def _check_together(world: "Communicator", checksums: dict[str, str]) -> set[str]:
    """Have each rank check its share of a checkpoint's files, and return those that are intact. Rank 0 calls this."""
    request = world.broadcast(ChecksumRequest(checksums))
    intact = set()
    for paths in world.gather(request.check_share(world.rank, world.size)):
        intact.update(paths)
    return intact


def _wait_for_rank_0(world: "Communicator") -> TrainPlan | Outcome | Exception:
    """Check the files that rank 0 asks about, until it sends the result of preparing the job."""
    while True:
        message: Any = world.broadcast(None)
        if not isinstance(message, ChecksumRequest):
            return message
        world.gather(message.check_share(world.rank, world.size))


def _train_under_torchrun(plan: TrainPlan, world: "Communicator", signals: StopSignals) -> Outcome:
    if plan.config.eval.tasks and world.rank == 0:
        log.warning("Under torchrun, eval.tasks is not evaluated during training. Use `rankwise eval` afterwards.")
    check_device(plan.layout.device)
    if world.rank > 0:
        return _train(plan, world, signals)
    return record_end(plan, lambda: _train(plan, world, signals), signals)


# What both kinds of rank do.


def _train(plan: TrainPlan, world: "Communicator", signals: StopSignals) -> Outcome:
    redact.remember([f"{key}={value}" for key, value in plan.config.flat().items()])
    with importing():
        from rankwise.train.loop import train

        if plan.layout.compile or plan.layout.parallel != "ddp":  # FSDP imports it even without torch.compile
            importlib.import_module("torch._dynamo")

    if world.rank == 0:
        log.addHandler(_QuietFileHandler(plan.run.logs / "train.log", encoding="utf-8"))
    else:
        log.setLevel(logging.ERROR)  # rank 0's notices are true of all ranks
    try:
        return train(plan, world, lambda: bool(signals))
    except OSError as error:
        found = diagnose_file_error(error, f"Rank {world.rank}")
        raise fault(found.cause, found.summary, found.fix, rank=world.rank) from error


class _QuietFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a failed write. The writes that matter report a full disk."""


def _catch_stop_signals() -> StopSignals:
    """Collect the stop signals from now on, including any that arrived while the launcher had them blocked."""
    signals = StopSignals()
    for number in STOP_SIGNALS:
        if number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN:
            continue  # the user chose this with nohup
        signal.signal(number, lambda number, _: signals.received.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return signals


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector away from the modules that this block imports.

    They stay for good, and searching them for garbage again and again takes about a fifth of the time to import torch.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()


def check_device(kind: str) -> None:
    """Check that this rank's device can compute, and blame the node if it cannot."""
    from rankwise.core import device

    rank = int(os.environ["RANK"])
    problem = device.problem_with(kind, int(os.environ.get("LOCAL_RANK", 0)))
    if kind == "cuda" and has_slurm_driver():  # Slurm gave the job a GPU for each rank, so none may be missing
        visible = device.count_gpus()
        expected = int(os.environ["LOCAL_WORLD_SIZE"])
        if 0 < visible < expected:
            problem = f"the node shows {visible} of the job's {expected} GPUs"
    if problem:
        raise node_fault(rank, f"cannot use its {kind} device: {problem}")


if __name__ == "__main__":
    _main(Connection(int(sys.argv[1])))
