"""How long a step takes on GPUs that nobody has timed: a share of their peak, plus communication that cannot hide.

A small step takes longer than that, because the GPU waits for the host to launch its kernels.
"""

import math
from dataclasses import dataclass

from rankwise.config import Config
from rankwise.core.gpus import Gpu
from rankwise.data.batches import plan_passes
from rankwise.model.shape import Shape
from rankwise.plan.launches import host_seconds
from rankwise.plan.layout import Layout

# nanoGPT, torchtitan and nanochat report an MFU of 37 to 46% on one node. Without tensor cores, the peak is nearer.
EFFICIENCY = {True: 0.4, False: 0.7}  # by whether the step is in bf16
HALF_SPEED_TOKENS = 256  # a pass of this many runs at half that rate
LATENCY_SECONDS = 20e-6  # of a collective, for each doubling of its ranks


@dataclass(frozen=True)
class Machines:
    gpu: Gpu
    node_ranks: int
    network: float  # bytes a second, in and out of a node
    bf16: bool


def step_seconds(config: Config, shape: Shape, layout: Layout, machines: Machines) -> float:
    """Estimate the time of a step. The host queues work while the GPU computes, so the slower of the two counts."""
    return max(gpu_seconds(config, shape, layout, machines), host_seconds(config, shape, layout))


def gpu_seconds(config: Config, shape: Shape, layout: Layout, machines: Machines) -> float:
    """Estimate the time of a step if the GPU never waited for the host."""
    passes, size = plan_passes(config.train.batch, layout.ranks, layout.micro_batch)
    tokens, element = size * config.data.seq_len, 2 if machines.bf16 else 4
    rate = machines.gpu.peak_flops(machines.bf16) * EFFICIENCY[machines.bf16]
    flops = shape.flops_per_token(config.data.seq_len) * (4 / 3 if layout.recompute else 1)
    one_pass = (tokens + HALF_SPEED_TOKENS) * flops / rate

    def ring(size: float, ranks: int, calls: int, crosses_nodes: bool, sharing: int = 1) -> float:
        bandwidth = min(machines.gpu.link * 1e9, machines.network / sharing if crosses_nodes else math.inf)
        return size * (ranks - 1) / ranks / bandwidth + calls * LATENCY_SECONDS * math.log2(ranks)

    wide = layout.shards > machines.node_ranks
    reduced = 2 if config.train.reduce_precision == "bf16" else 4
    gathering = ring(element * shape.parameters, layout.shards, shape.layers, wide)
    scattering = ring(reduced * shape.parameters, layout.shards, shape.layers, wide)
    each_pass = once = 0.0
    if layout.keep_weights:
        once += gathering
    else:
        each_pass += 2 * gathering
    if layout.keep_gradients:
        once += scattering
    else:
        each_pass += scattering
    # FSDP's traffic hides behind four fifths of a pass. What moves once a step has only one pass to hide behind.
    hidden = 0.8 * one_pass
    seconds = passes * one_pass + (passes - 1) * max(0, each_pass - hidden) + max(0, each_pass + once - hidden)
    # Replicas add up their gradients once a step, behind the last backward pass. A node's shards share its network.
    several, sharing = layout.ranks > machines.node_ranks, min(layout.shards, machines.node_ranks)
    adding = ring(2 * reduced * shape.parameters / layout.shards, layout.replicas, shape.layers, several, sharing)
    seconds += max(0, adding - 2 / 3 * one_pass)
    if config.optim.name == "muon":  # five rounds of three matmuls on each matrix, and then the owners hand them out
        matrices = [size for name, size in shape.tensors().items() if name.startswith("layers.") and len(size) == 2]
        work = sum(10 * min(size) ** 2 * (2 * max(size) + min(size)) for size in matrices)
        seconds += work / min(layout.ranks, len(matrices)) / rate
        calls = 1 if 4 * layout.ranks <= len(matrices) else min(layout.replicas, len(matrices))  # or each broadcasts
        seconds += ring(element * shape.block_parameters / layout.shards, layout.replicas, calls, several, sharing)
    return seconds
