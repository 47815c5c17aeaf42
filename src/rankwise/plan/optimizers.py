"""What each optimizer costs in memory, disk space and time, one row for each value of optim.name.

The other modules of `plan` read only this table, and have no fallback for a name that is missing from it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rankwise.config import OptimizerName
from rankwise.model.shape import Shape
from rankwise.plan.memory import UPDATE_ELEMENTS
from rankwise.plan.step import FP32, StepSpec

# These were counted on the null GPU.
LAUNCHES_PER_UPDATE_BATCH = 5
LAUNCHES_PER_MUON_STACK = 35  # Muon orthogonalises matrices of the same shape together, as a stack
MIN_MUON_STACKS = 3
FUSED_MATRICES_PER_BLOCK = 4

NEWTON_SCHULZ_ROUNDS = 5
MUON_STACK_COPIES = 3.5  # the temporary tensors of one round, relative to the size of the stack


@dataclass(frozen=True)
class Traffic:
    """What an optimizer exchanges between replicas in a step, in addition to the gradients."""

    bytes_sent: float
    collectives: int


@dataclass(frozen=True, kw_only=True)
class OptimizerCost:
    state_bytes: Callable[[Shape], int]
    """The state for the whole model, before sharding. A checkpoint stores it too."""
    workspace_bytes: Callable[[StepSpec], float]
    """The most temporary memory that one rank needs during an update."""
    launches: Callable[[StepSpec], int]
    """The kernels that one rank launches for an update on a GPU."""
    flops: Callable[[StepSpec], float]
    """The FLOPs of one rank's matmuls in an update. Elementwise work does not count."""
    traffic: Callable[[StepSpec], Traffic]
    """What one rank exchanges with its replicas."""


def _elementwise_launches(step: StepSpec) -> int:
    """Count the launches that update a rank's weights, a batch of elements at a time."""
    batches = math.ceil(step.shape.parameters / step.shards / UPDATE_ELEMENTS[step.device])
    return batches * LAUNCHES_PER_UPDATE_BATCH


def _adamw_state_bytes(shape: Shape) -> int:
    """Count two moments for each parameter."""
    return FP32 * 2 * shape.parameters


def _adamw_workspace_bytes(step: StepSpec) -> float:
    """Count the batch of bf16 gradients that AdamW converts to fp32 at a time."""
    if step.is_sharded:  # the gradients are fp32 already
        return 0
    if step.compiled and step.keep_weights:  # the compiled kernel reads a gradient of either dtype
        return 0
    if step.ranks > 1:
        has_bf16_gradients = step.reduce_bf16
    else:
        has_bf16_gradients = step.bf16 and step.keep_weights and not step.accumulates
    if not has_bf16_gradients:
        return 0
    batch = min(UPDATE_ELEMENTS[step.device], step.linear_parameters)
    return FP32 * max(step.shape.head_parameters, batch)


def _adamw_launches(step: StepSpec) -> int:
    launches = _elementwise_launches(step)
    if step.compiled and step.keep_weights and not step.is_sharded:
        # Each matrix is then updated together with its bf16 copy, in a kernel of its own.
        launches += step.shape.layers * FUSED_MATRICES_PER_BLOCK
    return launches


def _muon_state_bytes(shape: Shape) -> int:
    """Count one moment for each parameter in the blocks, and AdamW's two for each other parameter."""
    other_parameters = shape.parameters - shape.block_parameters
    return FP32 * (shape.block_parameters + 2 * other_parameters)


def _muon_workspace_bytes(step: StepSpec) -> float:
    """Count the updates of a rank's rows, and the larger of the orthogonalisation and the elementwise part."""
    shape = step.shape
    batch = UPDATE_ELEMENTS[step.device]
    updates = step.element_bytes * (shape.block_parameters / step.shards)
    owned_parameters = shape.block_parameters / step.ranks  # each matrix is orthogonalised by one rank, its owner
    largest_matrix = shape.width * max(shape.hidden, shape.query_width)

    stack_matrices = min(max(1, batch // largest_matrix), math.ceil(2 * shape.layers / step.ranks))
    orthogonalising = step.element_bytes * MUON_STACK_COPIES * (largest_matrix * stack_matrices)
    if step.shards > 1:  # the owner holds its matrices twice: in the order in which they arrive, and sorted
        orthogonalising += step.element_bytes * 2 * max(largest_matrix, owned_parameters)

    largest_batch = max(largest_matrix / step.shards, min(batch, owned_parameters))
    elementwise = FP32 * largest_batch
    if not step.compiled:
        elementwise *= 2
    return updates + max(orthogonalising, elementwise)


def _muon_launches(step: StepSpec) -> int:
    stacks = math.ceil(step.shape.block_parameters / step.ranks / UPDATE_ELEMENTS[step.device])
    return _elementwise_launches(step) + max(MIN_MUON_STACKS, stacks) * LAUNCHES_PER_MUON_STACK


def _muon_flops(step: StepSpec) -> float:
    """Count three matmuls for each round and each matrix, shared among the ranks that own a matrix."""
    matrices = _list_muon_matrices(step.shape)
    flops = 0
    for size in matrices:
        short, long = sorted(size)
        flops += NEWTON_SCHULZ_ROUNDS * 2 * short**2 * (2 * long + short)
    return flops / min(step.ranks, len(matrices))


def _muon_traffic(step: StepSpec) -> Traffic:
    """Count the orthogonalised updates, which the owners send to the other replicas."""
    bytes_sent = step.element_bytes * step.shape.block_parameters / step.shards
    matrices = len(_list_muon_matrices(step.shape))
    if 4 * step.ranks <= matrices:
        return Traffic(bytes_sent, collectives=1)
    # With only a few matrices for each rank, every owner does its own broadcast.
    return Traffic(bytes_sent, collectives=min(step.replicas, matrices))


def _list_muon_matrices(shape: Shape) -> list[tuple[int, int]]:
    """List the sizes of the matrices of all blocks."""
    one_block = [size for size in shape.block_tensors().values() if len(size) == 2]
    return one_block * shape.layers


OPTIMIZER_COSTS: dict[OptimizerName, OptimizerCost] = {
    "adamw": OptimizerCost(
        state_bytes=_adamw_state_bytes,
        workspace_bytes=_adamw_workspace_bytes,
        launches=_adamw_launches,
        flops=lambda step: 0,
        traffic=lambda step: Traffic(bytes_sent=0, collectives=0),
    ),
    "muon": OptimizerCost(
        state_bytes=_muon_state_bytes,
        workspace_bytes=_muon_workspace_bytes,
        launches=_muon_launches,
        flops=_muon_flops,
        traffic=_muon_traffic,
    ),
}
