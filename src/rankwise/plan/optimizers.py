"""What each optimizer costs in memory, disk space and time, one row for each value of optim.name.

The other modules of `plan` read only this table, and have no fallback for a name that is missing from it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rankwise.config import OptimizerName
from rankwise.model.measured import MeasuredModel, MeasuredOptimizer, ModelFacts
from rankwise.model.shape import Shape
from rankwise.plan.memory import UPDATE_ELEMENTS
from rankwise.plan.step import FP32, StepSpec, count_trained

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
    state_bytes: Callable[[ModelFacts], int]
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
    batches = math.ceil(count_trained(step.shape) / step.shards / UPDATE_ELEMENTS[step.device])
    return batches * LAUNCHES_PER_UPDATE_BATCH


def _adamw_state_bytes(shape: ModelFacts) -> int:
    """Count two moments for each trained parameter."""
    return FP32 * 2 * count_trained(shape)


def _adamw_workspace_bytes(step: StepSpec) -> float:
    """Count the batch of bf16 gradients that AdamW converts to fp32 at a time."""
    if step.is_sharded:  # the gradients are fp32 already
        return 0
    if isinstance(step.shape, MeasuredModel):  # it has no bf16 copies
        batch = max(step.shape.largest_trained, min(UPDATE_ELEMENTS[step.device], step.shape.trained_parameters))
        return FP32 * batch if step.reduce_bf16 and step.ranks > 1 else 0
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
    if step.compiled and step.keep_weights and not step.is_sharded and isinstance(step.shape, Shape):
        # Each matrix is then updated together with its bf16 copy, in a kernel of its own.
        launches += step.shape.layers * FUSED_MATRICES_PER_BLOCK
    return launches


def _muon_state_bytes(shape: ModelFacts) -> int:
    """Count one moment for each parameter that Muon takes, and AdamW's two for each other one."""
    own = _count_muon_parameters(shape)
    return FP32 * (own + 2 * (count_trained(shape) - own))


def _muon_workspace_bytes(step: StepSpec) -> float:
    """Count the updates of a rank's rows, and the larger of the orthogonalisation and the elementwise part."""
    shape = step.shape
    batch = UPDATE_ELEMENTS[step.device]
    parameters = _count_muon_parameters(shape)
    if not parameters:
        return 0
    updates = step.element_bytes * (parameters / step.shards)
    owned_parameters = parameters / step.ranks  # each matrix is orthogonalised by one rank, its owner
    largest_matrix, count = _find_largest_matrices(shape)

    stack_matrices = min(max(1, batch // largest_matrix), math.ceil(count / step.ranks))
    orthogonalising = step.element_bytes * MUON_STACK_COPIES * (largest_matrix * stack_matrices)
    if step.shards > 1:  # the owner holds its matrices twice: in the order in which they arrive, and sorted
        orthogonalising += step.element_bytes * 2 * max(largest_matrix, owned_parameters)

    largest_batch = max(largest_matrix / step.shards, min(batch, owned_parameters))
    elementwise = FP32 * largest_batch
    if not step.compiled:
        elementwise *= 2
    return updates + max(orthogonalising, elementwise)


def _muon_launches(step: StepSpec) -> int:
    stacks = math.ceil(_count_muon_parameters(step.shape) / step.ranks / UPDATE_ELEMENTS[step.device])
    return _elementwise_launches(step) + max(MIN_MUON_STACKS, stacks) * LAUNCHES_PER_MUON_STACK


def _muon_flops(step: StepSpec) -> float:
    """Count three matmuls for each round and each matrix, shared among the ranks that own a matrix."""
    matrices = _list_muon_matrices(step.shape)
    flops = 0
    for size in matrices:
        short, long = sorted(size)
        flops += NEWTON_SCHULZ_ROUNDS * 2 * short**2 * (2 * long + short)
    return flops / min(step.ranks, max(1, len(matrices)))


def _muon_traffic(step: StepSpec) -> Traffic:
    """Count the orthogonalised updates, which the owners send to the other replicas."""
    bytes_sent = step.element_bytes * _count_muon_parameters(step.shape) / step.shards
    matrices = len(_list_muon_matrices(step.shape))
    if 4 * step.ranks <= matrices:
        return Traffic(bytes_sent, collectives=1)
    # With only a few matrices for each rank, every owner does its own broadcast.
    return Traffic(bytes_sent, collectives=min(step.replicas, matrices))


def _count_muon_parameters(shape: ModelFacts) -> int:
    if isinstance(shape, Shape):
        return shape.block_parameters
    return sum(rows * columns * count for rows, columns, count in shape.hidden_matrices)


def _find_largest_matrices(shape: ModelFacts) -> tuple[int, int]:
    """Return the size of Muon's largest matrix, and how many have its shape."""
    if isinstance(shape, Shape):
        return shape.width * max(shape.hidden, shape.query_width), 2 * shape.layers
    return max((rows * columns, count) for rows, columns, count in shape.hidden_matrices)


def _list_muon_matrices(shape: ModelFacts) -> list[tuple[int, int]]:
    """List the sizes of the matrices of all blocks."""
    if isinstance(shape, MeasuredModel):
        return [(rows, columns) for rows, columns, count in shape.hidden_matrices for _ in range(count)]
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


def find_cost(name: OptimizerName, facts: ModelFacts) -> OptimizerCost:
    """Return the cost of the optimizer in optim.code if the trial has measured one, and else that of optim.name."""
    if isinstance(facts, Shape) or facts.optimizer is None:
        return OPTIMIZER_COSTS[name]
    measured = facts.optimizer
    return OptimizerCost(
        state_bytes=lambda shape: measured.state_bytes,
        workspace_bytes=lambda step: _user_workspace_bytes(measured, step),
        launches=_elementwise_launches,
        flops=lambda step: 0,
        traffic=lambda step: Traffic(bytes_sent=0, collectives=0),
    )


def count_held_state(name: OptimizerName, facts: ModelFacts, shards: int) -> float:
    """Count the bytes that one rank holds for its optimizer between steps."""
    state = find_cost(name, facts).state_bytes(facts)
    if shards > 1 and isinstance(facts, MeasuredModel) and facts.optimizer and not facts.optimizer.is_elementwise:
        return state + FP32 * facts.trained_parameters  # it gets a complete copy of the weights
    return state / shards


def _user_workspace_bytes(measured: MeasuredOptimizer, step: StepSpec) -> float:
    """Count the temporary tensors of an update, and the gradients that are gathered or converted for it."""
    workspace = measured.workspace_bytes.get(step.device, max(measured.workspace_bytes.values()))
    all_gradients = FP32 * count_trained(step.shape)
    if step.shards > 1:
        return workspace / step.shards if measured.is_elementwise else workspace + all_gradients
    if step.ranks > 1:
        has_bf16_gradients = step.reduce_bf16
    else:
        has_bf16_gradients = isinstance(step.shape, Shape) and step.bf16 and step.keep_weights and not step.accumulates
    return workspace + all_gradients if has_bf16_gradients else workspace
