"""Keeping a marker that is typed in a message apart from the same marker that the template writes.

A marker is a token such as <|im_start|>. Before the template runs, each typed marker is replaced by a code. So every
marker in the template's output is its own. The codes are digits, because no filter of a template changes those.
"""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from rankwise.data.chat import Unusable
from rankwise.data.long_texts import encode_in_windows
from rankwise.data.tokenizer import Tokenizer
from rankwise.errors import first_line

CODE_PREFIX = "73019458266104937158"
CODE = re.compile(CODE_PREFIX + "[0-9]{7}")
# An answer may hold its own reasoning between these, so there they are tokens and not typed markers.
REASONING_TAGS = ("<think>", "</think>", "[THINK]", "[/THINK]")

Stretch = tuple[int, int, int]  # of a text: its start, the start of its first word, and its stop


class Words:
    """Some fixed strings, which can be found in a text."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = sorted(set(words), key=lambda word: (-len(word), word))
        self.pattern = _any_of(self.words)
        self._by_first_character = [
            (first, _any_of([word for word in self.words if word[0] == first]))
            for first in {word[0] for word in self.words}
        ]

    def occur_in(self, text: str) -> bool:
        """Check for any of them. Most texts have no "<", and looking for that is much faster than the pattern."""
        for first, pattern in self._by_first_character:
            start = text.find(first)
            if start >= 0 and pattern.search(text, start):
                return True
        return False


def _any_of(words: Sequence[str]) -> re.Pattern[str]:
    alternatives = "|".join(map(re.escape, words)) or "(?!)"  # the latter never matches
    return re.compile(f"({alternatives})")


def added_tokens(tokenizer: Tokenizer) -> dict[str, tokenizers.AddedToken]:
    """Return the tokens that are cut out of a text before the rest is split, apart from those of white space."""
    tokens = tokenizer.backend.get_added_tokens_decoder().values()
    return {token.content: token for token in tokens if token.content.strip()}


class Markers(Words):
    """The special tokens, and any other added token that the template puts around the turns in `sample`."""

    def __init__(self, tokenizer: Tokenizer, sample: str) -> None:
        self.tokenizer = tokenizer
        added = added_tokens(tokenizer)
        in_sample = set(Words(added).pattern.findall(sample)) - set(REASONING_TAGS)
        super().__init__(text for text, token in added.items() if token.special or text in in_sample)
        self.ids = [tokenizer.ids[marker] for marker in self.words]
        # A text that looks like a code gets a code too.
        self._codes = {text: f"{CODE_PREFIX}{number:07}" for number, text in enumerate([*self.words, CODE_PREFIX])}
        self._typed = {code: text for text, code in self._codes.items()}
        self._hidden = Words(self._codes).pattern
        self._marker_or_code = re.compile(f"{self.pattern.pattern}|{CODE.pattern}")

    def count(self, text: str) -> int:
        """Count the markers in a text."""
        return len(self.pattern.findall(text))

    def hide(self, value: Any, keep: Sequence[str] = ()) -> Any:
        """Replace the markers by codes in every string of a JSON value, except for those in `keep`."""
        if isinstance(value, str):
            return self._hidden.sub(lambda found: found[0] if found[0] in keep else self._codes[found[0]], value)
        if isinstance(value, list):
            return [self.hide(item, keep) for item in value]
        if isinstance(value, dict):
            return {self.hide(key, keep): self.hide(item, keep) for key, item in value.items()}
        return value

    def encode(self, pieces: Sequence[str]) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
        """Encode a text that has codes. Returns its ids, and which tokens reach into the second, fourth, ... piece.

        This is slow, but it works with any tokenizer, because the tokenizer itself says where each token is.
        """
        swapped = [self._marker_or_code.sub(self._swap, piece) for piece in pieces]
        bounds = [0, *accumulate(map(len, swapped))]
        stretches = []
        for index in range(1, len(swapped), 2):
            start, stop = bounds[index : index + 2]
            stretches.append((start, stop - len(swapped[index].lstrip()), stop))
        encode_span = partial(self._encode_span, "".join(swapped), stretches)
        flagged, _ = encode_in_windows(encode_span, bounds[-1])
        ids = (flagged >> 1).astype(np.uint32, copy=False)
        if np.isin(ids, self.ids).sum() != sum(map(self.count, pieces)):
            raise Unusable(f"has a marker in a message, which {self.tokenizer.name} cannot write as text. Remove it")
        return ids, (flagged & 1).astype(bool)

    def _encode_span(self, text: str, stretches: list[Stretch], first: int, last: int) -> NDArray[np.uint32]:
        """Encode text[first:last]. Returns twice each id, plus 1 if the token reaches into one of the stretches."""
        backend, true_ids = self._swapped_tokenizer
        try:
            encoding = backend.encode(text[first:last], add_special_tokens=False)
        except MemoryError:
            raise
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise Unusable(f"has text that {self.tokenizer.name} cannot encode ({first_line(error)}). Fix it") from None
        ids = true_ids[encoding.ids]
        is_marker = np.isin(ids, self.ids)
        starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T + first
        inside = np.zeros(len(ids), bool)
        for start, first_word, stop in stretches:
            if start <= last and stop >= first:
                # The marker of a header may have swallowed the white space with which the answer begins.
                reaches_in = np.where(is_marker, stops > first_word, stops > start)
                inside |= reaches_in & (starts < stop)
        return ids << 1 | inside

    def _swap(self, found: re.Match[str]) -> str:
        """Turn a marker into its code, and a code into the text that was typed."""
        return self._codes.get(found[0]) or self._typed.get(found[0], found[0])

    @cached_property
    def _swapped_tokenizer(self) -> tuple[tokenizers.Tokenizer, NDArray[np.uint32]]:
        """A copy of the tokenizer in which the codes are the markers, and the true id for each of its ids."""
        definition = json.loads(self.tokenizer.definition)
        for token in definition["added_tokens"]:
            token["content"] = self._codes.get(token["content"], token["content"])
        definition["post_processor"] = None  # it may cut white space out of the tokens' offsets
        backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
        true_ids = np.arange(self.tokenizer.vocab + len(definition["added_tokens"]), dtype=np.uint32)
        for token in definition["added_tokens"]:
            true_ids[backend.token_to_id(token["content"])] = token["id"]
        return backend, true_ids
