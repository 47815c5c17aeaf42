"""What all readers share. A reader hands over a broken record instead of raising it, so that the caller can go on."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import IO, Any

from rankwise.data.readers.input_file import DAMAGE, InputFile, is_damage
from rankwise.errors import UserError, first_line

Record = dict[str, Any]
Span = tuple[int, int]  # of a file's bytes. It holds the lines or row groups that begin in it


class Broken(UserError):
    """A record that cannot be used, or the unreadable rest of a file."""


class Reader(ABC):
    unit = "line"

    def __init__(self, source: InputFile, raw: IO[bytes], field: str | None = None, span: Span | None = None) -> None:
        """With a `field`, records may lack all the others."""
        self.source, self.raw, self.field, self.span = source, raw, field, span
        self.number = 0  # of the record last handed over

    def __iter__(self) -> Iterator[Record | Broken]:
        try:
            yield from self.read()
        except DAMAGE as error:
            if not is_damage(error):
                raise
            self.number += 1
            yield self.broken(
                f"and all after it cannot be read: the {self.source.packing or self.source.encoding} data is cut short "
                f"or damaged ({first_line(error)}). Copy or download the file again."
            )

    @abstractmethod
    def read(self) -> Iterator[Record | Broken]: ...

    def place(self) -> str:
        return f"{self.unit} {self.number}"

    def position(self) -> int:
        """About how many of the file's bytes have been read."""
        return self.raw.tell()

    def broken(self, problem: str) -> Broken:
        return Broken(f"{self.source.name}, {self.place()}{' ' * problem[0].isalpha()}{problem}")

    def too_long(self, limit: int) -> Broken:
        return self.broken(f"is over {limit:,} characters long, the limit for a record. Split it into documents.")

    def invalid(self, text: str, at: int) -> Broken:
        return self.broken(not_utf8(text, at))


def not_utf8(text: str, at: int) -> str:
    return (
        f"is not valid UTF-8 text, near {text[max(0, at - 20) : at + 1]!r}. "
        "Convert the file (for example with `iconv -f cp1252 -t utf-8`), or mend that place."
    )


def plain_name(key: str) -> str:
    """So that `Text` and ` text` are `text`."""
    return key.strip().casefold()
