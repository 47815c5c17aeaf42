"""From records to documents: the text in one field, exactly as written."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise.data.readers.base import Broken, Reader, Record, Span, not_utf8, plain_name
from rankwise.data.readers.input_file import MAX_RECORD, InputFile, identify
from rankwise.data.readers.text import last_break
from rankwise.data.records import open_reader
from rankwise.errors import UserError

__all__ = ["SURROGATE", "Document", "Documents", "TextPiece", "last_break", "refuse_invalid"]

# What an invalid byte becomes under "surrogateescape", and what a JSON escape of half a pair gives.
SURROGATE = re.compile("[\ud800-\udfff]")
MAX_WITHOUT_FIELD = 1000  # records in a row at a file's start, after which the field is wrong and not the records
ABSENT = object()

Document = tuple[str, bytes]  # the text, and its SHA-256


@dataclass(frozen=True)
class TextPiece:
    source: InputFile
    span: Span


class Documents:
    """The documents of some files or pieces of files, in order. It can be read more than once."""

    def __init__(self, inputs: Sequence[Path | TextPiece], text_field: str) -> None:
        self.pieces = [
            each if isinstance(each, TextPiece) else TextPiece(identify(each), (0, each.stat().st_size))
            for each in inputs
        ]
        self.text_field = text_field
        self.total_bytes = sum(stop - start for start, stop in (piece.span for piece in self.pieces))
        self._bytes_before = 0
        self._open: tuple[Reader, Span] | None = None

    def __iter__(self) -> Iterator[str]:
        for document in self.hashed():
            if isinstance(document, Broken):
                raise document
            yield document[0]

    def hashed(self) -> Iterator[Document | Broken]:
        """One for each record, empty ones included."""
        self._bytes_before = 0
        for piece in self.pieces:
            is_whole = piece.span == (0, piece.source.path.stat().st_size)
            with open_reader(piece.source, self.text_field, None if is_whole else piece.span) as reader:
                self._open = reader, piece.span
                yield from _documents(reader, self.text_field)
            self._open = None
            self._bytes_before += piece.span[1] - piece.span[0]

    @property
    def bytes_read(self) -> int:
        if self._open is None:
            return self._bytes_before
        reader, (start, stop) = self._open
        return self._bytes_before + min(max(start, reader.position()), stop) - start


def refuse_invalid(text: str, path: Path, line: int, *, one_line: bool) -> None:
    if not text.isascii() and (match := SURROGATE.search(text)):
        line += 0 if one_line else text.count("\n", 0, match.start())
        raise UserError(f"{path}, line {line} {not_utf8(text, match.start())}")


def _documents(reader: Reader, field: str) -> Iterator[Document | Broken]:
    without_field = 0
    for count, record in enumerate(reader, 1):
        if isinstance(record, Broken):
            yield record
            continue
        if (text := record.get(field, ABSENT)) is ABSENT:
            text = _find(record, field)
        if isinstance(text, bytes):  # a binary column
            text = text.decode(errors="surrogateescape")
        if text is ABSENT:
            error = reader.broken(f"has no field {field!r}, only {_fields(record)[:20]}. Choose one with --text-field.")
            without_field += 1
            if without_field == count == MAX_WITHOUT_FIELD:
                raise UserError(str(error))
            yield error
        elif not isinstance(text, str):
            shown = "null" if text is None else f"{text!r:.60}"
            yield reader.broken(f": {field!r} is {shown}, not a string. Mend the record, or give another --text-field.")
        elif len(text) > MAX_RECORD:
            yield reader.too_long(MAX_RECORD)
        else:
            try:
                yield text, hashlib.sha256(text.encode()).digest()
            except UnicodeEncodeError as invalid:
                yield reader.invalid(text, invalid.start)


def _find(value: Any, field: str) -> Any:
    """`field` is a key in any case, or a path such as `meta.body` or `messages.0.content`."""
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, dict):
        return ABSENT
    keys = {plain_name(key): key for key in value}

    def get(name: str) -> Any:
        return value[name] if name in value else value.get(keys.get(plain_name(name)), ABSENT)

    head, dot, rest = field.partition(".")
    whole = get(field)
    return _find(get(head), rest) if whole is ABSENT and dot else whole


def _fields(record: Record, depth: int = 3) -> list[str]:
    found = []
    for key, value in record.items():
        inner = {"0": value[0]} if isinstance(value, list) and value and isinstance(value[0], dict) else value
        nested = _fields(inner, depth - 1) if isinstance(inner, dict) and depth else []
        found += [f"{key}.{name}"[:60] for name in nested] or [key[:60]]
    return found
