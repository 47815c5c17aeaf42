"""What a user asks of a fit, checked as far as it can be without the model."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwise.data.chat import FORMATS
from rankwise.errors import UserError, suggest
from rankwise.lens.window import Layers
from rankwise.watch.options import STALL_SECONDS

LEAST = {"num_prompts": 1, "offset": 0, "skip_first": 0, "max_seq_len": 2, "response_window_len": 1}
LEAST |= {"dim_batch": 1, "checkpoint_every": 1, "ranks": 1, "skip_longer_than": 2}


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to fit. Each field is the flag of that name, and None is a flag left out."""

    corpus_format: str = "auto"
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

    def __post_init__(self) -> None:
        for key, least in LEAST.items():
            if (value := getattr(self, key)) is not None and not (isinstance(value, int) and least <= value < 2**31):
                raise UserError(f"--{key.replace('_', '-')} {value} should be a whole number from {least} to 2^31.")
        if self.corpus_format not in FORMATS:
            raise UserError(f"--corpus-format {self.corpus_format} is unknown. {suggest(self.corpus_format, FORMATS)}")
        if self.until_error is not None and not (math.isfinite(self.until_error) and 0 < self.until_error < 1):
            raise UserError(f"--until-error {self.until_error} should be between 0 and 1. For 5%, write 0.05.")
        if self.dtype not in (None, "fp32", "bf16"):
            raise UserError(f"--dtype {self.dtype} is not offered. Give fp32 or bf16.")
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", self.device or "auto"):
            raise UserError(f"--device {self.device} is not a device. Give cpu, cuda, or one GPU as in cuda:1.")

    def pick_layers(self, blocks: int) -> Layers:
        target = self.target_layer + blocks * (self.target_layer < 0)
        if not 0 < target < blocks:
            raise UserError(
                f"--target-layer {self.target_layer} has no layer below it in this model, whose layers are 0 to "
                f"{blocks - 1}. Give one from 1 up, or -1 for the last."
            )
        sources = range(target) if self.layers is None else parse_layers(self.layers, blocks)
        if sources[-1] >= target:
            raise UserError(f"--layers has {sources[-1]}, which is not below the target layer {target}. Leave it out.")
        return Layers(list(sources), target)


def parse_layers(given: str | Sequence[int], blocks: int) -> list[int]:
    """From numbers, or from text such as "0,4,8-12". Negative ones count from the end."""
    text = given if isinstance(given, str) else ",".join(map(str, given))
    layers: set[int] = set()
    for word in text.replace(",", " ").split() or [""]:
        if not (found := re.fullmatch(r"(-?[0-9]{1,9})(?:-([0-9]{1,9}))?", word)):
            raise UserError(f"--layers {text!r} is not a list of layers. Write it as 0,4,8-12.")
        first = int(found[1]) + blocks * (int(found[1]) < 0)
        last = int(found[2] or first)
        if not 0 <= first <= last < blocks:
            raise UserError(f"--layers has {word}. The model's layers are 0 to {blocks - 1}, and a range goes upward.")
        layers.update(range(first, last + 1))
    return sorted(layers)
