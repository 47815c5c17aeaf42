"""Turning the bytes of a log into clean lines of text. The log may be compressed, and in UTF-8, UTF-16 or UTF-32."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain
from typing import cast

from rankwise.core.text_files import SIGNATURE_BYTES, detect_compression, detect_encoding, open_decompressed
from rankwise.doctor.logs.shorten import shorten
from rankwise.errors import UserError, ignore

BLOCK_BYTES = 2**17
BUDGET = 2**21  # how much to read from each part of a long log; see shorten.py
MAX_LINE_BYTES = 4000  # of a line that is longer than a block, this much is kept from each end

BINARY_MAGICS = (b"PK\x03\x04", b"\x7fELF", b"\x93NUMPY")  # zip (as in a checkpoint), a program, a NumPy array

# Terminal escape sequences, such as colours.
ESCAPES = re.compile(r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|\x1b[()]\w")
# Control characters, direction marks, byte-order marks, and the replacement for bytes that could not be decoded.
INVISIBLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b-\u200f\u202a-\u202e\u2066-\u2069\ufeff\ufffd]+")


def utf8_blocks(file: io.BufferedReader, name: str) -> Iterator[bytes]:
    """Return the text of an open log as blocks of UTF-8. `name` is for the error about a file that is not a log."""
    if detect_compression(file.peek(SIGNATURE_BYTES)):
        blocks = _decompress(file)
    else:
        blocks = iter(lambda: file.read(BLOCK_BYTES), b"")

    head = next(blocks, b"")
    is_tar = head[257:262] == b"ustar"
    if is_tar or head.startswith(BINARY_MAGICS):
        raise UserError(f"{name} is an archive or a binary file, not a log. Extract it, or give the job's text output.")

    blocks = chain([head], blocks)
    encoding = _choose_encoding(head)
    if encoding.startswith("utf-8"):
        return blocks
    return (text.encode() for text in codecs.iterdecode(blocks, encoding, errors="replace"))


def read_lines(blocks: Iterator[bytes], budget: int = BUDGET) -> Iterator[str]:
    """Yield the clean lines in these blocks of UTF-8. Most lines in the middle of a long log are left out."""
    # The budget is small when many logs share it, and a single block must not use it up.
    blocks = _limit_size(blocks, min(BLOCK_BYTES, budget // 4))
    for block in shorten(_end_at_lines(blocks), budget):
        yield from clean(block.decode(errors="replace")).split("\n")


def clean(text: str) -> str:
    """Remove colour codes and control characters, except newlines, tabs and carriage returns."""
    text = ESCAPES.sub("", text)
    text = INVISIBLE.sub("", text)
    return text.replace("\xa0", " ")


def _decompress(file: io.BufferedReader) -> Iterator[bytes]:
    """Yield the blocks of a compressed file. If the file is cut off or damaged, yield what comes before that place."""
    block = b""
    with ignore(EOFError, OSError), cast(io.BufferedReader, open_decompressed(file)) as stream:
        while chunk := stream.read1(BLOCK_BYTES):  # `read` would lose the data just before a cut
            block += chunk
            if len(block) >= BLOCK_BYTES:
                yield block
                block = b""
    yield block


def _choose_encoding(head: bytes) -> str:
    """Return a log's encoding. Garbage can look like a byte-order mark, so a tenth of the text must be ASCII."""
    encoding = detect_encoding(head)
    sample = head[:4096].decode(encoding, errors="replace")
    ascii_characters = len(re.findall("[ -~]", sample))
    return encoding if ascii_characters > len(sample) / 10 else "utf-8"


def _limit_size(blocks: Iterator[bytes], size: int) -> Iterator[bytes]:
    for block in blocks:
        for start in range(0, len(block), size):
            yield block[start : start + size]


def _end_at_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Cut the blocks again so that each ends at the end of a line. Drop the middle of an enormous line."""
    unfinished = b""
    for block in blocks:
        line_end = block.rfind(b"\n")
        if line_end < 0:
            line_end = block.rfind(b"\r")  # a progress bar prints no newlines
        if line_end >= 0:
            yield unfinished + block[: line_end + 1]
            unfinished = block[line_end + 1 :]
        else:
            unfinished += block
            if len(unfinished) > 2 * MAX_LINE_BYTES:
                unfinished = unfinished[:MAX_LINE_BYTES] + unfinished[-MAX_LINE_BYTES:]
    yield unfinished
