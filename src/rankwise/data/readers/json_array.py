"""JSON that is not one record a line, read an item at a time: an array, `{"data": [...]}`, or indented objects."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rankwise.core.console import log
from rankwise.data.readers.base import Broken, Reader, Record, plain_name
from rankwise.data.readers.input_file import MAX_RECORD
from rankwise.errors import ignore

BLOCK = 2**20
# A list under one of these holds the records. Under another key, it has to show that by its size.
LIST_KEYS = ("data", "items", "records", "rows", "examples", "train", "prompts", "texts", "documents")
NOT_SPACE = re.compile(r"[^ \t\r\n\ufeff]")
DECODER = json.JSONDecoder()


class JsonArray(Reader):
    _text = ""  # a window on the file
    _at = 0
    _line = _item_line = 1

    def read(self) -> Iterator[Record | Broken]:
        self._file = self.source.decoded(self.raw)
        try:
            if self._peek() == "{" and not self._is_record():
                yield from self._wrapper()
            while self._peek():
                yield from self._array() if self._peek() == "[" else [self._item()]
        except Broken as error:  # after bad syntax, nothing tells where the next item begins
            yield error

    def place(self) -> str:
        return f"line {self._item_line}, item {self.number}"

    def _is_record(self) -> bool:
        """Whether the first object, as far as the window shows, has the text itself and a list only by the way."""
        try:
            first = DECODER.raw_decode(self._text, self._at)[0]
        except (ValueError, RecursionError):
            return False
        name = (self.field or "text").partition(".")[0]
        items = (item for key in LIST_KEYS if isinstance(first.get(key), list) for item in first[key][:1])
        return _has(first, name) and (plain_name(name) == "text" or not any(_has(item, name) for item in items))

    def _wrapper(self) -> Iterator[Record | Broken]:
        """The first object, which either holds the list of records or is one."""
        record: Record = {}
        lists: dict[str, tuple[str, int]] = {}  # those that may hold the records, as written, and their first lines
        wraps = False
        for _ in self._members("}"):
            key = str(self._value()[0])
            self._take(":")
            may_wrap = self._peek() == "[" and not wraps and not _has(record, "text")
            if may_wrap and (key in LIST_KEYS or self._outgrows_a_record()):
                wraps = True
                yield from self._array()
                continue
            line = self._line
            record[key], written = self._value()
            if may_wrap and self._could_be_records(record[key], is_first=len(record) == 1):
                lists[key] = written, line
        if not wraps and (bulk := self._bulk(record, lists)) is not None:
            wraps, self._at, (self._text, self._line) = True, 0, lists[bulk]
            del record[bulk]
            yield from self._array()
        for key, value in record.items() if wraps else ():
            if isinstance(value, list) and value and isinstance(value[0], dict):
                log.warning(f"{self.source.name}: only its first list of records is read, not that under {key!r:.60}.")
        if not wraps:
            self.number += 1
            yield record

    def _outgrows_a_record(self) -> bool:
        """Whether the value that begins here goes on beyond what a record may have. Reads ahead, and takes nothing."""
        while len(self._text) - self._at <= MAX_RECORD:
            with ignore(ValueError, RecursionError):
                DECODER.raw_decode(self._text, self._at)
                return False
            if not self._widen():
                return False
        try:
            return DECODER.raw_decode(self._text, self._at)[1] - self._at > MAX_RECORD
        except (ValueError, RecursionError):
            return True

    def _could_be_records(self, items: list[Any], *, is_first: bool) -> bool:
        """Without a field this reads for the lens, to which a chat's turns or a prompt's responses are one record."""
        if not items or not isinstance(items[0], dict | str):
            return False
        if self.field:
            return True
        return is_first if isinstance(items[0], str) else not items[0].keys() & {"role", "from"}

    def _bulk(self, record: Record, lists: dict[str, tuple[str, int]]) -> str | None:
        """The key of the longest list, if this object is all of the file, lacks the text, and is mostly such lists."""
        name = self.field or "text"
        if not lists or self._peek() or _has(record, name) or _has(record, name.partition(".")[0]):
            return None
        sizes = {key: len(json.dumps(value)) for key, value in record.items()}
        return (
            max(lists, key=sizes.__getitem__) if 2 * sum(map(sizes.__getitem__, lists)) > sum(sizes.values()) else None
        )

    def _array(self) -> Iterator[Record | Broken]:
        return (self._item() for _ in self._members("]"))

    def _item(self) -> Record | Broken:
        self._peek()
        self.number, self._item_line = self.number + 1, self._line
        item, written = self._value()
        try:
            written.encode()
        except UnicodeEncodeError as error:
            return self.invalid(written, error.start)
        if not isinstance(item, dict | str):
            return self.broken(f"is {json.dumps(item):.60}. Each item should be an object or a string.")
        return item if isinstance(item, dict) else {"text": item}

    def _members(self, closing: str) -> Iterator[None]:
        """Stops before each member of the array or object that opens here."""
        self._advance(self._at + 1)
        if self._peek() == closing:
            self._take(closing)
            return
        yield
        while self._take("," + closing) == ",":
            yield

    def _value(self) -> tuple[Any, str]:
        self._peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                if end - self._at > MAX_RECORD:
                    raise self.too_long(MAX_RECORD)
                # A number near the window's edge may go on beyond it.
                if not isinstance(value, int | float) or end + 2 < len(self._text) or not self._widen():
                    return value, self._advance(end)
            except RecursionError:
                raise self._syntax("nested too deeply", self._at) from None
            except ValueError as error:
                reason, at = getattr(error, "msg", "a number is too long"), getattr(error, "pos", self._at)
                cut_by_window = reason.startswith("Unterminated") or at > len(self._text) - 16
                if cut_by_window and len(self._text) - self._at > MAX_RECORD:
                    raise self.too_long(MAX_RECORD) from None
                if not (cut_by_window and self._widen()):
                    raise self._syntax(reason.removesuffix(" at").removesuffix(" starting"), at) from None

    def _take(self, allowed: str) -> str:
        if not (found := self._peek()) or found not in allowed:
            raise self._syntax(f"Expecting {' or '.join(map(repr, allowed))}", self._at)
        return self._advance(self._at + 1)

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while not (match := NOT_SPACE.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._widen():
                return ""
        self._advance(match.start())
        return match[0]

    def _advance(self, to: int) -> str:
        passed, self._at = self._text[self._at : to], to
        self._line += passed.count("\n")
        return passed

    def _widen(self) -> bool:
        if more := self._file.read(max(BLOCK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _syntax(self, reason: str, at: int) -> Broken:
        line = self._line + self._text.count("\n", self._at, at)
        return Broken(
            f"{self.source.name} is not valid JSON ({reason}) from line {line} on, near "
            f"{self._text[max(0, at - 20) : at + 20]!r}. Mend it there, or copy it again if it is cut short."
        )


def _has(value: Any, name: str) -> bool:
    return isinstance(value, dict) and plain_name(name) in map(plain_name, value)
