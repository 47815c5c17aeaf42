"""Memory, time and cost of a run on a site, by arithmetic alone."""

import itertools
import math
import re
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rankwise.config import Config
from rankwise.core import gpus
from rankwise.core.console import log
from rankwise.data.batches import plan_passes
from rankwise.data.corpus import open_corpus
from rankwise.errors import UserError, ignore
from rankwise.model.hf import open_pretrained
from rankwise.model.shape import Shape, resolve_shape
from rankwise.plan import advice
from rankwise.plan import layout as layouts
from rankwise.plan.disk import checkpoint_bytes, checkpoints_at_once
from rankwise.plan.launches import count_launches, host_seconds
from rankwise.plan.layout import Layout
from rankwise.plan.results import Plan, Scale
from rankwise.plan.speed import EFFICIENCY, Machines, gpu_seconds, step_seconds
from rankwise.recipe import DEFAULT_RECIPE, load_config
from rankwise.slurm import script
from rankwise.slurm.site import Site
from rankwise.store.run import RunFolder

GIB = 2**30
HOST_GIB, CPUS = 8, 4  # a rank: torch, CUDA's libraries and the compiler's processes
TOKENS_A_WORD = 4 / 3  # of English, with a usual tokenizer
UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
SCALES = [2**power for power in range(9)]


@dataclass(frozen=True)
class _Subject:
    config: Config
    shape: Shape
    site: Site
    gpu: gpus.Gpu

    def machines(self, ranks: int) -> Machines:
        hardware = self.site.hardware(ranks)
        fast_bf16 = layouts.uses_bf16(self.config, hardware) and hardware.bf16
        return Machines(self.gpu, hardware.node_ranks, self.site.network_gbps * 1e9 / 8, fast_bf16)

    def with_settings(self, **train: Any) -> "_Subject":
        """Return the same run with other values for some keys of the train section."""
        return replace(
            self, config=self.config.model_copy(update={"train": self.config.train.model_copy(update=train)})
        )

    def scale(self, ranks: int, speedup: float = 1, given: Layout | None = None) -> tuple[Scale, Layout]:
        config, shape, hardware = self.config, self.shape, self.site.hardware(ranks)
        layout, machines = given or layouts.best_layout(config, shape, hardware), self.machines(ranks)
        speed = speedup * config.tokens_per_step / step_seconds(config, shape, layout, machines)
        hours = config.steps * config.tokens_per_step / speed / 3600
        tensors, price = layouts.count_memory(config, shape, hardware, layout).total, self.site.cost_per_gpu_hour
        return Scale(
            ranks=ranks,
            fits=layouts.fits(config, shape, hardware, layout),
            parallel=layout.parallel,
            micro_batch=layout.micro_batch,
            activation_checkpointing=layout.recompute,
            gpu_memory_gib=(tensors + layouts.headroom(tensors, hardware)) / GIB,
            mfu=speed * shape.flops_per_token(config.data.seq_len) / ranks / self.gpu.peak_flops(machines.bf16),
            tokens_per_s=speed,
            hours=hours,
            gpu_hours=hours * ranks,
            cost=None if price is None else price * hours * ranks,
        ), layout

    def best_scale(self, ranks: int, speedup: float) -> Scale:
        """With the recipe's own layout, unless another is clearly faster, or the only one to fit."""
        others = []
        kinds = ("ddp", "hsdp", "fsdp") if ranks > self.site.gpus_per_node else ("ddp", "fsdp")
        for parallel, recompute in itertools.product(kinds, (False, True)):
            changed = self.with_settings(
                parallel=parallel, activation_checkpointing=recompute, micro_batch="auto", shard_ranks=None
            )
            others.append(changed.scale(ranks, speedup)[0])
        other = min(others, key=lambda scale: (0, scale.hours) if scale.fits else (1, scale.gpu_memory_gib))
        with ignore(UserError):  # the recipe's groups may not divide this many ranks
            own = self.scale(ranks, speedup)[0]
            return other if other.fits and (not own.fits or other.hours < 0.9 * own.hours) else own
        return other


