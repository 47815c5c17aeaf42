"""JSON Lines. A file that is neither packed nor UTF-16 can be entered at any byte."""

import os
from collections.abc import Iterator
from functools import cached_property
from typing import IO, Any

from rankwise.data.readers.base import Broken, Reader, Record
from rankwise.data.readers.input_file import MAX_RECORD, parse_json


class JsonLines(Reader):
    _start = 0

    def read(self) -> Iterator[Record | Broken]:
        file: IO[Any] = self.source.unpacked(self.raw) if self.source.byte_lines else self.source.decoded(self.raw)
        self._file = file  # collecting it would close the raw file
        start, stop = self.span or (0, None)
        if start:
            file.seek(start - 1)
            self._start = start - 1 + _finish_line(file)
        offset = self._start
        while (stop is None or offset < stop) and (line := file.readline(MAX_RECORD + 1)):
            self.number += 1
            offset += len(line)
            if len(line) > MAX_RECORD:
                yield self.too_long(MAX_RECORD)
                offset += 0 if _is_whole(line) else _finish_line(file)
                continue
            try:
                record = parse_json(line)
            except ValueError:
                record = None
            if isinstance(record, dict):
                yield record
            elif isinstance(record, str):
                yield {"text": record}
            elif shown := (line if isinstance(line, str) else line.decode(errors="replace")).strip("\ufeff\x1a \t\r\n"):
                yield self.broken(
                    f"is not a whole JSON object: {shown[:60]!r}. "
                    "Mend or remove it; JSON Lines has one object on each line."
                )

    def place(self) -> str:
        return f"line {self._lines_before + self.number}"

    @cached_property
    def _lines_before(self) -> int:
        """Counted only when a message needs it."""
        blocks = ((at, min(2**22, self._start - at)) for at in range(0, self._start, 2**22))
        return sum(os.pread(self.raw.fileno(), size, at).count(b"\n") for at, size in blocks)


def _is_whole(line: str | bytes) -> bool:
    return line.endswith(b"\n") if isinstance(line, bytes) else line.endswith(("\n", "\r"))


def _finish_line(file: IO[Any]) -> int:
    passed = 0
    while rest := file.readline(2**20):
        passed += len(rest)
        if _is_whole(rest):
            break
    return passed
