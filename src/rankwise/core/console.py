"""Notices and progress, on stderr: a bar on a terminal, plain lines in a log."""

import logging
import os
import sys
import time
import traceback
from contextlib import suppress
from typing import Self

from rankwise.core import redact, terminal
from rankwise.errors import ignore

log = logging.getLogger("rankwise")

VERBOSE = "RANKWISE_VERBOSE"
SECONDS_BETWEEN_LINES = 10


def safe_to_show(text: str) -> str:
    """Hide the secrets in a message, and escape the characters that would steer a terminal."""
    return terminal.escape(redact.without(text))


def _make_record_safe(record: logging.LogRecord) -> bool:
    """Clean a notice before any handler gets it, also a log file or the handler of a program that calls us."""
    record.msg = safe_to_show(record.getMessage())
    if record.exc_info:
        record.msg += f"\n{format_traceback(record.exc_info[1])}"
    record.args = ()
    record.exc_info = None
    return True


log.addFilter(_make_record_safe)


def format_traceback(error: BaseException | None) -> str:
    """Write an exception as Python does, but safe to show."""
    return safe_to_show("".join(traceback.format_exception(error)).rstrip("\n"))


class _Stderr(logging.Handler):
    """It looks up sys.stderr each time, because a progress bar replaces that to keep notices above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a closed terminal must not end a run
            print(self.format(record), file=sys.stderr, flush=True)

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if record.levelno == logging.DEBUG:
            return signed(f"[{record.module}:{record.lineno}] {text}")
        if getattr(record, "is_signed", False):
            return signed(text)
        if record.levelno == logging.WARNING:
            return f"Warning: {text}"
        return text


def warn_signed(text: str) -> None:
    """Give a warning that begins with our name, for a log that a job writes to as well."""
    log.warning(text, extra={"is_signed": True})


def be_verbose() -> None:
    """Show the errors that rankwise ignores, here and in the processes that it starts."""
    os.environ[VERBOSE] = "1"
    show_notices()


def show_notices() -> None:
    """Print our logger's messages on stderr."""
    log.setLevel(logging.DEBUG if os.environ.get(VERBOSE) else logging.INFO)
    log.propagate = False
    if not any(isinstance(handler, _Stderr) for handler in log.handlers):
        log.addHandler(_Stderr())


class Progress:
    """One line of progress towards `total`."""

    def __init__(self, total: int, done: int = 0) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, TextColumn
        from rich.progress import Progress as Bar

        self._bar = Bar(
            BarColumn(bar_width=12),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True, soft_wrap=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)),
        )
        self._task = self._bar.add_task("starting", total=total, completed=done)
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
            self._bar.console.show_cursor()  # a killed process could not bring it back
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            with ignore(OSError):
                self._bar.stop()

    def update(self, done: int, text: str, *, keep: bool = False) -> None:
        """Show `text`. With `keep` it stays on the screen, and is never thinned out of a log."""
        self._bar.update(self._task, completed=done, description=safe_to_show(text))
        if keep or (self._bar.disable and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES):
            log.info(text)
            self._last_line = time.monotonic()


def signed(text: str) -> str:
    """Put our name before each line, so that it can be told from a job's own lines in the same log."""
    return "\n".join(f"rankwise: {line}".rstrip() for line in text.split("\n"))


def printable(text: str) -> str:
    """Return one line that cannot steer a terminal: no control characters, bidirectional overrides or surrogates."""
    if text.isprintable():
        return text
    kept = []
    for char in text:
        if char.isprintable():
            kept.append(char)
        elif char.isspace():
            kept.append(" ")
    return "".join(kept)


def plural(count: int, noun: str) -> str:
    """Write a count with its noun, as in "1 rank" and "2 ranks"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_count(number: float) -> str:
    """Write 1234567 as 1.23M."""
    for suffix in ("", "k", "M", "B"):
        if number < 999.5:
            return f"{number:.3g}{suffix}"
        number /= 1000
    return f"{number:,.1f}T"


def format_bytes(size: float) -> str:
    """Write a size in GiB, or in MiB if it is smaller than that."""
    if size >= 2**30:
        return f"{size / 2**30:,.1f} GiB"
    return f"{size / 2**20:.0f} MiB"


def format_duration(seconds: float) -> str:
    """Write a time roughly, as in "5 min"."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def format_clock(seconds: float) -> str:
    """Write a time as in 1:05:09."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
