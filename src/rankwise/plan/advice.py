"""What an experienced colleague would say about a planned run."""

import math

from rankwise.config import Config
from rankwise.core.console import format_count
from rankwise.model.shape import Shape

TOKENS_A_PARAMETER = 20  # about the best use of compute (Hoffmann et al., 2022)
USEFUL_EPOCHS = 4  # up to here, repeated data is nearly as good as new (Muennighoff et al., 2023)
SHAPES = ((2, 64), (4, 128), (4, 192), (6, 256), (8, 384), (8, 512), (12, 768), (24, 1024), (16, 2048), (32, 4096))
SMALL_BATCH_TOKENS = 2**15


def on_data(config: Config, shape: Shape, data_tokens: int | None) -> list[str]:
    trained = config.steps * config.tokens_per_step
    wanted, advice = TOKENS_A_PARAMETER * shape.parameters, []
    if data_tokens and wanted > USEFUL_EPOCHS * data_tokens:
        advice.append(
            f"The data is about {_roundly(wanted / data_tokens)} times too small for this model: at "
            f"{TOKENS_A_PARAMETER} tokens a parameter it wants {format_count(wanted)} tokens, and there are "
            f"{format_count(data_tokens)}. {_suitable(shape, data_tokens)}"
        )
    elif wanted > USEFUL_EPOCHS * trained:
        advice.append(
            f"The run is about {_roundly(wanted / trained)} times too short for this model: at {TOKENS_A_PARAMETER} "
            f"tokens a parameter it wants train.tokens={wanted:.2g}, "
            f"and it gets {format_count(trained)}. If there is no "
            f"more data, the model is too large. {_suitable(shape, trained)}"
        )
    if data_tokens and trained > (USEFUL_EPOCHS + 0.5) * data_tokens:
        advice.append(
            f"The run reads its data {_roundly(trained / data_tokens)} times, and after {USEFUL_EPOCHS} it gains "
            f"little and begins to memorise. Add text, or set train.tokens={USEFUL_EPOCHS * data_tokens:.2g}."
        )
    return advice


def on_batch(config: Config, shape: Shape, ranks: int) -> list[str]:
    batch, advice = config.train.batch, []
    if config.tokens_per_step < SMALL_BATCH_TOKENS and shape.block_parameters > 2e8:
        seq_len = max(config.data.seq_len, 1024)
        advice.append(
            f"Batch by tokens, not by sentences: a step of {batch} sequences of {config.data.seq_len} is only "
            f"{config.tokens_per_step:,} tokens, and a model of this size usually takes 250,000 or more. Documents "
            f"are packed, with no padding: try data.seq_len={seq_len} train.batch={max(1, 2**18 // seq_len)}."
        )
    if batch < ranks:
        advice.append(f"A batch of {batch} leaves {ranks - batch} of the {ranks} GPUs idle. Raise train.batch.")
    elif batch % ranks:
        advice.append(
            f"The batch does not divide by {ranks} GPUs; train.batch={-(-batch // ranks) * ranks} is as fast."
        )
    return advice


def on_loading(tokens_per_second: float, ranks: int, cpus: int) -> str:
    return (
        f"Loading data is not the limit, and more CPUs or loader workers will not help: each GPU reads "
        f"{format_count(4 * tokens_per_second / ranks)}B a second at most, from token files, "
        f"so {cpus} CPUs in all are enough."
    )


def _suitable(shape: Shape, tokens: int) -> str:
    parameters = tokens / TOKENS_A_PARAMETER
    vocab = min(shape.vocab, 8192 if parameters < 3e7 else 32768 if parameters < 3e8 else shape.vocab)
    fitting = [(layers, width) for layers, width in SHAPES if (12 * layers * width + vocab) * width <= 2 * parameters]
    suits = f"That much suits about {format_count(parameters)} parameters"
    if not fitting:
        return f"{suits}, which is too few to learn much: find more text."
    layers, width = fitting[-1]
    words = f"model.layers={layers} model.width={width} model.heads={width // 64} model.kv_heads={width // 64}"
    words += f" model.hidden={math.ceil(width * 8 / 3 / 64) * 64} model.tie_embeddings=true"
    return f"{suits}: try {words}{f' model.vocab={vocab}, with a tokenizer of that size' * (vocab < shape.vocab)}."


def _roundly(number: float) -> str:
    return f"{float(f'{number:.1g}'):,.0f}"
