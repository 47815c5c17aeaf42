"""Which documents are held out for validation.

A document's side depends on a hash of its text, so the split is the same on every machine and in any input order, and
copies of one document never land on both sides.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rankwise.data.documents import Document, last_break
from rankwise.errors import UserError

Side = Literal["train", "val"]
SIDES: tuple[Side, Side] = ("train", "val")
MAX_CANDIDATES = 100_000


@dataclass(frozen=True)
class Split:
    fraction: float
    crossing: int | None = None  # the key of a document that changes sides, because one would be empty
    single: bool = False  # there is only one distinct document

    def label(self, document: Document) -> list[tuple[Side, str]]:
        text, key = document[0], _key(document)
        if self.single:
            return _hold_out_end(text, self.fraction)
        return [("val" if (key < self.fraction * 2**64) != (key == self.crossing) else "train", text)]


def plan_split(documents: Iterable[Document], fraction: float) -> Split:
    """With a fraction above 0 neither side is left empty. Seeing that takes about 1/fraction of the documents."""
    sizes: dict[int, int] = {}
    sides = set()
    for document in documents if fraction else ():
        if document[0]:
            key = _key(document)
            sides.add(key < fraction * 2**64)
            if len(sides) == 2:
                return Split(fraction)
            if len(sizes) < MAX_CANDIDATES:
                sizes[key] = sizes.get(key, 0) + len(document[0])
    # The document that crosses over is the one that brings the empty side nearest to its share of the text.
    share = sum(sizes.values()) * (1 - fraction if True in sides else fraction)
    crossing = min(sizes, key=lambda key: (abs(sizes[key] - share), key), default=None)
    return Split(fraction, crossing, single=len(sizes) == 1)


def _key(document: Document) -> int:
    return int.from_bytes(document[1][:8], "big")


def _hold_out_end(text: str, fraction: float) -> list[tuple[Side, str]]:
    if len(text) < 2:
        raise UserError(f"The only text, {text!r}, is too short to split. Give more text, or --val-fraction 0.")
    held = min(len(text) - 1, max(1, round(len(text) * fraction)))
    start = max(0, len(text) - 2 * held)  # moving the cut to a break may at most double the held-out part
    cut = start + last_break(text[start:], len(text) - start - held)
    return [("train", text[:cut]), ("val", text[cut:])]
