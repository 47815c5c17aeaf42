"""Stepping through a JSON file that may be too large for memory, one value at a time.

The scanner holds a window on the file, and Python's json module parses each value in it. The streaming library ijson
is not used because it refuses NaN, which Python writes, and silently replaces half of a surrogate pair.
"""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from rankwise.data.readers.base import BrokenRecord
from rankwise.data.readers.input_file import MAX_RECORD

BLOCK_CHARS = 2**20
EDGE_CHARS = 16  # an error this near to the window's end may only mean that the window cuts through a value
NOT_SPACE = re.compile(r"[^ \t\r\n\ufeff]")
DECODER = json.JSONDecoder()


class ValueTooLong(Exception):
    """The next value has more than MAX_RECORD characters."""


class JsonScanner:
    """Its methods raise BrokenRecord at bad syntax."""

    def __init__(self, file: IO[str], name: str, advice: str = "") -> None:
        """`advice` is added to the message about bad syntax."""
        self._advice = advice
        self.line = 1
        self._file = file
        self._name = name
        self._window = ""
        self._index = 0  # of the next character in the window

    def peek(self) -> str:
        """Skip white space, and return the next character without consuming it. At the end, return ""."""
        while True:
            match = NOT_SPACE.search(self._window, self._index)
            if match:
                self._advance_to(match.start())
                return match[0]
            self._advance_to(len(self._window))
            if not self._read_more():
                return ""

    def expect(self, allowed: str) -> str:
        """Consume and return the next character, which must be one of those in `allowed`."""
        found = self.peek()
        if not found or found not in allowed:
            choices = " or ".join(map(repr, allowed))
            raise self._syntax_error(f"Expecting {choices}", self._index)
        return self._advance_to(self._index + 1)

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Go through the array or object that opens here. Yields before each member, which the caller consumes."""
        self.expect(opening)
        if self.peek() == closing:
            self.expect(closing)
            return
        yield
        while self.expect("," + closing) == ",":
            yield

    def read_value(self) -> tuple[Any, str]:
        """Consume the next value, and return it with its JSON text. Raises ValueTooLong."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._window, self._index)
            except RecursionError:
                raise self._syntax_error("nested too deeply", self._index) from None
            except ValueError as error:
                self._read_more_or_fail(error)
                continue
            if end - self._index > MAX_RECORD:
                raise ValueTooLong
            # A number at the window's end may continue beyond it, as "1" may be the start of "1e+5".
            may_continue = end + 2 >= len(self._window) and isinstance(value, int | float)
            if not may_continue or not self._read_more():
                return value, self._advance_to(end)

    def preview_value(self) -> Any:
        """Return the next value without consuming it, or None if the window does not hold all of it."""
        try:
            return DECODER.raw_decode(self._window, self._index)[0]
        except (ValueError, RecursionError):
            return None

    def next_value_is_too_long(self) -> bool:
        """Read ahead to see whether the next value has more than MAX_RECORD characters. Nothing is consumed."""
        while True:
            try:
                _, end = DECODER.raw_decode(self._window, self._index)
            except (ValueError, RecursionError):
                if len(self._window) - self._index > MAX_RECORD:
                    return True
                if not self._read_more():
                    return False
            else:
                return end - self._index > MAX_RECORD

    def _advance_to(self, index: int) -> str:
        """Consume and return the text up to `index`."""
        text = self._window[self._index : index]
        self._index = index
        self.line += text.count("\n")
        return text

    def _read_more(self) -> bool:
        """Drop the consumed text from the window and at least double the rest. Returns False at the file's end."""
        unread = len(self._window) - self._index
        more = self._file.read(max(BLOCK_CHARS, unread))
        if not more:
            return False
        self._window = self._window[self._index :] + more
        self._index = 0
        return True

    def _read_more_or_fail(self, error: ValueError) -> None:
        """Widen the window if the parser may have failed only because the window cut through the value."""
        if isinstance(error, json.JSONDecodeError):
            reason = error.msg
            index = error.pos
        else:
            reason = "a number is too long"
            index = self._index
        if reason.startswith("Unterminated") or index > len(self._window) - EDGE_CHARS:
            if len(self._window) - self._index > MAX_RECORD:
                raise ValueTooLong from None
            if self._read_more():
                return
        raise self._syntax_error(reason.removesuffix(" at").removesuffix(" starting"), index) from None

    def _syntax_error(self, reason: str, index: int) -> BrokenRecord:
        line = self.line + self._window.count("\n", self._index, index)
        excerpt = self._window[max(0, index - 20) : index + 20]
        return BrokenRecord(
            f"{self._name} is not valid JSON ({reason}) from line {line} on, near {excerpt!r}. "
            f"Fix it there, or copy the file again if it is cut off.{self._advice}"
        )
