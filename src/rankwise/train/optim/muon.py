"""Muon: Nesterov momentum, with each matrix's update made nearly orthogonal before it is applied.

Orthogonalising needs the complete matrix and costs 15 matmuls. So each matrix has one owner among all the ranks, and a
rank's work shrinks with their number. A step makes two all-to-alls among the shards (rows to their owners, and back)
and one all-gather among the replicas. Momentum has the shape of the local rows, so a checkpoint fits any other layout.

A launch for each matrix would keep a GPU waiting for the host. So all updates lie in one flat buffer, in the order of
their owners. Elementwise work takes long slices of it, and matrices of one shape are orthogonalised as a stack.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.sgd import sgd

from rankwise.config import OptimConfig
from rankwise.model.weights import Rows, load
from rankwise.plan.memory import UPDATE_ELEMENTS
from rankwise.store.checkpoints import TensorFiles
from rankwise.train.parallel import Mesh, Weight, in_batches, update_copies

MOMENTUM = 0.95
FIRST_MOMENTUM = 0.85  # where a warm-up starts
# Keller Jordan's quintic: five rounds bring all but the tiniest singular values to between about 0.7 and 1.2.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ROUNDS = 5
MIN_NORM = 1e-7  # so that a matrix of zeros is not divided by zero
MAX_PADDING = 0.25  # an all-gather needs equal parts; if that adds more than this fraction, each replica broadcasts

# torch 2.13 renamed this function.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def momentum_at(config: OptimConfig, step: int) -> float:
    """Return the share of the momentum that a step keeps. Early gradients go stale fast, so a warm-up keeps less."""
    progress = min(1.0, step / max(1, config.muon_momentum_warmup))
    return FIRST_MOMENTUM + (MOMENTUM - FIRST_MOMENTUM) * progress


def update_momentum(
    momentum: Tensor, grad: Tensor, divisor: Tensor, skip: Tensor, dtype: torch.dtype, beta: Tensor | float
) -> Tensor:
    """Move the momentum towards the clipped gradient, unless `skip` is 1. Return Nesterov's update."""
    grad = (grad.float() / divisor).nan_to_num_(0, 0, 0)
    momentum.lerp_(grad, (1 - beta) * (1 - skip))
    return grad.lerp_(momentum, beta).to(dtype)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Orthogonalise [count, rows, columns] by Newton-Schulz iteration, and scale tall matrices up as Muon does."""
    _, rows, columns = matrices.shape
    is_tall = rows > columns
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=MIN_NORM)
    if is_tall:  # the Gram matrix of the transpose is smaller
        x = x.mT
    a, b, c = COEFFICIENTS
    for _ in range(ROUNDS):
        gram = x @ x.mT
        # x = a * x + (b * gram + c * gram @ gram) @ x
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    if is_tall:
        x = (x.mT * math.sqrt(rows / columns)).contiguous()
    return x


def assign_owners(shapes: Sequence[Sequence[int]], ranks: int) -> list[int]:
    """Return each matrix's owner. The most expensive goes first, each to the rank with the least work so far."""
    costs = [_orthogonalising_cost(shape) for shape in shapes]
    work = [0] * ranks
    owners = [0] * len(shapes)
    for index in sorted(range(len(shapes)), key=lambda index: -costs[index]):
        owner = work.index(min(work))
        owners[index] = owner
        work[owner] += costs[index]
    return owners


@dataclass(frozen=True)
class _MuonBatch:
    """Matrices whose local rows follow each other in the buffer of updates."""

    weights: list[Weight]
    place: slice  # in that buffer
    momentum: Tensor  # flat


