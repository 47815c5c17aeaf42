"""Chooses how a run is spread over the hardware, so that it fits in memory and runs fast.

The layout does not change what a step computes, so a resumed run may choose another one.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from rankwise.config import Config
from rankwise.core.console import format_bytes, log
from rankwise.core.hardware import Hardware
from rankwise.data.batches import plan_micro_steps
from rankwise.errors import UserError
from rankwise.model.measured import MeasuredModel, ModelFacts
from rankwise.model.shape import resolve_shape
from rankwise.plan.measured_memory import estimate_measured_peak
from rankwise.plan.memory import Memory, estimate_peak
from rankwise.plan.optimizers import count_held_state, find_cost
from rankwise.plan.step import StepSpec

Parallelism = Literal["ddp", "fsdp", "hsdp"]

# The keys of the train section that decide the layout.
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
CUDA_CONTEXT_BYTES = 2 * 2**30  # for the CUDA context, cuBLAS and NCCL
MARGIN = 0.1  # of the tensors' size, for fragmentation and for the error of the estimate
MAX_FILL_FOR_KEEPING = 0.75  # keeping weights or gradients is not worth filling more of the memory than this
MAX_FILL_IF_UNKNOWN = 0.5  # the rest is left to activations that could not be counted

# Sizes of a micro-batch, in tokens.
BUSY_GPU_TOKENS = 4096  # keeps a GPU busy
BUSY_NETWORK_TOKENS = 12_288  # also takes longer than gathering the weights from other nodes
MAX_TOKENS = {"cuda": 32_768, "cpu": 8192}  # a larger one is no faster
CAREFUL_TOKENS = 1024  # if the activations could not be counted
# The tokens that a micro-batch must have and whether blocks are recomputed, from the best choice to the worst.
# Recomputing costs a third more work, which is more than a micro-batch of a quarter of the size loses.
PREFERENCES = ((BUSY_GPU_TOKENS, False), (BUSY_GPU_TOKENS // 4, False), (BUSY_GPU_TOKENS, True), (0, False), (0, True))

# Compiling takes about a minute, which a smaller or shorter run does not win back.
MIN_COMPILE_PARAMETERS = 10_000_000
MIN_COMPILE_STEPS = 100

# What `smallest_change` may suggest.
MAX_RANKS = 1024
SEQ_LENS = [2**power for power in range(20, 6, -1)]
AUTO_KEEPING: dict[str, Any] = {"keep_weights": "auto", "keep_gradients": "auto"}
AUTO_MICRO_BATCH: dict[str, Any] = {"micro_batch": "auto"}
AUTO_PARALLEL: dict[str, Any] = {"parallel": "auto", "shard_ranks": None}
AUTO_RECOMPUTE: dict[str, Any] = {"activation_checkpointing": "auto"}
ALL_AUTO = AUTO_MICRO_BATCH | AUTO_PARALLEL | AUTO_KEEPING | AUTO_RECOMPUTE
CHANGES = (AUTO_KEEPING, AUTO_MICRO_BATCH, AUTO_PARALLEL, AUTO_RECOMPUTE, AUTO_MICRO_BATCH | AUTO_PARALLEL, ALL_AUTO)


@dataclass(frozen=True)
class Layout:
    """The values that the layout keys have in one attempt. The field names are stored in the run's events."""

    device: Literal["cpu", "cuda"]
    ranks: int
    parallel: Parallelism
    shards: int  # each weight is split over this many neighbouring ranks, and such groups are replicas of each other
    micro_batch: int
    compile: bool
    recompute: bool  # activation checkpointing
    keep_weights: bool = False  # the weights that matmuls read stay unsharded and in their dtype for the whole step
    keep_gradients: bool = False  # FSDP adds up unsharded gradients over the micro-steps, and reduces them once

    @property
    def replicas(self) -> int:
        return self.ranks // self.shards


def parse_layout(stored: dict[str, Any]) -> Layout | None:
    """Return the layout that an attempt has recorded, or None if the record is damaged."""
    try:
        layout = TypeAdapter(Layout).validate_python(stored)
    except ValidationError:
        return None
    is_possible = min(layout.ranks, layout.shards, layout.micro_batch) > 0 and layout.ranks % layout.shards == 0
    if is_possible and stored.keys() <= vars(layout).keys():
        return layout
    return None


