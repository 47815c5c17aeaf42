"""Running any torch optimizer, as optim.code names it.

An elementwise optimizer gives the same result on any part of a weight, so each rank runs it on its own rows. Any other
optimizer may need a complete matrix, or a sum over all weights. So under FSDP and HSDP each rank keeps a complete copy
of the weights for it, and runs it on all of them. That is right for every optimizer, but it saves no memory.
"""

import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rankwise.config import OptimConfig
from rankwise.core import user_code
from rankwise.core.console import log
from rankwise.errors import UserError
from rankwise.model.weights import Rows
from rankwise.store.checkpoints import TensorFiles
from rankwise.train.optim.adamw import convert_to_fp32
from rankwise.train.optim.snapshot import STRUCTURE, Snapshots
from rankwise.train.parallel import Mesh, Weight, update_copies

ELEMENTWISE = [
    getattr(torch.optim, name)
    for name in ("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
]
TEST_STEPS = 12
TEST_SHAPE = (8, 6)


def is_elementwise(config: OptimConfig) -> bool:
    """Tell whether optim.code can work on a rank's own rows. A user's code says so with `elementwise = True`."""
    assert config.code is not None
    factory = user_code.load(config.code)
    if factory in ELEMENTWISE:
        return True
    if not getattr(factory, "elementwise", False):
        return False
    if not torch.allclose(_take_test_steps(config, parts=1), _take_test_steps(config, parts=2), rtol=1e-4, atol=1e-7):
        raise UserError(
            f"{config.label} has elementwise = True, but it updates half of a matrix differently from the complete "
            "matrix. Set elementwise = False, and it gets complete matrices."
        )
    return True


def build_optimizer(config: OptimConfig, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    """Call optim.code."""
    assert config.code is not None
    built = user_code.load(config.code)(parameters, lr=config.lr, **user_code.restore_none(config.args))
    if not isinstance(built, torch.optim.Optimizer):
        raise UserError(
            f"optim.code={config.code} returned {type(built).__name__}. It must return a torch.optim.Optimizer."
        )
    return built


class UserOptimizer:
    """The optimizer in optim.code. It is built at its first use, because it may read the weights' first values."""

    def __init__(self, weights: Sequence[Weight], config: OptimConfig, mesh: Mesh) -> None:
        self._weights = weights
        self._config = config
        self._mesh = mesh
        self._has_stepped = False
        self._gathers = mesh.shards > 1 and not is_elementwise(config)
        if self._gathers:
            log.info(
                f"{config.label} gets complete matrices, so every rank holds all weights and all of its state. If it "
                "treats each number on its own, give it the attribute `elementwise = True` to save that memory."
            )

    def state(self) -> dict[str, Rows]:
        """Return this rank's part of all that the optimizer holds."""
        return self._built.snapshots.take()

    def load(self, source: TensorFiles) -> None:
        """Restore the state from a checkpoint. The weights must be loaded already."""
        self._built.snapshots.restore(source)

    def step(self, lr_factor: float, divisor: Tensor, skip: Tensor, step: int = 1) -> None:
        """Update the weights from their gradients divided by `divisor`. This waits for the value of `skip`."""
        built = self._built
        grads = convert_to_fp32([weight.grad for weight in self._weights])
        torch._foreach_div_(grads, divisor)
        if self._gathers:
            grads = self._gather(grads)
        if skip.item():
            return
        built.step(grads, lr_factor)
        if self._gathers:
            for weight, complete in zip(self._weights, built.values, strict=True):
                weight.rows().fill(0, len(complete), complete)
        update_copies(self._weights)
        if not self._has_stepped:
            self._has_stepped = True
            self._check_state_can_be_saved()

    @cached_property
    def _built(self) -> "_BuiltOptimizer":
        values = [weight.local for weight in self._weights]
        if self._gathers:
            values = self._gather(values)
        has_rows = self._mesh.shards > 1 and not self._gathers
        return _BuiltOptimizer(self._config, self._weights, values, has_rows=has_rows)

    def _gather(self, local_tensors: list[Tensor]) -> list[Tensor]:
        """Put together the complete tensors from the shards' rows. Each row gets zeros from all other shards."""
        sizes = [weight.shape.numel() for weight in self._weights]
        flat = local_tensors[0].new_zeros(sum(sizes))
        complete = [part.view(weight.shape) for part, weight in zip(flat.split(sizes), self._weights, strict=True)]
        for tensor, local, weight in zip(complete, local_tensors, self._weights, strict=True):
            tensor[weight.start : weight.start + len(local)] = local
        dist.all_reduce(flat, group=self._mesh.across_shards)
        return complete

    def _check_state_can_be_saved(self) -> None:
        """Fail now, and not at the first checkpoint. A checkpoint has one copy of the state for all ranks."""
        checksum = zlib.crc32(self.state()[STRUCTURE].local.numpy().data)
        extremes = torch.tensor([checksum, -checksum], device=self._weights[0].local.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        largest, negated_smallest = extremes.tolist()
        if largest != -negated_smallest:
            raise UserError(
                f"{self._config.label} keeps other state on each rank, so the run could not resume. Write it as for "
                "one process, without torch.distributed or the clock: rankwise has already added up the gradients."
            )


class _BuiltOptimizer:
    """The user's optimizer, on parameters that share their memory with `values`."""

    def __init__(self, config: OptimConfig, weights: Sequence[Weight], values: list[Tensor], *, has_rows: bool) -> None:
        self.values = values
        self._parameters = [_make_parameter(value, weight.name) for value, weight in zip(values, weights, strict=True)]
        for parameter, weight in zip(self._parameters, weights, strict=True):
            vars(parameter).update(weight.source.marks)
        self._optimizer = build_optimizer(config, list(self._parameters))
        self._take_back_values()
        self._peak_rates = [group.get("lr") for group in self._optimizer.param_groups]
        weight_of = dict(zip(self._parameters, weights, strict=True))
        self.snapshots = Snapshots(self._optimizer, weight_of, has_rows=has_rows)

        taken = {parameter for group in self._optimizer.param_groups for parameter in group["params"]}
        left_out = [weight.name for parameter, weight in weight_of.items() if parameter not in taken]
        if left_out:
            log.warning(f"{config.label} leaves out {len(left_out)} parameters, such as {left_out[0]}.")

    def step(self, grads: list[Tensor], lr_factor: float) -> None:
        for group, peak in zip(self._optimizer.param_groups, self._peak_rates, strict=True):
            if peak is not None:
                group["lr"] = peak * lr_factor
        for parameter, grad in zip(self._parameters, grads, strict=True):
            parameter.grad = grad
        self._optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None
        self._take_back_values()

    def _take_back_values(self) -> None:
        """Share the memory again where the optimizer has written `parameter.data = ...`."""
        for parameter, value in zip(self._parameters, self.values, strict=True):
            if not parameter.is_set_to(value):
                value.copy_(parameter.detach())
                parameter.data = value


def _make_parameter(values: Tensor, name: str) -> nn.Parameter:
    parameter: Any = nn.Parameter(values)
    parameter.full_name = name  # so that an optimizer can form groups by name
    return parameter


def _take_test_steps(config: OptimConfig, parts: int) -> Tensor:
    """Train a small matrix with one optimizer for each part of its rows. Return how far it moved."""
    generator = torch.Generator().manual_seed(0)
    start, *grads = torch.randn(1 + TEST_STEPS, *TEST_SHAPE, generator=generator, dtype=torch.float64)
    results = []
    for part in range(parts):
        parameter = _make_parameter(start.chunk(parts)[part].clone(), "matrix.weight")
        optimizer = build_optimizer(config, [parameter])
        for grad in grads:
            parameter.grad = grad.chunk(parts)[part].clone()
            optimizer.step()
        results.append(parameter.detach())
    return torch.cat(results) - start
