"""Noticing the text that a tokenizer loses. The tokenizers library does that in three ways, and never says so:

- It writes the unknown token for text that is not in the vocabulary.
- A BPE model without such a token drops the characters that it lacks.
- Its normalizer changes the text, or its pre-tokenizer removes a part of it.

The first two are counted in every text. Each of the three gives one warning, with examples, when it first happens.
"""

import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import orjson
import tokenizers
from numpy.typing import ArrayLike

from rankwise.core.console import log
from rankwise.data.loss.changes import ChangeFinder
from rankwise.data.loss.dropped import DropCounter
from rankwise.data.loss.parts import blocks, find_spans

# The kinds of loss. The first two are the keys of the counts, which are stored.
UNKNOWN_TOKENS = "unknown_tokens"
DROPPED_CHARACTERS = "dropped_characters"
CHANGED_TEXT = "changed_text"
MAX_EXAMPLES = 5
MAX_EXAMPLE_CHARS = 20

_checks: WeakKeyDictionary[Any, "LossCheck"] = WeakKeyDictionary()  # for each of transformers' tokenizers


class LossCheck:
    """Checks the texts that one tokenizer encodes. Several threads may call it at once."""

    def __init__(self, backend: tokenizers.Tokenizer, name: str) -> None:
        self._backend = backend
        self._name = name
        self._unknown_id = _find_unknown_id(backend)
        self._drops = None
        if isinstance(backend.model, tokenizers.models.BPE) and not backend.model.unk_token:
            self._drops = DropCounter(backend)
        self._changes = ChangeFinder(backend)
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
            dropped = self._drops.count(texts)
            counts[DROPPED_CHARACTERS] = dropped.total()
            if dropped:
                self._warn(DROPPED_CHARACTERS, f"drops the characters that it has no token for{_such_as(dropped)}")
        if CHANGED_TEXT not in self._warned:
            change = self._changes.find(texts)
            if change:
                self._warn(CHANGED_TEXT, change)
        return +counts

    def _warn_of_unknown(self, texts: Sequence[str], unknown_id: int) -> None:
        examples: Counter[str] = Counter()
        for block in blocks(texts):
            examples.update(find_spans(self._backend, block, unknown_id))
            if examples:
                break
        token = self._backend.id_to_token(unknown_id)
        self._warn(UNKNOWN_TOKENS, f"writes {token} for text that it has no token for{_such_as(examples)}")

    def _warn(self, kind: str, problem: str) -> None:
        with self._lock:
            if kind in self._warned:
                return
            self._warned.add(kind)
        log.warning(
            f"The tokenizer {self._name} {problem}. The model does not see the text as it was written. "
            "If that matters, use a tokenizer that keeps any text, such as GPT-2's or `bytes`."
        )


def check_with_transformers(tokenizer: Any, texts: Sequence[str], ids: ArrayLike) -> None:
    """Warn of the text that one of transformers' tokenizers has lost. A few have no backend that can be checked."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return
    if tokenizer not in _checks:
        _checks[tokenizer] = LossCheck(tokenizer.backend_tokenizer, tokenizer.name_or_path or "of the model")
    _checks[tokenizer].check(texts, ids)


def _find_unknown_id(backend: tokenizers.Tokenizer) -> int | None:
    if isinstance(backend.model, tokenizers.models.Unigram):
        return orjson.loads(backend.model.__getstate__())["unk_id"]
    token = getattr(backend.model, "unk_token", None)
    if not token:
        return None
    return backend.token_to_id(token)


def _such_as(examples: Counter[str]) -> str:
    """Write the most common examples as the end of a sentence."""
    if not examples:
        return ""
    listed = ", ".join(repr(text[:MAX_EXAMPLE_CHARS]) for text, _ in examples.most_common(MAX_EXAMPLES))
    return f", such as {listed}"
