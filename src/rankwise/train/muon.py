"""Muon: Nesterov momentum, with each matrix's update made nearly orthogonal before it is applied.

Orthogonalising needs the whole matrix and costs 15 matmuls, so each matrix has one owner among all the ranks, and that
work shrinks with their number. A step makes two all-to-alls among the shards (rows to their owners, and back) and one
all-gather among the replicas. Momentum keeps the shape of the local rows, so a checkpoint fits any other layout.

A launch for each matrix would keep a GPU waiting for the host. So all updates lie in one flat buffer, in the order of
their owners. Elementwise work takes long stretches of it, and matrices of one shape are orthogonalised as a stack.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.sgd import sgd

from rankwise.config import OptimConfig
from rankwise.model.weights import Rows
from rankwise.plan.memory import UPDATE_ELEMENTS
from rankwise.train.parallel import Mesh, Weight, in_batches, update_copies

MOMENTUM = 0.95
# Keller Jordan's quintic: five rounds bring all but the tiniest singular values to between about 0.7 and 1.2.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ROUNDS = 5
MOST_PADDING = 0.25  # an all-gather needs equal parts; if that adds more than this share, each replica broadcasts


def update_momentum(momentum: Tensor, grad: Tensor, divisor: Tensor, skip: Tensor, dtype: torch.dtype) -> Tensor:
    """Move the momentum towards the clipped gradient, unless `skip` is 1. Return Nesterov's update."""
    grad = (grad.float() / divisor).nan_to_num_(0, 0, 0)
    momentum.lerp_(grad, (1 - MOMENTUM) * (1 - skip))
    return grad.lerp_(momentum, MOMENTUM).to(dtype)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Orthogonalise [count, rows, columns] by Newton-Schulz iteration, and scale tall matrices up as Muon does."""
    _, rows, columns = matrices.shape
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if rows > columns:
        x = x.mT
    a, b, c = COEFFICIENTS
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    if rows > columns:
        x = (x.mT * math.sqrt(rows / columns)).contiguous()
    return x


def assign_owners(shapes: Sequence[Sequence[int]], ranks: int) -> list[int]:
    """Give each matrix, the most expensive first, to the rank with the least work so far."""
    costs = [min(shape) ** 2 * (2 * max(shape) + min(shape)) for shape in shapes]
    work, owners = [0] * ranks, [0] * len(shapes)
    for index in sorted(range(len(shapes)), key=lambda index: -costs[index]):
        owners[index] = work.index(min(work))
        work[owners[index]] += costs[index]
    return owners


@dataclass(frozen=True)
class _Batch:
    """Matrices whose local rows follow each other in the buffer of updates."""

    weights: list[Weight]
    place: slice  # in that buffer
    momentum: Tensor  # flat


class Muon:
    def __init__(
        self, weights: Sequence[Weight], config: OptimConfig, grid: Mesh, dtype: torch.dtype, *, compiled: bool
    ) -> None:
        self.config, self.grid, self.dtype = config, grid, dtype
        device = weights[0].local.device
        self._batch_elements = UPDATE_ELEMENTS[device.type]
        self._update_momentum: Callable[..., Tensor] = update_momentum
        self._orthogonalise: Callable[[Tensor], Tensor] = orthogonalise
        if compiled:
            self._update_momentum = torch.compile(update_momentum, fullgraph=True, dynamic=True)
            self._orthogonalise = torch.compile(orthogonalise, fullgraph=True, dynamic=False)

        # by_rank[rank] lists the matrices that a rank owns, with equal shapes together.
        by_rank: list[list[Weight]] = [[] for _ in range(grid.replicas * grid.shards)]
        ordered = sorted(weights, key=lambda weight: weight.shape)
        owners = assign_owners([weight.shape for weight in ordered], len(by_rank))
        for weight, owner in zip(ordered, owners, strict=True):
            by_rank[owner].append(weight)
        by_replica = [by_rank[first : first + grid.shards] for first in range(0, len(by_rank), grid.shards)]
        self._owned = by_rank[grid.rank]
        self._sent_sizes = [_local_size(owned) for owned in by_replica[grid.replica]]
        # _received_sizes[shard][index]: how many elements of our matrix `index` lie on that shard
        self._received_sizes = [[weight.size_on(grid, shard) for weight in self._owned] for shard in range(grid.shards)]

        # The buffer has one part for each replica.
        parts = [[weight for owned in shards for weight in owned] for shards in by_replica]
        self._part_sizes = [_local_size(part) for part in parts]
        self._all_gathers = max(self._part_sizes) * len(parts) <= (1 + MOST_PADDING) * sum(self._part_sizes)
        if self._all_gathers:
            self._part_sizes = [max(self._part_sizes)] * len(parts)
        else:  # with no padding between the parts, a batch may span several
            parts = [[weight for part in parts for weight in part]]
        self._batches: list[_Batch] = []
        for index, part in enumerate(parts):
            start = sum(self._part_sizes[:index])
            for batch in in_batches([weight for weight in part if weight.local.numel()], self._batch_elements):
                size = _local_size(batch)
                self._batches.append(_Batch(batch, slice(start, start + size), torch.zeros(size, device=device)))
                start += size

    def state(self) -> dict[str, Rows]:
        return {
            f"muon.momentum.{weight.name}": weight.rows(momentum)
            for batch in self._batches
            for weight, momentum in zip(batch.weights, _unpack(batch.momentum, batch.weights), strict=True)
        }

    def step(self, rate: float, divisor: Tensor, skip: Tensor) -> None:
        """Update from the gradients over `divisor`, unless `skip` is 1."""
        updates = skip.new_empty(sum(self._part_sizes), dtype=self.dtype)
        for batch in self._batches:
            grad = torch.cat([weight.grad.flatten() for weight in batch.weights])
            updates[batch.place] = self._update_momentum(batch.momentum, grad, divisor, skip, self.dtype)
            del grad

        parts = updates.split(self._part_sizes)
        ours = parts[self.grid.replica][: sum(self._sent_sizes)]
        if self.grid.shards == 1:
            self._orthogonalise_owned(ours)
        else:
            self._orthogonalise_at_owners(ours)
        if self.grid.replicas > 1:
            self._share_among_replicas(updates, parts)

        for batch in self._batches:
            sgd(  # weight -= lr * (update + weight_decay * weight), in one launch
                [weight.local for weight in batch.weights],
                _unpack(updates[batch.place].float(), batch.weights),
                [None] * len(batch.weights),
                fused=True,
                found_inf=skip,
                lr=self.config.muon_lr * rate,
                weight_decay=self.config.muon_weight_decay,
                momentum=0,
                dampening=0,
                nesterov=False,
                maximize=False,
            )
            update_copies(batch.weights)

    def _orthogonalise_owned(self, matrices: Tensor) -> None:
        """Orthogonalise this rank's own matrices in place. They lie whole, one after another, in a flat tensor."""
        start = 0
        for shape, equals in groupby(weight.shape for weight in self._owned):
            count = len(list(equals))
            stack = matrices[start : start + count * shape.numel()].view(count, *shape)
            start += stack.numel()
            most = max(1, self._batch_elements // shape.numel())
            for part in stack.chunk(math.ceil(count / most)):
                part.copy_(self._orthogonalise(part))

    def _orthogonalise_at_owners(self, rows: Tensor) -> None:
        """Send our rows of this replica's matrices to their owners, and replace them with the results."""
        group, sizes = self.grid.across_shards, self._received_sizes
        shards, count = len(sizes), len(self._owned)
        by_shard = [sum(row) for row in sizes]
        received = rows.new_empty(sum(by_shard))
        dist.all_to_all_single(received, rows, by_shard, self._sent_sizes, group)
        if count:
            # The pieces arrive shard by shard. Put them in order matrix by matrix, and afterwards back again.
            pieces = received.split([size for row in sizes for size in row])
            pieces = tuple(pieces[shard * count + index] for index in range(count) for shard in range(shards))
            matrices = torch.cat(pieces)
            self._orthogonalise_owned(matrices)
            torch._foreach_copy_(pieces, matrices.split([len(piece) for piece in pieces]))
        dist.all_to_all_single(rows, received, self._sent_sizes, by_shard, group)

    def _share_among_replicas(self, updates: Tensor, parts: Sequence[Tensor]) -> None:
        """Fill each part of the buffer from the replica that owns its matrices."""
        grid = self.grid
        if not len(updates):
            return
        if self._all_gathers:
            all_gather(updates, parts[grid.replica], grid.across_replicas)
            return
        for replica, part in enumerate(parts):
            if len(part):
                dist.broadcast(part, replica * grid.shards + grid.shard, grid.across_replicas)


# torch 2.13 renamed it.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def _local_size(weights: Sequence[Weight]) -> int:
    return sum(weight.local.numel() for weight in weights)


def _unpack(flat: Tensor, weights: Sequence[Weight]) -> list[Tensor]:
    """Cut a flat tensor into views that are shaped like the weights' local rows."""
    shapes = [weight.local.shape for weight in weights]
    parts = flat.split([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