def plan(
    recipe: str | Path | None,
    overrides: Mapping[str, Any],
    site: Site,
    *,
    ranks: int,
    seconds: int | None,
    data_size: str | None,
    mfu: float | None,
    like: Path | None,
) -> Plan:
    config, gpu = load_config(recipe or DEFAULT_RECIPE, overrides), _gpu_of(site)
    shape, data_tokens = _shape_and_data(config, data_size)
    subject, (nodes, per_node) = _Subject(config, shape, site, gpu), script.place(site, ranks)
    hardware, (modelled, layout) = site.hardware(ranks), subject.scale(ranks)
    bf16 = layouts.uses_bf16(config, hardware)
    speedup, source = _calibrate(subject, modelled, mfu, like)
    waits_for_host = _waits_for_host(subject, layout)
    if waits_for_host:
        source = source or "assumed: the GPU waits for the host"
    source = source or f"assumed: matmuls at {EFFICIENCY[bf16 and hardware.bf16]:.0%} of the peak, less overheads"
    if mfu and speedup * EFFICIENCY[bf16 and hardware.bf16] > 1:
        raise UserError(f"--mfu {mfu:g} is more than this layout could reach even at the GPU's peak. Give less.")
    here = subject.scale(ranks, speedup)[0]
    memory, saved = layouts.count_memory(config, shape, hardware, layout), checkpoint_bytes(config, shape)
    parts = asdict(memory) | {"headroom": layouts.headroom(memory.total, hardware)}
    limit, tokens = script.time_limit(site, seconds), config.steps * config.tokens_per_step
    host_gib = math.ceil(per_node * (HOST_GIB + saved / ranks / GIB))  # a save copies each rank's share to the host

    where = "one GPU" if ranks == 1 else f"one node of {ranks} GPUs" if nodes == 1 else f"{nodes} nodes"
    said = [f"It fits on {where}."]
    if not here.fits:
        said = [f"It does not fit on {where}. {layouts.smallest_change(config, shape, hardware)}"]
    elif (better := subject.best_scale(ranks, speedup)) != here:
        said.append(f"It should run {here.hours / better.hours:.1f} times as fast with {better.settings}.")
    if here.fits and waits_for_host:
        said.append(_advice_on_launches(subject, layout))
    in_bf16 = subject.with_settings(reduce_precision="bf16").scale(ranks, speedup)[0]
    if here.fits and in_bf16.hours < 0.9 * here.hours:
        said.append(
            f"The links between the GPUs are the limit. With train.reduce_precision=bf16 it should run "
            f"{here.hours / in_bf16.hours:.1f} times as fast, and the gradients are rounded a little more."
        )
    if bf16 and not hardware.bf16:
        said.append(f"The {gpu.name} only emulates bf16, slowly. Set train.precision=fp32, and plan again.")
    said += advice.on_data(config, shape, data_tokens) + advice.on_batch(config, shape, ranks)
    said.append(advice.on_loading(here.tokens_per_s, ranks, CPUS * ranks))
    if site.memory_per_gpu and site.memory_per_gpu * per_node < 1024 * host_gib:
        said.append(f"Raise the site's memory_per_gpu to {math.ceil(host_gib / per_node)}G.")
    return Plan(
        **vars(here),
        parameters=shape.parameters,
        gpu=gpu.name,
        gpu_capacity_gib=hardware.memory / GIB,
        memory_parts_gib={name: size / GIB for name, size in parts.items()},
        nodes=nodes,
        precision="bf16" if bf16 else "fp32",
        host_memory_gib=host_gib,
        cpus=CPUS * per_node,
        checkpoint_gib=saved / GIB,
        disk_gib=checkpoints_at_once(config) * saved / GIB,
        steps=config.steps,
        tokens=tokens,
        tokens_per_parameter=tokens / shape.parameters,
        epochs=tokens / data_tokens if data_tokens else None,
        mfu_source=source,
        requeues=math.ceil(here.hours * 3600 / limit) - 1 if limit else None,
        advice=said,
        scaling=[subject.best_scale(count, speedup) for count in _scales(site.gpus_per_node)],
    )


def _waits_for_host(subject: _Subject, layout: Layout) -> bool:
    config, shape = subject.config, subject.shape
    return host_seconds(config, shape, layout) > gpu_seconds(config, shape, layout, subject.machines(layout.ranks))


