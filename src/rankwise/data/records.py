"""Reading the records of a file of any kind, one at a time. Both `tokenize` and the lens read through this module."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rankwise.data.readers.base import BrokenRecord, Record, RecordReader, Span
from rankwise.data.readers.csv_layout import is_table
from rankwise.data.readers.delimited import CsvReader
from rankwise.data.readers.input_file import FileKind, InputFile, InputFormat, identify
from rankwise.data.readers.json_array import JsonReader
from rankwise.data.readers.json_lines import JsonLinesReader
from rankwise.data.readers.text import PlainTextReader

__all__ = ["Record", "is_plain_text", "is_splittable", "kind_of", "open_reader", "read_records"]

BUFFER_BYTES = 2**18


def kind_of(path: Path) -> FileKind:
    """Return a file's format."""
    return identify(path).kind


def is_splittable(source: InputFile) -> bool:
    """Decide whether a span of the file can be read without reading everything before it."""
    if source.kind is FileKind.PARQUET:
        return True
    return source.has_byte_lines and not source.is_compressed


def is_plain_text(source: InputFile, field: str) -> bool:
    """Decide whether a file is read as plain text, and not as a table that has the column `field`."""
    if source.kind is not FileKind.TEXT:
        return False
    return source.given_format == "text" or not is_table(source, field)


@contextmanager
def open_reader(source: InputFile, field: str | None = None, span: Span | None = None) -> Iterator[RecordReader]:
    """Open a file, or a span of it, with the reader for its format."""
    reader_class = _choose_reader(source, field or "text")
    with source.path.open("rb", buffering=BUFFER_BYTES) as raw:
        yield reader_class(source, raw, field, span)


def read_records(path: Path, given_format: InputFormat | None = None) -> Iterator[tuple[int, Record]]:
    """Yield each record with the number of its line, item or row. A bare string becomes {"text": ...}."""
    with open_reader(identify(path, given_format=given_format)) as reader:
        for record in reader:
            if isinstance(record, BrokenRecord):
                raise record
            yield reader.number, record


def _choose_reader(source: InputFile, field: str) -> type[RecordReader]:
    if source.kind is FileKind.JSON_LINES:
        return JsonLinesReader
    if source.kind is FileKind.JSON:
        return JsonReader
    if is_plain_text(source, field):
        return PlainTextReader
    if source.kind in (FileKind.CSV, FileKind.TEXT):
        return CsvReader

    from rankwise.data.readers.arrow import ArrowReader, ParquetReader  # pyarrow is large, and slow to import

    if source.kind is FileKind.PARQUET:
        return ParquetReader
    return ArrowReader