def choose_layout(config: Config, shape: ModelFacts, hardware: Hardware, earlier: Layout | None = None) -> Layout:
    """Return the layout to train with. Refuse the run only if it is certain not to fit.

    `earlier` is the layout of an earlier attempt with the same settings. It is used again if it still suits.
    """
    if isinstance(shape, MeasuredModel) and shape.needs_gpu and hardware.device == "cpu":
        raise UserError(
            f"{shape.needs_gpu} asks for a GPU, but this run would train on the CPU. Run it on a GPU, or leave the "
            "device to rankwise: remove .cuda(), and give each new tensor the device of the input."
        )
    if earlier:
        is_same_hardware = earlier.device == hardware.device and earlier.ranks == hardware.ranks
        if is_same_hardware and fits(config, shape, hardware, earlier):
            return earlier
    layout = best_layout(config, shape, hardware)
    _point_out_limits(config, shape, layout)
    if fits(config, shape, hardware, layout):
        return layout
    tensors = count_memory(config, shape, hardware, layout).total
    problem = f"A rank would hold about {format_bytes(tensors)} of tensors, and has {format_bytes(hardware.memory)}."
    fix = smallest_change(config, shape, hardware)
    if tensors * (1 - MARGIN) > hardware.memory:
        raise UserError(f"{problem} {fix}")
    log.warning(f"{problem} That may not be enough. {fix}")
    return layout


def best_layout(config: Config, shape: ModelFacts, hardware: Hardware) -> Layout:
    """Return the best layout that fits. If none fits, return the one that needs the least memory."""
    candidates = [
        _with_largest_micro_batch(config, shape, hardware, layout)
        for layout in _list_candidates(config, shape, hardware)
    ]
    allowed = [layout for layout in candidates if _is_allowed(config, shape, hardware, layout)]
    for min_tokens, recompute in PREFERENCES:
        for layout in allowed:
            if layout.recompute == recompute and _has_enough_tokens(config, hardware, layout, min_tokens):
                return layout
    if explain_unknown_memory(shape):  # then the count does not show what recomputing saves
        candidates.sort(key=lambda layout: not layout.recompute)
    return min(candidates, key=lambda layout: count_memory(config, shape, hardware, layout).total)


def describe_step(config: Config, shape: ModelFacts, layout: Layout, *, bf16: bool) -> StepSpec:
    """Collect the facts that the estimates need."""
    if isinstance(shape, MeasuredModel) and config.model.is_builtin and not config.train.loss:
        shape = resolve_shape(config.model, config.data.seq_len, shape.vocab)  # only the optimizer is the user's
    micro_steps, micro_batch = plan_micro_steps(config.train.batch, layout.ranks, layout.micro_batch)
    return StepSpec(
        shape=shape,
        device=layout.device,
        seq_len=config.data.seq_len,
        tokens=micro_batch * config.data.seq_len,
        micro_steps=micro_steps,
        ranks=layout.ranks,
        is_sharded=layout.parallel != "ddp",
        shards=layout.shards,
        bf16=bf16,
        reduce_bf16=config.train.reduce_precision == "bf16",
        recompute=layout.recompute,
        compiled=layout.compile,
        keep_weights=layout.keep_weights,
        keep_gradients=layout.keep_gradients,
    )


def count_memory(config: Config, shape: ModelFacts, hardware: Hardware, layout: Layout) -> Memory:
    """Estimate the bytes of one rank's tensors at the peak of a step."""
    step = describe_step(config, shape, layout, bf16=uses_bf16(config, hardware))
    state = count_held_state(config.optim.name, shape, layout.shards)
    workspace = find_cost(config.optim.name, shape).workspace_bytes(step)
    if isinstance(step.shape, MeasuredModel):
        return estimate_measured_peak(step.shape, step, optimizer_state=state, optimizer_workspace=workspace)
    return estimate_peak(step, optimizer_state=state, optimizer_workspace=workspace)


def explain_unknown_memory(shape: ModelFacts) -> str | None:
    """Return a sentence that says why the activations are not counted, or None if they are."""
    if isinstance(shape, MeasuredModel) and shape.why_memory_is_unknown:
        return f"rankwise does not know the memory of this model's activations, because {shape.why_memory_is_unknown}."
    return None


def explain_unsharded(shape: ModelFacts, layout: Layout) -> str | None:
    """Return a sentence if a layout needs blocks, and most of the model is outside them."""
    if not isinstance(shape, MeasuredModel) or not shape.why_not_sharded:
        return None
    needs_blocks = layout.shards > 1 or layout.recompute
    if not needs_blocks or 2 * shape.block_parameters > shape.parameters:
        return None
    return f"FSDP and activation checkpointing save little memory here, because {shape.why_not_sharded}."


def uses_bf16(config: Config, hardware: Hardware) -> bool:
    """Tell whether the matmuls run in bf16 on this hardware."""
    if config.train.precision == "auto":
        return hardware.bf16
    return config.train.precision == "bf16"


