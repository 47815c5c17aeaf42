"""Reading CSV and TSV."""

import csv
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from rankwise.core.console import plural
from rankwise.data.readers.base import USUAL_COLUMNS, BrokenRecord, Record, RecordReader
from rankwise.data.readers.csv_layout import CsvLayout, detect_layout, has_quoting, look_like_rows
from rankwise.data.readers.input_file import MAX_RECORD, READ_ERRORS
from rankwise.errors import UserError

SAMPLE_CHARS = 2**18
MIN_SAMPLE_LINES = 3
LINE_ENDS = ("\n", "\r\n", "\r")

Row = list[str] | BrokenRecord


class CsvReader(RecordReader):
    _sample_error: Exception | None = None
    _has_warned = False
    _lines_read = 0  # before the current row

    def read(self) -> Iterator[Record | BrokenRecord]:
        csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
        self._file = self.source.open_text(self.raw)
        lines = iter(partial(self._file.readline, MAX_RECORD + 1), "")
        sample = self._read_sample(self._without_empty_start(lines))
        layout = detect_layout(sample, self.source, [self.field] if self.field else USUAL_COLUMNS)
        names = [name.strip() for name in layout.header]
        if self.field and names.count(self.field) > 1:
            raise UserError(f"{self.source.name} has more than one column called {self.field!r}. Rename the others.")
        min_cells = _count_without_unnamed_end(names)

        is_header = True
        table_lines = self._table_lines(sample[layout.title_lines :], lines)
        self._lines_read += layout.title_lines
        for row in self._read_table(table_lines, layout, is_quoting_known=any('"' in line for line in sample)):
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

    def _without_empty_start(self, lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            if line not in LINE_ENDS:
                yield line
                break
            self._lines_read += 1
        yield from lines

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
        except (*READ_ERRORS, BrokenRecord) as error:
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

    def _read_table(self, lines: Iterator[str], layout: CsvLayout, *, is_quoting_known: bool) -> Iterator[Row]:
        """Yield each row's cells. If the sample had no quotes, the first ones in the file decide what they mean."""
        if is_quoting_known:
            yield from self._read_rows(lines, layout)
            return
        first_with_quote: list[str] = []
        yield from self._read_rows(_until_quote(lines, first_with_quote), layout)
        if not first_with_quote:
            return
        rest = chain(first_with_quote, lines)
        sample = self._read_sample(rest)
        dialect = replace(layout.dialect, has_quoting=has_quoting(sample, self.source, layout.dialect.delimiter))
        yield from self._read_rows(self._table_lines(sample, rest), replace(layout, dialect=dialect))

    def _read_rows(self, lines: Iterator[str], layout: CsvLayout) -> Iterator[Row]:
        """Yield each row's cells. Stop after a row that is too long, because its rest would be taken for rows."""
        row_lines: list[str] = []
        rows = csv.reader(self._remember(lines, row_lines), strict=True, **layout.dialect.reader_options())
        while True:
            self._lines_read += len(row_lines)
            self.number = self._lines_read + 1
            row_lines.clear()
            try:
                row = next(rows)
            except StopIteration:
                return
            except BrokenRecord as error:
                yield error
                return
            except csv.Error as error:
                if "field limit" in str(error):
                    yield self.too_long(MAX_RECORD)
                    return
                yield self._bad_quotes(error, len(row_lines))
                continue
            if len(row_lines) > 1 and not self._has_warned:
                self._warn_of_joined_rows(row_lines, layout)
            yield row

    def _remember(self, lines: Iterator[str], row_lines: list[str]) -> Iterator[str]:
        """Pass the lines on, and add them to `row_lines`. Empty lines between the rows are only counted."""
        for line in lines:
            if row_lines or line not in LINE_ENDS:
                row_lines.append(line)
                yield line
            else:
                self._lines_read += 1
                self.number += 1

    def _bad_quotes(self, error: csv.Error, lines: int) -> BrokenRecord:
        extent = ""
        if lines > 1:
            extent = f", and takes the next {plural(lines - 1, 'line')} with it"
        return self.broken(
            f"is not a complete row ({error}){extent}. Close its quotes, and double those inside a cell. "
            "If the quotes in this file are ordinary text, add --format unquoted."
        )

    def _warn_of_joined_rows(self, row_lines: list[str], layout: CsvLayout) -> None:
        if look_like_rows(row_lines, layout.dialect.delimiter, len(layout.header)):
            self._has_warned = True
            self.warn(
                f"{self.source.name}, {self.place()}: quotes join {len(row_lines):,} lines into one row, but each line "
                "looks like a row of its own. If the quotes in this file are ordinary text, add --format unquoted."
            )


def _until_quote(lines: Iterator[str], first_with_quote: list[str]) -> Iterator[str]:
    """Yield the lines before the first one that has a quote, and put that one into the list."""
    for line in lines:
        if '"' in line:
            first_with_quote.append(line)
            return
        yield line


def _count_without_unnamed_end(names: list[str]) -> int:
    """Count the columns up to the last one that has a name. Spreadsheets often add empty ones after it."""
    count = len(names)
    while count > 0 and not names[count - 1]:
        count -= 1
    return count


def _repeats_header(row: list[str], header: list[str]) -> bool:
    """Recognise the header of a second file that was appended with `cat`."""
    return len(row) > 1 and row[1:] == header[1:] and row[0].strip('\ufeff"') == header[0]
