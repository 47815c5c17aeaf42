"""The options of a fit, with the checks that need no model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwise.core.units import parse_ranges
from rankwise.data.chat import FORMATS
from rankwise.data.readers.input_file import InputFormat, check_format
from rankwise.errors import UserError, suggest
from rankwise.lens.window import Layers
from rankwise.model.device_flag import parse_device
from rankwise.watch.options import STALL_SECONDS

MIN_VALUES = {
    "num_prompts": 1,
    "offset": 0,
    "skip_first": 0,
    "max_seq_len": 2,
    "response_window_len": 1,
    "dim_batch": 1,
    "checkpoint_every": 1,
    "ranks": 1,
    "skip_longer_than": 2,
}
NEGATIVE_LAYER = re.compile(r"^-[0-9]{1,9}")


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to fit a lens. Each field is the flag of the same name, and None means that the flag is left out."""

    corpus_format: str = "auto"
    format: InputFormat | None = None
    num_prompts: int = 20
    offset: int = 0
    seed: int = 17
    generate: bool = False
    response_window_len: int = 1024
    max_seq_len: int | None = None
    skip_longer_than: int | None = None
    skip_first: int = 16
    layers: str | Sequence[int] | None = None
    target_layer: int = -1
    until_error: float | None = None
    ranks: int | None = None
    device: str | None = None
    dtype: str | None = None
    dim_batch: int | None = None
    checkpoint_every: int = 10
    tokenizer: str | Path | None = None
    stall_after: float = STALL_SECONDS
    trust_code: bool = False
    tokens: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name, minimum in MIN_VALUES.items():
            check_integer(name, getattr(self, name), minimum)
        check_format(self.format)
        if self.corpus_format not in FORMATS:
            raise UserError(f"--corpus-format {self.corpus_format} is unknown. {suggest(self.corpus_format, FORMATS)}")
        if self.until_error is not None and not 0 < self.until_error < 1:
            raise UserError(f"--until-error {self.until_error} should be between 0 and 1. For 5%, write 0.05.")
        if self.dtype not in (None, "fp32", "bf16"):
            raise UserError(f"--dtype {self.dtype} is not supported. Give fp32 or bf16.")
        parse_device(self.device)
        if self.tokens is not None:
            split_words(self.tokens, "--tokens")

    def pick_layers(self, blocks: int) -> Layers:
        """Return the source layers and the target layer in a model with this many blocks."""
        target = _count_from_start(self.target_layer, blocks)
        if not 0 < target < blocks:
            raise UserError(
                f"--target-layer {self.target_layer} has no layer below it in this model, whose layers are 0 to "
                f"{blocks - 1}. Give a layer from 1 to {blocks - 1}, or -1 for the last."
            )
        if self.layers is None:
            return Layers(list(range(target)), target)
        sources = parse_layers(self.layers, blocks)
        if sources[-1] >= target:
            raise UserError(f"--layers has {sources[-1]}, which is not below the target layer {target}. Leave it out.")
        return Layers(sources, target)


def split_words(given: str | Sequence[str], flag: str) -> list[str]:
    """Return the words in a list, or in a text such as "Paris,Rome". `flag` is for messages."""
    if given == ",":
        return [","]
    if isinstance(given, str):
        given = given.split(",")
    words = [word for word in given if word != ""]
    if not words:
        raise UserError(f"{flag} is empty. Give one or more words, as in Paris,Rome.")
    return words


def parse_layers(given: str | Sequence[int], blocks: int) -> list[int]:
    """Return the sorted layers in a list, or in a text such as "0,4,8-12". Negative numbers count from the end."""
    if not isinstance(given, str):
        given = ",".join(map(str, given))
    words = given.replace(",", " ").split()
    if not words:
        raise UserError(f"--layers {given!r} is empty. Write a list of layers, as in 0,4,8-12.")
    layers: set[int] = set()
    for word in words:
        try:
            layers.update(_parse_layer_range(word, blocks))
        except ValueError:
            raise UserError(
                f"--layers has {word}, which is neither a layer nor an ascending range of layers. "
                f"The model's layers are 0 to {blocks - 1}. Write the list as in 0,4,8-12."
            ) from None
    return sorted(layers)


def _parse_layer_range(word: str, blocks: int) -> range:
    """Parse one word of --layers, such as 4, -1 or 8-12. Raises ValueError."""
    word = NEGATIVE_LAYER.sub(lambda match: str(_count_from_start(int(match[0]), blocks)), word)
    (layers,) = parse_ranges(word)
    if layers.stop > blocks:
        raise ValueError(word)
    return layers


def _count_from_start(layer: int, blocks: int) -> int:
    """Convert a layer that may be negative, as in Python's indices, to its number."""
    if layer < 0:
        return blocks + layer
    return layer


def check_integer(name: str, value: object, minimum: int) -> None:
    """Refuse a value of the flag for the field `name` unless it is None or a whole number in range."""
    if value is None:
        return
    if not isinstance(value, int) or not minimum <= value < 2**31:
        flag = "--" + name.replace("_", "-")
        raise UserError(f"{flag} {value} should be a whole number from {minimum} to 2^31.")
