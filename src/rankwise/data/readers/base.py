"""What all readers share.

A reader yields a broken record instead of raising it, so that the caller can skip it and continue.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, BinaryIO

from rankwise.core.console import log
from rankwise.data.chat import CHAT_KEYS, PROMPT_KEYS
from rankwise.data.readers.input_file import READ_ERRORS, InputFile, is_damage
from rankwise.errors import UserError, first_line

Record = dict[str, Any]
Span = tuple[int, int]  # a start and a stop in a file's bytes. It holds the lines or row groups that begin in it
USUAL_COLUMNS = ("text", *CHAT_KEYS, *PROMPT_KEYS)  # they show which are the names of a table's columns


class BrokenRecord(UserError):
    """A record that cannot be used, or the unreadable rest of a file."""


class RecordReader(ABC):
    """Iterates over the records of one file.

    A subclass keeps the text file that it opens in an attribute. Otherwise the garbage collector would close it,
    and `raw` with it, while `position` may still be called.
    """

    unit = "line"  # what `number` counts

    def __init__(self, source: InputFile, raw: BinaryIO, field: str | None = None, span: Span | None = None) -> None:
        """Prepare to read the open file `raw`. If `field` is given, the records may lack all other fields."""
        self.source = source
        self.raw = raw
        self.field = field
        self.span = span
        self.number = 0  # of the record that was yielded last

    def __iter__(self) -> Iterator[Record | BrokenRecord]:
        try:
            yield from self.read()
        except READ_ERRORS as error:
            if not is_damage(error):
                raise
            self.number += 1
            data = "compressed" if self.source.is_compressed else self.source.encoding
            yield self.broken(
                f"and everything after it cannot be read: the {data} data is cut off or damaged "
                f"({first_line(error)}). Copy or download the file again."
            )

    @abstractmethod
    def read(self) -> Iterator[Record | BrokenRecord]:
        """Yield the records, and keep `number` up to date."""

    def place(self) -> str:
        """Say where in the file the current record is."""
        return f"{self.unit} {self.number}"

    def position(self) -> int:
        """Return about how many of the file's bytes have been read."""
        return self.raw.tell()

    def broken(self, problem: str) -> BrokenRecord:
        """Build the error for the current record. `problem` continues a sentence that begins with the place."""
        return BrokenRecord(f"{self.source.name}, {self.place()} {problem}{self.source.format_advice}")

    def warn(self, message: str) -> None:
        """Give a warning, unless this is only a first look at the file."""
        if not self.source.is_quiet:
            log.warning(message)

    def too_long(self, limit: int) -> BrokenRecord:
        """Build the error for a record of more than `limit` characters."""
        return self.broken(f"is over {limit:,} characters long, the limit for a record. Split it into documents.")

    def invalid_text(self, text: str, index: int) -> BrokenRecord:
        """Build the error for a record that has an invalid character at `text[index]`."""
        return self.broken(describe_invalid_text(text, index))


def describe_invalid_text(text: str, index: int) -> str:
    """Write the end of the message about the invalid character at `text[index]`."""
    excerpt = text[max(0, index - 20) : index + 1]
    return (
        f"is not valid UTF-8 text, near {excerpt!r}. "
        "Convert the file (for example with `iconv -f cp1252 -t utf-8`), or fix that place."
    )


def normalize_name(name: str) -> str:
    """Return the form in which field names are compared, so that "Text" and " text" match "text"."""
    return name.strip().casefold()
