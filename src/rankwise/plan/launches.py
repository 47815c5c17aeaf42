"""Estimates how many kernels, copies and collectives the host launches in a step, and how long that takes.

The numbers were counted on the null GPU. `tests/null_gpu/test_step.py` compares them with the real step.
"""

import math
from dataclasses import dataclass

from rankwise.config import Config
from rankwise.model.measured import MeasuredModel, ModelFacts
from rankwise.model.shape import chunk_tokens
from rankwise.plan.layout import Layout, describe_step
from rankwise.plan.optimizers import find_cost
from rankwise.plan.step import StepSpec

# The host's time for a launch, including the Python code around it. FSDP's hooks add much Python and few launches.
# These are near the low end of the host times in docs/benchmarks.md, which are from a slow virtual core.
SECONDS_PER_LAUNCH = {"ddp": 30e-6, "fsdp": 50e-6, "hsdp": 50e-6}


@dataclass(frozen=True)
class _ComputeLaunches:
    """The launches in a micro-step that depend on whether the model is compiled."""

    block: int  # forward and backward
    recomputed_block: int
    loss_chunk: int


COMPILED = _ComputeLaunches(block=34, recomputed_block=9, loss_chunk=7)
EAGER = _ComputeLaunches(block=66, recomputed_block=28, loss_chunk=28)
EMBEDDING_AND_FINAL_NORM = 60  # in each micro-step
CLIPPING_AND_LOGGING = 25  # in each step

# For one block.
CAST_BLOCK = 10  # its weights to bf16, and their gradients back
ADD_BLOCK = 8  # its gradients to those of earlier micro-steps, or into DDP's buckets
GATHER_BLOCK = 5
REDUCE_BLOCK = 8


def host_seconds(config: Config, shape: ModelFacts, layout: Layout) -> float:
    """Estimate the time that the host needs to launch a step. No GPU can finish a step sooner."""
    return count_launches(config, shape, layout) * SECONDS_PER_LAUNCH[layout.parallel]


def count_launches(config: Config, shape: ModelFacts, layout: Layout) -> int:
    """Estimate the launches of one rank in one step."""
    step = describe_step(config, shape, layout, bf16=config.train.precision != "fp32")
    computing = step.micro_steps * _count_compute_launches(step)
    if step.is_sharded:
        moving = shape.layers * _count_fsdp_launches(step)
    else:
        moving = shape.layers * _count_ddp_launches(step)
    updating = find_cost(config.optim.name, shape).launches(step)
    return computing + moving + CLIPPING_AND_LOGGING + updating


def _count_compute_launches(step: StepSpec) -> int:
    """Count the launches of one forward and backward pass."""
    if isinstance(step.shape, MeasuredModel) and step.shape.operations:
        return _count_measured_launches(step.shape, step)
    launches = COMPILED if step.compiled else EAGER
    per_block = launches.block
    if step.recompute:
        per_block += launches.recomputed_block
    loss_chunks = math.ceil(step.tokens / chunk_tokens(step.tokens))
    return step.shape.layers * per_block + loss_chunks * launches.loss_chunk + EMBEDDING_AND_FINAL_NORM


def _count_measured_launches(model: MeasuredModel, step: StepSpec) -> int:
    """Take each traced operation as a launch. Compiled, there is about one fused kernel between two matmuls."""
    launches = min(model.operations, 2 * model.matmuls) if step.compiled else model.operations
    if step.recompute:
        launches += launches // 3
    return launches


def _count_ddp_launches(step: StepSpec) -> int:
    """Count the launches that cast one block's weights and add up its gradients."""
    per_micro_step = 0
    if step.uses_buckets:
        per_micro_step += ADD_BLOCK
    if step.bf16 and not step.keep_weights:
        per_micro_step += CAST_BLOCK
    return step.micro_steps * per_micro_step


def _count_fsdp_launches(step: StepSpec) -> int:
    """Count the launches that gather one block's weights, and that add up and reduce its gradients."""
    gathers = 2 * step.micro_steps  # for each forward pass and each backward pass
    if step.keep_weights:
        gathers = 1
    reductions = step.micro_steps
    if step.keep_gradients:
        reductions = 1
    launches = gathers * GATHER_BLOCK + reductions * REDUCE_BLOCK
    if step.accumulates:
        launches += step.micro_steps * ADD_BLOCK
    return launches
