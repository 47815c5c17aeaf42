"""Notices and progress, on stderr: a bar on a terminal, plain lines in a log."""

import logging
import sys
import time
from contextlib import suppress
from typing import Self

log = logging.getLogger("rankwise")

SECONDS_BETWEEN_LINES = 10


class _Stderr(logging.Handler):
    """Looks up sys.stderr each time, because a live bar replaces it to keep notices above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a closed terminal must not end a run
            print(record.getMessage(), file=sys.stderr, flush=True)


def show_notices() -> None:
    log.setLevel(logging.INFO)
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
            with suppress(OSError):
                self._bar.stop()

    def update(self, done: int, text: str, *, keep: bool = False) -> None:
        """Show `text`. With `keep` it stays on the screen, and is never thinned out of a log."""
        self._bar.update(self._task, completed=done, description=text)
        if keep or (self._bar.disable and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES):
            log.info(text)
            self._last_line = time.monotonic()


def signed(text: str) -> str:
    """So that our lines can be told from a job's in the same log."""
    return "\n".join(f"rankwise: {line}".rstrip() for line in text.split("\n"))


def printable(text: str) -> str:
    """One line that cannot steer a terminal: no controls, bidirectional overrides or lone surrogates."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else " " if char.isspace() else "" for char in text)


def short(number: float) -> str:
    """1234567 as 1.23M."""
    for suffix in ("", "k", "M", "B"):
        if number < 999.5:
            return f"{number:.3g}{suffix}"
        number /= 1000
    return f"{number:,.1f}T"


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def roughly(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
