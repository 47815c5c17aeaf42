"""Encoding texts as ids. fastokens does it for as long as it agrees with the reference, Hugging Face's tokenizers.

The two are compared on a set of hard cases first, and then on documents sampled from the entire corpus.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise.core.console import log
from rankwise.data import long_texts
from rankwise.data.tokenizer import BYTES, Tokenizer
from rankwise.errors import UserError, first_line

Ids = NDArray[np.unsignedinteger]

MAX_CHECKED_CHARS = 2**13  # a longer document is checked on an excerpt, because the reference is some 50 times slower
MAX_PROBED_ADDED_TOKENS = 300
PROBED_BLOCKS = [*range(0, 0xD000, 0x1000), *range(0xE000, 0x20000, 0x1000)]  # of Unicode, without the surrogates
# The hard cases: contractions, digits, white space, many scripts, emoji, code, and very long or short texts.
PROBES = [
    "Don't panic: it's 3.14159, I'LL say 1,000,000 times; we've   THEY'RE o'clock 'ſ 'Twas x2  7\t\t8 \n9 ½ ٣٤ Ⅷ ²",  # noqa: RUF001
    " leading, trailing  \n\n\n \t\r\n\r mixed\u00a0\u2003\u3000\u2028\x85\x0b\x0c\x1c\u200b\ufeff spaces   ",
    "東京タワー 한국어 ภาษาไทย हिन्दी مرحبا עברית Привет Ελληνικά İıẞǅ ﬁ ＡＢ e\u0301 \u1112\u1161\u11ab \u212b",  # noqa: RUF001
    "😀👩\u200d👩\u200d👧🇳🇱 \U00020000 \U0010ffff \ufffd ▁marked▁ Ġ <0x41> ##ing",
    "def f(x):\n\treturn {'a': x**2}  # camelCaseHTML snake_case\r\n    </div>//\n/ https://example.org/?a=1&b=%20",
    *("".join(map(chr, range(first, first + 16))) for first in range(0, 0x250, 16)),
    *(" ".join(f"a{chr(point)}1" for point in range(first, first + 0x1000, 131)) for first in PROBED_BLOCKS),
    " " * 300 + "a" * 1000 + "\n" * 70 + "=" * 300 + "9" * 100,
    " ",
    "a",
]
# GPT-2's rule for words, with each digit on its own. White space before a digit stays in one piece, as at a text's end.
WORDS_AND_DIGITS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
# Regex libraries differ on whether U+180E is white space, and on the digits of scripts that Unicode added recently.
RISKY_CHARACTER = re.compile("\u180e")
RISKY_CHARACTER_OR_DIGIT = re.compile("[\u180e\U00010000-\U0001efff]")


class EngineName(StrEnum):
    FASTOKENS = "fastokens"
    TOKENIZERS = "tokenizers"
    BYTES = "bytes"


class FastokensFailed(Exception):
    """fastokens cannot be used, most often because it gave other ids than the reference."""


@dataclass(frozen=True)
class EncodedTexts:
    ids: Ids  # of all the texts, one after another
    bounds: list[int]
    losses: Counter[str] = field(default_factory=Counter)  # see `LossCheck`

    def ids_of(self, index: int) -> Ids:
        """Return the ids of one text."""
        return self.ids[self.bounds[index] : self.bounds[index + 1]]


class Engine:
    """Several threads may call `encode` at once. Both libraries release Python's lock while they work."""

    def __init__(self, tokenizer: Tokenizer, workers: int | None) -> None:
        """Start with the reference. fastokens is slow to load, so it loads in the background until `try_fastokens`."""
        self.tokenizer = tokenizer
        self.workers = workers or _count_cores()
        # Both libraries read these variables when a process first uses them.
        os.environ["RAYON_NUM_THREADS"] = str(self.workers)
        os.environ["FASTOKENS_BPE_THREADS"] = "1"  # one batch on each of our threads is faster than its own pool
        self._fastokens: Any = None
        self._loading: Future[Any] | None = None
        self._risky = RISKY_CHARACTER
        self._has_warned_of_cut = False
        if tokenizer.name != BYTES:
            self._start_loading()
        self._losses = tokenizer.losses

    @property
    def name(self) -> EngineName:
        if self.tokenizer.name == BYTES:
            return EngineName.BYTES
        if self._fastokens:
            return EngineName.FASTOKENS
        return EngineName.TOKENIZERS

    def try_fastokens(self) -> None:
        """Use fastokens from now on, if it loads and gets the hard cases right."""
        if self._loading is None:
            return
        probes = PROBES + _added_token_probes(self.tokenizer)
        try:
            expected = [self._expected_ids(text) for text in probes]  # meanwhile, fastokens is still loading
            self._fastokens = self._loading.result()
            encoded = self._encode_fast(probes)
            for index, text in enumerate(probes):
                _compare(text, expected[index], encoded.ids_of(index))
        except FastokensFailed as error:
            self.fall_back(error)

    def fall_back(self, reason: FastokensFailed) -> None:
        """Use the reference from now on."""
        self._fastokens = None
        log.warning(f"fastokens {reason}, so Hugging Face's tokenizers does the work, which is much slower.")

    def encode(self, texts: Sequence[str], check_seed: int | None) -> EncodedTexts:
        """Encode the texts. A `check_seed` picks one to compare with the reference, which may raise FastokensFailed."""
        encoded = self._encode_any_length(texts)
        if self._fastokens and texts and check_seed is not None:
            self._check_one(texts, encoded, check_seed)
        return replace(encoded, losses=self._losses.check(texts, encoded.ids))

    def _encode_any_length(self, texts: Sequence[str]) -> EncodedTexts:
        if self.tokenizer.is_plain_bytes or max(map(len, texts), default=0) <= long_texts.WINDOW_CHARS:
            return self._encode_short(texts)
        ids_of_texts: list[Ids] = []
        for is_long, group in groupby(texts, lambda text: len(text) > long_texts.WINDOW_CHARS):
            if is_long:
                ids_of_texts += map(self._encode_long, group)
            else:
                encoded = self._encode_short(list(group))
                ids_of_texts += map(encoded.ids_of, range(len(encoded.bounds) - 1))
        return concatenate(ids_of_texts)

    def _encode_short(self, texts: Sequence[str]) -> EncodedTexts:
        if self._fastokens and texts:
            return self._encode_fast(texts)
        return concatenate(encode_with_reference(self.tokenizer, texts))

    def _encode_long(self, text: str) -> Ids:
        ids, is_exact = long_texts.encode_in_windows(partial(self._encode_span, text), len(text))
        if not is_exact and not self._has_warned_of_cut:
            self._has_warned_of_cut = True
            log.warning(
                f"The text that begins with {text[:40]!r} has a very long stretch without a break. It is encoded in "
                "pieces, so the tokens at a cut may differ from those of the text in one piece."
            )
        return ids

    def _encode_span(self, text: str, start: int, stop: int) -> Ids:
        ids = self._encode_short([text[start:stop]]).ids
        return ids.astype(np.min_scalar_type(self.tokenizer.vocab - 1))

    def _start_loading(self) -> None:
        definition = _merge_digit_and_word_splits(self.tokenizer)
        if definition:
            self._risky = RISKY_CHARACTER_OR_DIGIT
        else:
            definition = self.tokenizer.definition
        loader = ThreadPoolExecutor(1)
        self._loading = loader.submit(_load_fastokens, definition, self.tokenizer.name)
        loader.shutdown(wait=False)

    def _check_one(self, texts: Sequence[str], encoded: EncodedTexts, seed: int) -> None:
        index = _pick_text(texts, seed)
        text = texts[index]
        ids = encoded.ids_of(index)
        if len(text) > MAX_CHECKED_CHARS:
            start = seed % (len(text) - MAX_CHECKED_CHARS)
            text = text[start : start + MAX_CHECKED_CHARS]
            ids = self._encode_fast([text]).ids
        _compare(text, self._expected_ids(text), ids)

    def _encode_fast(self, texts: Sequence[str]) -> EncodedTexts:
        """Encode with fastokens. The few texts that it refuses, or is known to get wrong, go to the reference."""
        has_risky_text = any(self._risky.search(text) for text in texts if not text.isascii())
        if not has_risky_text:
            try:
                ids, bounds = self._fastokens.encode_batch_flat(
                    texts, add_special_tokens=False, split_special_tokens=self.tokenizer.backend.encode_special_tokens
                )
                return EncodedTexts(np.frombuffer(ids, "<u4"), np.frombuffer(bounds, "<u8").tolist())
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:  # a panic in Rust is not an Exception
                log.debug(f"fastokens refused a text: {error}")  # such as a byte that SmolLM2 has no token for
        if len(texts) == 1:
            return concatenate(encode_with_reference(self.tokenizer, texts))
        return concatenate([self._encode_fast([text]).ids for text in texts])

    def _expected_ids(self, text: str) -> Ids:
        try:
            return encode_with_reference(self.tokenizer, [text])[0]
        except UserError:  # that need not stop the job, because the corpus may have nothing like this text
            raise FastokensFailed(f"cannot be checked with {self.tokenizer.name}") from None


