"""Fitting a run onto the hardware. None of this changes what a step computes, so a resume may choose anew."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from rankwise.config import Config
from rankwise.core.console import format_bytes, log
from rankwise.core.hardware import Hardware
from rankwise.data.batches import plan_passes
from rankwise.errors import UserError
from rankwise.model.shape import Shape
from rankwise.plan.memory import Memory, Step, estimate

LAYOUT_KEYS = (
    "micro_batch",
    "device",
    "parallel",
    "shard_ranks",
    "compile",
    "activation_checkpointing",
    "keep_weights",
    "keep_gradients",
)
CONTEXT_BYTES = 2 * 2**30  # of a GPU, for the CUDA context, cuBLAS and NCCL
SLACK = 0.1  # of the tensors, for fragmentation; also the estimate's own error
SPARE_SHARE = 0.75  # keeping weights or gradients is not worth filling more of the memory than this
ENOUGH_TOKENS = 4096  # in a pass, to keep a GPU busy
NETWORK_TOKENS = 12_288  # and to hide the gathering of weights from other nodes
MOST_TOKENS = {"cuda": 32_768, "cpu": 8192}  # a larger pass is no faster
MOST_RANKS = 1024
# Compiling takes about a minute, which a smaller or shorter run does not win back.
COMPILE_PARAMETERS = 10_000_000
COMPILE_STEPS = 100


@dataclass(frozen=True)
class Layout:
    device: Literal["cpu", "cuda"]
    ranks: int
    parallel: Literal["ddp", "fsdp", "hsdp"]
    shards: int  # each weight is cut over this many neighbouring ranks, and such groups are replicas of each other
    micro_batch: int
    compile: bool
    recompute: bool
    keep_weights: bool = False  # the weights that matmuls read stay whole and in their dtype for a whole step
    keep_gradients: bool = False  # FSDP adds up whole gradients over the passes, and reduces them once

    @property
    def replicas(self) -> int:
        return self.ranks // self.shards


def choose_layout(config: Config, shape: Shape, hardware: Hardware, earlier: Layout | None = None) -> Layout:
    """`earlier` was chosen under the same settings. A run is refused only if it is sure not to fit."""
    same_hardware = earlier and (earlier.device, earlier.ranks) == (hardware.device, hardware.ranks)
    if earlier and same_hardware and fits(config, shape, hardware, earlier):
        return earlier
    layout = best_layout(config, shape, hardware)
    if not fits(config, shape, hardware, layout):
        tensors = count_memory(config, shape, hardware, layout).total
        problem = (
            f"A rank would hold about {format_bytes(tensors)} of tensors, and has {format_bytes(hardware.memory)}."
        )
        if tensors * (1 - SLACK) > hardware.memory:
            raise UserError(f"{problem} {smallest_change(config, shape, hardware)}")
        log.warning(f"{problem} That may be too tight. {smallest_change(config, shape, hardware)}")
    return layout


def best_layout(config: Config, shape: Shape, hardware: Hardware) -> Layout:
    """The first that fits with a pass large enough; else the first that fits at all; else the least hungry."""
    options = [_widened(config, shape, hardware, layout) for layout in _candidates(config, shape, hardware)]
    fitting = [layout for layout in options if _may_choose(config, shape, hardware, layout)]
    share = -(-config.train.batch // hardware.ranks)

    def has_enough(layout: Layout, tokens: float) -> bool:
        once_a_step = layout.keep_weights and layout.keep_gradients
        if tokens and layout.shards > hardware.node_ranks and not once_a_step:
            tokens = NETWORK_TOKENS
        return layout.micro_batch >= min(share, tokens // config.data.seq_len)

    # Recomputing costs a third more work, which is more than a pass of a quarter of the size loses.
    tiers = (ENOUGH_TOKENS, False), (ENOUGH_TOKENS / 4, False), (ENOUGH_TOKENS, True), (0, False), (0, True)
    for tokens, recompute in tiers:
        for layout in fitting:
            if has_enough(layout, tokens) and layout.recompute == recompute:
                return layout
    return min(options, key=lambda layout: count_memory(config, shape, hardware, layout).total)


def count_memory(config: Config, shape: Shape, hardware: Hardware, layout: Layout) -> Memory:
    passes, size = plan_passes(config.train.batch, layout.ranks, layout.micro_batch)
    return estimate(
        Step(
            shape=shape,
            device=layout.device,
            seq_len=config.data.seq_len,
            tokens=size * config.data.seq_len,
            passes=passes,
            ranks=layout.ranks,
            shards=None if layout.parallel == "ddp" else layout.shards,
            muon=config.optim.name == "muon",
            bf16=uses_bf16(config, hardware),
            reduce_bf16=config.train.reduce_precision == "bf16",
            recompute=layout.recompute,
            compiled=layout.compile,
            keep_weights=layout.keep_weights,
            keep_gradients=layout.keep_gradients,
        )
    )


def uses_bf16(config: Config, hardware: Hardware) -> bool:
    return config.train.precision == "bf16" or (config.train.precision == "auto" and hardware.bf16)


def headroom(tensors: float, hardware: Hardware) -> float:
    return SLACK * tensors + CONTEXT_BYTES * (hardware.device == "cuda")


def fits(config: Config, shape: Shape, hardware: Hardware, layout: Layout) -> bool:
    tensors = count_memory(config, shape, hardware, layout).total
    return tensors + headroom(tensors, hardware) <= hardware.memory


def smallest_change(config: Config, shape: Shape, hardware: Hardware) -> str:
    """For a run that does not fit: settings that cost nothing come first, then more GPUs, then another experiment."""

    def fitted(changes: dict[str, Any], on: Hardware = hardware, seq_len: int = config.data.seq_len) -> str | None:
        data = config.data.model_copy(update={"seq_len": seq_len})
        changed = config.model_copy(update={"train": config.train.model_copy(update=changes), "data": data})
        if not fits(changed, shape, on, layout := best_layout(changed, shape, on)):
            return None
        chosen: dict[str, Any] = {"micro_batch": layout.micro_batch, "parallel": layout.parallel}
        chosen |= {"activation_checkpointing": str(layout.recompute).lower(), "shard_ranks": "none"}
        chosen |= {key: str(getattr(layout, key)).lower() for key in ("keep_weights", "keep_gradients")}
        pinned = [key for key, value in changes.items() if getattr(config.train, key) != value]
        return "".join(f" train.{key}={chosen[key]}" for key in pinned)

    micro: dict[str, Any] = {"micro_batch": "auto"}
    spread: dict[str, Any] = {"parallel": "auto", "shard_ranks": None}
    keeping: dict[str, Any] = {"keep_weights": "auto", "keep_gradients": "auto"}
    free = micro | spread | keeping | {"activation_checkpointing": "auto"}
    for changes in (keeping, micro, spread, {"activation_checkpointing": "auto"}, micro | spread, free):
        if words := fitted(changes):
            return f"It fits with{words}."
    per_node = hardware.node_gpus or hardware.node_ranks
    counts = [*range(2, per_node), *range(per_node, MOST_RANKS + 1, per_node)] if hardware.device == "cuda" else []
    for ranks in (ranks for ranks in counts if ranks > hardware.ranks):
        for changes in ({"shard_ranks": None}, free):
            if (words := fitted(changes, replace(hardware, ranks=ranks, node_ranks=min(ranks, per_node)))) is not None:
                return f"It fits with --ranks {ranks}{words}."
    for seq_len in (2**power for power in range(20, 6, -1) if 2**power < config.data.seq_len):
        if (words := fitted(free, seq_len=seq_len)) is not None:
            return f"It fits with data.seq_len={seq_len}{words}."
    return "Choose a smaller model."


def _candidates(config: Config, shape: Shape, hardware: Hardware) -> Iterator[Layout]:
    """Those with the least communication first."""
    train, ranks = config.train, hardware.ranks
    kinds: list[Literal["ddp", "fsdp", "hsdp"]] = ["ddp", "hsdp", "fsdp"]
    useful = {"ddp": True, "hsdp": ranks > hardware.node_ranks > 1, "fsdp": ranks > 1}
    worth_compiling = shape.block_parameters >= COMPILE_PARAMETERS and config.steps >= COMPILE_STEPS
    compile_ = worth_compiling if train.compile == "auto" else train.compile
    if hardware.device == "cuda" and train.precision == "bf16" and not hardware.bf16:
        compile_ = False  # torch.compile refuses emulated bf16
    recomputing = train.activation_checkpointing
    for parallel in [kind for kind in kinds if useful[kind]] if train.parallel == "auto" else [train.parallel]:
        shards = {"ddp": 1, "fsdp": ranks, "hsdp": train.shard_ranks or _hsdp_shards(hardware)}[parallel]
        if ranks % shards:
            raise UserError(f"{ranks} ranks do not divide into groups of {shards}. Set train.shard_ranks to a divisor.")
        for recompute in (False, True) if recomputing == "auto" else (recomputing,):
            for keep_weights, keep_gradients in _what_to_keep(config, hardware, parallel):
                yield Layout(
                    hardware.device, ranks, parallel, shards, 1, compile_, recompute, keep_weights, keep_gradients
                )


def _what_to_keep(config: Config, hardware: Hardware, parallel: str) -> list[tuple[bool, bool]]:
    """List the choices for keeping weights and gradients that the settings allow, the fastest first."""
    train = config.train
    weights = (True, False) if train.keep_weights == "auto" else (train.keep_weights,)
    gradients = (True, False) if train.keep_gradients == "auto" else (train.keep_gradients,)
    if parallel != "ddp":
        return list(itertools.product(weights, gradients))
    # DDP has whole gradients anyway, and in fp32 it needs no copies. Whether a CPU has bf16 is not known here.
    may_use_bf16 = uses_bf16(config, hardware) or (train.precision == "auto" and hardware.device == "cpu")
    return [(keep, False) for keep in weights] if may_use_bf16 else [(False, False)]


def _may_choose(config: Config, shape: Shape, hardware: Hardware, layout: Layout) -> bool:
    """Say whether a layout fits. What it keeps without being told to may take only spare memory."""
    train = config.train
    keeps_weights = layout.keep_weights and train.keep_weights == "auto"
    keeps_gradients = layout.keep_gradients and train.keep_gradients == "auto"
    if keeps_weights or keeps_gradients:
        hardware = replace(hardware, memory=round(SPARE_SHARE * hardware.memory))
    return fits(config, shape, hardware, layout)


def _widened(config: Config, shape: Shape, hardware: Hardware, layout: Layout) -> Layout:
    """With the largest micro-batch that fits, if the settings leave that open."""
    batch, ranks = config.train.batch, hardware.ranks
    if config.train.micro_batch != "auto":
        return replace(layout, micro_batch=config.train.micro_batch)
    size = max(1, MOST_TOKENS[hardware.device] // config.data.seq_len)
    while True:
        layout = replace(layout, micro_batch=plan_passes(batch, ranks, size)[1])
        if layout.micro_batch == 1 or _may_choose(config, shape, hardware, layout):
            return layout
        size = layout.micro_batch - 1 - layout.micro_batch // 16


def _hsdp_shards(hardware: Hardware) -> int:
    """Shard within a node, where the links are fast. A single node is halved, which is mostly of use for trying it."""
    halve = hardware.node_ranks == hardware.ranks and hardware.ranks % 2 == 0
    return hardware.ranks // 2 if halve else hardware.node_ranks
