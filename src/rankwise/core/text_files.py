"""Opening users' files, which may be compressed, and choosing the encoding of their text.

Both go by a file's contents and not by its name, because browsers and scripts often leave a wrong suffix.
"""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
from pathlib import Path
from typing import Any, BinaryIO

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def _open_zstd(raw: BinaryIO) -> Any:
    """Also accept the 2 GiB window of `zstd --long=31`, with which large dumps of text are often made."""
    _, largest = zstd.DecompressionParameter.window_log_max.bounds()
    return zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: largest})


OPENERS: dict[str, Any] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open, "zst": _open_zstd}
SIGNATURES = {
    "gz": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9]1AY",
    "xz": rb"\xfd7zXZ",
    "zst": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd's files begin with a skippable frame
}
SIGNATURE_BYTES = 8
BUFFER_BYTES = 2**16
ENCODINGS_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")


def detect_compression(head: bytes) -> str | None:
    """Return "gz", "bz2", "xz" or "zst" for a file that begins with these bytes, or None if it is not compressed."""
    for compression, signature in SIGNATURES.items():
        if re.match(signature, head):
            return compression
    return None


def open_decompressed(file: Path | BinaryIO) -> BinaryIO:
    """Open a file for reading, and decompress it if it is gzip, bzip2, xz or Zstandard. Closing it closes `file`.

    Reading raises EOFError if the compressed data is cut off, and an OSError without an errno if it is damaged.
    """
    raw = file.open("rb") if isinstance(file, Path) else file
    compression = detect_compression(_peek(raw))
    if compression is None:
        return raw
    return io.BufferedReader(_Decompressor(raw, compression), BUFFER_BYTES)


def detect_encoding(head: bytes) -> str:
    """Return the codec for a file that begins with these bytes: UTF-8, UTF-16 or UTF-32."""
    encoding = json.detect_encoding(head)
    if encoding in ENCODINGS_WITH_MARK:
        return encoding
    # Without a byte-order mark, json judges by the first character, which in prose may be a curly quote or a NUL.
    # In UTF-16, most characters of such text have one zero byte, always on the same side.
    many = max(2, len(head) // 4)
    even_zeros = head[0::2].count(0)
    odd_zeros = head[1::2].count(0)
    if odd_zeros > many >= even_zeros:
        return "utf-16-le"
    if even_zeros > many >= odd_zeros:
        return "utf-16-be"
    return "utf-8"


def _peek(file: BinaryIO) -> bytes:
    """Return the next few bytes without consuming them."""
    if isinstance(file, io.BufferedReader):  # this also works for a pipe
        return file.peek(SIGNATURE_BYTES)
    head = file.read(SIGNATURE_BYTES)
    file.seek(-len(head), io.SEEK_CUR)
    return head


class _Decompressor(io.RawIOBase):
    """Gives the errors of all compression libraries one type, and closes the compressed file."""

    def __init__(self, raw: BinaryIO, compression: str) -> None:
        self._raw = raw
        self._file = OPENERS[compression](raw)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._file.readinto1(buffer)
        except (EOFError, OSError, MemoryError):
            raise
        except Exception as error:
            raise OSError(str(error)) from error

    def close(self) -> None:
        self._file.close()
        self._raw.close()
        super().close()
