"""Turning a trace into the few moments at which the peak of memory can be, for any micro-batch and layout.

The trace is of a plain pass. Recomputing and compiling change only how long a block's tensors live, so those two are
worked out from it.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from rankwise.model.measured import Moment
from rankwise.model.shape import VOCAB_ALIGNMENT
from rankwise.train.trial.tracer import FOREVER, TracedMemory
from rankwise.train.trial.tracing import Call, Trace

ACTIVATIONS, LOGITS, CASTS, SCRATCH, BLOCK_GRADIENTS, OTHER_GRADIENTS, ARRIVING, IN_BLOCK, IN_LOSS = range(9)
MICRO_BATCHES = (1, 4, 32, 1024)
# The bytes that a layout may keep for each complete gradient inside the blocks, and for each outside them.
GRADIENT_BYTES = ((0, 0), (4, 4), (1, 4))

Lives = dict[TracedMemory, list[tuple[int, int]]]  # the times from which and until which each one exists


@dataclass(frozen=True)
class ModelSizes:
    """What the timeline needs to know about the model."""

    parameters: Mapping[str, int]  # the size of each
    in_blocks: frozenset[str]
    logits_width: int
    has_user_loss: bool


def find_moments(trace: Trace, sizes: ModelSizes, *, recompute: bool, compiled: bool) -> tuple[Moment, ...]:
    """Return the fullest moments of each part of the pass."""
    table = _tabulate(trace, sizes, recompute=recompute, compiled=compiled)
    is_backward = np.arange(len(table)) >= trace.forward_stop
    parts = 4 * is_backward + 2 * table[:, IN_BLOCK] + table[:, IN_LOSS]
    fullest: set[int] = set()
    for rows, (in_block, outside) in itertools.product(MICRO_BATCHES, GRADIENT_BYTES):
        total = rows * trace.length * (table[:, ACTIVATIONS] + table[:, LOGITS]) + table[:, CASTS] + table[:, SCRATCH]
        total += in_block * table[:, BLOCK_GRADIENTS] + outside * (table[:, OTHER_GRADIENTS] + table[:, ARRIVING])
        fullest.update(int(np.argmax(np.where(parts == part, total, -1))) for part in set(parts.tolist()))
    return tuple(Moment(*table[time].tolist()) for time in sorted(fullest))


def _tabulate(trace: Trace, sizes: ModelSizes, *, recompute: bool, compiled: bool) -> NDArray[np.int64]:
    """Return a row with the fields of `Moment` for each time."""
    end = trace.tracer.time
    changes = np.zeros((end + 1, len(Moment._fields)), np.int64)

    def add(column: int, start: int, stop: int, amount: int) -> None:
        if start < min(stop, end):
            changes[start, column] += amount
            changes[min(stop, end), column] -= amount

    lives: Lives = {allocation: [(allocation.birth, allocation.death)] for allocation in trace.tracer.allocations}
    for call, own in _list_block_allocations(trace):
        backward = _change_lives(lives, trace, call, own, recompute=recompute, compiled=compiled)
        add(IN_BLOCK, call.start, call.stop, 1)
        add(IN_BLOCK, backward.start, backward.stop, 1)
    for call in trace.loss_calls:
        chunks = [each for each in lives if call.start <= each.birth < call.stop and _is_chunk(each, sizes)]
        for chunk in chunks:
            del lives[chunk]
            add(IN_LOSS, chunk.birth, chunk.death, 1)
    for allocation, spans in lives.items():
        for start, stop in spans:
            add(_choose_column(allocation, trace, sizes), start, stop, allocation.size)
    for time, name in trace.gradients:
        add(ARRIVING, time, time + 1, sizes.parameters[name])
        add(BLOCK_GRADIENTS if name in sizes.in_blocks else OTHER_GRADIENTS, time + 1, end, sizes.parameters[name])

    table = changes.cumsum(axis=0)[:end]
    table[:, [ACTIVATIONS, LOGITS]] //= trace.rows * trace.length
    table[:, [IN_BLOCK, IN_LOSS]] = table[:, [IN_BLOCK, IN_LOSS]].clip(max=1)
    if compiled and not sizes.has_user_loss:
        table[:, LOGITS] = table[:, LOGITS].clip(max=_count_compiled_logits(trace, sizes))
    return table


def _list_block_allocations(trace: Trace) -> Iterator[tuple[Call, list[TracedMemory]]]:
    """Yield each call of a block, with the tensors that it makes for itself."""
    for call in trace.block_calls:
        made = [each for each in trace.tracer.allocations if call.start <= each.birth < call.stop]
        yield call, [each for each in made if each not in call.outputs and each.death != FOREVER]


def _change_lives(
    lives: Lives, trace: Trace, call: Call, own: list[TracedMemory], *, recompute: bool, compiled: bool
) -> range:
    """Free what a block would not keep for its backward pass. Return the time of that pass."""
    saved = [each for each in own if each.death > trace.forward_stop]
    if not saved:
        return range(0)
    backward = range(min(each.death for each in saved) - 1, max(each.death for each in saved))
    if not recompute and not compiled:
        return backward

    kept = set(saved)
    if compiled:
        sources = {source for each in saved for source in each.sources}
        if _total_size(sources) < _total_size(kept):
            kept = sources
        _compile_block(lives, own, kept)
    if recompute:
        for each in kept.intersection(own):
            # Autocast holds its copies of trained weights until the forward pass ends.
            is_cached = not compiled and each.cast_of is not None and each.cast_of.requires_grad
            last_death = lives[each][-1][1]
            lives[each] = [(each.birth, trace.forward_stop if is_cached else call.stop), (backward.start, last_death)]
        kept = set(call.inputs)
    for each in kept.intersection(call.inputs):
        start, stop = lives[each][-1]
        lives[each][-1] = (start, max(stop, backward.stop))
    return backward


def _compile_block(lives: Lives, own: list[TracedMemory], kept: set[TracedMemory]) -> None:
    """Keep only `kept`, each until the last tensor that stands for it is used. Fused kernels never store the others."""
    last_use: dict[TracedMemory, int] = {}
    for each in own:
        for source in each.sources | {each}:
            last_use[source] = max(last_use.get(source, 0), each.death)
    for each in own:
        lives[each] = [(each.birth, last_use[each])] if each in kept else []


def _total_size(allocations: set[TracedMemory]) -> int:
    return sum(allocation.size for allocation in allocations)


def _is_logits(allocation: TracedMemory, sizes: ModelSizes) -> bool:
    return len(allocation.shape) > 1 and 0 <= allocation.shape[-1] - sizes.logits_width < VOCAB_ALIGNMENT


def _is_chunk(allocation: TracedMemory, sizes: ModelSizes) -> bool:
    """Tell a chunk of logits from the head's copy and gradient. Its size is not proportional to the micro-batch."""
    is_like_head = 0 <= allocation.shape[0] - sizes.logits_width < VOCAB_ALIGNMENT if allocation.shape else False
    return _is_logits(allocation, sizes) and not is_like_head


def _choose_column(allocation: TracedMemory, trace: Trace, sizes: ModelSizes) -> int:
    if allocation.cast_of is not None:
        return CASTS
    if allocation.size % trace.rows:
        return SCRATCH
    return LOGITS if _is_logits(allocation, sizes) else ACTIVATIONS


def _count_compiled_logits(trace: Trace, sizes: ModelSizes) -> int:
    """Count a token's logits and their gradient. The compiled cross-entropy stores nothing else of that size."""
    dtypes = [each.dtype for each in trace.tracer.allocations if _choose_column(each, trace, sizes) == LOGITS]
    return 2 * sizes.logits_width * (dtypes or [torch.float32])[0].itemsize
