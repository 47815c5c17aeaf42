"""What `plan` foresees for a run. Memory is in GiB for one rank, unless its name says otherwise."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Scale:
    ranks: int
    fits: bool
    parallel: str
    micro_batch: int
    activation_checkpointing: bool
    gpu_memory_gib: float  # with the headroom
    mfu: float
    tokens_per_s: float
    hours: float
    gpu_hours: float
    cost: float | None  # in the unit of the site's cost_per_gpu_hour

    @property
    def settings(self) -> str:
        recompute = f"train.activation_checkpointing={str(self.activation_checkpointing).lower()}"
        return f"train.parallel={self.parallel} train.micro_batch={self.micro_batch} {recompute}"


@dataclass(frozen=True, kw_only=True)
class Plan(Scale):
    parameters: int
    gpu: str
    gpu_capacity_gib: float
    memory_parts_gib: dict[str, float]  # weights, gradients, optimizer, activations, logits, headroom
    nodes: int
    precision: str
    host_memory_gib: int  # to request, for each node
    cpus: int  # likewise
    checkpoint_gib: float
    disk_gib: float
    steps: int
    tokens: int
    tokens_per_parameter: float
    epochs: float | None
    mfu_source: str
    requeues: int | None  # None if the site names no time limit
    advice: list[str]
    scaling: list[Scale]  # on 1 to 256 GPUs
