"""Reading CSV and TSV."""

import csv
from collections.abc import Iterator
from functools import partial
from itertools import chain

from rankwise.data.chat import CHAT_KEYS, PROMPT_KEYS
from rankwise.data.readers.base import BrokenRecord, Record, RecordReader
from rankwise.data.readers.csv_layout import CsvLayout, detect_layout
from rankwise.data.readers.input_file import MAX_RECORD, READ_ERRORS
from rankwise.errors import UserError

SAMPLE_CHARS = 2**18
MIN_SAMPLE_LINES = 3
USUAL_COLUMNS = ("text", *CHAT_KEYS, *PROMPT_KEYS)  # they show which row is the header, if no field is asked for


class CsvReader(RecordReader):
    _sample_error: Exception | None = None

    def read(self) -> Iterator[Record | BrokenRecord]:
        csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
        self._file = self.source.open_text(self.raw)
        lines = iter(partial(self._file.readline, MAX_RECORD + 1), "")
        sample = self._read_sample(lines)
        layout = detect_layout(sample, self.source.suffix, [self.field] if self.field else USUAL_COLUMNS)
        names = [name.strip() for name in layout.header]
        if self.field and names.count(self.field) > 1:
            raise UserError(f"{self.source.name} has more than one column called {self.field!r}. Rename the others.")
        min_cells = _count_without_unnamed_end(names)

        is_header = True
        for row in self._read_rows(self._table_lines(sample[layout.title_lines :], lines), layout):
            if isinstance(row, BrokenRecord):
                yield row
            elif is_header or not any(map(str.strip, row)) or _repeats_header(row, layout.header):
                is_header = False
            elif len(row) < min_cells or any(row[len(names) :]):
                yield self.broken(
                    f"has {len(row)} cells, but the header has {len(names)}. "
                    f"Fix the row. A cell with {layout.dialect.delimiter!r} or a line break needs quotes."
                )
            else:
                yield dict(zip(names, row, strict=False))

    def _read_sample(self, lines: Iterator[str]) -> list[str]:
        """Return the first lines. An error in reading them is kept for later, so that the rows before it count."""
        sample = []
        chars = 0
        try:
            for line in lines:
                sample.append(line)
                chars += len(line)
                if chars >= SAMPLE_CHARS and len(sample) >= MIN_SAMPLE_LINES:
                    break
        except READ_ERRORS as error:
            self._sample_error = error
        return sample

    def _table_lines(self, sample: list[str], rest: Iterator[str]) -> Iterator[str]:
        """Yield the lines from the header on. Raises BrokenRecord at one that is too long."""
        lines = iter(sample) if self._sample_error else chain(sample, rest)
        for line in lines:
            if len(line) > MAX_RECORD:
                raise self.too_long(MAX_RECORD)
            yield line
        if self._sample_error:
            raise self._sample_error

    def _read_rows(self, lines: Iterator[str], layout: CsvLayout) -> Iterator[list[str] | BrokenRecord]:
        """Yield each row's cells. Stop after a row that is too long, because its rest would be taken for rows."""
        rows = csv.reader(lines, strict=True, **layout.dialect.reader_options())
        while True:
            self.number = layout.title_lines + rows.line_num + 1
            try:
                yield next(rows)
            except StopIteration:
                return
            except BrokenRecord as error:
                yield error
                return
            except csv.Error as error:
                if "field limit" in str(error):
                    yield self.too_long(MAX_RECORD)
                    return
                yield self.broken(f"is not a complete row ({error}). Close its quotes, and double those inside a cell.")


def _count_without_unnamed_end(names: list[str]) -> int:
    """Count the columns up to the last one that has a name. Spreadsheets often add empty ones after it."""
    count = len(names)
    while count > 0 and not names[count - 1]:
        count -= 1
    return count


def _repeats_header(row: list[str], header: list[str]) -> bool:
    """Recognise the header of a second file that was appended with `cat`."""
    return len(row) > 1 and row[1:] == header[1:] and row[0].strip('\ufeff"') == header[0]