def _advice_on_launches(subject: _Subject, layout: Layout) -> str:
    """Say that the GPU waits for the host, and name the setting that gives it more work for each launch."""
    config, shape = subject.config, subject.shape
    host = host_seconds(config, shape, layout)
    gpu = gpu_seconds(config, shape, layout, subject.machines(layout.ranks))
    passes, _ = plan_passes(config.train.batch, layout.ranks, layout.micro_batch)
    ways = "Raise train.micro_batch" if passes > 1 else "Raise train.batch"
    if not layout.compile and shape.block_parameters >= layouts.COMPILE_PARAMETERS:
        ways += ", set train.compile=true"
    return (
        f"The GPU would wait for the host, which needs about {1000 * host:.0f} ms for a step's "
        f"{round(count_launches(config, shape, layout), -1):,} kernel launches. The work takes "
        f"only {1000 * gpu:.1f} ms. {ways}, or use a cheaper GPU."
    )


def _scales(node_gpus: int) -> list[int]:
    """Beyond one node, whole nodes."""
    return sorted({count if count <= node_gpus else count // node_gpus * node_gpus for count in SCALES})


def _gpu_of(site: Site) -> gpus.Gpu:
    if not site.gpus_per_node:
        raise UserError(f"Partition {site.partition} has gpus_per_node=0, and a plan is for GPUs. Give another site.")
    if gpu := site.known_gpu():
        return gpu
    raise UserError(
        f"The site's gpu is {site.gpu or 'not given'}, which says nothing of its memory or speed. Set it to one of "
        f"{', '.join(gpu.name for gpu in gpus.KNOWN)}; or describe it with gpu_memory and gpu_tflops."
    )


def _shape_and_data(config: Config, data_size: str | None) -> tuple[Shape, int | None]:
    model = open_pretrained(config.model.init_from).model if config.model.init_from else config.model
    vocab, tokens = None, None
    if config.data.path:
        try:
            corpus = open_corpus(config.data)
            vocab, tokens = corpus.vocab, len(corpus.train)
        except UserError as error:
            if not model.vocab:
                raise UserError(f"{error} To plan without the data, set model.vocab.") from None
            log.warning(f"Planning without the data. {error}")
    if not (model.vocab or vocab):
        raise UserError("The vocabulary is not known. Set data.path, or model.vocab (GPT-2's tokenizer has 50257).")
    return resolve_shape(model, config.data.seq_len, vocab), _tokens_in(data_size) if data_size else tokens


def _tokens_in(size: str) -> int:
    number = r"([0-9]{1,15}(?:\.[0-9]+)?(?:e\+?[0-9]{1,2})?) ?([kmbgt]?)[ -]?(words?|tokens?)?"
    found = re.fullmatch(number, re.sub(r"_|,(?=[0-9]{3}(?![0-9]))", "", size.strip().lower()))
    if not found or (count := float(found[1]) * UNITS[found[2]]) < 1:
        raise UserError(f"--data-size {size} is not an amount. Write tokens as in 10B, or words as in '80M words'.")
    return round(count * (TOKENS_A_WORD if (found[3] or "").startswith("w") else 1))


def _calibrate(subject: _Subject, modelled: Scale, mfu: float | None, like: Path | None) -> tuple[float, str]:
    """How much faster than the model of time things really go, and whose word that is."""
    gpu = subject.gpu
    if mfu is not None and like:
        raise UserError("--mfu and --like both say how fast it runs. Give one of them.")
    if mfu is not None:
        if not 0.001 <= mfu <= 1:
            raise UserError(f"--mfu {mfu:g} is not a share of the peak. Write 35% as 0.35.")
        return mfu / modelled.mfu, "as given"
    if like is None:
        return 1, ""
    run = RunFolder(like)
    config = run.manifest().config
    measured = [row["mfu"] for row in run.metrics()[1:] if row.get("mfu")]  # the first step compiles
    if not measured:
        raise UserError(f"{like} has logged too few steps to show its speed. Let it run longer, or give --mfu.")
    attempts = run.history().attempts[::-1]
    device = next((each.ready.device for each in attempts if each.ready), None) or "unknown device"
    if (theirs := gpus.find(device)) is None or theirs.bf16_tflops != gpu.bf16_tflops:
        log.warning(f"{like} ran on another device ({device}), so its MFU says little about the {gpu.name}.")
    layout = Layout(**next(each.start.layout for each in attempts if each.start and each.start.layout))
    earlier = replace(subject, config=config, shape=resolve_shape(config.model, config.data.seq_len))
    median = statistics.median(measured[-100:])
    return median / earlier.scale(layout.ranks, given=layout)[0].mfu, f"from the {median:.0%} of {like} on {device}"
