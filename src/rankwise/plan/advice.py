"""The advice that `plan` gives about a run's layout, data and batch."""

import math

from rankwise.config import Config
from rankwise.core.console import format_count, plural, printable
from rankwise.model.measured import MeasuredModel, ModelFacts
from rankwise.model.shape import default_hidden
from rankwise.plan.launches import count_launches, host_seconds
from rankwise.plan.layout import (
    MIN_COMPILE_PARAMETERS,
    Layout,
    describe_step,
    explain_unknown_memory,
    explain_unsharded,
    smallest_change,
    uses_bf16,
)
from rankwise.plan.results import Scale, format_amount
from rankwise.plan.scenario import CLEARLY_FASTER, Scenario
from rankwise.plan.speed import gpu_seconds

TOKENS_PER_PARAMETER = 20  # about the best use of compute (Hoffmann et al., 2022)
USEFUL_EPOCHS = 4  # up to here, repeated data is nearly as good as new data (Muennighoff et al., 2023)
MAX_BYTES_PER_TOKEN = 4  # in a token file
# The cost of a run, as a multiple of its lowest cost on fewer GPUs.
WASTEFUL = 1.5
ECONOMICAL = 1.2

# A model with more parameters than this in its blocks needs a batch of more tokens than this.
LARGE_MODEL_PARAMETERS = 2e8
SMALL_BATCH_TOKENS = 2**15
USUAL_BATCH_TOKENS = 2**18
MIN_USUAL_SEQ_LEN = 1024

# The models that the advice chooses from, as layers and width.
MODELS = ((2, 64), (4, 128), (4, 192), (6, 256), (8, 384), (8, 512), (12, 768), (24, 1024), (16, 2048), (32, 4096))
HEAD_DIM = 64


def on_layout(scenario: Scenario, layout: Layout, nodes: int) -> list[str]:
    """Say whether the run fits, and what would make it fit or run faster."""
    hardware = scenario.site.hardware(layout.ranks)
    where = _describe_gpus(layout.ranks, nodes)
    unknown = explain_unknown_memory(scenario.shape)
    if not scenario.estimate(layout).fits:
        advice = [f"It does not fit on {where}. {smallest_change(scenario.config, scenario.shape, hardware)}"]
    elif unknown:
        advice = [f"{unknown} The rest fits on {where}. Try a short run, and raise train.micro_batch while it fits."]
    else:
        advice = [f"It fits on {where}.", *_on_speed(scenario, layout)]
    unsharded = explain_unsharded(scenario.shape, layout)
    if unsharded:
        advice.append(unsharded)
    if uses_bf16(scenario.config, hardware) and not hardware.bf16:
        advice.append(
            f"The {scenario.gpu.name} only emulates bf16, which is slow. Set train.precision=fp32, and plan again."
        )
    return advice


def waits_for_host(scenario: Scenario, layout: Layout) -> bool:
    """Tell whether the host needs longer to launch a step than the GPU needs to compute it."""
    gpu = gpu_seconds(scenario.config, scenario.shape, layout, scenario.machines(layout.ranks))
    return host_seconds(scenario.config, scenario.shape, layout) > gpu


def on_data(scenario: Scenario, data_tokens: int | None) -> list[str]:
    """Warn if the model is too large for the data or for the length of the run."""
    shape = scenario.shape
    trained = scenario.tokens
    needed = TOKENS_PER_PARAMETER * shape.parameters
    if scenario.config.model.init_from:  # the model has been trained already
        needed = 0
    advice = []
    if data_tokens and needed > USEFUL_EPOCHS * data_tokens:
        advice.append(
            f"The data is about {_format_roughly(needed / data_tokens)} times too small for this model. At "
            f"{TOKENS_PER_PARAMETER} tokens per parameter, the model needs {format_count(needed)} tokens, and the data "
            f"has {format_count(data_tokens)}. {_suggest_model(shape, data_tokens)}"
        )
    elif needed > USEFUL_EPOCHS * trained:
        advice.append(
            f"The run is about {_format_roughly(needed / trained)} times too short for this model. At "
            f"{TOKENS_PER_PARAMETER} tokens per parameter, the model needs train.tokens={needed:.2g}, and the run has "
            f"{format_count(trained)}. If there is no more data, the model is too large. "
            f"{_suggest_model(shape, trained)}"
        )
    return advice


