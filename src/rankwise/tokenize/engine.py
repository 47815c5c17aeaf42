"""Texts to ids: by fastokens for as long as it agrees with Hugging Face's tokenizers, which is the reference.

The two are compared on a set of hard cases first, and then on documents drawn from all through the corpus.
"""

import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rankwise.core.console import log
from rankwise.data.tokenizer import BYTES, Tokenizer
from rankwise.errors import UserError, first_line

EngineName = Literal["fastokens", "tokenizers", "bytes"]
Ids = NDArray[np.unsignedinteger]

SAMPLE_CHARS = 2**13  # a longer document is checked on an excerpt, as the reference is some fifty times slower
PROBED_BLOCKS = [*range(0, 0xD000, 0x1000), *range(0xE000, 0x20000, 0x1000)]  # of Unicode, without the surrogates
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
# GPT-2's rule for words, with each digit on its own. White space before a digit is left whole, as at a text's end.
DIGITS_APART = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
# Regex libraries differ on whether U+180E is white space, and on the digits of scripts that Unicode added lately.
DOUBTFUL = re.compile("\u180e")
DOUBTFUL_WITH_DIGITS = re.compile("[\u180e\U00010000-\U0001efff]")


class Disagreement(Exception):
    """fastokens cannot be used: most often, it gave other ids than the reference."""


@dataclass(frozen=True)
class Encoded:
    ids: Ids
    bounds: list[int]  # text i has ids[bounds[i] : bounds[i + 1]]


class Engine:
    """`encode` may be called from several threads, and lets go of Python's lock while it works."""

    def __init__(self, tokenizer: Tokenizer, workers: int | None) -> None:
        """fastokens is slow to load, so that goes on in the background until `choose_fast`."""
        self.tokenizer, self.workers = tokenizer, workers or _cores()
        # Both libraries read these when a process first uses them.
        os.environ["RAYON_NUM_THREADS"] = str(self.workers)
        os.environ["FASTOKENS_BPE_THREADS"] = "1"  # a batch for each of our threads is faster than its own pool
        self._fast: Any = None
        self._loading = None
        if tokenizer.name != BYTES:
            loader, rewritten = ThreadPoolExecutor(1), _with_one_split(tokenizer)
            self._doubtful = DOUBTFUL_WITH_DIGITS if rewritten else DOUBTFUL
            self._loading = loader.submit(_load_fast, rewritten or tokenizer.definition, tokenizer.name)
            loader.shutdown(wait=False)

    def choose_fast(self) -> None:
        """Use fastokens from now on, if it passes the probes."""
        if self._loading is None:
            return
        added = [token.content for token in self.tokenizer.backend.get_added_tokens_decoder().values()]
        probes = [*PROBES, *(f"{token}a {token} {token}\n{token[:-1]}" for token in added[:300])]
        try:
            expected = [self._expected(text) for text in probes]
            self._fast = self._loading.result()
            got = self._quickly(probes)
            for text, ids, (first, last) in zip(probes, expected, pairwise(got.bounds), strict=True):
                _compare(text, ids, got.ids[first:last])
        except Disagreement as error:
            self.fall_back(error)

    @property
    def name(self) -> EngineName:
        return "bytes" if self.tokenizer.name == BYTES else "fastokens" if self._fast else "tokenizers"

    def fall_back(self, reason: Disagreement) -> None:
        self._fast = None
        log.warning(f"fastokens {reason}, so Hugging Face's tokenizers does the work, which is much slower.")

    def encode(self, texts: Sequence[str], sample: int | None) -> Encoded:
        """`sample` is any number, which picks the text to check."""
        if not self._fast or not texts:
            return _joined(self._reference(texts))
        encoded = self._quickly(texts)
        if sample is not None:
            self._check(texts, encoded, sample)
        return encoded

    def _check(self, texts: Sequence[str], encoded: Encoded, sample: int) -> None:
        # Every other sample is from the texts beyond ASCII, where engines are likeliest to differ.
        odd = [index for index, text in enumerate(texts) if not text.isascii()] if sample % 2 else []
        index = (odd or range(len(texts)))[sample // 2 % (len(odd) or len(texts))]
        text, got = texts[index], encoded.ids[encoded.bounds[index] : encoded.bounds[index + 1]]
        if len(text) > SAMPLE_CHARS:
            start = sample % (len(text) - SAMPLE_CHARS)
            text = text[start : start + SAMPLE_CHARS]
            got = self._quickly([text]).ids
        _compare(text, self._expected(text), got)

    def _quickly(self, texts: Sequence[str]) -> Encoded:
        """The few texts that fastokens is known to get wrong, or refuses, go to the reference."""
        if not any(self._doubtful.search(text) for text in texts if not text.isascii()):
            try:
                ids, bounds = self._fast.encode_batch_flat(texts, add_special_tokens=False, split_special_tokens=True)
                return Encoded(np.frombuffer(ids, "<u4"), np.frombuffer(bounds, "<u8").tolist())
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException:  # such as for a byte that SmolLM2 has no token for. A panic in Rust is no Exception
                pass
        return _joined([self._quickly([text]).ids for text in texts] if texts[1:] else self._reference(texts))

    def _reference(self, texts: Sequence[str]) -> list[Ids]:
        try:
            return self.tokenizer.encode(texts)
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise UserError(
                f"The tokenizer {self.tokenizer.name} cannot encode this text ({first_line(error)}). Use another."
            ) from None

    def _expected(self, text: str) -> Ids:
        try:
            return self._reference([text])[0]
        except UserError:  # the corpus may have nothing like this text
            raise Disagreement(f"cannot be checked with {self.tokenizer.name}") from None


def _joined(parts: Sequence[Ids]) -> Encoded:
    return Encoded(np.concatenate(parts) if parts else np.empty(0, np.uint32), [0, *accumulate(map(len, parts))])


def _compare(text: str, expected: Ids, got: Ids) -> None:
    if not np.array_equal(expected, got):
        raise Disagreement(f"gives other ids than the reference for the text that begins {text[:40]!r}")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _load_fast(definition: str, name: str) -> Any:
    try:
        import fastokens

        return fastokens.Tokenizer.from_json_str(definition)
    except (ImportError, ValueError) as error:
        raise Disagreement(f"cannot load {name} ({first_line(error):.100})") from None


def _with_one_split(tokenizer: Tokenizer) -> str | None:
    """SmolLM and StarCoder split off digits and then words. fastokens is five times faster with one rule for both."""
    splitter = tokenizer.backend.pre_tokenizer
    steps = json.loads(splitter.__getstate__()).get("pretokenizers", []) if splitter else []
    match steps:
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True} as to_bytes,
        ]:
            split = {"type": "Split", "pattern": {"Regex": DIGITS_APART}, "behavior": "Isolated", "invert": False}
            both = {"type": "Sequence", "pretokenizers": [split, to_bytes | {"use_regex": False}]}
            return json.dumps(json.loads(tokenizer.definition) | {"pre_tokenizer": both})
    return None
