"""The life of one rank's process, whether `launch` started it (this is then the main module) or torchrun."""

import errno
import faulthandler
import gc
import importlib
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, TypeVar

from rankwise.core import files
from rankwise.core.console import log, show_notices
from rankwise.core.processes import DRIVEN, STOP_SIGNALS, host_name
from rankwise.errors import JobFailed, UserError, fault, ignore
from rankwise.jobs.supervisor import StopSignals
from rankwise.slurm import caches
from rankwise.train import network
from rankwise.train.checking import Check
from rankwise.train.job import Outcome, RankArgs, RankFailure, TrainPlan
from rankwise.train.prepare import TrainRequest, prepare
from rankwise.train.supervise import record_end, verdict_of
from rankwise.verdict import CauseId, Verdict

if TYPE_CHECKING:
    from rankwise.train.distributed import Communicator

T = TypeVar("T")
CAUSES_BY_ERRNO: dict[int | None, CauseId] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), CauseId.DISK_FULL),
    **dict.fromkeys((errno.ESTALE, errno.EBUSY, errno.EIO), CauseId.FILE_SYSTEM_ERROR),
}


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def train_as_rank(request: TrainRequest) -> Outcome:
    """Under torchrun there is no launcher of ours, so rank 0 holds the lock, prepares the job and hands it out."""
    size = int(os.environ["WORLD_SIZE"])
    if request.ranks not in (None, size):
        raise UserError(f"--ranks {request.ranks}, but torchrun started {size}. Leave --ranks out.")
    signals = _catch_stop_signals()
    here = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    os.environ.update(caches.on_this_node())
    if here < size:
        os.environ.update(network.gloo_settings(os.environ["MASTER_ADDR"]))
    with _importing():
        import torch.distributed as dist

        from rankwise.core import device
        from rankwise.train.distributed import join

    device.tune_allocators()
    world = join()
    with ExitStack() as held:
        answer: TrainPlan | Outcome | Verdict | Exception | None = None
        if world.rank == 0:
            request = replace(request, ranks=size, tasks=size, node_tasks=here)
            try:
                answer = held.enter_context(prepare(request, partial(_check_together, world)))
            except (UserError, JobFailed, OSError) as error:
                answer = error
        answer = _hear_from_rank_0(world, answer)
        if isinstance(answer, TrainPlan):
            if answer.config.eval.tasks and world.rank == 0:
                log.warning("Under torchrun nothing scores eval.tasks. Use `rankwise eval` afterwards.")
            _prove_device(answer.layout.device)
            work = partial(_train, answer, world, signals)
            answer = record_end(answer, work, StopSignals(signals)) if world.rank == 0 else work()
    dist.destroy_process_group()  # not after a failure: it could wait for ranks that are stuck, and hide the cause
    if isinstance(answer, Outcome):
        return answer
    raise answer if isinstance(answer, Exception) and world.rank == 0 else SystemExit(2)  # rank 0 says why


def _check_together(world: "Communicator", checksums: dict[str, str]) -> set[str]:
    """On rank 0: have each rank check its share of a checkpoint's files. Return those that are whole."""
    check = world.broadcast(Check(checksums))
    answers = world.gather(check.run(world.rank, world.size))
    return {path for whole in answers for path in whole}


def _hear_from_rank_0(world: "Communicator", answer: T) -> T:
    """Return rank 0's answer on every rank. Until it has one, the others check the files that it asks about."""
    while isinstance(told := world.broadcast(answer), Check):
        world.gather(told.run(world.rank, world.size))
    return told


def _catch_stop_signals() -> list[int]:
    received: list[int] = []
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # as nohup asks
            signal.signal(number, lambda number, _: received.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return received


@contextmanager
def _importing() -> Iterator[None]:
    """What is imported stays for good, and searching it for garbage again and again takes a fifth of the time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        if collecting:
            gc.enable()


def _prove_device(kind: str) -> None:
    from rankwise.core import device

    rank = int(os.environ["RANK"])
    problem = device.problem_with(kind, int(os.environ.get("LOCAL_RANK", 0)))
    if kind == "cuda" and DRIVEN in os.environ and 0 < device.count_gpus() < int(os.environ["LOCAL_WORLD_SIZE"]):
        problem = f"the node shows {device.count_gpus()} of the job's {os.environ['LOCAL_WORLD_SIZE']} GPUs"
    if problem:
        summary = f"Rank {rank} on {host_name()} cannot use its {kind} device: {problem}."
        raise fault(CauseId.GPU_HARDWARE, summary, f"Run without {host_name()}, and tell the admins.", rank=rank)


def _train(job: TrainPlan, world: "Communicator", signals: list[int]) -> Outcome:
    with _importing():
        from rankwise.train.loop import train

        if world.size > 1:  # DDP and FSDP import it, even without torch.compile
            importlib.import_module("torch._dynamo")

    if world.rank > 0:
        log.setLevel(logging.ERROR)  # every notice is true of all ranks
    else:
        log.addHandler(_LogFile(job.run.logs / "train.log", encoding="utf-8"))
    try:
        return train(job, world, lambda: bool(signals))
    except OSError as error:
        cause = CAUSES_BY_ERRNO.get(error.errno, CauseId.UNKNOWN)
        summary = f"Rank {world.rank} failed on {files.explain(error)}."
        raise fault(cause, summary, "Check the disk and the quota.", rank=world.rank) from error


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by the writes that matter."""


def _listen(launcher: Connection, may_leave: threading.Event) -> None:
    """The line closes when the launcher is killed. Its lock is gone by then, so we must not write any more."""
    with ignore(EOFError, OSError):
        while launcher.recv():
            may_leave.set()
    os.killpg(0, signal.SIGKILL)  # this rank, and any compiler processes of its own


def _follow(orders: RankArgs, signals: list[int]) -> Outcome:
    os.environ.update(caches.on_this_node())
    with _importing():
        from rankwise.core import device
        from rankwise.train.distributed import join

    device.tune_allocators()
    _prove_device(orders.device)
    world = join(orders.address, orders.listener, orders.stall_after)
    job = world.broadcast(orders.job)
    assert job
    return _train(job, world, signals)


def _main(launcher: Connection) -> None:
    signals = _catch_stop_signals()
    faulthandler.enable(sys.stdout)  # which is this rank's log
    orders, may_leave = launcher.recv(), threading.Event()
    threading.Thread(target=_listen, args=(launcher, may_leave), daemon=True).start()
    show_notices()
    result: Outcome | RankFailure
    try:
        result = _follow(orders, signals)
    except UserError as error:
        result = RankFailure(time.time(), "", verdict_of(error))
    except JobFailed as error:
        result = RankFailure(time.time(), traceback.format_exc(), error.verdict)
    except Exception:
        result = RankFailure(time.time(), traceback.format_exc(), None)
        with ignore(OSError):
            print(result.traceback)
    with ignore(OSError):
        sys.stdout.flush()
    launcher.send(result)
    # The launcher ends us once it has heard from everyone. Leaving sooner would break the others' connections, and
    # tearing down a process group can hang after a failure.
    may_leave.wait()


if __name__ == "__main__":
    _main(Connection(int(sys.argv[1])))
