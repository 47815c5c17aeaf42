"""Taking a forward and backward pass at the run's full length with fake tensors, to count its FLOPs and memory."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from rankwise.model.loss import HeadLoss
from rankwise.model.measured import Arithmetic
from rankwise.model.trainable import TrainableModel
from rankwise.train.parallel import allocate_like
from rankwise.train.trial.like_cuda import LikeCuda
from rankwise.train.trial.tracer import TracedMemory, Tracer

PRIMES = (5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43)


@dataclass
class Call:
    """One forward pass through a block, or through the chunked loss."""

    start: int
    inputs: list[TracedMemory]
    stop: int = 0
    outputs: list[TracedMemory] = field(default_factory=list)


@dataclass
class Trace:
    """One forward and backward pass."""

    tracer: Tracer
    rows: int  # a prime that divides no other size, so that it shows which tensors grow with the micro-batch
    length: int
    forward_stop: int = 0
    block_calls: list[Call] = field(default_factory=list)
    loss_calls: list[Call] = field(default_factory=list)
    gradients: list[tuple[int, str]] = field(default_factory=list)  # when each parameter has got its gradient


class FakeModel:
    """A model from `assemble`, whose parameters are replaced by fake ones for each trace."""

    def __init__(self, model: TrainableModel, blocks: Sequence[nn.Module]) -> None:
        self._model = model
        self._blocks = blocks
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.parameters = dict(model.named_parameters())
        self._slots = [
            (module, name, parameter)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        ]

    def trace(self, device: str, arithmetic: Arithmetic, length: int) -> Trace:
        """Take a pass as the trainer would on this device."""
        self._make_parameters(arithmetic)
        tracer = Tracer(self._fake_mode)
        trace = Trace(tracer, self._choose_rows(length), length)
        ids = torch.ones(trace.rows, length, dtype=torch.int64)
        with ExitStack() as hooks, LikeCuda() if device == "cuda" else nullcontext(), tracer:
            self._add_hooks(trace, hooks)
            with torch.autocast("cpu", torch.bfloat16, enabled=arithmetic != "fp32"):
                objective, _ = self._model(ids, ids)
            trace.forward_stop = tracer.time
            tracer.is_backward = True
            torch.autograd.backward(
                objective
            )  # unlike the method, this keeps LikeCuda on for a model's own recomputing
        return trace

    def _choose_rows(self, length: int) -> int:
        sizes = {length, length - 1, *(size for parameter in self.parameters.values() for size in parameter.shape)}
        for prime in PRIMES:
            if all(size % prime for size in sizes if size):
                return prime
        return PRIMES[-1]

    def _make_parameters(self, arithmetic: Arithmetic) -> None:
        fakes = {}
        for parameter in self.parameters.values():
            dtype = torch.bfloat16 if arithmetic == "bf16" else torch.float32
            if arithmetic == "autocast":
                dtype = allocate_like(parameter, torch.device("meta")).dtype
            with self._fake_mode:
                fakes[parameter] = nn.Parameter(torch.empty(parameter.shape, dtype=dtype), parameter.requires_grad)
        for module, name, parameter in self._slots:
            setattr(module, name, fakes[parameter])

    def _add_hooks(self, trace: Trace, hooks: ExitStack) -> None:
        losses = [module for module in self._model.modules() if isinstance(module, HeadLoss)]
        for modules, calls in ((self._blocks, trace.block_calls), (losses, trace.loss_calls)):
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(partial(_start, trace, calls), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(_stop, trace, calls)))
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(_take_gradient, trace, name)))


def _start(trace: Trace, calls: list[Call], module: nn.Module, args: Any, kwargs: Any) -> None:
    if not trace.tracer.is_backward:
        inputs = trace.tracer.find((args, kwargs))
        for allocation in inputs:  # each block is compiled on its own
            allocation.sources = frozenset([allocation])
        calls.append(Call(trace.tracer.time, inputs))


def _stop(trace: Trace, calls: list[Call], module: nn.Module, args: Any, output: Any) -> None:
    if not trace.tracer.is_backward:
        calls[-1].stop = trace.tracer.time
        calls[-1].outputs = trace.tracer.find(output)


def _take_gradient(trace: Trace, name: str, parameter: Tensor) -> None:
    """Note the time, and free the gradient. Where it is kept from now on depends on the layout."""
    trace.gradients.append((trace.tracer.time, name))
    trace.tracer.time += 1
    parameter.grad = None
