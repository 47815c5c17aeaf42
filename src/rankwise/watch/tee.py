"""Passing a job's output on, byte for byte, while keeping a copy to diagnose."""

import math
import os
import select
import termios
import threading
import time
import tty
from pathlib import Path

from rankwise.doctor.logs.diagnose import LogFile
from rankwise.errors import ignore

LARGEST_COPY = 2**26  # then it becomes NAME.old, in place of the one before
REDRAW_SECONDS = 30  # between the copies of a progress bar


class LogCopy:
    """One log for several streams, written by whole lines so that they do not garble each other."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._old = path.with_name(f"{path.name}.old")
        self._starts = [LogFile(path, path.stat().st_size if path.exists() else 0)]

    def add(self, lines: bytes) -> None:
        with self._lock, ignore(OSError):  # a full disk costs the copy, not the job
            with self._path.open("ab") as file:
                file.write(lines)
                full = file.tell() > LARGEST_COPY
            if full:
                self._path.replace(self._old)
                self._starts = [LogFile(self._old, self._starts[-1].start), LogFile(self._path)]

    def sources(self) -> list[LogFile]:
        """What has been added since this was made."""
        return [source for source in self._starts if source.path.exists()]


class Tee:
    """Give `inlet` to the child in place of our `stream`, then call `start`. A terminal stays a terminal."""

    def __init__(self, stream: int, copy: LogCopy) -> None:
        self._stream, self._copy = stream, copy
        self._outlet, self.inlet = os.openpty() if os.isatty(stream) else os.pipe()
        if os.isatty(stream):
            tty.setraw(self.inlet)  # the real terminal turns \n into \r\n
            self.resize()
        self._reading_since = math.inf
        self._thread = threading.Thread(target=self._run, daemon=True)

    def resize(self) -> None:
        with ignore(OSError, termios.error):
            termios.tcsetwinsize(self._outlet, termios.tcgetwinsize(self._stream))

    def start(self) -> None:
        os.close(self.inlet)
        self._thread.start()

    def finish(self) -> None:
        """Once the writers have ended. A slow reader of our stream gets everything."""
        self._thread.join(1)
        # A process that could not be killed may hold the inlet open for ever.
        while self._thread.is_alive() and time.monotonic() - self._reading_since < 1:
            self._thread.join(0.1)

    def _run(self) -> None:
        held, redrawn = b"", time.monotonic()
        with ignore(OSError):  # a terminal ends with EIO
            while chunk := self._read():
                self._pass_on(chunk)
                lines, newline, held = (held + chunk).rpartition(b"\n")
                if newline:
                    self._copy.add(lines + newline)
                drawn, _, drawing = held[:-1].rpartition(b"\r")
                if drawn and time.monotonic() - redrawn > REDRAW_SECONDS:
                    self._copy.add(drawn.rpartition(b"\r")[2] + b"\n")
                    redrawn = time.monotonic()
                held = (b"\r" + drawing + held[-1:] if drawn else held)[-(2**16) :]
        self._copy.add(held + b"\n" if held else b"")
        os.close(self._outlet)

    def _read(self) -> bytes:
        self._reading_since = time.monotonic()
        try:
            return os.read(self._outlet, 2**16)
        finally:
            self._reading_since = math.inf

    def _pass_on(self, chunk: bytes) -> None:
        with ignore(OSError):  # the reader has gone, which must not end the job
            while chunk:
                try:
                    chunk = chunk[os.write(self._stream, chunk) :]
                except BlockingIOError:
                    select.select([], [self._stream], [])
