"""Reading JSON Lines. An uncompressed UTF-8 file can be read from any byte on."""

import io
import os
from collections.abc import Iterator
from functools import cached_property
from typing import IO, Any

from rankwise.core.text_files import open_decompressed
from rankwise.data.readers.base import BrokenRecord, Record, RecordReader
from rankwise.data.readers.input_file import MAX_RECORD, parse_json

BLOCK_BYTES = 2**20
BLANK_LINES_PER_SKIP = 1000  # a look at the buffer copies it, so that is done seldom
BLANK = "\ufeff\x1a \t\r\n"  # with the byte-order mark, and the end-of-file mark that Windows' `copy` adds


class JsonLinesReader(RecordReader):
    _file: IO[Any]
    _start = 0  # the byte at which the span's first line begins

    def read(self) -> Iterator[Record | BrokenRecord]:
        if self.source.has_byte_lines:  # orjson is fastest with bytes
            self._file = open_decompressed(self.raw)
        else:
            self._file = self.source.open_text(self.raw)
        file = self._file
        start, stop = self.span or (0, None)
        if start:
            file.seek(start - 1)
            self._start = start - 1 + _skip_rest_of_line(file)

        offset = self._start
        blank_lines = 0
        while stop is None or offset < stop:
            line = file.readline(MAX_RECORD + 1)
            if not line:
                return
            self.number += 1
            offset += len(line)
            if len(line) > MAX_RECORD:
                yield self.too_long(MAX_RECORD)
                if not _is_complete(line):
                    offset += _skip_rest_of_line(file)
                continue
            if line.isspace():
                blank_lines += 1
                if blank_lines % BLANK_LINES_PER_SKIP == 0:
                    offset += self._skip_blank_lines()
                continue
            try:
                value = parse_json(line)
            except ValueError:
                value = None
            if isinstance(value, dict):
                yield value
            elif isinstance(value, str):
                yield {"text": value}
            else:
                yield from self._refuse_unless_blank(line)

    def place(self) -> str:
        return f"line {self._lines_before_span + self.number}"

    def _skip_blank_lines(self) -> int:
        """Read past the blank lines that are next in the file's buffer, all at once. Returns their length."""
        if not isinstance(self._file, io.BufferedReader):
            return 0
        buffered = self._file.peek()
        spaces = len(buffered) - len(buffered.lstrip())
        blank = self._file.read(buffered.rfind(b"\n", 0, spaces) + 1)
        self.number += blank.count(b"\n")
        return len(blank)

    def _refuse_unless_blank(self, line: str | bytes) -> Iterator[BrokenRecord]:
        if isinstance(line, bytes):
            line = line.decode(errors="replace")
        content = line.strip(BLANK)
        if content:
            yield self.broken(
                f"is not a complete JSON object: {content[:60]!r}. "
                "Fix or remove it. JSON Lines has one object on each line."
            )

    @cached_property
    def _lines_before_span(self) -> int:
        """Counting them means reading the file from its start, so it is done only when a message needs it."""
        lines = 0
        for offset in range(0, self._start, BLOCK_BYTES):
            size = min(BLOCK_BYTES, self._start - offset)
            lines += os.pread(self.raw.fileno(), size, offset).count(b"\n")
        return lines


def _is_complete(line: str | bytes) -> bool:
    if isinstance(line, bytes):
        return line.endswith(b"\n")
    return line.endswith(("\n", "\r"))


def _skip_rest_of_line(file: IO[Any]) -> int:
    """Read to the end of the current line, and return how much was read."""
    skipped = 0
    while True:
        chunk = file.readline(BLOCK_BYTES)
        skipped += len(chunk)
        if not chunk or _is_complete(chunk):
            return skipped
