"""Reading JSON that is not one record on each line: an array, indented objects, or an object that wraps an array.

In a wrapper such as {"data": [...]}, the records are the first list under one of `RECORD_KEYS`, or else the longest.
An object may also be a table: see `json_tables.py`.
"""

import io
import json
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rankwise.data.readers.base import BrokenRecord, Record, RecordReader, normalize_name
from rankwise.data.readers.input_file import MAX_RECORD
from rankwise.data.readers.json_scanner import JsonScanner, ValueTooLong
from rankwise.data.readers.json_tables import find_rows
from rankwise.errors import ignore

RECORD_KEYS = ("data", "items", "records", "rows", "examples", "train", "prompts", "texts", "documents")
PANDAS_ADVICE = 'From pandas, save the table with orient="records" and lines=True.'
CHAT_TURN_KEYS = {"role", "from"}


@dataclass(frozen=True)
class _CandidateList:
    """A list that may turn out to hold the records, once the whole object has been read."""

    json_text: str
    line: int


class JsonReader(RecordReader):
    _item_line = 1
    _columns: list[str] | None = None  # pandas' orient="split" stores their names, and then each row as a list

    def read(self) -> Iterator[Record | BrokenRecord]:
        self._scanner = JsonScanner(self.source.open_text(self.raw), self.source.name, self.source.format_advice)
        scanner = self._scanner
        # After either error, nothing tells where the next item begins, so the rest of the file is lost.
        try:
            if scanner.peek() == "{" and not self._is_record(scanner.preview_value()):
                yield from self._read_first_object(scanner)
            while scanner.peek():
                if scanner.peek() == "[":
                    yield from self._read_array(scanner)
                else:
                    yield self._read_item(scanner)
        except ValueTooLong:
            yield self.too_long(MAX_RECORD)
        except RecursionError:
            yield self.broken("is nested too deeply. Fix or remove it.")
        except BrokenRecord as error:
            yield error

    def place(self) -> str:
        return f"line {self._item_line}, item {self.number}"

    def _read_array(self, scanner: JsonScanner) -> Iterator[Record | BrokenRecord]:
        for _ in scanner.members("[", "]"):
            yield self._read_item(scanner)

    def _read_item(self, scanner: JsonScanner) -> Record | BrokenRecord:
        scanner.peek()  # so that the line is the item's own
        self.number += 1
        self._item_line = scanner.line
        item, json_text = scanner.read_value()
        try:
            json_text.encode()
        except UnicodeEncodeError as error:
            return self.invalid_text(json_text, error.start)
        return self._to_record(item)

    def _to_record(self, item: Any) -> Record | BrokenRecord:
        if isinstance(item, dict):
            return item
        if isinstance(item, str) or item is None:
            return {"text": item}
        if isinstance(item, list) and self._columns and len(item) == len(self._columns):
            return dict(zip(self._columns, item, strict=True))
        return self.broken(f"is {reprlib.repr(item):.60}. Each item should be an object or a string. {PANDAS_ADVICE}")

    def _is_record(self, first_object: Record | None) -> bool:
        """Decide whether the file's first object has the text itself, and so is no wrapper even if it has a list."""
        name = (self.field or "text").partition(".")[0]
        if first_object is None or not _has_field(first_object, name):
            return False
        if find_rows(first_object, self.field) is not None:
            return False
        if normalize_name(name) == "text":
            return True
        # A wrapper may have a field such as "title" as well as its records do.
        for key in RECORD_KEYS:
            items = first_object.get(key)
            if isinstance(items, list) and items and _has_field(items[0], name):
                return False
        return True

    def _read_first_object(self, scanner: JsonScanner) -> Iterator[Record | BrokenRecord]:
        """Yield the records that the first object wraps, or the object itself if it wraps none."""
        fields: Record = {}
        candidates: dict[str, _CandidateList] = {}
        is_wrapper = False
        has_long_column = False
        for _ in scanner.members("{", "}"):
            key = _read_key(scanner)
            may_hold_records = scanner.peek() == "[" and not is_wrapper and not _has_field(fields, "text")
            if may_hold_records and key in RECORD_KEYS and key != self.field:
                is_wrapper = True
                self._columns = _find_column_names(fields)
                yield from self._read_array(scanner)
            elif scanner.peek() in ("[", "{") and scanner.next_value_is_too_long():
                if self._is_text_column(key):
                    is_wrapper = True
                    yield from self._read_long_column(scanner, key)
                elif may_hold_records and not self._has_text_column():
                    # A list that is too long to be part of one record need not wait to be compared with the others.
                    is_wrapper = True
                    yield from self._read_array(scanner)
                else:
                    has_long_column = True
                    self._skip_long_column(scanner, key)
            else:
                line = scanner.line
                fields[key], json_text = scanner.read_value()
                if may_hold_records and self._could_be_records(fields[key], is_first_field=len(fields) == 1):
                    candidates[key] = _CandidateList(json_text, line)

        rows = None if is_wrapper or scanner.peek() else find_rows(fields, self.field)
        if rows is not None:
            for row in rows:
                self.number += 1
                yield self._to_record(row)
            return
        if has_long_column and not is_wrapper:
            raise ValueTooLong
        if not is_wrapper:
            if not candidates or scanner.peek() or not self._is_mostly_lists(fields, candidates):
                self.number += 1
                yield fields
                return
            longest = max(candidates, key=lambda key: _json_length(fields[key]))
            del fields[longest]
            yield from self._read_candidate(candidates[longest])
        self._warn_of_other_lists(fields)

    def _is_text_column(self, key: str) -> bool:
        return self.field is not None and normalize_name(key) == normalize_name(self.field)

    def _has_text_column(self) -> bool:
        """Look through the file for a column with the text. A long list beside it is only another column."""
        if self.field is None:
            return False
        with self.source.path.open("rb") as raw, self.source.open_text(raw) as file, ignore(BrokenRecord):
            scanner = JsonScanner(file, self.source.name)
            for _ in scanner.members("{", "}"):
                if self._is_text_column(_read_key(scanner)):
                    return scanner.peek() == "["
                if scanner.peek() != "[":
                    return False
                for _ in _cells(scanner):
                    if isinstance(scanner.read_value()[0], dict):  # these are the records themselves
                        return False
        return False

    def _read_long_column(self, scanner: JsonScanner, key: str) -> Iterator[Record]:
        """Yield a record for each cell of a table's column, which is too long to be held in memory."""
        for _ in _cells(scanner):
            self.number += 1
            self._item_line = scanner.line
            yield {key: scanner.read_value()[0]}

    def _skip_long_column(self, scanner: JsonScanner, key: str) -> None:
        """Read past a column that does not hold the text. Chats need all of the columns at once, and are refused."""
        if self.field is None:
            raise BrokenRecord(
                f"{self.source.name} is stored by columns, and its column {key!r:.60} is over {MAX_RECORD:,} "
                f"characters long. {PANDAS_ADVICE}"
            )
        for _ in _cells(scanner):
            scanner.read_value()

    def _could_be_records(self, items: list[Any], *, is_first_field: bool) -> bool:
        """Decide whether a list has the items of a list of records."""
        if not items or not isinstance(items[0], dict | str):
            return False
        if self.field:
            return True
        # Only the lens reads without a field. For it, a chat's turns or a prompt's responses belong to one record.
        if isinstance(items[0], str):
            return is_first_field
        return CHAT_TURN_KEYS.isdisjoint(items[0])

    def _is_mostly_lists(self, fields: Record, candidates: dict[str, _CandidateList]) -> bool:
        """Decide whether an object lacks the text field and consists mostly of the candidate lists."""
        name = self.field or "text"
        if _has_field(fields, name) or _has_field(fields, name.partition(".")[0]):
            return False
        in_lists = sum(_json_length(fields[key]) for key in candidates)
        in_all = sum(_json_length(value) for value in fields.values())
        return in_lists > in_all / 2

    def _read_candidate(self, candidate: _CandidateList) -> Iterator[Record | BrokenRecord]:
        """Read the list again from its JSON text, so that messages can give each item's line."""
        scanner = JsonScanner(io.StringIO(candidate.json_text), self.source.name)
        scanner.line = candidate.line
        return self._read_array(scanner)

    def _warn_of_other_lists(self, fields: Record) -> None:
        for key, value in fields.items():
            if isinstance(value, list) and value and isinstance(value[0], dict):
                self.warn(f"Only one list of records in {self.source.name} is read, not the one under {key!r:.60}.")


def _read_key(scanner: JsonScanner) -> str:
    key = str(scanner.read_value()[0])
    scanner.expect(":")
    return key


def _cells(scanner: JsonScanner) -> Iterator[None]:
    """Go through the array or object that opens here. Yields before each value, which the caller consumes."""
    if scanner.peek() == "[":
        yield from scanner.members("[", "]")
        return
    for _ in scanner.members("{", "}"):
        _read_key(scanner)
        yield


def _find_column_names(fields: Record) -> list[str] | None:
    names = fields.get("columns")
    if not isinstance(names, list):
        return None
    return [str(name) for name in names]


def _has_field(value: Any, name: str) -> bool:
    return isinstance(value, dict) and normalize_name(name) in map(normalize_name, value)


def _json_length(value: Any) -> int:
    """Measure a value in a way that does not depend on the file's indentation."""
    return len(json.dumps(value))
