"""How many kernels, copies and collectives the host launches in a step, and how long that takes it.

The numbers were counted on the null GPU, and `tests/null_gpu/test_step.py` holds them against the real step.
"""

import math

from rankwise.config import Config
from rankwise.data.batches import plan_passes
from rankwise.model.shape import Shape, chunk_tokens
from rankwise.plan.layout import Layout
from rankwise.plan.memory import UPDATE_ELEMENTS

# The host's time for a launch, with the Python around it. FSDP's hooks add much Python and few launches.
# These are near the low end of the host times in docs/benchmarks.md, which are from a slow virtual core.
SECONDS_PER_LAUNCH = {"ddp": 30e-6, "fsdp": 50e-6, "hsdp": 50e-6}

# In each pass. The tables are by whether the model is compiled.
BLOCK = {True: 34, False: 66}  # forward and backward
RECOMPUTED_BLOCK = {True: 9, False: 28}
LOSS_CHUNK = {True: 7, False: 28}
EMBEDDING_AND_FINAL_NORM = 60
CASTING_BLOCK = 10  # its weights to bf16, and their gradients back
ADDING_BLOCK = 8  # its gradients to those of earlier passes, or into DDP's buckets
GATHERING_BLOCK = 5
REDUCING_BLOCK = 8

# Once in a step.
CLIPPING_AND_LOGGING = 25
UPDATE_BATCH = 5
BLOCK_MATRICES = 4
MUON_STACK = 35
MUON_SHAPES = 3


def host_seconds(config: Config, shape: Shape, layout: Layout) -> float:
    """Estimate the time in which the host can queue a step. No GPU finishes a step sooner."""
    return count_launches(config, shape, layout) * SECONDS_PER_LAUNCH[layout.parallel]


def count_launches(config: Config, shape: Shape, layout: Layout) -> int:
    """Estimate the launches of one rank in one step."""
    passes, size = plan_passes(config.train.batch, layout.ranks, layout.micro_batch)
    tokens = size * config.data.seq_len
    block = BLOCK[layout.compile]
    if layout.recompute:
        block += RECOMPUTED_BLOCK[layout.compile]
    loss = math.ceil(tokens / chunk_tokens(tokens)) * LOSS_CHUNK[layout.compile]
    computing = passes * (shape.layers * block + loss + EMBEDDING_AND_FINAL_NORM)
    moving = shape.layers * _moving_launches(config, layout, passes)
    return computing + moving + CLIPPING_AND_LOGGING + _optimizer_launches(config, shape, layout)


def _moving_launches(config: Config, layout: Layout, passes: int) -> int:
    """Count those that cast, add up and exchange one block's weights and gradients."""
    if layout.parallel == "ddp":
        each_pass = ADDING_BLOCK if passes > 1 or layout.ranks > 1 else 0
        if config.train.precision != "fp32" and not layout.keep_weights:
            each_pass += CASTING_BLOCK
        return passes * each_pass
    gathers = 1 if layout.keep_weights else 2 * passes
    reductions = 1 if layout.keep_gradients else passes
    adding = passes * ADDING_BLOCK if passes > 1 else 0
    return gathers * GATHERING_BLOCK + reductions * REDUCING_BLOCK + adding


def _optimizer_launches(config: Config, shape: Shape, layout: Layout) -> int:
    batch = UPDATE_ELEMENTS["cuda"]
    launches = math.ceil(shape.parameters / layout.shards / batch) * UPDATE_BATCH
    if config.optim.name == "adamw" and layout.compile and layout.parallel == "ddp" and layout.keep_weights:
        launches += shape.layers * BLOCK_MATRICES  # each is updated with its bf16 copy in a kernel of its own
    if config.optim.name == "muon":
        stacks = max(MUON_SHAPES, math.ceil(shape.block_parameters / layout.ranks / batch))
        launches += stacks * MUON_STACK
    return launches
