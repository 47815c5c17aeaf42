"""Taking tokenizers and texts apart, for the checks of this package."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import orjson
import tokenizers

BLOCK_CHARS = 2**13

Step = dict[str, Any]  # of a normalizer or a pre-tokenizer, as in tokenizer.json


def list_steps(component: Any) -> list[Step]:
    """Return the steps of a normalizer or a pre-tokenizer, which may be None."""
    if component is None:
        return []
    return _flatten(orjson.loads(component.__getstate__()))


def _flatten(step: Step) -> list[Step]:
    if step["type"] != "Sequence":
        return [step]
    inner_steps = step.get("normalizers") or step.get("pretokenizers") or []
    return [each for inner in inner_steps for each in _flatten(inner)]


def blocks(texts: Iterable[str]) -> Iterator[str]:
    """Cut texts into pieces that take little memory to examine, before a space if there is one."""
    for text in texts:
        start = 0
        while start < len(text):
            stop = start + BLOCK_CHARS
            space = text.rfind(" ", start + BLOCK_CHARS // 2, stop)
            if space > 0 and stop < len(text):
                stop = space
            yield text[start:stop]
            start = stop


def find_spans(backend: tokenizers.Tokenizer, text: str, token_id: int) -> list[str]:
    """Return each part of a text that becomes this token. Several bytes of one character count once."""
    encoding = backend.encode(text, add_special_tokens=False)
    spans = [span for found, span in zip(encoding.ids, encoding.offsets, strict=True) if found == token_id]
    return [text[start:stop] for start, stop in dict.fromkeys(spans)]


def split_at_added_tokens(backend: tokenizers.Tokenizer, texts: Iterable[str]) -> list[str]:
    """Remove the tokens that are cut out of a text before the normalizer and the model see it."""
    added = backend.get_added_tokens_decoder().values()
    words = [token.content for token in added if not (token.special and backend.encode_special_tokens)]
    words.sort(key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, words)) or "(?!)")  # the latter never matches
    return [piece for text in texts for piece in pattern.split(text)]


def byte_characters() -> dict[str, int]:
    """Return the byte that each character of a byte-level tokenizer's tokens stands for."""
    # ByteLevel writes a printable byte as that character, and the other bytes, in order, as the characters from 256 up.
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    substitutes = iter(sorted(char for char in alphabet if ord(char) >= 256))
    ids = {}
    for byte in range(256):
        char = chr(byte)
        if char not in alphabet:
            char = next(substitutes)
        ids[char] = byte
    return ids
