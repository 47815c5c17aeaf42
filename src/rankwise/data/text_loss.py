"""Noticing the text that a tokenizer loses. The tokenizers library does that in three ways, and never says so:

- It writes the unknown token for text that is not in the vocabulary.
- A BPE model without such a token drops the characters that it lacks.
- Its normalizer changes the text, or its pre-tokenizer removes a part of it.

The first two are counted in every text. Each of the three gives one warning, with examples, when it first happens.
"""

import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import orjson
import tokenizers
from numpy.typing import ArrayLike

from rankwise.core.console import log

# The keys of the counts. They are stored.
UNKNOWN_TOKENS = "unknown_tokens"
DROPPED_CHARACTERS = "dropped_characters"

BLOCK_CHARS = 2**13  # a long text is examined in such blocks, to save memory
FULLY_CHECKED_CHARS = 2**18  # after that, changes are looked for only in blocks that have a new character
MAX_EXAMPLES = 5
EXCERPT_CHARS = 20
UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]
UNICODE_FORMS = ("NFC", "NFD", "NFKC", "NFKD")
SPACE_MARK = "\u2581"  # SentencePiece writes it for a space
REMOVING_STEPS = ("Whitespace", "WhitespaceSplit", "BertPreTokenizer", "CharDelimiterSplit", "UnicodeScripts")
SPLIT_PROBE = "".join(map(chr, range(0x250))) + " a  b\n\n1 東京 😀 "
STAND_IN = "<not in the vocabulary>"

Step = dict[str, Any]  # of a normalizer or a pre-tokenizer, as in tokenizer.json


class LossCheck:
    """Checks the texts that one tokenizer encodes. Several threads may call it at once."""

    def __init__(self, backend: tokenizers.Tokenizer, name: str) -> None:
        self._backend = backend
        self._name = name
        self._unknown_id = _find_unknown_id(backend)
        self._drops = None
        if isinstance(backend.model, tokenizers.models.BPE) and not backend.model.unk_token:
            self._drops = _DroppedCharacters(backend)
        self._changes = _Changes(backend)
        self._warned: set[str] = set()
        self._lock = threading.Lock()

    def check(self, texts: Sequence[str], ids: ArrayLike) -> Counter[str]:
        """Count what was lost when these texts became `ids`, and warn of each kind of loss the first time."""
        counts: Counter[str] = Counter()
        if self._unknown_id is not None:
            counts[UNKNOWN_TOKENS] = int(np.count_nonzero(np.asarray(ids) == self._unknown_id))
            if counts[UNKNOWN_TOKENS] and UNKNOWN_TOKENS not in self._warned:
                self._warn_of_unknown(texts, self._unknown_id)
        if self._drops:
            dropped = self._drops.count(texts, self._without_added_tokens)
            counts[DROPPED_CHARACTERS] = dropped.total()
            if dropped:
                self._warn(DROPPED_CHARACTERS, f"drops the characters that it has no token for, {_such_as(dropped)}")
        if "change" not in self._warned:
            change = self._changes.find(texts, self._without_added_tokens)
            if change:
                self._warn("change", change)
        return +counts

    def _warn_of_unknown(self, texts: Sequence[str], unknown_id: int) -> None:
        examples: Counter[str] = Counter()
        for block in _blocks(texts):
            examples.update(_find_spans(self._backend, block, unknown_id))
            if examples:
                break
        token = self._backend.id_to_token(unknown_id)
        self._warn(UNKNOWN_TOKENS, f"writes {token} for text that it has no token for, {_such_as(examples)}")

    def _warn(self, kind: str, problem: str) -> None:
        with self._lock:
            if kind in self._warned:
                return
            self._warned.add(kind)
        log.warning(
            f"The tokenizer {self._name} {problem}. The model does not see the text as it was written. "
            "If that matters, use a tokenizer that keeps any text, such as GPT-2's or `bytes`."
        )

    def _without_added_tokens(self, text: str) -> list[str]:
        """Split a text at the tokens that are cut out of it before the normalizer and the model see it."""
        if self._backend.encode_special_tokens:
            return self._added_words.split(text)
        return self._added_tokens.split(text)

    @cached_property
    def _added_tokens(self) -> re.Pattern[str]:
        return _any_token(list(self._backend.get_added_tokens_decoder().values()))

    @cached_property
    def _added_words(self) -> re.Pattern[str]:
        return _any_token([token for token in self._backend.get_added_tokens_decoder().values() if not token.special])
