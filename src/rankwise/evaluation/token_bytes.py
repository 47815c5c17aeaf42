"""Finding out how many bytes of text each token stands for.

Decoding the tokens would give wrong counts: a token may be part of a character, and a window may begin or end in the
middle of a character.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise.data.tokenizer import Tokenizer

BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
BYTE_LEVEL_SPACE = "Ġ"
# These decoders restore the exact text. Others, such as WordPiece's, guess where the spaces were.
EXACT_DECODERS = {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}


@dataclass(frozen=True)
class TokenBytes:
    sizes: NDArray[np.int64]  # by id
    has_added_space: NDArray[np.bool_]  # by id: at a document's start, the tokenizer added the token's leading space
    eos: int | None

    def count(self, previous_ids: NDArray[np.int64], ids: NDArray[np.int64]) -> int:
        """Count the bytes of text in `ids`, given the id that comes before each of them."""
        starts_document = previous_ids == self.eos
        added_spaces = np.count_nonzero(self.has_added_space[ids] & starts_document)
        return int(self.sizes[ids].sum() - added_spaces)


def measure_token_bytes(tokenizer: Tokenizer, vocab: int) -> TokenBytes | None:
    """Measure the size of every token. Return None if the tokens do not keep the exact text."""
    decoders = _list_decoders(json.loads(tokenizer.definition)["decoder"])
    kinds = {decoder["type"] for decoder in decoders}
    if not kinds or not kinds <= EXACT_DECODERS:
        return None
    replacements = _find_replacements(decoders)
    if replacements is None:
        return None

    sizes = np.zeros(max(vocab, tokenizer.vocab), np.int64)
    starts_with_space = np.zeros(len(sizes), np.bool_)
    for piece, token_id in tokenizer.backend.get_vocab(with_added_tokens=False).items():
        if "ByteLevel" in kinds:  # each character stands for one byte
            sizes[token_id] = len(piece)
            starts_with_space[token_id] = piece.startswith(BYTE_LEVEL_SPACE)
        elif "ByteFallback" in kinds and BYTE_PIECE.fullmatch(piece):
            sizes[token_id] = 1
        else:
            text = _replace_all(piece, replacements)
            sizes[token_id] = len(text.encode())
            starts_with_space[token_id] = text.startswith(" ")
    for token_id, token in tokenizer.backend.get_added_tokens_decoder().items():
        starts_with_space[token_id] = False
        if token.special:
            sizes[token_id] = 0
        else:
            sizes[token_id] = len(_replace_all(token.content, replacements).encode())

    first_token = tokenizer.encode(["a"])[0][:1]
    adds_space = starts_with_space[first_token].any()
    return TokenBytes(sizes, starts_with_space & adds_space, tokenizer.eos)


def _list_decoders(decoder: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Flatten the decoder of a tokenizer.json, which may be a sequence of decoders."""
    if not decoder:
        return []
    if decoder["type"] != "Sequence":
        return [decoder]
    decoders = []
    for part in decoder["decoders"]:
        decoders += _list_decoders(part)
    return decoders


def _find_replacements(decoders: list[dict[str, Any]]) -> dict[str, str] | None:
    """Return the strings that the decoders replace, such as "▁" by a space, or None if one is a regular expression."""
    replacements = {decoder["replacement"]: " " for decoder in decoders if decoder["type"] == "Metaspace"}
    for decoder in decoders:
        if decoder["type"] == "Replace":
            pattern = decoder["pattern"].get("String")
            if pattern is None:
                return None
            replacements[pattern] = decoder["content"]
    return replacements


def _replace_all(piece: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        piece = piece.replace(old, new)
    return piece
