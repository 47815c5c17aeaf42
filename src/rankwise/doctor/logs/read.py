"""From the bytes of a log of any size and encoding to a bounded number of lines.

Both ends of a log are kept whole. Between them, a line's shape is its letters alone, and a block gives up only the
lines of shapes that the block before did not have, and its last few. That costs a few passes in C for each block,
where matching patterns would cost minutes a gigabyte.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import string
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from rankwise.errors import UserError, ignore

BLOCK = 2**17
LONGEST_LINE = 4000  # of a longer one, only this much from its two ends is read
LINE_COST = 100  # budgets are in bytes, and parsing a line costs about as much as this many more
EACH_RANK = 256  # lines of one shape that a block may give
BUDGET = 2**21  # for the start, the middle and the end, each
ALARMS = (b"error", b"fail", b"kill", b"timeout", b"cancelled", b"ncclwarn", b"assertion", b"nvrmxid", b"resum")
GRAVE = (b"traceback", b"outofmemory", b"slurmstepd", b"srunerror", b"cudaerror", b"watchdogcaught")
UNPACKERS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}
FOLD = bytes.maketrans(f"{string.ascii_uppercase}\r".encode(), f"{string.ascii_lowercase}\n".encode())
NOT_LETTERS = bytes(set(range(256)) - set(f"{string.ascii_letters}\r\n".encode()))
ESCAPES = re.compile(r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|\x1b[()]\w")
# Controls, byte-order marks, direction marks, and what undecodable bytes became.
INVISIBLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b-\u200f\u202a-\u202e\u2066-\u2069\ufeff\ufffd]+")


def read_lines(blocks: Iterator[bytes], budget: int = BUDGET) -> Iterator[str]:
    """Lines without colour codes or control characters, except for tabs and carriage returns."""
    size = min(BLOCK, budget // 4)  # many logs share one budget
    pieces = (block[at : at + size] for block in blocks for at in range(0, len(block), size))
    for block in _thinned(_whole_lines(pieces), budget):
        yield from clean(block.decode(errors="replace")).split("\n")


def clean(text: str) -> str:
    return INVISIBLE.sub("", ESCAPES.sub("", text)).replace("\xa0", " ")


def utf8_blocks(file: io.BufferedReader, name: str) -> Iterator[bytes]:
    blocks = _unpacked(file)
    first = next(blocks, b"")
    if first.startswith((b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\x7fELF", b"\x93NUMPY")) or first[257:262] == b"ustar":
        raise UserError(f"{name} is an archive or a binary file, not a log. Unpack it, or give the job's text output.")
    if encoding := _wide_encoding(first):
        return (text.encode() for text in codecs.iterdecode(chain([first], blocks), encoding, errors="replace"))
    return chain([first], blocks)


def _wide_encoding(start: bytes) -> str | None:
    marks = {b"\xff\xfe\0\0": "utf-32-le", b"\0\0\xfe\xff": "utf-32-be"}
    even, odd = start[0:2000:2].count(0), start[1:2000:2].count(0)
    if min(even, odd) * 4 < max(even, odd) > len(start[:2000]) // 8:  # Latin letters have a zero in one half
        return "utf-16-le" if odd > even else "utf-16-be"
    if b"\0" in start[:2000]:  # or the mark is only two bytes of rubbish
        marks |= {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}
    return next((encoding for mark, encoding in marks.items() if start.startswith(mark)), None)


def _unpacked(file: io.BufferedReader) -> Iterator[bytes]:
    unpack = next((unpack for magic, unpack in UNPACKERS.items() if file.peek(8).startswith(magic)), None)
    if not unpack:
        yield from iter(lambda: file.read(BLOCK), b"")
        return
    held = b""
    # An archive that was cut short still gives what came before the cut. `read` would lose its last block.
    with ignore(EOFError, OSError, zlib.error, lzma.LZMAError), unpack(file) as stream:
        while piece := stream.read1(BLOCK):
            held += piece
            if len(held) >= BLOCK:
                yield held
                held = b""
    yield held


def _whole_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    held = b""
    for block in blocks:
        end = block.rfind(b"\n") + 1 or block.rfind(b"\r") + 1
        if end:
            yield held + block[:end]
            held = b""
        held += block[end:]
        if len(held) > LONGEST_LINE and not end:
            held = held[:LONGEST_LINE] + held[LONGEST_LINE:][-LONGEST_LINE:]
    yield held


def _thinned(blocks: Iterator[bytes], budget: int) -> Iterator[bytes]:
    spent = 0
    for block in blocks:
        yield block
        spent += len(block) + LINE_COST * (block.count(b"\n") + block.count(b"\r"))
        if spent > budget:
            break
    sieve, spent = _Sieve(budget), 0
    end: deque[tuple[bytes, int, bytes]] = deque()
    for block in blocks:
        shapes = block.translate(FOLD, NOT_LETTERS).split(b"\n")
        end.append((block, cost := len(block) + LINE_COST * len(shapes), sieve.sift(block, shapes)))
        spent += cost
        while spent - end[0][1] > budget:
            _, cost, sifted = end.popleft()
            spent -= cost
            yield sifted
    yield from (block for block, _, _ in end)


class _Sieve:
    def __init__(self, budget: int) -> None:
        self._budget = self._credit = budget
        self._before: set[bytes] = set()
        self._unsampled = 0

    def sift(self, block: bytes, shapes: list[bytes]) -> bytes:
        present = set(shapes)
        new, self._before = present - self._before, present
        self._credit = min(self._credit + self._budget // 8192, self._budget)
        # The less credit is left, the more alarming a line must be.
        grave = _alarming(new, GRAVE) if self._credit > -self._budget // 2 else set()
        # Looking costs the same however little is kept, so it waits until there is credit worth spending.
        wanted = grave | _alarming(new, ALARMS) if self._credit > self._budget // 16 else grave
        if len(new) <= 50 and self._credit > self._budget // 2:
            wanted = new
        kept = []
        if wanted:
            seen: Counter[bytes] = Counter()
            for shape, line in zip(shapes, block.replace(b"\r", b"\n").split(b"\n"), strict=True):
                if shape in wanted and seen[shape] < EACH_RANK and (self._credit > 0 or shape in grave):
                    seen[shape] += 1
                    kept.append(line)
                    self._credit -= len(line) + LINE_COST
        self._unsampled += len(block)
        last = block[-600:].splitlines()[1:][-2:] if self._unsampled > BLOCK // 2 else []
        self._unsampled *= not last
        return b"\n".join([*kept, *(line for line in last if line not in kept[-2:])])


def _alarming(shapes: set[bytes], words: tuple[bytes, ...]) -> set[bytes]:
    together = b"\n".join(shapes)
    return {shape for word in words if word in together for shape in shapes if word in shape}
