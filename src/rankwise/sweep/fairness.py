"""Whether runs are alike enough for their losses to be ranked."""

from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum
from typing import Any

from rankwise.core.console import format_count
from rankwise.store.run_manifest import RunManifest
from rankwise.sweep.entrants import Entrant

MAX_EXAMPLES = 3


class Condition(StrEnum):
    """What must be the same in a fair comparison. These are the entries of `Ranking.unlike`."""

    TOKENIZER = "tokenizer"
    VALIDATION_DATA = "validation data"
    LOSS_FUNCTION = "loss function"
    LENGTH = "length"
    TRAINING_DATA = "training data"
    SEQUENCE_LENGTH = "sequence length"
    VALIDATION_TOKENS = "validation tokens"


# If one of these differs, the losses measure different things, and no run is called the best.
DECISIVE = {Condition.TOKENIZER, Condition.VALIDATION_DATA, Condition.LOSS_FUNCTION}
EFFECTS = {
    Condition.TOKENIZER: "Compare the bits per byte that `rankwise eval` gives for one text.",
    Condition.VALIDATION_DATA: "Give them one data.val, or score them on the same data with `rankwise eval --data`.",
    Condition.LOSS_FUNCTION: "Give them validation data, on which all are scored in the same way.",
    Condition.LENGTH: "A longer run gets a lower loss for that reason alone.",
    Condition.TRAINING_DATA: "Data that resembles the validation data has an advantage.",
    Condition.SEQUENCE_LENGTH: "A longer sequence lowers the loss, as each token has more context.",
    Condition.VALIDATION_TOKENS: "They may have been scored on different parts of the validation data.",
}


def list_conditions(entrant: Entrant) -> dict[Condition, Any]:
    """Return the conditions under which a run gets its loss. A third-party job has none."""
    manifest = entrant.facts.manifest
    if manifest is None:
        return {}
    config = manifest.config
    training_data = (manifest.train_data, config.data.weights)
    conditions = {
        Condition.TOKENIZER: manifest.tokenizer,
        Condition.VALIDATION_DATA: manifest.val_data,
        Condition.LENGTH: manifest.tokens_at(config.steps),
        Condition.TRAINING_DATA: training_data,
        Condition.SEQUENCE_LENGTH: config.data.seq_len,
    }
    if manifest.val_data and config.eval.every:
        conditions[Condition.VALIDATION_TOKENS] = config.eval.tokens
    else:  # the training loss is ranked
        conditions[Condition.VALIDATION_DATA] = training_data
        conditions[Condition.LOSS_FUNCTION] = entrant.facts.identity("train.loss")
    if manifest.tokenizer is None:  # bare token files do not say which it was
        del conditions[Condition.TOKENIZER]
    return conditions


def find_unlike(entrants: Sequence[Entrant]) -> dict[Condition, str]:
    """Return a warning for each condition in which the runs differ."""
    examples: dict[Condition, dict[str, Entrant]] = defaultdict(dict)  # the first run with each value
    for entrant in entrants:
        for condition, value in list_conditions(entrant).items():
            examples[condition].setdefault(repr(value), entrant)
    unlike = [condition for condition in Condition if len(examples[condition]) > 1]
    if _have_one_length([each.facts.manifest for each in entrants if each.facts.manifest]):
        unlike = [condition for condition in unlike if condition is not Condition.LENGTH]
    return {condition: _describe(condition, list(examples[condition].values())) for condition in unlike}


def _have_one_length(manifests: list[RunManifest]) -> bool:
    """Tell whether one number of tokens falls within the last step of each run, as it does with train.tokens."""
    ends = [each.tokens_at(each.config.steps) for each in manifests]
    last_step_starts = [each.tokens_at(each.config.steps - 1) for each in manifests]
    return max(last_step_starts, default=0) < min(ends, default=1)


def _describe(condition: Condition, examples: list[Entrant]) -> str:
    parts = []
    for entrant in examples[:MAX_EXAMPLES]:
        name = entrant.trial.name
        value = list_conditions(entrant)[condition]
        if condition is Condition.LENGTH:
            name += f" has {format_count(value)} tokens"
        elif isinstance(value, int):
            name += f" has {value:,}"
        parts.append(name)
    if len(examples) > MAX_EXAMPLES:
        parts.append("and more")
    return f"The runs differ in their {condition} ({', '.join(parts)}). {EFFECTS[condition]}"