def headroom(tensors: float, hardware: Hardware) -> float:
    """Return the bytes that a rank needs in addition to its tensors."""
    if hardware.device == "cuda":
        return MARGIN * tensors + CUDA_CONTEXT_BYTES
    return MARGIN * tensors


def fits(config: Config, shape: ModelFacts, hardware: Hardware, layout: Layout) -> bool:
    """Tell whether a rank's tensors and headroom fit in its memory."""
    tensors = count_memory(config, shape, hardware, layout).total
    return tensors + headroom(tensors, hardware) <= hardware.memory


def smallest_change(config: Config, shape: ModelFacts, hardware: Hardware) -> str:
    """Return a sentence that says how to make a run fit.

    Other layout settings come first, since they cost nothing. Then come more GPUs, and then shorter sequences.
    """
    for changes in CHANGES:
        overrides = _find_overrides(config, shape, hardware, changes)
        if overrides:
            return _it_fits_with(*overrides)
    for larger in _list_larger_hardware(hardware):
        for changes in ({"shard_ranks": None}, ALL_AUTO):
            overrides = _find_overrides(config, shape, larger, changes)
            if overrides is not None:
                return _it_fits_with(f"--ranks {larger.ranks}", *overrides)
    for seq_len in SEQ_LENS:
        if seq_len < config.data.seq_len:
            shorter = config.model_copy(update={"data": config.data.model_copy(update={"seq_len": seq_len})})
            overrides = _find_overrides(shorter, shape, hardware, ALL_AUTO)
            if overrides is not None:
                return _it_fits_with(f"data.seq_len={seq_len}", *overrides)
    return "Choose a smaller model."


def _point_out_limits(config: Config, shape: ModelFacts, layout: Layout) -> None:
    unknown = explain_unknown_memory(shape)
    if unknown and config.train.micro_batch == "auto":
        log.info(f"{unknown} It chooses train.micro_batch={layout.micro_batch}. A larger one is faster if it fits.")
    unsharded = explain_unsharded(shape, layout)
    if unsharded:
        log.warning(unsharded)


def _it_fits_with(*arguments: str) -> str:
    return f"It fits with {' '.join(arguments)}."


def _find_overrides(config: Config, shape: ModelFacts, hardware: Hardware, changes: dict[str, Any]) -> list[str] | None:
    """Choose a layout with these changes to the train section. Return the overrides for it, or None if none fits."""
    changed = config.with_train(**changes)
    layout = best_layout(changed, shape, hardware)
    if not fits(changed, shape, hardware, layout):
        return None
    chosen = {
        "micro_batch": layout.micro_batch,
        "parallel": layout.parallel,
        "shard_ranks": None,
        "activation_checkpointing": layout.recompute,
        "keep_weights": layout.keep_weights,
        "keep_gradients": layout.keep_gradients,
    }
    changed_keys = [key for key, value in changes.items() if getattr(config.train, key) != value]
    return [f"train.{key}={chosen[key]}".lower() for key in changed_keys]


def _list_larger_hardware(hardware: Hardware) -> Iterator[Hardware]:
    """Yield the same hardware with more and more GPUs. Beyond one node, only full nodes are added."""
    if hardware.device != "cuda":
        return
    node_gpus = hardware.node_gpus or hardware.node_ranks
    for ranks in [*range(2, node_gpus), *range(node_gpus, MAX_RANKS + 1, node_gpus)]:
        if ranks > hardware.ranks:
            yield replace(hardware, ranks=ranks, node_ranks=min(ranks, node_gpus))


def _list_candidates(config: Config, shape: ModelFacts, hardware: Hardware) -> Iterator[Layout]:
    """Yield the layouts that the settings allow, with a micro-batch of 1. Those that communicate least come first."""
    should_compile = _should_compile(config, shape, hardware)
    for parallel in _list_parallelisms(config, hardware):
        shards = _count_shards(config, hardware, parallel)
        for recompute in _list_choices(config.train.activation_checkpointing, preferred=False):
            for keep_weights, keep_gradients in _list_what_to_keep(config, hardware, parallel):
                yield Layout(
                    device=hardware.device,
                    ranks=hardware.ranks,
                    parallel=parallel,
                    shards=shards,
                    micro_batch=1,
                    compile=should_compile,
                    recompute=recompute,
                    keep_weights=keep_weights,
                    keep_gradients=keep_gradients,
                )


def _list_choices(setting: bool | Literal["auto"], *, preferred: bool) -> list[bool]:
    if setting == "auto":
        return [preferred, not preferred]
    return [setting]


