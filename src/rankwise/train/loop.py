"""What every rank does, from a prepared job to its outcome."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

import torch

from rankwise.core import device as devices
from rankwise.core.console import log
from rankwise.core.processes import host_name
from rankwise.data.batches import Batches
from rankwise.errors import UserError, fault, ignore
from rankwise.model import weights
from rankwise.model.hf import hf_name
from rankwise.store.events import PruneEvent, ReadyEvent
from rankwise.train.checkpointer import Checkpointer
from rankwise.train.distributed import Communicator
from rankwise.train.garbage import GarbageCollector
from rankwise.train.job import Outcome, TrainPlan
from rankwise.train.metrics import MetricsLog
from rankwise.train.phases import phase
from rankwise.train.step import Trainer
from rankwise.train.stopping import StopVote
from rankwise.verdict import CauseId
from rankwise.watch.probe.window import Window

T = TypeVar("T")
FOLDER_PATIENCE_SECONDS = 10


def train(job: TrainPlan, world: Communicator, signalled: Callable[[], bool]) -> Outcome:
    _check_shared_folder(job, world)
    try:
        return _Loop(job, _build_trainer(job, world), world, signalled).run()
    except torch.OutOfMemoryError as error:
        summary = f"Rank {world.rank} ran out of GPU memory at a micro-batch of {job.pass_size} ({error!s:.300})."
        fix = "Lower train.micro_batch, or set train.activation_checkpointing=true or train.parallel=fsdp."
        raise fault(CauseId.CUDA_OOM, summary, f"{fix} None changes the batch.", rank=world.rank) from error


@dataclass(frozen=True)
class _Due:
    """What the settings ask for after a step. It is the same on all ranks."""

    last: bool
    evaluate: bool
    log: bool
    save: bool

    @classmethod
    def after(cls, step: int, job: TrainPlan) -> Self:
        config = job.config
        last = step == config.steps
        periodic = config.eval.every > 0 and (last or step % config.eval.every == 0)
        for_sweep = job.rungs is not None and (last or step in job.rungs.steps)
        evaluate = job.val is not None and (periodic or for_sweep)
        return cls(
            last=last,
            evaluate=evaluate,
            log=evaluate or last or step == 1 or step % config.log.every == 0,
            save=last or step % config.checkpoint.every == 0,
        )


class _Loop:
    """The steps of one attempt. Between two readings of the results, nothing here waits for the device."""

    def __init__(self, job: TrainPlan, trainer: Trainer, world: Communicator, signalled: Callable[[], bool]) -> None:
        config = job.config
        self._job, self._trainer, self._world = job, trainer, world
        self._start = job.resume.step if job.resume else 0
        self._data = Batches(
            config.data.seq_len, config.train.batch, job.layout.micro_batch, job.shape.vocab, world.rank, world.size
        )
        self._saver = Checkpointer(job.run, config.checkpoint.keep, trainer.model.grid, world)
        peak_flops = world.broadcast(sum(world.gather(devices.peak_flops(trainer.device, trainer.dtype))))
        self._record = MetricsLog(job, self._start, peak_flops, writes=world.rank == 0)
        stop_file = job.run.stop_file if world.rank == 0 else None
        self._vote = StopVote(lambda: signalled() or self._saver.failure is not None, stop_file)

    def run(self) -> Outcome:
        with self._vote:
            any_rank_wants_to_stop = self._vote.cast()
            if any_rank_wants_to_stop():
                return Outcome("stopped", self._start)
            with self._record, self._saver:
                step = self._run_steps()
        return Outcome("finished" if step == self._job.config.steps else "stopped", step)

    def _run_steps(self) -> int:
        """Train to the last step, or until the ranks agree to stop. Return the step that was reached."""
        config, record = self._job.config, self._record
        read_batch = partial(self._data.train, self._job.train, config.train.seed)
        with closing(Window(self._world.rank)) as window, GarbageCollector() as garbage:
            for step, batch in _prefetched(read_batch, self._start + 1, config.steps):
                with record.untimed():
                    window.before(step)
                with phase("step"):
                    record.add(step, self._trainer.step(step, batch))
                garbage.after(step)  # while the device is still at work
                due = _Due.after(step, self._job)
                if not (due.log or due.save or record.is_reading_due):
                    continue
                any_rank_wants_to_stop = self._vote.cast()
                record.read()
                stopping = any_rank_wants_to_stop()
                with record.untimed():
                    pruned = self._report(step, due)
                    self._save(step, due, stopping=stopping or pruned)
                if stopping or pruned:
                    break
        return step

    def _report(self, step: int, due: _Due) -> bool:
        """Evaluate and log, as far as that is due. Return whether a sweep prunes this trial for its loss."""
        job, world, record = self._job, self._world, self._record
        if job.val and due.evaluate:
            with phase("evaluate"):
                loss = self._trainer.evaluate(self._data.validation(job.val, job.config.eval.tokens))
            record.write(loss)
            if job.rungs and step in job.rungs.steps:
                return world.broadcast(world.rank == 0 and _is_pruned(job, step, loss))
        elif due.log or record.skipped_in_a_row:
            record.write()
        else:
            record.show()
        return False

    def _save(self, step: int, due: _Due, *, stopping: bool) -> None:
        # Weights that give NaN may be finite but ruined: they must not push out the older checkpoints.
        periodic = due.save and not self._record.skipped_in_a_row
        if periodic or due.last or stopping:
            self._record.sync()
            with phase("save"):
                self._saver.save(step, self._trainer.state())


def _is_pruned(job: TrainPlan, step: int, loss: float) -> bool:
    if pruned := bool(job.rungs and job.rungs.has_lost(step, loss)):
        log.info(f"Pruned at step {step}: the validation loss is clearly behind that of other trials.")
        job.run.record(PruneEvent(step=step))
    return pruned


def _check_shared_folder(job: TrainPlan, world: Communicator) -> None:
    def sees_the_run() -> bool:
        for _ in range(FOLDER_PATIENCE_SECONDS):  # a network file system may take a moment to show a new file
            with ignore(UserError, OSError):
                if job.run.manifest().id == job.run_id:
                    return True
            time.sleep(1)
        return False

    blind = world.broadcast(world.gather(None if sees_the_run() else host_name()))
    if hosts := sorted({host for host in blind if host}):
        raise UserError(
            f"{job.run.path} is not visible on {', '.join(hosts)}, so checkpoints would be incomplete. "
            "Give an --out on a file system that all nodes share."
        )


def _prove_collective(world: Communicator, device: torch.device) -> None:
    """The first over the GPUs' own links, so that a bad one shows before minutes of loading and compiling."""
    ones = torch.ones(1024, device=device)
    torch.distributed.all_reduce(ones)
    if not bool((ones == world.size).all()):
        summary = f"Rank {world.rank} on {host_name()} got a wrong sum from its first all-reduce."
        raise fault(CauseId.GPU_HARDWARE, summary, f"Run without {host_name()}, and tell the admins.", rank=world.rank)


def _build_trainer(job: TrainPlan, world: Communicator) -> Trainer:
    device = devices.claim(job.layout.device, world.local_rank)
    _prove_collective(world, device)
    if job.layout.compile:
        log.info("Compiling, which takes a minute or so. train.compile=false skips it.")
    trainer = Trainer(job.config, job.shape, job.layout, device)
    if job.resume:
        weights.load(trainer.state(), job.resume.tensors)
    elif job.pretrained:
        weights.load(trainer.weights(), job.pretrained, hf_name)
    else:
        weights.initialise(trainer.weights(), job.config.train.seed)
    trainer.warm_up()
    if hosts := world.gather(host_name()):
        dtype = str(trainer.dtype).removeprefix("torch.")
        hosts = list(dict.fromkeys(hosts))
        job.run.record(ReadyEvent(hosts=hosts, device=devices.name(device), dtype=dtype, compiled=trainer.compiled))
    return trainer


def _prefetched(read: Callable[[int], T], first: int, last: int) -> Iterator[tuple[int, T]]:
    """Each step with its batch, while a thread reads the next."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(read, first)
        for step in range(first, last + 1):
            with phase("data"):
                batch = coming.result()
            if step < last:
                coming = reader.submit(read, step + 1)
            yield step, batch
