"""What all layouts have in common.

The ranks form a grid of replicas by shards: DDP is one shard wide, FSDP one replica high, HSDP in between. The
optimizers and checkpoints see only that grid and each weight's local rows, so they have one code path for all three.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from rankwise.model.transformer import Transformer
from rankwise.model.weights import Rows


@dataclass(frozen=True)
class Mesh:
    replicas: int
    shards: int
    rank: int
    across_replicas: Any = None  # process groups; None is all ranks
    across_shards: Any = None

    @property
    def replica(self) -> int:
        return self.rank // self.shards

    @property
    def shard(self) -> int:
        return self.rank % self.shards

    def rows_of(self, shard: int, rows: int) -> range:
        """As FSDP cuts them: equal parts rounded up, so the last shards may be short or empty."""
        part = -(-rows // self.shards)
        return range(min(rows, shard * part), min(rows, (shard + 1) * part))


@dataclass(eq=False)
class LocalParameter:
    """This rank's rows of one parameter of the model."""

    parameter: nn.Parameter  # what the model computes with
    fp32_master: Tensor | None = None  # if the parameter is only a bf16 copy
    summed_grad: Tensor | None = None  # if the step's gradient is added up outside the parameter

    @property
    def master(self) -> Tensor:
        return _local(self.parameter) if self.fp32_master is None else self.fp32_master

    @property
    def grad(self) -> Tensor:
        return _local(self.parameter.grad) if self.summed_grad is None else self.summed_grad

    def clear_grad(self) -> None:
        self.parameter.grad = self.summed_grad = None


@dataclass(frozen=True)
class Weight:
    """This rank's rows of one stored weight, which may be a part of a fused parameter."""

    name: str
    source: LocalParameter
    source_rows: range  # where the whole weight lies in the whole parameter
    local_rows: slice  # where our rows of the weight lie in our rows of the parameter
    start: int  # the first row of the weight that we hold

    @property
    def shape(self) -> torch.Size:
        """The shape of the whole weight."""
        return torch.Size((len(self.source_rows), *self.source.parameter.shape[1:]))

    @property
    def local(self) -> Tensor:
        """The fp32 values."""
        return self.source.master[self.local_rows]

    @property
    def grad(self) -> Tensor:
        """The step's gradient, in fp32 or bf16."""
        return self.source.grad[self.local_rows]

    def rows(self, like: Tensor | None = None) -> Rows:
        """Its local rows, or those of optimizer state that is shaped like it."""
        return Rows(self.local if like is None else like, self.start)

    def size_on(self, grid: Mesh, shard: int) -> int:
        """Count the elements that a shard holds of this weight."""
        held = grid.rows_of(shard, len(self.source.parameter))
        return len(_overlap(self.source_rows, held)) * self.shape[1:].numel()


class ParallelModel(Protocol):
    """A model that is spread over the ranks. `ddp.py` and `fsdp.py` each have one."""

    module: Any
    grid: Mesh
    parameters: dict[str, LocalParameter]
    gradient_divisor: int  # what the exchange divides the sum of the ranks' gradients by

    def accumulating(self, number: int, passes: int) -> AbstractContextManager[None]:
        """Enclose the forward and backward pass `number` of a step, counted from 1."""


def list_weights(module: Transformer, parameters: Mapping[str, LocalParameter], grid: Mesh) -> list[Weight]:
    """Find this rank's rows of every stored weight."""
    weights = []
    for name, parameter, rows in module.stored_weights():
        source = parameters[parameter]
        held = grid.rows_of(grid.shard, len(source.parameter))
        ours = _overlap(rows, held)
        if ours:
            local_rows = slice(ours.start - held.start, ours.stop - held.start)
            weights.append(Weight(name, source, rows, local_rows, ours.start - rows.start))
        else:
            weights.append(Weight(name, source, rows, slice(0, 0), 0))
    return weights


def in_batches(weights: Sequence[Weight], elements: int) -> Iterator[list[Weight]]:
    """Cut a list into batches of at most this many local elements. A larger weight is a batch by itself."""
    batch: list[Weight] = []
    size = 0
    for weight in weights:
        if batch and size + weight.local.numel() > elements:
            yield batch
            batch, size = [], 0
        batch.append(weight)
        size += weight.local.numel()
    if batch:
        yield batch


def update_copies(weights: Sequence[Weight]) -> None:
    """Round the fp32 values into the bf16 copies that the model computes with, for the weights that have one."""
    copied = [weight for weight in weights if weight.source.fp32_master is not None]
    if copied:
        copies = [weight.source.parameter.detach()[weight.local_rows] for weight in copied]
        torch._foreach_copy_(copies, [weight.local for weight in copied])


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _local(tensor: Any) -> Tensor:
    with torch.no_grad():
        return tensor.to_local() if hasattr(tensor, "to_local") else tensor.detach()
