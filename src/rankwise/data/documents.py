"""Turning records into documents. A document is the text in one field of a record, exactly as it is written."""

import hashlib
import math
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise.data.chat import is_list_of_messages
from rankwise.data.conversation import is_chat
from rankwise.data.readers.base import BrokenRecord, Record, RecordReader, Span, describe_invalid_text, normalize_name
from rankwise.data.readers.input_file import MAX_RECORD, InputFile, identify
from rankwise.data.readers.text import last_break
from rankwise.data.records import open_reader
from rankwise.errors import UserError

__all__ = ["SURROGATE", "Document", "Documents", "FilePiece", "find_field", "last_break", "refuse_invalid"]

# An invalid byte becomes such a character when a file is decoded, and so does a JSON escape of half a pair.
SURROGATE = re.compile("[\ud800-\udfff]")
# If this many records at a file's start all lack the field, then the field is wrong, and --skip-bad does not apply.
MAX_WITHOUT_FIELD = 1000
MAX_LISTED_FIELDS = 20
MISSING = object()
CHAT_AMONG_TEXTS = (
    "is a chat, but other records are plain text. Tokenize the two into separate folders. "
    "If every record is a chat, add --train-on assistant."
)

# The text and its SHA-256. It is a plain tuple because a class would slow down the reading of short documents.
Document = tuple[str, bytes]
# A null counts as an empty text. It has the hash of a skipped record, as which earlier versions stored it.
NULL_DOCUMENT = ("", bytes(32))


@dataclass(frozen=True)
class FilePiece:
    source: InputFile
    span: Span

    @property
    def size(self) -> int:
        start, stop = self.span
        return stop - start


class Documents:
    """The documents of some files or pieces of files, in order. They can be read more than once."""

    def __init__(self, inputs: Sequence[Path | FilePiece], text_field: str) -> None:
        self.pieces = [_to_piece(each) for each in inputs]
        self.text_field = text_field
        self.only_field: str | None = text_field  # a reader may leave out all other fields
        self.total_bytes = sum(piece.size for piece in self.pieces)
        self._finished_bytes = 0
        self._current: tuple[RecordReader, FilePiece] | None = None

    def __iter__(self) -> Iterator[str]:
        """Yield the texts, and raise at the first broken record."""
        for document in self.hashed():
            if isinstance(document, BrokenRecord):
                raise document
            text, _ = document
            yield text

    def hashed(self) -> Iterator[Document | BrokenRecord]:
        """Yield a document or an error for each record, also for one with an empty text."""
        self._finished_bytes = 0
        for piece in self.pieces:
            is_entire_file = piece.span == (0, piece.source.path.stat().st_size)
            span = None if is_entire_file else piece.span
            with open_reader(piece.source, self.only_field, span) as reader:
                self._current = reader, piece
                yield from self.read(reader)
            self._current = None
            self._finished_bytes += piece.size

    def read(self, reader: RecordReader) -> Iterator[Document | BrokenRecord]:
        """Yield a document or an error for each record of one piece."""
        return _read_documents(reader, self.text_field)

    @property
    def bytes_read(self) -> int:
        """About how many of the `total_bytes` have been read."""
        if self._current is None:
            return self._finished_bytes
        reader, piece = self._current
        start, _ = piece.span
        in_piece = max(0, reader.position() - start)
        return self._finished_bytes + min(in_piece, piece.size)


def refuse_invalid(text: str, path: Path, line: int, *, one_line: bool) -> None:
    """Refuse a text with an invalid character. It begins at `line`, and with `one_line` it is all on that line."""
    if text.isascii():
        return
    match = SURROGATE.search(text)
    if match is None:
        return
    if not one_line:
        line += text.count("\n", 0, match.start())
    raise UserError(f"{path}, line {line} {describe_invalid_text(text, match.start())}")


def _to_piece(source: Path | FilePiece) -> FilePiece:
    if isinstance(source, FilePiece):
        return source
    return FilePiece(identify(source), (0, source.stat().st_size))


def _read_documents(reader: RecordReader, field: str) -> Iterator[Document | BrokenRecord]:
    without_field = 0
    for count, record in enumerate(reader, 1):
        if isinstance(record, BrokenRecord):
            yield record
            continue
        text = record.get(field, MISSING)
        if text is MISSING:
            text = find_field(record, field)
        if isinstance(text, bytes):  # a binary column
            text = text.decode(errors="surrogateescape")

        if text is MISSING:
            error = _missing_field_error(reader, record, field)
            without_field += 1
            if without_field == count == MAX_WITHOUT_FIELD:
                raise UserError(str(error))
            yield error
        elif not isinstance(text, str):
            yield _read_other_value(reader, record, text, field)
        elif len(text) > MAX_RECORD:
            yield reader.too_long(MAX_RECORD)
        else:
            try:
                yield text, hashlib.sha256(text.encode()).digest()
            except UnicodeEncodeError as invalid:
                yield reader.invalid_text(text, invalid.start)


def _missing_field_error(reader: RecordReader, record: Record, field: str) -> BrokenRecord:
    if normalize_name(field) == "text" and is_chat(record):
        return reader.broken(CHAT_AMONG_TEXTS)
    others = _list_fields(record)[:MAX_LISTED_FIELDS]
    return reader.broken(f"has no field {field!r}, only {others}. Choose one with --text-field.")


def _read_other_value(reader: RecordReader, record: Record, value: Any, field: str) -> Document | BrokenRecord:
    """Return an empty document for a null, or for the NaN that pandas has in its place. All else is an error."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        if normalize_name(field) == "text" and is_chat(record):
            return reader.broken(CHAT_AMONG_TEXTS)
        return NULL_DOCUMENT
    return BrokenRecord(
        f"{reader.source.name}, {reader.place()}: {field!r} is {reprlib.repr(value):.60}, not a string. "
        "Fix the record, or give another --text-field."
    )


def find_field(value: Any, field: str) -> Any:
    """Return the value of `field`, or MISSING. It is a key, or a path such as `meta.body` or `messages.0.content`."""
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, dict):
        return MISSING
    found = _get_in_any_case(value, field)
    if found is MISSING and "." in field:
        first, _, rest = field.partition(".")
        inner = _get_in_any_case(value, first)
        if inner is None:
            return None
        return find_field(inner, rest)
    return found


def _get_in_any_case(record: Record, name: str) -> Any:
    """Return the value under `name`, else under the last key that differs only in case or spaces, else MISSING."""
    if name in record:
        return record[name]
    wanted = normalize_name(name)
    for key in reversed(record):
        if normalize_name(key) == wanted:
            return record[key]
    return MISSING


def _list_fields(record: Record, depth: int = 3) -> list[str]:
    """List the paths that --text-field could take, for a message."""
    paths = []
    for key, value in record.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and not is_list_of_messages(value):
            value = {"0": value[0]}
        if isinstance(value, dict) and value and depth > 0:
            paths += [f"{key}.{inner}" for inner in _list_fields(value, depth - 1)]
        else:
            paths.append(key)
    return [path[:60] for path in paths]
