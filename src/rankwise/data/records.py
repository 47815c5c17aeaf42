"""The records of a file of any kind, one at a time. `tokenize` and the lens both read through here."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rankwise.data.readers.base import Broken, Reader, Record, Span
from rankwise.data.readers.delimited import Delimited, begins_with_header
from rankwise.data.readers.input_file import InputFile, Kind, identify
from rankwise.data.readers.json_array import JsonArray
from rankwise.data.readers.json_lines import JsonLines
from rankwise.data.readers.text import Plain

__all__ = ["Record", "can_enter", "is_plain", "kind_of", "open_reader", "read_records"]


def kind_of(path: Path) -> Kind:
    return identify(path).kind


def can_enter(source: InputFile) -> bool:
    """Whether a span of the file can be read without reading all before it."""
    return source.kind == "parquet" or (source.byte_lines and not source.packing)


def is_plain(source: InputFile, field: str) -> bool:
    return source.kind == "text" and not begins_with_header(source, field)


@contextmanager
def open_reader(source: InputFile, field: str | None = None, span: Span | None = None) -> Iterator[Reader]:
    readers: dict[Kind, type[Reader]] = {"jsonl": JsonLines, "json": JsonArray, "csv": Delimited, "text": Plain}
    if source.kind not in readers:  # pyarrow is slow to import, and large
        from rankwise.data.readers.arrow import Arrow, Parquet

        readers = {"parquet": Parquet, "arrow": Arrow}
    elif source.kind == "text" and not is_plain(source, field or "text"):
        readers = {"text": Delimited}
    with source.path.open("rb", buffering=2**18) as raw:
        yield readers[source.kind](source, raw, field, span)


def read_records(path: Path) -> Iterator[tuple[int, Record]]:
    """Each record after the number of its line, item or row. A bare string counts as {"text": ...}."""
    with open_reader(identify(path)) as reader:
        for record in reader:
            if isinstance(record, Broken):
                raise record
            yield reader.number, record