class Muon:
    """Muon for a list of matrices. `step` is collective."""

    def __init__(
        self, weights: Sequence[Weight], config: OptimConfig, mesh: Mesh, dtype: torch.dtype, *, compiled: bool
    ) -> None:
        self._config = config
        self._mesh = mesh
        self._dtype = dtype
        self._device = weights[0].local.device
        self._batch_elements = UPDATE_ELEMENTS[self._device.type]
        self._update_momentum: Callable[..., Tensor] = update_momentum
        self._orthogonalise: Callable[[Tensor], Tensor] = orthogonalise
        if compiled:
            self._update_momentum = torch.compile(update_momentum, fullgraph=True, dynamic=True)
            self._orthogonalise = torch.compile(orthogonalise, fullgraph=True, dynamic=False)

        # by_replica[replica][shard] lists the matrices that the rank at that place owns.
        by_rank = _group_by_owner(weights, mesh.replicas * mesh.shards)
        by_replica = [by_rank[first : first + mesh.shards] for first in range(0, len(by_rank), mesh.shards)]
        self._owned = by_rank[mesh.rank]
        # _sent_sizes[shard] is the number of our elements that belong to that shard's matrices.
        self._sent_sizes = [_local_size(owned) for owned in by_replica[mesh.replica]]
        # _received_sizes[shard][index] is the number of elements of our matrix `index` that lie on that shard.
        self._received_sizes: list[list[int]] = []
        for shard in range(mesh.shards):
            self._received_sizes.append([weight.size_on(mesh, shard) for weight in self._owned])

        # The buffer of updates has one part for each replica.
        parts = [list(chain.from_iterable(shards)) for shards in by_replica]
        self._part_sizes = [_local_size(part) for part in parts]
        padded_sizes = [max(self._part_sizes)] * len(parts)
        self._uses_all_gather = sum(padded_sizes) <= (1 + MAX_PADDING) * sum(self._part_sizes)
        self._batches: list[_MuonBatch] = []
        if self._uses_all_gather:
            self._part_sizes = padded_sizes
            for replica, part in enumerate(parts):
                self._add_batches(part, start=sum(padded_sizes[:replica]))
        else:  # with no padding between the parts, a batch may span several
            self._add_batches(list(chain.from_iterable(parts)), start=0)

    def state(self) -> dict[str, Rows]:
        """Return this rank's rows of each matrix's momentum."""
        state = {}
        for batch in self._batches:
            momenta = _unflatten(batch.momentum, batch.weights)
            for weight, momentum in zip(batch.weights, momenta, strict=True):
                state[f"muon.momentum.{weight.name}"] = weight.rows(momentum)
        return state

    def load(self, source: TensorFiles) -> None:
        """Fill the state from a checkpoint."""
        load(self.state(), source)

    def step(self, lr_factor: float, divisor: Tensor, skip: Tensor, step: int = 1) -> None:
        """Update the weights from their gradients divided by `divisor`. Change nothing if `skip` is 1."""
        mesh = self._mesh
        updates = skip.new_empty(sum(self._part_sizes), dtype=self._dtype)
        beta: Tensor | float = MOMENTUM
        if self._config.muon_momentum_warmup:  # as a Python number, each new value could cause another compilation
            beta = skip.new_ones(()) * momentum_at(self._config, step)
        for batch in self._batches:
            grad = torch.cat([weight.grad.flatten() for weight in batch.weights])
            updates[batch.place] = self._update_momentum(batch.momentum, grad, divisor, skip, self._dtype, beta)
            del grad  # free it before the next one is allocated

        parts = updates.split(self._part_sizes)
        our_part = parts[mesh.replica][: sum(self._sent_sizes)]  # without its padding
        if mesh.shards == 1:
            self._orthogonalise_owned(our_part)
        else:
            self._orthogonalise_at_owners(our_part)
        if mesh.replicas > 1:
            self._share_among_replicas(updates, parts)

        for batch in self._batches:
            self._apply(batch, updates, self._config.muon_lr * lr_factor, skip)

    def _add_batches(self, weights: Sequence[Weight], start: int) -> None:
        """Add batches for matrices whose local rows follow each other in the buffer, from `start` on."""
        held = [weight for weight in weights if weight.local.numel()]
        for members in in_batches(held, self._batch_elements):
            size = _local_size(members)
            momentum = torch.zeros(size, device=self._device)
            self._batches.append(_MuonBatch(members, slice(start, start + size), momentum))
            start += size

    def _orthogonalise_owned(self, matrices: Tensor) -> None:
        """Orthogonalise this rank's own matrices in place. They lie complete, one after another, in a flat tensor."""
        start = 0
        for shape, same_shape in groupby(weight.shape for weight in self._owned):
            count = len(list(same_shape))
            stack = matrices[start : start + count * shape.numel()].view(count, *shape)
            start += stack.numel()
            max_count = max(1, self._batch_elements // shape.numel())
            for chunk in stack.chunk(math.ceil(count / max_count)):
                chunk.copy_(self._orthogonalise(chunk))

    def _orthogonalise_at_owners(self, rows: Tensor) -> None:
        """Send our rows of this replica's matrices to their owners, and replace them with the results."""
        group = self._mesh.across_shards
        sizes_by_shard = [sum(sizes) for sizes in self._received_sizes]
        received = rows.new_empty(sum(sizes_by_shard))
        dist.all_to_all_single(received, rows, sizes_by_shard, self._sent_sizes, group)
        if self._owned:
            pieces = self._split_in_matrix_order(received)
            matrices = torch.cat(pieces)
            self._orthogonalise_owned(matrices)
            torch._foreach_copy_(pieces, matrices.split([len(piece) for piece in pieces]))
        dist.all_to_all_single(rows, received, self._sent_sizes, sizes_by_shard, group)

    def _split_in_matrix_order(self, received: Tensor) -> list[Tensor]:
        """Return views of the pieces of our matrices, matrix by matrix. They arrive shard by shard."""
        pieces = received.split(list(chain.from_iterable(self._received_sizes)))
        count = len(self._owned)
        ordered: list[Tensor] = []
        for index in range(count):
            ordered += pieces[index::count]
        return ordered

    def _share_among_replicas(self, updates: Tensor, parts: Sequence[Tensor]) -> None:
        """Fill each part of the buffer from the replica that owns its matrices."""
        mesh = self._mesh
        if len(updates) == 0:
            return
        if self._uses_all_gather:
            all_gather(updates, parts[mesh.replica], mesh.across_replicas)
            return
        for replica, part in enumerate(parts):
            if len(part) > 0:
                source_rank = replica * mesh.shards + mesh.shard
                dist.broadcast(part, source_rank, mesh.across_replicas)

    def _apply(self, batch: _MuonBatch, updates: Tensor, lr: float, skip: Tensor) -> None:
        """Do `weight -= lr * (update + weight_decay * weight)` for a batch, in one launch."""
        sgd(
            [weight.local for weight in batch.weights],
            _unflatten(updates[batch.place].float(), batch.weights),
            [None] * len(batch.weights),
            fused=True,
            found_inf=skip,
            lr=lr,
            weight_decay=self._config.muon_weight_decay,
            momentum=0,
            dampening=0,
            nesterov=False,
            maximize=False,
        )
        update_copies(batch.weights)


def _orthogonalising_cost(shape: Sequence[int]) -> int:
    """Count the multiplications in one round of the iteration."""
    short = min(shape)
    long = max(shape)
    return short**2 * (2 * long + short)


def _group_by_owner(weights: Sequence[Weight], ranks: int) -> list[list[Weight]]:
    """Return the matrices that each rank owns, with equal shapes together."""
    ordered = sorted(weights, key=lambda weight: weight.shape)
    owners = assign_owners([weight.shape for weight in ordered], ranks)
    by_rank: list[list[Weight]] = [[] for _ in range(ranks)]
    for weight, owner in zip(ordered, owners, strict=True):
        by_rank[owner].append(weight)
    return by_rank


def _local_size(weights: Sequence[Weight]) -> int:
    return sum(weight.local.numel() for weight in weights)


def _unflatten(flat: Tensor, weights: Sequence[Weight]) -> list[Tensor]:
    """Split a flat tensor into views that are shaped like the weights' local rows."""
    shapes = [weight.local.shape for weight in weights]
    parts = flat.split([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
