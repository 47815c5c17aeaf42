"""The trial itself: build the run's model, take a small step with it, and count what a full step would need."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from rankwise.config import Config
from rankwise.core import device as devices
from rankwise.model.assemble import add_user_loss, wrap
from rankwise.model.measured import MeasuredModel
from rankwise.model.shape import resolve_shape
from rankwise.model.trainable import TrainableModel
from rankwise.model.user_loss import ModelWithUserLoss
from rankwise.train.trial import calling, causality, counting, lengths, outputs, places
from rankwise.train.trial.building import Subject, build_subject
from rankwise.train.trial.calling import explaining
from rankwise.train.trial.observer import Observer
from rankwise.train.trial.optimizer import try_optimizer
from rankwise.train.trial.places import Mistake
from rankwise.train.trial.stepping import ROWS, Passes, report_unused
from rankwise.train.trial.untrained import UntrainedTargets
from rankwise.train.trial.without_gpu import CpuInPlaceOfGpu, asks_for_gpu

CPU = torch.device("cpu")


def measure(config: Config) -> MeasuredModel:
    """Try out settings in which model.vocab is filled in. Raise UserError for a mistake in the user's code."""
    config = config.with_train(seed=1)  # so that all the seeds of a sweep can share the result
    with _as_only_rank(), _without_logs_of_fake_tensors():
        try:
            return _TrialRun(config, CPU).run()
        except Mistake as mistake:
            if not asks_for_gpu(mistake.__cause__):
                raise
            assert mistake.__cause__ is not None
            place = places.of_error(mistake.__cause__)
        return replace(_measure_gpu_code(config), needs_gpu=str(place or "The model"))


def _measure_gpu_code(config: Config) -> MeasuredModel:
    """Try code that asks for a GPU on the CPU all the same, or else on a GPU. Without one, say what is not checked."""
    trial = _TrialRun(config, CPU)
    try:
        with CpuInPlaceOfGpu():
            return trial.run()
    except Mistake as mistake:
        error = mistake.__cause__
        if error is None or not asks_for_gpu(error):
            raise
    if devices.count_gpus():
        return _TrialRun(config, torch.device("cuda")).run()
    problem = f"This needs a GPU, and this machine has none ({calling.summarise(error).rstrip('.')})."
    fix = "So rankwise could not check the logits, the loss or the memory. The job checks the code when it starts."
    warning = places.describe(places.of_error(error), problem, fix)
    return replace(trial.facts, has_run=False, warnings=(warning,), why_memory_is_unknown="its code needs a GPU")