def encode_with_reference(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Ids]:
    """Return the ids that Hugging Face's tokenizers gives for each text."""
    try:
        return tokenizer.encode(texts)
    except MemoryError:
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise UserError(
            f"The tokenizer {tokenizer.name} cannot encode this text ({first_line(error)}). Use another one."
        ) from None


def _added_token_probes(tokenizer: Tokenizer) -> list[str]:
    """Write a hard case for each added token, such as <|im_start|>: joined to a word, alone, and incomplete."""
    tokens = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values()]
    return [f"{token}a {token} {token}\n{token[:-1]}" for token in tokens[:MAX_PROBED_ADDED_TOKENS]]


def _pick_text(texts: Sequence[str], seed: int) -> int:
    """Pick the index of a text to check. Half of the picks are non-ASCII texts, where engines differ most often."""
    choice, prefers_non_ascii = divmod(seed, 2)
    if prefers_non_ascii:
        non_ascii = [index for index, text in enumerate(texts) if not text.isascii()]
        if non_ascii:
            return non_ascii[choice % len(non_ascii)]
    return choice % len(texts)


def concatenate(ids_of_texts: Sequence[Ids]) -> EncodedTexts:
    """Join the ids of several texts."""
    if not ids_of_texts:
        return EncodedTexts(np.empty(0, np.uint32), [0])
    if len(ids_of_texts) == 1:  # a long document is not copied
        return EncodedTexts(ids_of_texts[0], [0, len(ids_of_texts[0])])
    return EncodedTexts(np.concatenate(ids_of_texts), [0, *accumulate(map(len, ids_of_texts))])


