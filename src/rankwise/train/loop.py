"""The training loop, which every rank runs. `TrainingLoop._run_steps` shows all that happens around a step."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import torch

from rankwise.core import device as devices
from rankwise.core import guard
from rankwise.core.console import log
from rankwise.core.exit_status import note_work_began
from rankwise.data.batches import Batches
from rankwise.data.chat_batches import ChatBatches
from rankwise.data.chat_data import ChatData
from rankwise.errors import fault
from rankwise.store.events import PruneEvent
from rankwise.train.checkpointer import Checkpointer
from rankwise.train.distributed import Communicator
from rankwise.train.garbage import GarbageCollector
from rankwise.train.job import Outcome, TrainPlan
from rankwise.train.metrics import MetricsLog
from rankwise.train.phases import phase
from rankwise.train.startup import build_trainer, check_shared_folder
from rankwise.train.step import Batch, Trainer
from rankwise.train.stopping import StopVote
from rankwise.verdict import CauseId
from rankwise.watch.probe.window import ProfileWindow


def train(plan: TrainPlan, world: Communicator, signalled: Callable[[], bool]) -> Outcome:
    """Train as one of the ranks, to the last step or until they agree to stop.

    `signalled` tells whether this process has received a signal that asks it to stop.
    """
    check_shared_folder(plan, world)
    note_work_began()
    try:
        with guard.hold(plan.run.path):  # under torchrun, no launcher holds it for this rank
            trainer = build_trainer(plan, world)
            return TrainingLoop(plan, trainer, world, signalled).run()
    except torch.OutOfMemoryError as error:
        summary = f"Rank {world.rank} ran out of GPU memory at a micro-batch of {plan.micro_batch} ({error!s:.300})."
        fix = (
            "Lower train.micro_batch, or set train.activation_checkpointing=true or train.parallel=fsdp. "
            "None of these changes the batch."
        )
        raise fault(CauseId.CUDA_OOM, summary, fix, rank=world.rank) from error


@dataclass(frozen=True)
class Due:
    """What the settings ask for after a step."""

    is_last: bool
    log: bool
    evaluate: bool
    compare_trials: bool  # a sweep may prune this trial for its validation loss
    save: bool


@dataclass(frozen=True)
class StepSchedule:
    """When to log, evaluate and save. That depends only on the settings, so all ranks agree without a collective."""

    plan: TrainPlan

    def at(self, step: int) -> Due:
        """Return what is due after a step."""
        config = self.plan.config
        is_last = step == config.steps
        evaluate = self._evaluates_at(step, is_last)
        return Due(
            is_last=is_last,
            log=step == 1 or step % config.log.every == 0 or is_last or evaluate,
            evaluate=evaluate,
            compare_trials=self._is_rung(step),
            save=self._saves_at(step) or is_last,
        )

    def _saves_at(self, step: int) -> bool:
        checkpoint = self.plan.config.checkpoint
        return any(every and step % every == 0 for every in (checkpoint.every, checkpoint.keep_every))

    def _evaluates_at(self, step: int, is_last: bool) -> bool:
        every = self.plan.config.eval.every
        if self.plan.val is None:
            return False
        if is_last:  # a sweep that prunes needs the final loss, even with eval.every=0
            return every > 0 or self.plan.rungs is not None
        if every > 0 and step % every == 0:
            return True
        return self._is_rung(step)

    def _is_rung(self, step: int) -> bool:
        return self.plan.rungs is not None and step in self.plan.rungs.steps


class TrainingLoop:
    """The steps of one attempt. Between two readings of the results, nothing in it waits for the device."""

    def __init__(self, plan: TrainPlan, trainer: Trainer, world: Communicator, signalled: Callable[[], bool]) -> None:
        config = plan.config
        self._plan = plan
        self._trainer = trainer
        self._world = world
        self._signalled = signalled
        sizes = (config.data.seq_len, config.train.batch, plan.layout.micro_batch, plan.shape.vocab)
        self._batches = Batches(*sizes, world.rank, world.size, plan.position)
        checkpoint = config.checkpoint
        self._checkpointer = Checkpointer(plan.run, checkpoint.keep, trainer.model.mesh, world, checkpoint.keep_every)
        peak_flops = sum(world.all_gather(devices.peak_flops(trainer.device, trainer.dtype)))
        self._metrics = MetricsLog(plan, peak_flops, is_writer=world.rank == 0)
        stop_file = plan.run.stop_file if world.rank == 0 else None
        self._stop_vote = StopVote(self._wants_to_stop, stop_file)

    def run(self) -> Outcome:
        """Train, and wait until the last checkpoint is written."""
        with self._stop_vote:
            self._stop_vote.cast()
            if self._stop_vote.result():  # the request came during start-up
                return Outcome("stopped", self._plan.start_step)
            with self._metrics, self._checkpointer:
                step = self._run_steps()
        if step < self._plan.config.steps:
            return Outcome("stopped", step)
        return Outcome("finished", step)

    def _run_steps(self) -> int:
        """Train to the last step, or until the ranks agree to stop. Return the step that was reached."""
        metrics = self._metrics
        schedule = StepSchedule(self._plan)
        with closing(ProfileWindow(self._world.rank)) as profiler, GarbageCollector() as garbage:
            for step, batch in self._prefetch_batches():
                with metrics.untimed():
                    profiler.before(step)
                with phase("step"):
                    metrics.add(step, self._trainer.step(step, batch))
                garbage.after(step)  # while the device is still at work

                due = schedule.at(step)
                if not (due.log or due.save or metrics.is_reading_due):
                    continue  # the host queues the next step without waiting for this one

                # Saving is collective, so all ranks must agree on when to stop.
                self._stop_vote.cast(wants_to_save=self._is_time_to_save())
                metrics.read()  # this waits for the device, and the votes are counted meanwhile
                stopping = self._stop_vote.result()
                saving = due.save or self._stop_vote.is_save_wanted()

                with metrics.untimed():
                    if due.evaluate:
                        val_loss = self._evaluate()
                        metrics.write(val_loss)
                        if due.compare_trials and self._is_pruned(step, val_loss):
                            stopping = True
                    elif due.log or metrics.was_skipped:
                        metrics.write()
                    else:
                        metrics.show()

                    # Weights that give NaN may be finite but ruined. They must not replace the older checkpoints.
                    if stopping or due.is_last or (saving and not metrics.was_skipped):
                        self._save(step)
                if stopping:
                    break
        return step

    def _prefetch_batches(self) -> Iterator[tuple[int, Batch]]:
        """Yield each remaining step with its batch, while a thread reads the next batch."""
        first = self._plan.start_step + 1
        last = self._plan.config.steps
        with ThreadPoolExecutor(1) as reader:
            next_batch = reader.submit(self._read_batch, first)
            for step in range(first, last + 1):
                with phase("data"):
                    batch = next_batch.result()
                if step < last:
                    next_batch = reader.submit(self._read_batch, step + 1)
                yield step, batch

    def _read_batch(self, step: int) -> Batch:
        data = self._plan.train
        seed = self._plan.config.train.seed
        if isinstance(data, ChatData):
            return ChatBatches(self._batches).train(data, seed, step)
        return self._batches.train(data, seed, step)

    def _evaluate(self) -> float:
        """Return the validation loss."""
        data = self._plan.val
        assert data is not None
        max_tokens = self._plan.config.eval.tokens
        with phase("evaluate"):
            if isinstance(data, ChatData):
                return self._trainer.evaluate(ChatBatches(self._batches).validation(data, max_tokens))
            return self._trainer.evaluate(self._batches.validation(data, max_tokens))

    def _is_pruned(self, step: int, val_loss: float) -> bool:
        """Tell whether the sweep ends this trial for its validation loss. Rank 0 decides for all ranks."""
        rungs = self._plan.rungs
        assert rungs is not None
        is_pruned = self._world.rank == 0 and rungs.has_lost(step, val_loss)
        if is_pruned:
            log.info(f"This trial is pruned at step {step}: its validation loss is clearly worse than that of others.")
            self._plan.run.record(PruneEvent(step=step))
        return self._world.broadcast(is_pruned)

    def _save(self, step: int) -> None:
        """Start writing a checkpoint in the background."""
        self._metrics.sync()
        with phase("save"):
            self._checkpointer.save(step, self._trainer.state())

    def _is_time_to_save(self) -> bool:
        """Tell whether checkpoint.minutes have passed. Only rank 0 knows when a save is complete."""
        minutes = self._plan.config.checkpoint.minutes
        return self._world.rank == 0 and minutes is not None and self._checkpointer.minutes_since_save >= minutes

    def _wants_to_stop(self) -> bool:
        return self._signalled() or self._checkpointer.failure is not None