def _should_compile(config: Config, shape: ModelFacts, hardware: Hardware) -> bool:
    if hardware.device == "cuda" and config.train.precision == "bf16" and not hardware.bf16:
        return False  # torch.compile refuses emulated bf16
    if config.train.compile == "auto":
        return shape.block_parameters >= MIN_COMPILE_PARAMETERS and config.steps >= MIN_COMPILE_STEPS
    return config.train.compile


def _list_parallelisms(config: Config, hardware: Hardware) -> list[Parallelism]:
    if config.train.parallel != "auto":
        return [config.train.parallel]
    useful: list[Parallelism] = ["ddp"]
    if hardware.ranks > hardware.node_ranks > 1:
        useful.append("hsdp")
    if hardware.ranks > 1:
        useful.append("fsdp")
    return useful


def _count_shards(config: Config, hardware: Hardware, parallel: Parallelism) -> int:
    """Return the number of ranks over which each weight is split."""
    ranks = hardware.ranks
    if parallel == "ddp":
        return 1
    if parallel == "fsdp":
        return ranks
    if config.train.shard_ranks:
        shards = config.train.shard_ranks
    elif hardware.node_ranks == ranks and ranks % 2 == 0:
        shards = ranks // 2  # on a single node, HSDP is mostly useful for trying it out
    else:
        shards = hardware.node_ranks  # the links within a node are fast
    if ranks % shards:
        raise UserError(f"{ranks} ranks do not divide into groups of {shards}. Set train.shard_ranks to a divisor.")
    return shards


def _list_what_to_keep(config: Config, hardware: Hardware, parallel: Parallelism) -> list[tuple[bool, bool]]:
    """List the pairs of keep_weights and keep_gradients that the settings allow, the fastest first."""
    weights = _list_choices(config.train.keep_weights, preferred=True)
    gradients = _list_choices(config.train.keep_gradients, preferred=True)
    if parallel == "ddp":
        gradients = [False]  # DDP has unsharded gradients anyway
        cpu_may_have_bf16 = config.train.precision == "auto" and hardware.device == "cpu"  # only a rank can tell
        if not uses_bf16(config, hardware) and not cpu_may_have_bf16:
            weights = [False]  # in fp32, DDP needs no copies
    return list(itertools.product(weights, gradients))


def _is_allowed(config: Config, shape: ModelFacts, hardware: Hardware, layout: Layout) -> bool:
    """Tell whether a layout fits. If it keeps weights or gradients by our choice, it must leave memory to spare."""
    chose_weights = layout.keep_weights and config.train.keep_weights == "auto"
    chose_gradients = layout.keep_gradients and config.train.keep_gradients == "auto"
    if explain_unknown_memory(shape):
        hardware = replace(hardware, memory=round(MAX_FILL_IF_UNKNOWN * hardware.memory))
    elif chose_weights or chose_gradients:
        hardware = replace(hardware, memory=round(MAX_FILL_FOR_KEEPING * hardware.memory))
    return fits(config, shape, hardware, layout)


def _has_enough_tokens(config: Config, hardware: Hardware, layout: Layout, min_tokens: int) -> bool:
    """Tell whether the micro-batch has `min_tokens`, or else is all that a rank gets of the batch."""
    crosses_nodes = layout.shards > hardware.node_ranks
    exchanges_once_per_step = layout.keep_weights and layout.keep_gradients
    if min_tokens and crosses_nodes and not exchanges_once_per_step:
        min_tokens = BUSY_NETWORK_TOKENS
    sequences_per_rank = math.ceil(config.train.batch / hardware.ranks)
    return layout.micro_batch >= min(sequences_per_rank, min_tokens // config.data.seq_len)


def _with_largest_micro_batch(config: Config, shape: ModelFacts, hardware: Hardware, layout: Layout) -> Layout:
    """Return the layout with the largest micro-batch that fits, or with the micro-batch that the settings give."""
    if config.train.micro_batch != "auto":
        return replace(layout, micro_batch=config.train.micro_batch)
    max_tokens = CAREFUL_TOKENS if explain_unknown_memory(shape) else MAX_TOKENS[hardware.device]
    limit = max(1, max_tokens // config.data.seq_len)
    while True:
        _, micro_batch = plan_micro_steps(config.train.batch, hardware.ranks, limit)
        layout = replace(layout, micro_batch=micro_batch)
        if micro_batch == 1 or _is_allowed(config, shape, hardware, layout):
            return layout
        limit = micro_batch - 1 - micro_batch // 16  # larger sizes shrink in larger steps, to keep the search short
