"""Keeping text from steering a terminal. File names, logs and settings may hold any character."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

# Control characters but for tab and the line ends, marks that reorder text, and the bytes of a name that is not UTF-8.
UNSAFE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)")


def escape(text: str) -> str:
    """Write each character that a terminal would act on as its code. JSON and TOML read that code too."""
    return UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def escape_line(name: str) -> str:
    """Escape the line ends too, so that a name cannot pass for a message of its own."""
    return escape(name).replace("\r", "\\u000d").replace("\n", "\\u000a")


class _EscapingStream:
    """A text stream that escapes all that is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self.rich_proxied_file = stream  # rich looks for this name, and draws its live tables there

    def write(self, text: str) -> int:
        self.rich_proxied_file.write(escape(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rich_proxied_file, name)


@contextmanager
def escaping_stdout() -> Iterator[None]:
    """Escape all that is printed during the block, so that no command has to think of it."""
    if sys.stdout is None:  # the shell has closed it
        yield
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The locale of a login node may lack characters that we print. Show "?" for them instead of failing.
        sys.stdout.reconfigure(errors="replace")
    stream: Any = _EscapingStream(sys.stdout)
    with redirect_stdout(stream):
        yield


def raw_stdout() -> TextIO:
    """Return the standard output without the escaping, for colours and for text that must stay exact."""
    return getattr(sys.stdout, "rich_proxied_file", sys.stdout)