def _compare(text: str, expected: Ids, actual: Ids) -> None:
    if not np.array_equal(expected, actual):
        raise FastokensFailed(f"gives other ids than the reference for the text that begins with {text[:40]!r}")


def _count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _load_fastokens(definition: str, name: str) -> Any:
    try:
        import fastokens

        return fastokens.Tokenizer.from_json_str(definition)
    except (ImportError, ValueError) as error:
        raise FastokensFailed(f"cannot load {name} ({first_line(error):.100})") from None


def _merge_digit_and_word_splits(tokenizer: Tokenizer) -> str | None:
    """Rewrite a tokenizer that splits off digits and then words, as SmolLM's and StarCoder's do, to use one rule.

    fastokens is several times faster that way. Returns the new tokenizer.json, or None for any other tokenizer.
    """
    pre_tokenizer = tokenizer.backend.pre_tokenizer
    if not pre_tokenizer:
        return None
    match json.loads(pre_tokenizer.__getstate__()).get("pretokenizers"):
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True} as to_bytes,
        ]:
            split = {"type": "Split", "pattern": {"Regex": WORDS_AND_DIGITS}, "behavior": "Isolated", "invert": False}
            merged = {"type": "Sequence", "pretokenizers": [split, to_bytes | {"use_regex": False}]}
            return json.dumps(json.loads(tokenizer.definition) | {"pre_tokenizer": merged})
    return None
