"""Opening users' files, which may be compressed, and choosing the encoding of their text."""

import json
from pathlib import Path
from typing import BinaryIO


def open_decompressed(file: Path | BinaryIO) -> BinaryIO:
    """Open a file for reading, and decompress it if it is gzip, bzip2, xz or Zstandard."""
    from xopen import xopen

    return xopen(file, "rb", threads=0)


def detect_encoding(head: bytes) -> str:
    """Return the codec for a file that begins with these bytes: UTF-8, UTF-16 or UTF-32."""
    return json.detect_encoding(head)