class _TrialRun:
    """The steps of one trial. `facts` holds what is known so far."""

    def __init__(self, config: Config, device: torch.device) -> None:
        assert config.model.vocab is not None
        self._config = config
        self._device = device
        context = max(config.model.context or 0, config.data.seq_len)
        self.facts = MeasuredModel(arch="The model", vocab=config.model.vocab, context=context)

    def run(self) -> MeasuredModel:
        config = self._config
        loss, optimizer = self._load_code()
        subject = build_subject(config, self._device)
        observer = Observer(subject.module)
        self._describe(subject, observer)
        if optimizer:
            self._try_optimizer(subject, optimizer)
        if config.model.is_builtin and not loss:  # only the optimizer is the user's
            flops = resolve_shape(config.model, config.data.seq_len).flops_per_token(config.data.seq_len)
            return replace(self.facts, flops=flops, has_run=True)

        with subject.saving_time():
            logits_width = self._try_model(subject, observer)
            routes_tokens = observer.chooses
            passes = self._try_step(subject, observer, loss)
            if loss:
                self._try_untrained_targets(subject, loss, routes_tokens=routes_tokens)
            self._try_causality(subject, routes_tokens=routes_tokens)
        used_at_full_length = self._count_memory(subject, logits_width)
        unused = [name for name in passes.list_unused() if name not in used_at_full_length]
        is_certain = subject.length == config.data.seq_len or bool(used_at_full_length)
        self._warn(report_unused(subject, unused, is_certain=is_certain))
        return replace(self.facts, has_run=True)

    def _load_code(self) -> tuple[Any, Any]:
        """Import all the user's code and check its signatures. Return the loss and the optimizer, or None for each."""
        config = self._config
        loss = None
        optimizer = None
        if config.model.code:
            factory = calling.load("model.code", config.model.code)
            calling.check_signature(factory, [], ["vocab", "seq_len"], config.model.args, "model.args")
        if config.train.loss:
            loss = calling.load("train.loss", config.train.loss)
            calling.check_signature(loss, ["model", "inputs", "targets"], [], {})
        if config.optim.code:
            optimizer = calling.load("optim.code", config.optim.code)
            calling.check_signature(optimizer, ["parameters"], ["lr"], config.optim.args, "optim.args")
        return loss, optimizer

    def _describe(self, subject: Subject, observer: Observer) -> None:
        """Note all that is known without running the model."""
        model = self._config.model
        arch = model.arch if model.is_builtin else type(subject.module).__name__
        self.facts = replace(self.facts, arch=arch, builds_empty=subject.builds_empty, separates_chats=model.is_builtin)
        self._note_blocks(subject, observer)
        self.facts = replace(self.facts, flops=4 * self.facts.parameters + 2 * self.facts.trained_parameters)
        limit = lengths.stated_positions(subject)
        if limit and not model.context:
            self.facts = replace(self.facts, context=max(limit, self._config.data.seq_len))

    def _note_blocks(self, subject: Subject, observer: Observer) -> None:
        blocks, reason = observer.sort_blocks()
        self.facts = replace(self.facts, blocks=blocks, why_not_sharded=reason)
        self.facts = counting.count_parameters(self.facts, self._assemble(subject))

    def _assemble(self, subject: Subject) -> TrainableModel:
        """Wrap the model as the trainer does. The chunked loss would need a gradient for a stand-in head."""
        model = subject.module
        if not self._config.model.is_builtin:
            model = wrap(self._config, replace(self.facts, has_plain_head=False), model)
        return add_user_loss(self._config, self.facts, model)

    def _try_optimizer(self, subject: Subject, factory: Any) -> None:
        targets = counting.list_devices(self._config)
        measured, is_exact = try_optimizer(self._config, factory, self._assemble(subject), self._device, targets)
        self.facts = replace(self.facts, optimizer=measured)
        if not is_exact:
            self._warn([f"The memory of {self._config.optim.label} is a guess, from a few steps on smaller weights."])

    def _try_model(self, subject: Subject, observer: Observer) -> int:
        """Check the logits in training and in evaluation. Return their width."""
        if self._config.model.code:
            calling.check_signature(subject.module.forward, ["ids"], [], {})
        subject.length = lengths.choose_length(subject, self.facts.parameters)
        self._warn(lengths.warn_of_extrapolation(subject))
        ids = subject.draw_ids(ROWS, subject.length, seed=0)
        with explaining("ran the model in evaluation mode"), torch.no_grad():
            subject.module.eval()
            with observer.watching():
                logits = outputs.compute_logits(subject, ids)
            subject.module.train()
            if subject.shared is None and not logits.logsumexp(dim=2).isfinite().all():
                fix = "Look for a weight that is not initialised, a division by 0, or a row that a mask hides fully."
                raise Mistake(outputs.locate_nan(subject, ids), "The logits of the new model are not finite.", fix)
            if self._config.model.hf_config:
                self.facts = replace(self.facts, has_plain_head=outputs.has_plain_head(subject, ids))

        # This count stands if fake tensors fail. The backward pass costs as much, or twice if weights are trained.
        passes = 2 + self.facts.trained_parameters / self.facts.parameters
        self.facts = replace(self.facts, flops=round(passes * observer.flops / ids.numel()) or self.facts.flops)
        return logits.shape[2]

    def _try_step(self, subject: Subject, observer: Observer, loss: Any) -> Passes:
        with explaining("tried a training step"):
            model = self._assemble(subject)
            passes = Passes(subject, model, observer)
            if isinstance(model, ModelWithUserLoss):
                ids = subject.draw_ids(ROWS, subject.length + 1, seed=0)
                figures = outputs.check_user_loss(model, loss, ids, may_overflow=subject.shared is not None)
                self.facts = replace(self.facts, figures=figures)
                passes = Passes(subject, self._assemble(subject), observer)
            passes.take()
        self._warn(passes.warn_of_state())
        self._note_blocks(subject, observer)
        return passes

    def _try_untrained_targets(self, subject: Subject, loss: Any, *, routes_tokens: bool) -> None:
        """Note what would go wrong on chats. The trial does not know the data, so that runs can share it."""
        model = self._assemble(subject)
        assert isinstance(model, ModelWithUserLoss)
        untrained = UntrainedTargets(subject, model, loss)
        self.facts = replace(self.facts, why_not_on_chats=untrained.find_failure())
        if not self.facts.why_not_on_chats:
            is_causal = not routes_tokens and not getattr(subject.module, "sees_later_tokens", False)
            with explaining("tried a training step"):
                self.facts = replace(self.facts, warning_on_chats=untrained.find_doubt(is_causal=is_causal))

    def _try_causality(self, subject: Subject, *, routes_tokens: bool) -> None:
        if self._config.model.is_builtin:
            return
        with explaining("ran the model on one sequence"):
            self._warn(causality.check_causal(subject, routes_tokens=routes_tokens))
        if self._config.model.hf_config:
            self.facts = replace(self.facts, separates_chats=causality.separates_chats(subject))

    def _count_memory(self, subject: Subject, logits_width: int) -> set[str]:
        """Count a step at the full length, if that is possible. Return the parameters that get a gradient in it."""
        with explaining("built the model"):
            counter = counting.MemoryCounter(self._config, self.facts)
        self.facts = replace(self.facts, narrow_parameters=counter.count_narrow_parameters())
        try:
            self.facts = counter.count(self.facts, logits_width)
        except Exception as error:
            lengths.check_full_length(subject, counter)
            self.facts = replace(self.facts, why_memory_is_unknown=counting.explain_failure(error))
        return counter.used

    def _warn(self, warnings: list[str]) -> None:
        self.facts = replace(self.facts, warnings=(*self.facts.warnings, *warnings))


@contextmanager
def _as_only_rank() -> Iterator[None]:
    """Let the user's code call torch.distributed, as it can in a rank. This group opens no connection."""
    if dist.is_initialized():
        yield
        return
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def _without_logs_of_fake_tensors() -> Iterator[None]:
    """Keep torch from printing a traceback for each operation that fails on fake tensors."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled
