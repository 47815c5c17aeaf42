"""What DDP, FSDP and HSDP have in common.

The ranks form a mesh of replicas by shards. DDP has one shard, FSDP has one replica, and HSDP has several of both. The
optimizers and checkpoints see only that mesh and each weight's local rows, so they have one code path for all three.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from rankwise.model.trainable import Role, TrainableModel
from rankwise.model.weights import Rows


@dataclass(frozen=True)
class Mesh:
    """The arrangement of the ranks, and this rank's place in it. Neighbouring ranks are the shards of one replica."""

    replicas: int
    shards: int
    rank: int
    # The process groups that this rank belongs to. None is the group of all ranks.
    across_replicas: Any = None
    across_shards: Any = None

    @property
    def replica(self) -> int:
        return self.rank // self.shards

    @property
    def shard(self) -> int:
        return self.rank % self.shards

    def rows_of(self, shard: int, rows: int) -> range:
        """Return which of a tensor's `rows` rows a shard holds.

        FSDP rounds the size of a shard up, so the last shards may be short or empty.
        """
        size = math.ceil(rows / self.shards)
        start = min(rows, shard * size)
        stop = min(rows, start + size)
        return range(start, stop)


@dataclass(eq=False)
class LocalParameter:
    """This rank's rows of one parameter of the model."""

    parameter: nn.Parameter  # what the model computes with
    fp32_master: Tensor | None = None  # set if the parameter is only a bf16 copy
    summed_grad: Tensor | None = None  # set if the step's gradient is added up outside the parameter
    marks: Mapping[str, Any] = field(default_factory=dict)  # attributes that a model has set on it, for its optimizer

    @property
    def shape(self) -> torch.Size:
        """The shape of the complete parameter. A single number counts as one row."""
        return self.parameter.shape or torch.Size([1])

    @property
    def master(self) -> Tensor:
        """The fp32 values."""
        if self.fp32_master is not None:
            return self.fp32_master
        return _local_part(self.parameter)

    @property
    def grad(self) -> Tensor:
        """The step's gradient, in fp32 or bf16."""
        if self.summed_grad is not None:
            return self.summed_grad
        return _local_part(self.parameter.grad)

    def fill_missing_grad(self) -> None:
        """Give the parameter a gradient of zero if the step did not use it, as happens to an expert without tokens."""
        if self.summed_grad is None and self.parameter.grad is None:
            self.summed_grad = torch.zeros_like(self.master)

    def clear_grad(self) -> None:
        """Free the step's gradient."""
        self.parameter.grad = None
        self.summed_grad = None


@dataclass(frozen=True)
class Weight:
    """This rank's rows of one weight of a checkpoint. Several weights may be fused into one parameter of the model."""

    name: str
    role: Role
    source: LocalParameter
    source_rows: range  # where the complete weight lies in the complete parameter
    local_rows: slice  # where our rows of the weight lie in our rows of the parameter
    start: int  # the first row of the weight that we hold

    @property
    def shape(self) -> torch.Size:
        """The shape of the complete weight."""
        return torch.Size((len(self.source_rows), *self.source.shape[1:]))

    @property
    def is_trained(self) -> bool:
        return self.source.parameter.requires_grad

    @property
    def local(self) -> Tensor:
        """The fp32 values."""
        return self.source.master[self.local_rows]

    @property
    def grad(self) -> Tensor:
        """The step's gradient, in fp32 or bf16."""
        return self.source.grad[self.local_rows]

    def rows(self, state: Tensor | None = None) -> Rows:
        """Return the local rows for a checkpoint: those of the weight, or of optimizer state that is shaped like it."""
        if state is None:
            return Rows(self.local, self.start)
        return Rows(state, self.start)

    def size_on(self, mesh: Mesh, shard: int) -> int:
        """Count the elements that a shard holds of this weight."""
        held = mesh.rows_of(shard, self.source.shape[0])
        row_size = self.shape[1:].numel()
        return len(_overlap(self.source_rows, held)) * row_size


class ParallelModel(Protocol):
    """A model that is spread over the ranks. `ddp.py` and `fsdp.py` each have one."""

    module: Any
    mesh: Mesh
    parameters: dict[str, LocalParameter]
    gradient_divisor: int  # the exchange of gradients divides their sum over the ranks by this

    def micro_step(self, number: int, count: int) -> AbstractContextManager[None]:
        """Wrap the forward and backward pass of one of a step's `count` micro-steps. `number` counts from 1."""


def allocate_like(parameter: nn.Parameter, device: torch.device) -> Tensor:
    """Return memory for a parameter's values. A trained one is fp32, and a frozen one may also be bf16."""
    is_narrow = not parameter.requires_grad and parameter.dtype == torch.bfloat16
    return torch.empty(parameter.shape, dtype=torch.bfloat16 if is_narrow else torch.float32, device=device)


def list_weights(module: TrainableModel, parameters: Mapping[str, LocalParameter], mesh: Mesh) -> list[Weight]:
    """Find this rank's rows of every weight of a checkpoint."""
    weights = []
    for name, parameter_name, rows, role in module.stored_weights():
        source = parameters[parameter_name]
        held = mesh.rows_of(mesh.shard, source.shape[0])
        ours = _overlap(rows, held)
        if ours:
            local_rows = slice(ours.start - held.start, ours.stop - held.start)
            weights.append(Weight(name, role, source, rows, local_rows, start=ours.start - rows.start))
        else:
            weights.append(Weight(name, role, source, rows, slice(0, 0), start=0))
    return weights


def in_batches(weights: Sequence[Weight], max_elements: int) -> Iterator[list[Weight]]:
    """Split a list into batches of at most this many local elements. A larger weight is a batch by itself."""
    batch: list[Weight] = []
    size = 0
    for weight in weights:
        if batch and size + weight.local.numel() > max_elements:
            yield batch
            batch = []
            size = 0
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


def _local_part(tensor: Any) -> Tensor:
    """Return this rank's part of one of FSDP's distributed tensors, or all of a plain tensor."""
    if not hasattr(tensor, "to_local"):
        return torch.atleast_1d(tensor.detach())
    with torch.no_grad():
        return tensor.to_local()
