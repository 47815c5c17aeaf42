"""The formulas of the recipe `auto`, which derive from model.size the keys that the user has not given.

A run stores the results, and a resume takes them from there. So a change of a formula never changes a stored run.
`benchmarks/recipe.py` measures what the formulas achieve.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from rankwise.config import Config, OptimConfig, flatten
from rankwise.core.console import format_count, log
from rankwise.errors import UserError
from rankwise.model.shape import UNKNOWN_VOCAB, Shape
from rankwise.plan.auto_shape import choose_shape
from rankwise.recipe import DERIVED_KEYS, LENGTH_KEYS, validate

TOKENS_PER_PARAMETER = 20
MAX_EPOCHS = 4  # after these, repeated text teaches much less than new text
BATCH_FACTOR = 0.8  # the tokens of a step, over the square root of those of the run
MAX_STEPS_BETWEEN_SAVES = 1000

# These were tuned at BASE_WIDTH.
BASE_WIDTH = 128
NORM_RATE = 0.015
EMBEDDING_RATE = 0.1
HEAD_RATE = 0.006
MUON_RATE = 0.02
MOMENTUM_WARMUP = 300
WARMUP_FRACTION = 0.01
DECAY_TIMES_STEPS = 56  # so Muon's weights forget their past over the same part of a run of any length
MAX_DECAY = 0.2
EMBEDDING_STD = 1.0
MATRIX_GAIN = 0.6  # the standard deviation times the square root of the width
HEAD_STD = 0.001
BRANCH_SCALE = 0.3


@dataclass(frozen=True)
class Derivation:
    """The complete settings, and which of them were derived just now."""

    config: Config
    values: dict[str, Any] = field(default_factory=dict)
    warning: str | None = None

    def announce(self) -> None:
        """Print the derived values as overrides, one section on each line."""
        if not self.values:
            return
        assert self.config.model.size is not None
        lines: dict[str, str] = {}
        for key, value in self.values.items():
            section, _, _ = key.partition(".")
            lines[section] = lines.get(section, " ") + f" {key}={str(value).lower()}"
        size = format_count(self.config.model.size)
        log.info("\n".join([f"model.size={size} gives these settings. You can override each one.", *lines.values()]))
        if self.warning:
            log.warning(self.warning)


def derive(config: Config, data_vocab: int | None, data_tokens: int | None, saved: Config | None = None) -> Derivation:
    """Fill in the keys that follow from model.size. `saved` holds the settings of the run that is resumed."""
    open_keys = list_open_keys(config)
    if not open_keys:
        return Derivation(config)
    given = flatten(config.model_dump(exclude_unset=True))
    if saved and saved.model.size == config.model.size:
        stored = saved.flat()
        return Derivation(validate(given | {key: stored[key] for key in open_keys}))

    vocab = config.model.vocab or data_vocab
    if vocab is None:
        raise UserError(UNKNOWN_VOCAB)
    shape = choose_shape(config.model, vocab)
    values = _derive_all(config, shape, data_tokens)
    derived = {key: values[key] for key in open_keys}
    warning = None
    if "train.steps" in derived and data_tokens:
        warning = _describe_short_data(shape, data_tokens)
    return Derivation(validate(given | derived), derived, warning)


def list_open_keys(config: Config) -> list[str]:
    """List the keys that model.size is still to decide."""
    if config.model.size is None or config.model.init_from:
        return []
    given = set(flatten(config.model_dump(exclude_unset=True)))
    if not given.isdisjoint(LENGTH_KEYS):
        given.update(LENGTH_KEYS)
    return [key for key in DERIVED_KEYS if key not in given]


def _derive_all(config: Config, shape: Shape, data_tokens: int | None) -> dict[str, Any]:
    """Return a value for each of DERIVED_KEYS. Each formula sees the user's values of the keys before it."""
    tokens = _count_tokens(config, shape, data_tokens)
    batch = config.train.batch
    if "batch" not in config.train.model_fields_set:
        batch = _choose_batch(tokens, config.data.seq_len)
    steps = config.train.steps or math.ceil(tokens / (batch * config.data.seq_len))
    every = min(MAX_STEPS_BETWEEN_SAVES, _round_to_digits(max(100, steps / 10), 1))
    return {
        **{f"model.{key}": getattr(shape, key) for key in ("layers", "width", "heads", "hidden", "tie_embeddings")},
        **_choose_first_weights(shape),
        "train.steps": steps,
        "train.batch": batch,
        **_choose_rates(config.optim, shape),
        "optim.muon_weight_decay": _round_to_digits(min(MAX_DECAY, DECAY_TIMES_STEPS / steps), 2),
        "optim.muon_momentum_warmup": MOMENTUM_WARMUP,
        "optim.warmup": math.ceil(WARMUP_FRACTION * steps),
        "checkpoint.every": int(every),
        "eval.every": int(every),
    }


def _count_tokens(config: Config, shape: Shape, data_tokens: int | None) -> int:
    """Return the length of the run in tokens, unless the user has given it in steps."""
    if config.train.tokens:
        return config.train.tokens
    tokens = TOKENS_PER_PARAMETER * shape.parameters
    if not data_tokens:
        return tokens
    if config.train.epochs:
        return math.ceil(min(config.train.epochs * data_tokens, 2**53))
    return min(tokens, MAX_EPOCHS * data_tokens)


def _choose_batch(tokens: int, seq_len: int) -> int:
    """Give a step about as many tokens as the run has steps. A power of two divides evenly among the ranks."""
    sequences = BATCH_FACTOR * math.sqrt(tokens) / seq_len
    return 2 ** max(0, round(math.log2(sequences)))


def _choose_first_weights(shape: Shape) -> dict[str, float]:
    """Start with a residual stream that holds mostly the token, and with nearly equal logits."""
    matrix_std = _round_to_digits(MATRIX_GAIN / math.sqrt(shape.width), 2)
    embedding_std = EMBEDDING_STD
    if shape.tie_embeddings:  # it also makes the logits, which must not start large
        embedding_std = matrix_std
    return {
        "init.embedding_std": embedding_std,
        "init.matrix_std": matrix_std,
        "init.head_std": HEAD_STD,
        "init.branch_scale": BRANCH_SCALE,
    }


def _choose_rates(optim: OptimConfig, shape: Shape) -> dict[str, float]:
    """Put the width into the scales, so that the best optim.lr and optim.muon_lr are the same for every width."""
    matrix_scale = HEAD_RATE / NORM_RATE * BASE_WIDTH / shape.width
    embedding_scale = matrix_scale if shape.tie_embeddings else EMBEDDING_RATE / NORM_RATE
    return {
        "optim.lr": OptimConfig().lr if optim.code else NORM_RATE,  # a user's optimizer has no scales
        "optim.embedding_lr_scale": _round_to_digits(embedding_scale, 2),
        "optim.matrix_lr_scale": _round_to_digits(matrix_scale, 2),
        "optim.muon_lr": MUON_RATE,
    }


def _describe_short_data(shape: Shape, data_tokens: int) -> str | None:
    wanted = TOKENS_PER_PARAMETER * shape.parameters
    if wanted <= MAX_EPOCHS * data_tokens:
        return None
    return (
        f"A model of this size should train on {format_count(wanted)} tokens, but the data has only "
        f"{format_count(data_tokens)}. So the run ends after {MAX_EPOCHS} epochs. Add text, or lower model.size."
    )


def _round_to_digits(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")
