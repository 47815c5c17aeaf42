"""Counts the bytes of one rank's tensors at the peak of a step, for a model that the trial has measured.

The trial gives what a forward and backward pass holds at its fullest moments. This module adds what the layout holds
at each of them: the weights, the complete gradients and the optimizer's state.
"""

from rankwise.model.measured import Arithmetic, MeasuredModel, MemoryProfile, Moment
from rankwise.plan.memory import BUCKET_ELEMENTS, Memory, chunk_of_logits_bytes
from rankwise.plan.step import BF16, FP32, StepSpec

# If a model's activations are not known, these moments still count its weights and gradients.
NOTHING = Moment(0, 0, 0, 0, 0, 0, 0, 0, 0)


def find_profile(model: MeasuredModel, step: StepSpec) -> MemoryProfile | None:
    """Return the measurement for the way in which a step computes, or None if the trial has none."""
    arithmetic: Arithmetic = "fp32"
    if step.bf16:
        arithmetic = "bf16" if step.is_sharded and model.works_in_bf16 else "autocast"
    alike = [each for each in model.profiles if (each.recompute, each.compiled) == (step.recompute, step.compiled)]
    for wanted in (arithmetic, "fp32"):  # fp32 is an upper limit for a CPU that turns out to have bf16
        for profile in alike:
            if profile.device == step.device and profile.arithmetic == wanted:
                return profile
    return None


def estimate_measured_peak(
    model: MeasuredModel, step: StepSpec, *, optimizer_state: float, optimizer_workspace: float
) -> Memory:
    """Return the bytes at the fullest moment of a step. The optimizer's bytes are those of one rank."""
    profile = find_profile(model, step)
    moments = profile.moments if profile else (NOTHING._replace(in_block=1),)
    candidates = [_count_moment(model, step, moment, optimizer_state) for moment in moments]

    stored = _stored_weights(model, step)
    gradients = FP32 * model.trained_parameters / step.shards
    if step.is_sharded:
        candidates.append(Memory(stored, _last_exchange(model, step), optimizer_state, activations=0, logits=0))
    elif step.reduce_bf16 and step.ranks > 1:
        gradients /= 2
    candidates.append(Memory(stored, gradients, optimizer_state + optimizer_workspace, activations=0, logits=0))
    return max(candidates, key=lambda memory: memory.total)


def _count_moment(model: MeasuredModel, step: StepSpec, moment: Moment, optimizer_state: float) -> Memory:
    weights = _stored_weights(model, step) + moment.casts
    if step.is_sharded:
        weights += _gathered_weights(model, step, moment)
        gradients = _sharded_gradients(model, step, moment)
    else:
        gradients = _replicated_gradients(model, step, moment)
    logits = step.tokens * moment.logits
    if moment.in_chunked_loss:
        logits += chunk_of_logits_bytes(step)
    return Memory(weights, gradients + moment.scratch, optimizer_state, step.tokens * moment.activations, logits)


def _stored_weights(model: MeasuredModel, step: StepSpec) -> float:
    """Count this rank's part of the weights, and the buffers."""
    size = FP32 * model.parameters
    if step.bf16:
        size -= (FP32 - BF16) * model.narrow_parameters
    return size / step.shards + model.buffer_bytes


def _replicated_gradients(model: MeasuredModel, step: StepSpec, moment: Moment) -> float:
    if step.accumulates:
        return FP32 * model.trained_parameters
    complete = moment.block_gradients + moment.other_gradients
    if step.uses_buckets and complete + moment.arriving:
        complete += moment.arriving + BUCKET_ELEMENTS // 2  # a bucket takes its memory before it is full
    return FP32 * min(complete, model.trained_parameters)


def _gathered_weights(model: MeasuredModel, step: StepSpec, moment: Moment) -> float:
    """Count what FSDP has gathered. All that lies outside the blocks stays gathered during both passes."""
    all_blocks = step.gathered_bytes * model.block_parameters
    one_block = all_blocks / model.layers
    outside = step.gathered_bytes * model.parameters - all_blocks
    gather_buffer = one_block if step.shards > 1 else 0
    if not step.keep_weights:
        return outside + gather_buffer + (one_block if moment.in_block else 0)
    if step.accumulates:
        return outside + all_blocks
    if not moment.block_gradients:
        return outside + all_blocks + gather_buffer
    return outside + all_blocks * (1 - moment.block_gradients / model.trained_block_parameters)


def _sharded_gradients(model: MeasuredModel, step: StepSpec, moment: Moment) -> float:
    """Count the gradients under FSDP. Those outside the blocks stay unsharded until the backward pass has ended."""
    size: float = step.gathered_bytes * moment.other_gradients
    if step.keep_gradients and step.accumulates:
        size += step.reduced_bytes * model.trained_parameters
    elif step.accumulates:
        size += FP32 * model.trained_parameters / step.shards
    else:
        size += FP32 * moment.block_gradients / step.shards
    if moment.block_gradients:
        one_block = model.trained_block_parameters / model.layers
        size += step.reduced_bytes * one_block  # the buffer of the reduce-scatter that is running
        if moment.in_block:
            size += step.gathered_bytes * one_block / 2
    return size


def _last_exchange(model: MeasuredModel, step: StepSpec) -> float:
    """Count the gradients while FSDP copies those outside the blocks into the buffer of their reduce-scatter."""
    outside = model.trained_parameters - model.trained_block_parameters
    unsharded = step.reduced_bytes if step.keep_gradients and step.accumulates else step.gathered_bytes
    sharded = model.trained_block_parameters
    if step.accumulates and not step.keep_gradients:
        sharded += outside
    return FP32 * sharded / step.shards + (unsharded + step.reduced_bytes) * outside