def on_repeats(config: Config, source_epochs: list[float], *, is_branch: bool = False) -> list[str]:
    """Warn if the run repeats its data often. `source_epochs` has one number for each of data.weights, or one."""
    most = max(source_epochs, default=0)
    if most <= USEFUL_EPOCHS + 0.5:
        return []
    data = "its data"
    remedy = f"set train.tokens={config.steps * config.tokens_per_step * USEFUL_EPOCHS / most:.2g}"
    if len(source_epochs) > 1:
        assert config.data.path is not None
        data = printable(config.data.path[source_epochs.index(most)])
        remedy = "lower that path's share in data.weights"
    elif is_branch:  # a part of its tokens may have been other data
        remedy = "make the branch shorter"
    return [
        f"The run reads {data} {format_count(most)} times. After {USEFUL_EPOCHS} epochs, a model gains little and "
        f"begins to memorise. Add text, or {remedy}."
    ]


def on_waste(scenario: Scenario, planned: Scale, scaling: list[Scale]) -> list[str]:
    """Warn if the run costs far more than it would on fewer GPUs, and name the most GPUs that it uses well."""
    fewer = [scale for scale in scaling if scale.fits and scale.ranks < planned.ranks]
    if not planned.fits or not fewer:
        return []
    lowest = min(scale.gpu_hours for scale in fewer)
    if scenario.best_scale(planned.ranks).gpu_hours < WASTEFUL * lowest:
        return []  # if other settings are the cure, `on_layout` names them
    better = [scale for scale in fewer if scale.gpu_hours <= ECONOMICAL * lowest][-1]
    words = f"--ranks {better.ranks}"
    if better != scenario.scale_if_possible(better.ranks):
        words += f" {better.settings}"
    saving = f"{format_amount(planned.gpu_hours - better.gpu_hours)} GPU-hours"
    if planned.cost and better.cost and scenario.site.cost_unit:
        saving += f" ({format_amount(planned.cost - better.cost)} {scenario.site.cost_unit})"
    return [
        f"This wastes GPUs. It costs {planned.gpu_hours / better.gpu_hours:.1f} times as much as on "
        f"{plural(better.ranks, 'GPU')}, where it takes {format_amount(better.hours)} hours instead of "
        f"{format_amount(planned.hours)}. To save {saving}, give {words}."
    ]


def on_batch(config: Config, shape: ModelFacts, ranks: int) -> list[str]:
    """Warn if the batch is too small for the model, or does not use all GPUs equally."""
    batch = config.train.batch
    advice = []
    if config.tokens_per_step < SMALL_BATCH_TOKENS and shape.block_parameters > LARGE_MODEL_PARAMETERS:
        seq_len = max(config.data.seq_len, MIN_USUAL_SEQ_LEN)
        advice.append(
            f"Batch by tokens, not by sentences. A step with {batch} sequences of length {config.data.seq_len} has "
            f"only {config.tokens_per_step:,} tokens, and a model of this size usually takes 250,000 or more. "
            f"Documents are joined without padding, so try data.seq_len={seq_len} "
            f"train.batch={max(1, USUAL_BATCH_TOKENS // seq_len)}."
        )
    if batch < ranks:
        advice.append(f"A batch of {batch} leaves {ranks - batch} of the {ranks} GPUs idle. Raise train.batch.")
    elif batch % ranks:
        even_batch = math.ceil(batch / ranks) * ranks
        advice.append(f"The batch does not divide by {ranks} GPUs. A step with train.batch={even_batch} is as fast.")
    return advice


