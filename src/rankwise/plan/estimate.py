"""`rankwise plan`: estimates the memory, time and cost of a run, without training."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rankwise.config import Config, flatten
from rankwise.core import gpus
from rankwise.core.console import log
from rankwise.data.corpus import Corpus, open_corpus
from rankwise.errors import UserError
from rankwise.model.choice import ChosenModel, choose_model
from rankwise.model.measured import MeasuredModel, ModelFacts, TrialResult
from rankwise.model.shape import resolve_shape
from rankwise.own_code.gather import gather_code
from rankwise.own_code.kept import RunCode
from rankwise.plan import advice, no_site
from rankwise.plan.auto import derive
from rankwise.plan.calibration import calibrate
from rankwise.plan.disk import checkpoint_bytes, checkpoints_at_once
from rankwise.plan.layout import Layout, count_memory, explain_unknown_memory, headroom, uses_bf16
from rankwise.plan.length import resolve_length
from rankwise.plan.results import Plan
from rankwise.plan.scenario import GIB, Scenario
from rankwise.plan.step import FP32, count_trained
from rankwise.recipe import DEFAULT_RECIPE, load_config
from rankwise.slurm import script
from rankwise.slurm.site import Site

# What a rank needs on the host for torch, CUDA's libraries and the compiler's processes.
HOST_GIB_PER_RANK = 8
CPUS_PER_RANK = 4
ASSUMED_VOCAB = 32_768  # for a plan from model.size alone
SCALING_RANKS = (1, 2, 4, 8, 16, 32, 64, 128, 256)

TOKENS_PER_WORD = 4 / 3  # for English text and a usual tokenizer
MULTIPLIERS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
DIGIT_SEPARATOR = re.compile(r"_|,(?=[0-9]{3}(?![0-9]))")  # as in 10_000 and 10,000
DATA_SIZE = re.compile(
    r"(?P<number>[0-9]{1,15}(?:\.[0-9]+)?(?:e\+?[0-9]{1,2})?) ?(?P<multiplier>[kmbgt]?)[ -]?(?P<unit>words?|tokens?)?"
)


def plan(
    recipe: str | Path | None,
    overrides: Mapping[str, Any],
    site: Site | None,
    *,
    gpu_name: str | None,
    ranks: int,
    seconds: int | None,
    data_size: str | None,
    mfu: float | None,
    like: Path | None,
    trust_code: bool,
    try_out: Callable[[Config, RunCode], TrialResult],
) -> Plan:
    """Estimate a run on `ranks` GPUs. See `api.plan`.

    `seconds` is the time limit of each job, and `try_out` measures a run that is not stock.
    """
    site = _choose_site(site, gpu_name, ranks)
    recipe = recipe or DEFAULT_RECIPE
    config = load_config(recipe, overrides)
    gpu = _find_site_gpu(site)
    data_tokens = _parse_data_size(data_size) if data_size else None
    config, chosen, corpus = _read_model_and_data(config, data_tokens, trust_code=trust_code)
    if corpus and not data_size:
        data_tokens = len(corpus.train)
    shape: ModelFacts
    if config.is_stock:
        shape = resolve_shape(config.model, config.data.seq_len)
    else:
        code = gather_code(config, recipe, flatten(overrides), trust_code=trust_code, known=dict(chosen.made_sources))
        shape = try_out(config.with_train(device="cuda"), code).model
    if not shape.parameters:
        raise UserError("The model cannot be built without a GPU, so its size is not known. Plan on a node with one.")
    config, epochs, source_epochs = resolve_length(config, shape, data_tokens if data_size else corpus)
    nodes, node_ranks = script.place_ranks(site, ranks)
    hardware = site.hardware(ranks)

    scenario = Scenario(config, shape, site, gpu)
    layout = scenario.layout(ranks)
    calibration = calibrate(scenario, layout, mfu, like)
    if calibration:
        scenario = replace(scenario, speedup=calibration.speedup)
        mfu_source = calibration.source
    else:
        mfu_source = _describe_assumed_mfu(scenario, layout)
    scale = scenario.estimate(layout)

    checkpoint = checkpoint_bytes(config, shape)
    # A save copies each rank's part of the checkpoint to the host.
    host_bytes = max(node_ranks * checkpoint / ranks, _count_building_bytes(config, shape, node_ranks))
    host_gib = math.ceil(node_ranks * HOST_GIB_PER_RANK + host_bytes / GIB)
    scaling = [scenario.best_scale(count) for count in _list_scaling_ranks(site.gpus_per_node)]
    all_advice = [
        *advice.on_layout(scenario, layout, nodes),
        *advice.on_waste(scenario, scale, scaling),
        *advice.on_data(scenario, data_tokens),
        *advice.on_repeats(config, source_epochs),
        *advice.on_batch(config, shape, ranks),
        advice.on_loading(scale.tokens_per_s, ranks, CPUS_PER_RANK * ranks),
    ]
    if site.memory_per_gpu and site.memory_per_gpu * node_ranks < 1024 * host_gib:  # the site's figure is in MiB
        all_advice.append(f"Raise the site's memory_per_gpu to {math.ceil(host_gib / node_ranks)}G.")
    if gpu_name:
        all_advice.append(no_site.describe_assumptions(site))

    return Plan(
        **asdict(scale),
        parameters=shape.parameters,
        gpu=gpu.name,
        gpu_capacity_gib=hardware.memory / GIB,
        memory_parts_gib=_split_memory_gib(scenario, layout),
        nodes=nodes,
        precision="bf16" if uses_bf16(config, hardware) else "fp32",
        host_memory_gib=host_gib,
        cpus=CPUS_PER_RANK * node_ranks,
        checkpoint_gib=checkpoint / GIB,
        disk_gib=checkpoints_at_once(config) * checkpoint / GIB,
        steps=config.steps,
        tokens=scenario.tokens,
        tokens_per_parameter=scenario.tokens / shape.parameters,
        epochs=epochs,
        mfu_source=mfu_source,
        requeues=_count_requeues(scale.hours, script.time_limit(site, seconds)),
        advice=all_advice,
        scaling=scaling,
        trained_parameters=count_trained(shape),
        memory_is_known=explain_unknown_memory(shape) is None,
        cost_unit=site.cost_unit,
    )


def _choose_site(site: Site | None, gpu_name: str | None, ranks: int) -> Site:
    if site and gpu_name is not None:
        raise UserError("--gpu and --site both choose the GPU. Give only one of them, and the number with --ranks.")
    if gpu_name is not None:
        return no_site.imagine_site(gpu_name, ranks)
    if site is None:
        raise UserError(f"A plan needs --site, or --gpu with one of {', '.join(no_site.list_gpus())}.")
    return site


def _count_building_bytes(config: Config, shape: ModelFacts, node_ranks: int) -> int:
    """Count the complete models on a node's host. Rank 0 builds one, and all ranks do if it cannot be built empty."""
    if not isinstance(shape, MeasuredModel) or config.model.is_builtin:
        return 0
    copies = 1 if shape.builds_empty else node_ranks
    return copies * FP32 * shape.parameters


