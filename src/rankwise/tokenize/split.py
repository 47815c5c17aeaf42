"""Deciding which documents are held out for validation.

A document's side depends on a hash of its text. So the split is the same on every machine and in any input order, and
copies of one document are never on both sides.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rankwise.data.documents import Document, last_break
from rankwise.errors import UserError

Side = Literal["train", "val"]
SIDES: tuple[Side, Side] = ("train", "val")
KEY_RANGE = 2**64
MAX_CANDIDATES = 100_000  # for the document that changes sides


@dataclass(frozen=True)
class ValidationSplit:
    """Its field names are stored in the plan."""

    fraction: float
    crossing: int | None = None  # the key of a document that changes sides, because one side would be empty
    single: bool = False  # there is only one distinct document, so its end is held out

    def label(self, document: Document) -> list[tuple[Side, str]]:
        """Return the document's text with its side, or its two pieces with theirs."""
        text, digest = document
        if self.single:
            return _hold_out_end(text, self.fraction)
        key = _key(digest)
        is_held_out = key < self.fraction * KEY_RANGE
        if key == self.crossing:
            is_held_out = not is_held_out
        return [("val" if is_held_out else "train", text)]


def plan_split(documents: Iterable[Document], fraction: float) -> ValidationSplit:
    """Plan a split that leaves neither side empty, unless `fraction` is 0.

    It reads documents until it has seen one for each side, which takes about 1 / fraction of them.
    """
    if fraction == 0:
        return ValidationSplit(fraction)
    chars_by_key: dict[int, int] = {}
    has_train = False
    has_val = False
    for text, digest in documents:
        if not text:
            continue
        key = _key(digest)
        if key < fraction * KEY_RANGE:
            has_val = True
        else:
            has_train = True
        if has_train and has_val:
            return ValidationSplit(fraction)
        if len(chars_by_key) < MAX_CANDIDATES:
            chars_by_key[key] = chars_by_key.get(key, 0) + len(text)

    # One side is empty. It gets the document that brings it nearest to its share of the text.
    empty_side_share = 1 - fraction if has_val else fraction
    wanted_chars = sum(chars_by_key.values()) * empty_side_share
    crossing = min(chars_by_key, key=lambda key: (abs(chars_by_key[key] - wanted_chars), key), default=None)
    return ValidationSplit(fraction, crossing, single=len(chars_by_key) == 1)


def _key(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "big")


def _hold_out_end(text: str, fraction: float) -> list[tuple[Side, str]]:
    """Cut the only document in two, at a paragraph, line or word break if there is one nearby."""
    if len(text) < 2:
        raise UserError(f"The only text, {text!r}, is too short to split. Give more text, or --val-fraction 0.")
    held_out = max(1, round(len(text) * fraction))
    held_out = min(held_out, len(text) - 1)
    earliest_cut = max(0, len(text) - 2 * held_out)  # moving the cut to a break may at most double the held-out part
    latest_cut = len(text) - held_out
    cut = earliest_cut + last_break(text[earliest_cut:], latest_cut - earliest_cut)
    return [("train", text[:cut]), ("val", text[cut:])]