def on_loading(tokens_per_second: float, ranks: int, cpus: int) -> str:
    """Explain that the run needs only a few CPUs, since users often request many for loading data."""
    bytes_per_second = MAX_BYTES_PER_TOKEN * tokens_per_second / ranks
    return (
        f"Loading data is not the limit, and more CPUs or loader workers will not help. Each GPU reads at most "
        f"{format_count(bytes_per_second)}B per second from the token files, so {cpus} CPUs in total are enough."
    )


def _describe_gpus(ranks: int, nodes: int) -> str:
    if ranks == 1:
        return "one GPU"
    if nodes == 1:
        return f"one node of {ranks} GPUs"
    return f"{nodes} nodes"


def _on_speed(scenario: Scenario, layout: Layout) -> list[str]:
    """Name the settings that would make a run faster."""
    current = scenario.estimate(layout)
    advice = []
    best = scenario.best_scale(layout.ranks)
    if best != current:
        advice.append(f"It should run {current.hours / best.hours:.1f} times as fast with {best.settings}.")
    if waits_for_host(scenario, layout):
        advice.append(_on_launches(scenario, layout))
    in_bf16 = scenario.with_train(reduce_precision="bf16").scale(layout.ranks)
    if in_bf16.hours < CLEARLY_FASTER * current.hours:
        advice.append(
            f"The links between the GPUs are the limit. With train.reduce_precision=bf16 it should run "
            f"{current.hours / in_bf16.hours:.1f} times as fast, but the gradients are rounded a little more."
        )
    return advice


def _on_launches(scenario: Scenario, layout: Layout) -> str:
    """Say that the GPU waits for the host, and name the settings that give it more work for each launch."""
    config = scenario.config
    shape = scenario.shape
    machines = scenario.machines(layout.ranks)
    if describe_step(config, shape, layout, bf16=machines.bf16).accumulates:
        fixes = "Raise train.micro_batch"
    else:
        fixes = "Raise train.batch"
    if not layout.compile and shape.block_parameters >= MIN_COMPILE_PARAMETERS:
        fixes += ", set train.compile=true"
    host_ms = 1000 * host_seconds(config, shape, layout)
    gpu_ms = 1000 * gpu_seconds(config, shape, layout, machines)
    launches = round(count_launches(config, shape, layout), -1)
    return (
        f"The GPU would wait for the host, which needs about {host_ms:.0f} ms for a step's {launches:,} kernel "
        f"launches. The GPU's work takes only {gpu_ms:.1f} ms. {fixes}, or use a cheaper GPU."
    )


def _suggest_model(shape: ModelFacts, tokens: int) -> str:
    """Return a sentence with the overrides for a model that suits this many tokens."""
    parameters = tokens / TOKENS_PER_PARAMETER
    vocab = _limit_vocab(shape.vocab, parameters)
    suits = f"That many tokens suit about {format_count(parameters)} parameters"
    # A block has about 12 * width**2 parameters. The sizes are far apart, so twice the ideal size is still allowed.
    small_enough = [
        (layers, width) for layers, width in MODELS if (12 * layers * width + vocab) * width <= 2 * parameters
    ]
    if not small_enough:
        return f"{suits}, which is too few to learn much. Find more text."
    if isinstance(shape, MeasuredModel):
        return f"{suits}."
    layers, width = small_enough[-1]
    heads = width // HEAD_DIM
    overrides = (
        f"model.layers={layers} model.width={width} model.heads={heads} model.kv_heads={heads} "
        f"model.hidden={default_hidden(width, multiple=64)} model.tie_embeddings=true"
    )
    if vocab < shape.vocab:
        return f"{suits}. Try {overrides} model.vocab={vocab}, with a tokenizer of that size."
    return f"{suits}. Try {overrides}."


def _limit_vocab(vocab: int, parameters: float) -> int:
    """Return a vocabulary size at which the embedding does not take up most of a small model."""
    if parameters < 30_000_000:
        return min(vocab, 8192)
    if parameters < 300_000_000:
        return min(vocab, 32768)
    return vocab


def _format_roughly(number: float) -> str:
    """Format a number with one significant digit, such as 2,000 for 2345."""
    rounded = float(f"{number:.1g}")
    return f"{rounded:,.0f}"
