"""CSV and TSV. The delimiter, the quoting and the header's place are worked out from the first rows."""

import csv
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from rankwise.data.readers.base import Broken, Reader, Record, plain_name
from rankwise.data.readers.input_file import DAMAGE, HEAD_BYTES, MAX_RECORD, InputFile
from rankwise.errors import UserError, ignore

SAMPLE_CHARS = 2**18
SAMPLE_ROWS = 200
MAX_TITLE_ROWS = 30


class Layout(NamedTuple):
    likelihood: tuple[float, ...]
    dialect: dict[str, Any]
    title_lines: int
    header: list[str]


class Delimited(Reader):
    def read(self) -> Iterator[Record | Broken]:
        csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
        self._file = self.source.decoded(self.raw)
        lines = iter(partial(self._file.readline, MAX_RECORD + 1), "")
        sample, damage = _sample(lines)
        wanted = plain_name(self.field or "text")
        delimiters = "\t,;|" if self.source.suffix == ".tsv" else ",;\t|"
        layouts = [layout for delimiter in delimiters for layout in _layouts(sample, delimiter, wanted)]
        _, dialect, title_lines, header = max(layouts, key=lambda each: each.likelihood, default=Layout((), {}, 0, []))
        names = [name.strip() for name in header]
        if self.field and names.count(self.field) > 1:
            raise UserError(f"{self.source.name} has more than one column called {self.field!r}. Rename the others.")
        needed = max((place + 1 for place, name in enumerate(names) if name), default=0)

        rows = csv.reader(self._bounded(chain(sample[title_lines:], damage, lines)), strict=True, **dialect)
        in_header = True
        while True:
            self.number = title_lines + rows.line_num + 1
            try:
                row = next(rows)
            except StopIteration:
                return
            except Broken as error:
                yield error
                return
            except csv.Error as error:
                if "field limit" in str(error):
                    yield self.too_long(MAX_RECORD)
                    return  # its rest would be taken for rows
                yield self.broken(f"is not a whole row ({error}). Close its quotes, and double those inside a cell.")
                continue
            if in_header or not any(map(str.strip, row)) or _repeats(row, header):
                in_header = False
            elif len(row) < needed or any(row[len(names) :]):
                yield self.broken(
                    f"has {len(row)} cells, and the header {len(names)}. "
                    f"Mend the row; a cell with {dialect['delimiter']!r} or a line break needs quotes."
                )
            else:
                yield dict(zip(names, row, strict=False))

    def _bounded(self, lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            if len(line) > MAX_RECORD:
                raise self.too_long(MAX_RECORD)
            yield line


def begins_with_header(source: InputFile, field: str) -> bool:
    """For a table without a telling name: one from a pipe, or Excel's "Unicode Text"."""
    with source.path.open("rb") as raw, ignore(*DAMAGE), source.decoded(raw) as file:
        cells = [cell.strip('"') for cell in re.split("[,;\t|]", file.readline(HEAD_BYTES).rstrip("\r\n"))]
        are_names = all(re.fullmatch(r"(\w[\w .:/()%-]{0,40})?", cell) for cell in cells)
        is_row = len(cells) > 1 and any(cells[1:])  # pandas leaves the first column unnamed
        return are_names and is_row and plain_name(field) in map(plain_name, cells)
    return False


def _sample(lines: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """The first lines, and an iterator that raises what reading them raised, so that the rows before it are kept."""
    sample: list[str] = []
    size = 0

    def again(error: Exception) -> Iterator[str]:
        yield from ()
        raise error

    try:
        while (size < SAMPLE_CHARS or len(sample) < 3) and (line := next(lines, "")):
            sample.append(line)
            size += len(line)
    except Exception as error:
        return sample, again(error)
    return sample, iter(())


def _layouts(sample: list[str], delimiter: str, wanted: str) -> Iterator[Layout]:
    """Each row that could be the header: one with more cells filled than any title directly above it."""
    dialect: dict[str, Any] = {"delimiter": delimiter}
    if delimiter == "\t" and _has_stray_quotes(sample):  # most programs write TSV without any quoting
        dialect["quoting"] = csv.QUOTE_NONE
    reader, rows, line = csv.reader(sample, **dialect), [], 0
    with ignore(csv.Error):
        for row in islice(reader, SAMPLE_ROWS):
            rows.append((line, row))
            line = reader.line_num
    widest = 0
    for index, (line, row) in enumerate(rows[:MAX_TITLE_ROWS]):
        filled = sum(bool(cell.strip()) for cell in row)
        has_field = wanted in (plain_name(cell).strip('"') for cell in row)
        if filled > widest or (has_field and widest == 1):
            below = [len(other) == len(row) for _, other in rows[index + 1 :] if other]
            fit = sum(below) / len(below) if below else 1
            padded = len(row) > 1 and all(cell.startswith(" ") for cell in row[1:])
            spacing: dict[str, Any] = dialect | {"skipinitialspace": padded}
            header = next(csv.reader(sample[line:], **spacing))
            yield Layout((has_field, fit > 0.5, filled, -line, fit), spacing, line, header)
        widest = 0 if not filled or row[0].startswith("#") else max(widest, filled)


def _has_stray_quotes(sample: list[str]) -> bool:
    try:
        list(csv.reader(sample, delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" in str(error)
    # A program that quotes would have quoted these cells. One or two may be in a title.
    with_quotes = [line for line in sample if '"' in line]
    return len(with_quotes) > 2 and not any(re.search(r'(^|\t) ?"', line) for line in with_quotes)


def _repeats(row: list[str], header: list[str]) -> bool:
    """Files joined by `cat` have their headers inside."""
    return len(row) > 1 and row[1:] == header[1:] and row[0].strip('\ufeff"') == header[0]
