"""Reading the size of a Parquet column's dictionary, which the file's footer does not give.

A text that repeats is stored once, in the dictionary. So a few bytes of a column may unpack to gigabytes, and only the
dictionary's size limits the length of such a text.
"""

import os
from typing import Any, BinaryIO

# A page's header is in Thrift's compact form. It begins with the type of the page, and then its uncompressed size.
DICTIONARY_HEADER = b"\x15\x04\x15"
MAX_NUMBER_BYTES = 5


def dictionary_bytes(raw: BinaryIO, column: Any) -> int:
    """Return the uncompressed size of the dictionary of one column in a row group, or 0 if it has none."""
    first_page = column.dictionary_page_offset or column.data_page_offset
    header = os.pread(raw.fileno(), len(DICTIONARY_HEADER) + MAX_NUMBER_BYTES, max(0, first_page))
    if not header.startswith(DICTIONARY_HEADER):
        return 0
    number = 0
    for index, byte in enumerate(header.removeprefix(DICTIONARY_HEADER)):
        number |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            break
    return number // 2  # the lowest bit is the sign
