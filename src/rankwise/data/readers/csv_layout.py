"""Working out a table's delimiter, quoting and header row from its first lines.

`csv.Sniffer` is not used because it cannot find a header below a title, and does not know the text column's name.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from rankwise.data.readers.base import normalize_name
from rankwise.data.readers.input_file import HEAD_BYTES, PROSE_SUFFIXES, READ_ERRORS, InputFile
from rankwise.errors import ignore

SAMPLE_ROWS = 200
MAX_TITLE_ROWS = 30
MAX_QUOTED_TITLE_LINES = 2
TABLE_SAMPLE_CHARS = 2**16
MIN_FITTING_SHARE = 0.7  # of the rows of a table in a file such as a.txt
COLUMN_NAME = re.compile(r"(\w[\w .:/()%-]{0,40})?")
OPENING_QUOTE = re.compile(r'(^|\t) ?"')
QUOTATION = re.compile(r'(^|\t)"\w')

# How likely a row is to be the header. Each number counts only if those before it are equal.
HeaderScore = tuple[float, ...]


@dataclass(frozen=True)
class CsvDialect:
    delimiter: str = ","
    has_quoting: bool = True
    has_space_after_delimiter: bool = False

    def reader_options(self) -> dict[str, Any]:
        """Return the keyword arguments for `csv.reader`."""
        return {
            "delimiter": self.delimiter,
            "quoting": csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
            "skipinitialspace": self.has_space_after_delimiter,
        }


@dataclass(frozen=True)
class CsvLayout:
    dialect: CsvDialect
    title_lines: int  # the lines above the header
    header: list[str]


class _SampleRow(NamedTuple):
    lines_above: int
    cells: list[str]


def detect_layout(sample: list[str], source: InputFile, fields: Sequence[str]) -> CsvLayout:
    """Try each delimiter on the sample's lines, and return the layout with the most likely header."""
    delimiters = "\t,;|" if source.suffix == ".tsv" else ",;\t|"  # the first one wins a tie
    if source.given_format == "tsv":
        delimiters = "\t"
    candidates: list[tuple[HeaderScore, CsvLayout]] = []
    for delimiter in delimiters:
        dialect = CsvDialect(delimiter, has_quoting(sample, source, delimiter))
        candidates.extend(_find_candidates(sample, dialect, set(map(normalize_name, fields))))
    if not candidates:
        return CsvLayout(CsvDialect(), title_lines=0, header=[])
    _, layout = max(candidates, key=lambda candidate: candidate[0])
    return layout


def has_quoting(sample: list[str], source: InputFile, delimiter: str) -> bool:
    """Decide whether quotes enclose the cells of a table. Most programs write TSV without any quoting."""
    if source.given_format == "unquoted":
        return False
    return delimiter != "\t" or source.given_format == "csv" or not _has_stray_quotes(sample)


def look_like_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Decide whether each of the lines over which one row runs could as well be a row of `width` cells."""
    rows = [line.rstrip("\r\n").split(delimiter) for line in lines if line.strip()]
    if width < 2 or len(rows) < 2 or any(len(cells) != width for cells in rows):
        return False
    if delimiter == "\t":
        return True
    # Prose has commas too, but with words on both sides and a space after them.
    have_one_text = all(sum(" " in cell for cell in cells) <= 1 for cells in rows)
    return have_one_text and all(cell[:1].strip() for cells in rows for cell in cells)


def is_table(source: InputFile, field: str) -> bool:
    """Recognise a table whose name does not show it, such as one from a pipe, or Excel's "Unicode Text"."""
    lines: list[str] = []
    with source.path.open("rb") as raw, ignore(*READ_ERRORS), source.open_text(raw) as file:
        lines.append(file.readline(HEAD_BYTES))
        if not is_header(lines[0], field):
            return False
        lines += io.StringIO(file.read(TABLE_SAMPLE_CHARS), newline="")
    if not lines or source.suffix not in PROSE_SUFFIXES:
        return bool(lines)

    layout = detect_layout(lines, source, [field])
    rows = [row.cells for row in _parse_sample(lines, layout.dialect)[1:] if row.cells]
    is_cut = sum(map(len, lines[1:])) == TABLE_SAMPLE_CHARS
    if is_cut:
        rows = rows[:-1]
    fitting = [cells for cells in rows if _fits_header(cells, layout)]
    return len(fitting) >= MIN_FITTING_SHARE * len(rows) and (is_cut or bool(rows))


