"""The results of `plan`. Memory is in GiB for one rank, unless the name of a field says otherwise."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Scale:
    """The estimate for a run on one number of GPUs."""

    ranks: int
    fits: bool
    parallel: str
    micro_batch: int
    activation_checkpointing: bool
    gpu_memory_gib: float  # including the headroom
    mfu: float
    tokens_per_s: float
    hours: float
    gpu_hours: float
    cost: float | None  # in the unit of the site's cost_per_gpu_hour

    @property
    def settings(self) -> str:
        """The overrides that give this layout."""
        recompute = f"train.activation_checkpointing={str(self.activation_checkpointing).lower()}"
        return f"train.parallel={self.parallel} train.micro_batch={self.micro_batch} {recompute}"


@dataclass(frozen=True, kw_only=True)
class Plan(Scale):
    """The estimate for the requested number of GPUs, with more detail and with advice."""

    parameters: int
    gpu: str
    gpu_capacity_gib: float
    memory_parts_gib: dict[str, float]  # weights, gradients, optimizer, activations, logits, headroom
    nodes: int
    precision: str
    host_memory_gib: int  # to request for each node
    cpus: int  # to request for each node
    checkpoint_gib: float
    disk_gib: float
    steps: int
    tokens: int
    tokens_per_parameter: float
    epochs: float | None  # None if the amount of data is not known
    mfu_source: str
    requeues: int | None  # None if there is no time limit
    advice: list[str]
    scaling: list[Scale]  # on 1 to 256 GPUs
    trained_parameters: int = 0  # fewer than `parameters` under LoRA
    memory_is_known: bool = True  # if not, the figures leave out the activations and the logits
    cost_unit: str | None = None  # the site's name for the unit of `cost`


def format_amount(amount: float) -> str:
    """Write hours or money, with more decimals for a smaller amount."""
    if amount >= 100:
        return f"{amount:,.0f}"
    if amount >= 1:
        return f"{amount:.1f}"
    if amount >= 0.01:
        return f"{amount:.2f}"
    return f"{amount:.4f}"