def _find_site_gpu(site: Site) -> gpus.Gpu:
    if not site.gpus_per_node:
        raise UserError("The site has gpus_per_node=0, and a plan is for GPUs. Give another site.")
    gpu = site.known_gpu()
    if gpu is None:
        known = ", ".join(no_site.list_gpus())
        raise UserError(
            f"The site's gpu is {site.gpu or 'not given'}, so its memory and speed are not known. "
            f"Set it to one of {known}; or describe it with gpu_memory and gpu_tflops."
        )
    return gpu


def _read_model_and_data(
    config: Config, data_tokens: int | None, *, trust_code: bool
) -> tuple[Config, ChosenModel, Corpus | None]:
    """Return the settings and the model with nothing left to derive, and the data if it can be read."""
    model = config.model
    chosen = None
    if model.init_from:
        chosen = choose_model(config, None, trust_code=trust_code)
        model = chosen.settings
    has_vocab = bool(model.vocab or model.hf_config)
    data_vocab = None
    corpus = None
    if config.data.path:
        try:
            corpus = open_corpus(config.data)
            data_vocab = corpus.vocab
            data_tokens = data_tokens or len(corpus.train)
        except UserError as error:
            if not has_vocab:
                raise UserError(f"{error} To plan without the data, set model.vocab.") from None
            log.warning(f"Planning without the data. {error}")
    elif model.size and not has_vocab:
        log.info(f"This plan assumes a vocabulary of {ASSUMED_VOCAB:,}. For another one, set data.path or model.vocab.")
        data_vocab = ASSUMED_VOCAB
    if not has_vocab and not data_vocab:
        raise UserError("The vocabulary is not known. Set data.path, or model.vocab (GPT-2's tokenizer has 50257).")
    derivation = derive(config, data_vocab, data_tokens)
    derivation.announce()
    chosen = chosen or choose_model(derivation.config, data_vocab)
    return derivation.config.model_copy(update={"model": chosen.settings}), chosen, corpus


def _parse_data_size(text: str) -> int:
    """Convert an amount such as "10B" or "80M words" to a number of tokens."""
    not_an_amount = UserError(
        f"--data-size {text} is not an amount. Write tokens as in 10B, or words as in '80M words'."
    )
    match = DATA_SIZE.fullmatch(DIGIT_SEPARATOR.sub("", text.strip().lower()))
    if not match:
        raise not_an_amount
    count = float(match["number"]) * MULTIPLIERS[match["multiplier"]]
    if count < 1:
        raise not_an_amount
    if match["unit"] in ("word", "words"):
        count *= TOKENS_PER_WORD
    return round(count)


def _describe_assumed_mfu(scenario: Scenario, layout: Layout) -> str:
    if advice.waits_for_host(scenario, layout):
        return "assumed: the GPU waits for the host"
    return f"assumed: matmuls at {scenario.machines(layout.ranks).efficiency:.0%} of the peak, less overheads"


def _split_memory_gib(scenario: Scenario, layout: Layout) -> dict[str, float]:
    """Return the parts of a rank's GPU memory at the peak of a step."""
    hardware = scenario.site.hardware(layout.ranks)
    memory = count_memory(scenario.config, scenario.shape, hardware, layout)
    parts = asdict(memory)
    parts["headroom"] = headroom(memory.total, hardware)
    return {name: size / GIB for name, size in parts.items()}


def _count_requeues(hours: float, limit_seconds: int | None) -> int | None:
    if not limit_seconds:
        return None
    jobs = math.ceil(hours * 3600 / limit_seconds)
    return jobs - 1


def _list_scaling_ranks(node_gpus: int) -> list[int]:
    """List the numbers of GPUs for the scaling table. Beyond one node, they are rounded down to full nodes."""
    counts = set()
    for ranks in SCALING_RANKS:
        if ranks > node_gpus:
            ranks -= ranks % node_gpus
        counts.add(ranks)
    return sorted(counts)