def _fits_header(cells: list[str], layout: CsvLayout) -> bool:
    """Tell a row from a line of prose, which has a space after each comma."""
    is_prose = layout.dialect.delimiter in ",;" and all(cell.startswith(" ") for cell in cells[1:])
    return len(cells) == len(layout.header) and not is_prose


def is_header(line: str, field: str) -> bool:
    """Decide whether a line consists of the names of several columns, one of which is `field`."""
    cells = [cell.strip('"') for cell in re.split("[,;\t|]", line.rstrip("\r\n"))]
    has_several_columns = any(cells[1:])  # pandas leaves the first column unnamed
    are_names = all(COLUMN_NAME.fullmatch(cell) for cell in cells)
    return has_several_columns and are_names and normalize_name(field) in map(normalize_name, cells)


def _find_candidates(
    sample: list[str], dialect: CsvDialect, fields: set[str]
) -> Iterator[tuple[HeaderScore, CsvLayout]]:
    """Yield each row that could be the header: one with more filled cells than any title directly above it."""
    rows = _parse_sample(sample, dialect)
    title_width = 0
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        filled = len([cell for cell in row.cells if cell.strip()])
        has_field = any(normalize_name(cell).strip('"') in fields and "\t" not in cell for cell in row.cells)
        if filled > title_width or (has_field and title_width == 1):
            fit = _share_with_width(rows[index + 1 :], len(row.cells))
            fits_most_rows = fit > 0.5
            earliness = -row.lines_above
            score = (has_field, fits_most_rows, filled, earliness, fit)
            yield score, _layout_with_header(row, sample, dialect)
        if filled == 0 or row.cells[0].startswith("#"):  # a blank row or a comment ends a title
            title_width = 0
        else:
            title_width = max(title_width, filled)


def _parse_sample(sample: list[str], dialect: CsvDialect) -> list[_SampleRow]:
    reader = csv.reader(sample, **dialect.reader_options())
    rows = []
    lines_above = 0
    with ignore(csv.Error):
        for cells in islice(reader, SAMPLE_ROWS):
            rows.append(_SampleRow(lines_above, cells))
            lines_above = reader.line_num
    return rows


def _share_with_width(rows: list[_SampleRow], width: int) -> float:
    """Return the share of the non-empty rows that have `width` cells, or 1 if there are no such rows."""
    widths = [len(row.cells) for row in rows if row.cells]
    if not widths:
        return 1
    return widths.count(width) / len(widths)


def _layout_with_header(row: _SampleRow, sample: list[str], dialect: CsvDialect) -> CsvLayout:
    has_spaces = len(row.cells) > 1 and all(cell.startswith(" ") for cell in row.cells[1:])
    dialect = replace(dialect, has_space_after_delimiter=has_spaces)
    header = next(csv.reader(sample[row.lines_above :], **dialect.reader_options()))
    return CsvLayout(dialect, row.lines_above, header)


def _joins_whole_rows(sample: list[str]) -> bool:
    """Decide whether quoting would only join lines that are complete rows, as a quotation over several rows does."""
    lines = [line for line in sample if line.strip("\r\n")]
    tabs = {line.count("\t") for line in lines}
    if len(tabs) != 1 or tabs == {0}:
        return False
    # A quotation opens before a word. A cell that holds only tabs and line breaks is quoted in earnest.
    opens_quotation = any(QUOTATION.search(line) and line.count('"') % 2 for line in lines)
    return opens_quotation and sum(1 for _ in csv.reader(lines, delimiter="\t")) < len(lines)


def _has_stray_quotes(sample: list[str]) -> bool:
    """Decide whether the quotes in a TSV file are part of its text, and do not enclose cells."""
    if _joins_whole_rows(sample):
        return True
    try:
        list(csv.reader(sample, delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" in str(error)  # a cell continues after its closing quote
    # A program that uses quoting would have enclosed every cell that has a quote in it.
    lines_with_quotes = [line for line in sample if '"' in line]
    if len(lines_with_quotes) <= MAX_QUOTED_TITLE_LINES:
        return False
    return not any(OPENING_QUOTE.search(line) for line in lines_with_quotes)
