"""Passing on the output of a job byte for byte, while keeping a copy without secrets that can be diagnosed."""

import math
import os
import select
import termios
import threading
import time
import tty
from pathlib import Path

from rankwise.core import redact
from rankwise.doctor.logs.diagnose import LogFile
from rankwise.errors import ignore

MAX_COPY_BYTES = 2**26  # a larger copy is renamed to NAME.old, which replaces the previous NAME.old
MAX_LINE_BYTES = 2**16  # of a line that has not ended yet
CHUNK_BYTES = 2**16
PROGRESS_BAR_SECONDS = 30  # between two copies of a progress bar
IDLE_SECONDS = 1  # without output after the job has ended, before we stop reading


class LogCopy:
    """One log file for several streams. They add only complete lines, so that their output is not mixed in a line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._old_path = path.with_name(f"{path.name}.old")
        self._lock = threading.Lock()
        size = path.stat().st_size if path.exists() else 0
        self._sources = [LogFile(path, size)]

    def add(self, lines: bytes) -> None:
        """Append complete lines. If the disk is full they are lost, and the job continues."""
        lines = redact.without(lines.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        with self._lock, ignore(OSError):
            with self._path.open("ab") as file:
                file.write(lines)
                size = file.tell()
            if size > MAX_COPY_BYTES:
                self._path.replace(self._old_path)
                self._sources = [LogFile(self._old_path, self._sources[-1].start), LogFile(self._path)]

    def sources(self) -> list[LogFile]:
        """Return the parts of the files that this object has written."""
        return [source for source in self._sources if source.path.exists()]


class _LineBuffer:
    """Turns the chunks of one stream into complete lines for the copy.

    A progress bar redraws itself after a carriage return, and may never end its line. One of its drawings is copied
    now and then, and the others are dropped.
    """

    def __init__(self, copy: LogCopy) -> None:
        self._copy = copy
        self._unfinished = b""
        self._bar_copied_at = time.monotonic()

    def add(self, chunk: bytes) -> None:
        lines, newline, unfinished = (self._unfinished + chunk).rpartition(b"\n")
        if newline:
            self._copy.add(lines + newline)
        self._unfinished = self._drop_old_drawings(unfinished)[-MAX_LINE_BYTES:]

    def flush(self) -> None:
        """Copy the last line, even if it has not ended. This also creates the copy of a stream that had no output."""
        last_line = self._unfinished
        if last_line:
            last_line += b"\n"
        self._copy.add(last_line)

    def _drop_old_drawings(self, line: bytes) -> bytes:
        """Return the line from the start of its current drawing."""
        start = line.rfind(b"\r", 0, len(line) - 1)  # a \r at the very end may be the first half of \r\n
        if start <= 0:
            return line
        if time.monotonic() - self._bar_copied_at > PROGRESS_BAR_SECONDS:
            last_complete_drawing = line[:start].rpartition(b"\r")[2]
            self._copy.add(last_complete_drawing + b"\n")
            self._bar_copied_at = time.monotonic()
        return line[start:]


class Tee:
    """Passes a child's output to one of our streams, and to a copy.

    Give `inlet` to the child in place of `stream`, and then call `start`. If our stream is a terminal, so is `inlet`.
    """

    def __init__(self, stream: int, copy: LogCopy) -> None:
        self._stream = stream
        self._copy = copy
        if os.isatty(stream):
            self._outlet, self.inlet = os.openpty()
            tty.setraw(self.inlet)  # the real terminal will turn \n into \r\n, so this one must not
            self.resize()
        else:
            self._outlet, self.inlet = os.pipe()
        self._waiting_since = math.inf  # for more output; infinite while the thread is passing output on
        self._thread = threading.Thread(target=self._run, daemon=True)

    def resize(self) -> None:
        """Give the child's terminal the size of ours."""
        with ignore(OSError, termios.error):
            termios.tcsetwinsize(self._outlet, termios.tcgetwinsize(self._stream))

    def start(self) -> None:
        """Start passing output on. Call this once the child has been started."""
        os.close(self.inlet)
        self._thread.start()

    def finish(self) -> None:
        """Wait until all output has been passed on, however slowly our stream is read. The child must have ended."""
        self._thread.join(IDLE_SECONDS)
        # A process that could not be killed may keep the inlet open forever.
        while self._thread.is_alive() and time.monotonic() - self._waiting_since < IDLE_SECONDS:
            self._thread.join(0.1)

    def _run(self) -> None:
        lines = _LineBuffer(self._copy)
        with ignore(OSError):  # a terminal ends with EIO
            while chunk := self._read():
                self._write(chunk)
                lines.add(chunk)
        lines.flush()
        os.close(self._outlet)

    def _read(self) -> bytes:
        self._waiting_since = time.monotonic()
        try:
            return os.read(self._outlet, CHUNK_BYTES)
        finally:
            self._waiting_since = math.inf

    def _write(self, chunk: bytes) -> None:
        with ignore(OSError):  # the reader of our stream has gone, and that must not end the job
            while chunk:
                try:
                    written = os.write(self._stream, chunk)
                    chunk = chunk[written:]
                except BlockingIOError:
                    select.select([], [self._stream], [])
