"""Estimates the time of a step without running it.

The time is that of the matmuls at a fixed fraction of the GPU's peak, plus the communication that does not overlap with
them. A small step takes longer than that, because the GPU waits for the host to launch its kernels.
"""

import math
from dataclasses import dataclass

from rankwise.config import Config
from rankwise.core.gpus import Gpu
from rankwise.model.measured import ModelFacts
from rankwise.plan.launches import host_seconds
from rankwise.plan.layout import Layout, describe_step
from rankwise.plan.optimizers import find_cost
from rankwise.plan.step import StepSpec, count_trained

BF16_EFFICIENCY = 0.4  # nanoGPT, torchtitan and nanochat report an MFU of 37 to 46% on one node
FP32_EFFICIENCY = 0.7  # without tensor cores, the peak is easier to approach
HALF_SPEED_TOKENS = 256  # a micro-step of this many tokens reaches half of that efficiency
RECOMPUTE_FACTOR = 4 / 3  # a second forward pass, where the backward pass counts as two
LATENCY_SECONDS = 20e-6  # of a collective, for each doubling of its ranks
FSDP_OVERLAP = 0.8  # the fraction of a micro-step during which FSDP can communicate
BACKWARD_FRACTION = 2 / 3  # of a micro-step


@dataclass(frozen=True)
class Machines:
    """The GPUs of a run, and the network between their nodes."""

    gpu: Gpu
    node_ranks: int
    network_bytes_per_s: float  # into and out of one node
    bf16: bool  # whether the matmuls run in bf16 that is not emulated

    @property
    def efficiency(self) -> float:
        """The fraction of the GPU's peak that large matmuls reach."""
        return BF16_EFFICIENCY if self.bf16 else FP32_EFFICIENCY

    @property
    def peak_flops(self) -> float:
        return self.gpu.peak_flops(self.bf16)


@dataclass(frozen=True)
class _Ring:
    """A group of ranks that does collectives together."""

    ranks: int
    bytes_per_s: float

    def seconds(self, size: float, collectives: int) -> float:
        """Return the time to gather or scatter `size` bytes in all, with this many collectives."""
        transfer = size * (self.ranks - 1) / self.ranks / self.bytes_per_s
        return transfer + collectives * LATENCY_SECONDS * math.log2(self.ranks)


def step_seconds(config: Config, shape: ModelFacts, layout: Layout, machines: Machines) -> float:
    """Estimate the time of a step. The host launches work while the GPU computes, so the slower of the two counts."""
    return max(gpu_seconds(config, shape, layout, machines), host_seconds(config, shape, layout))


def gpu_seconds(config: Config, shape: ModelFacts, layout: Layout, machines: Machines) -> float:
    """Estimate the time of a step if the GPU never waited for the host."""
    step = describe_step(config, shape, layout, bf16=machines.bf16)
    flops_per_s = machines.peak_flops * machines.efficiency
    flops_per_token: float = shape.flops_per_token(step.seq_len)
    if step.recompute:
        flops_per_token *= RECOMPUTE_FACTOR
    micro_step_seconds = (step.tokens + HALF_SPEED_TOKENS) * flops_per_token / flops_per_s
    seconds = _forward_backward_seconds(step, micro_step_seconds, _shard_ring(step, machines))

    # Replicas all-reduce their gradients once per step, during the last backward pass. That sends each byte twice.
    replicas = _replica_ring(step, machines)
    all_reduce = replicas.seconds(2 * step.reduced_bytes * count_trained(shape) / step.shards, shape.layers)
    seconds += max(0, all_reduce - BACKWARD_FRACTION * micro_step_seconds)

    optimizer = find_cost(config.optim.name, shape)
    traffic = optimizer.traffic(step)
    seconds += optimizer.flops(step) / flops_per_s
    seconds += replicas.seconds(traffic.bytes_sent, traffic.collectives)
    return seconds


def _forward_backward_seconds(step: StepSpec, micro_step_seconds: float, shards: _Ring) -> float:
    """Return the time of all micro-steps, including the time that they wait for FSDP's collectives."""
    shape = step.shape
    all_gather = shards.seconds(step.gathered_bytes * shape.parameters, shape.layers)
    reduce_scatter = shards.seconds(step.reduced_bytes * count_trained(shape), shape.layers)
    per_micro_step = 0.0
    per_step = 0.0
    if step.keep_weights:
        per_step += all_gather
    else:
        per_micro_step += 2 * all_gather  # for the forward pass and for the backward pass
    if step.keep_gradients:
        per_step += reduce_scatter
    else:
        per_micro_step += reduce_scatter

    # What is sent once per step can overlap with only one micro-step.
    overlap = FSDP_OVERLAP * micro_step_seconds
    usual_wait = max(0, per_micro_step - overlap)
    longest_wait = max(0, per_micro_step + per_step - overlap)
    return step.micro_steps * micro_step_seconds + (step.micro_steps - 1) * usual_wait + longest_wait


def _shard_ring(step: StepSpec, machines: Machines) -> _Ring:
    """Describe the ranks that together hold one copy of the model."""
    bytes_per_s = machines.gpu.link_bytes_per_s
    if step.shards > machines.node_ranks:
        bytes_per_s = min(bytes_per_s, machines.network_bytes_per_s)
    return _Ring(step.shards, bytes_per_s)


def _replica_ring(step: StepSpec, machines: Machines) -> _Ring:
    """Describe the ranks that hold the same shard."""
    bytes_per_s = machines.gpu.link_bytes_per_s
    if step.ranks > machines.node_ranks:
        rings_per_node = min(step.shards, machines.node_ranks)  # they share the node's network
        bytes_per_s = min(bytes_per_s, machines.network_bytes_per_s / rings_per_node)
    return _Ring(step.replicas, bytes_per_s)
