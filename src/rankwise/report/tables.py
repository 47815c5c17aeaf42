"""Tables of plain text. They are not made with rich, whose import would slow the start of `rankwise status`."""

from collections.abc import Callable, Sequence
from typing import Any

from rankwise.core.console import printable

FORMULA_STARTS = ("=", "+", "-", "@")
CSV_ENCODING = "utf-8-sig"  # Excel misreads UTF-8 without the byte order mark

Row = dict[str, str]  # the cells of one row, by their column's heading


def align_columns(rows: Sequence[Sequence[str]]) -> str:
    """Write rows of cells as lines, with the columns aligned on the left."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def format_table(rows: Sequence[Row]) -> str:
    """Write rows under their headings. Columns that are empty in every row are left out."""
    headings = used_headings(rows)
    cells = [[row[heading] for heading in headings] for row in rows]
    return align_columns([headings, *cells])


def used_headings(rows: Sequence[Row]) -> list[str]:
    """Return the headings of the columns that are not empty in every row."""
    if not rows:
        return []
    return [heading for heading in rows[0] if any(row[heading] for row in rows)]


def format_cell(value: Any, formatter: Callable[[Any], str]) -> str:
    """Format a value, or return an empty cell for None."""
    if value is None:
        return ""
    return formatter(value)


def escape_cell(value: Any) -> Any:
    """Put a quote before text that a spreadsheet would otherwise run as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    if text.lstrip().startswith(FORMULA_STARTS):
        return f"'{text}"
    return text
