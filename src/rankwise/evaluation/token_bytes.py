"""How many bytes of text each token stands for.

Decoding would not tell: a token may be part of a character, and a window may begin or end within one.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise.data.tokenizer import Tokenizer

BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
# Others, such as WordPiece's, guess where the spaces were.
FAITHFUL_DECODERS = {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}


@dataclass(frozen=True)
class Spelling:
    sizes: NDArray[np.int64]  # by id
    added_space: NDArray[np.bool_]  # by id: at a document's start, its leading space is the tokenizer's own
    eos: int | None

    def count(self, before: NDArray[np.int64], ids: NDArray[np.int64]) -> int:
        """The bytes of `ids`, given the id before each."""
        return int(self.sizes[ids].sum() - (self.added_space[ids] & (before == self.eos)).sum())


def spelling_of(tokenizer: Tokenizer, vocab: int) -> Spelling | None:
    """None if the tokens do not keep the text."""
    backend, definition = tokenizer.backend, json.loads(tokenizer.definition)
    decoders = _parts(definition["decoder"], "decoders")
    kinds = {decoder["type"] for decoder in decoders}
    if not kinds or not kinds <= FAITHFUL_DECODERS:
        return None
    marks = {each["replacement"]: " " for each in decoders if each["type"] == "Metaspace"}
    marks |= {each["pattern"].get("String"): each["content"] for each in decoders if each["type"] == "Replace"}
    if None in marks:  # a regular expression
        return None

    sizes, spaced = np.zeros((2, max(vocab, tokenizer.vocab)), np.int64)
    for piece, index in backend.get_vocab(with_added_tokens=False).items():
        if "ByteLevel" in kinds:  # a character for each byte
            sizes[index], spaced[index] = len(piece), piece.startswith("Ġ")
        elif "ByteFallback" in kinds and BYTE_PIECE.fullmatch(piece):
            sizes[index] = 1
        else:
            text = _unmarked(piece, marks)
            sizes[index], spaced[index] = len(text.encode()), text.startswith(" ")
    for index, token in backend.get_added_tokens_decoder().items():
        sizes[index], spaced[index] = 0 if token.special else len(_unmarked(token.content, marks).encode()), False
    adds_space = spaced[tokenizer.encode(["a"])[0][:1]].any()
    return Spelling(sizes, (spaced > 0) & adds_space, tokenizer.eos)


def _unmarked(piece: str, marks: dict[str, str]) -> str:
    for mark, meaning in marks.items():
        piece = piece.replace(mark, meaning)
    return piece


def _parts(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if component and component["type"] == "Sequence":
        return [part for each in component[key] for part in _parts(each, key)]
    return [component] if component else []
