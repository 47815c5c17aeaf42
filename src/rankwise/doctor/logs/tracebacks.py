"""Finding Python's tracebacks in a log, where several ranks may print theirs at the same time."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from rankwise.doctor.logs.kinds import ERRORS, FAULTS, SIGNALS, STOPS, SYMPTOMS
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.signs import Kind, Sign
from rankwise.verdict import CauseId

EXCEPTION = re.compile(r"(?:[a-z_]\w*\.)*[A-Z_]?\w*(?:Error|Exception|Interrupt|StopIteration)(?::|$)")
ANY_CLASS = re.compile(r"(?:[\w<>]+\.)+[A-Za-z_]\w*(?::|$)|(?:[A-Z][a-z]+){2,}(?::|$)")
FRAME = re.compile(r'File "[^"]*", line \d+')
CHAINED = re.compile(r"During handling of the above|The above exception was the direct|Original Traceback")
# In the line before a traceback, these say that the exception did not end the program.
NOT_FATAL = re.compile(r"Exception ignored|--- Logging error|Exception in thread|Error in atexit")
CONTINUES = re.compile(
    r"(?i)\b(retry(ing)?|will retry|skipp(ing|ed)|ignor(ing|ed)|continuing|falling back|recover(ed|ing)|non-fatal)\b"
)
WARNING = re.compile(r"\[W\d* |^W\d{4} |\bWARNING\b|Warning\b|\bwarning:|\bINFO\b|thrown while requesting|^wandb: ")
LOADING = re.compile(r"serialization\.py|distributed/checkpoint|torch\.load|(?i:ckpt|checkpoint|resume)")
DAMAGE = re.compile(
    r"^EOFError|Ran out of input|pickle data was truncated|invalid load key|BadZipFile|Invalid magic number"
    r"|^OSError: \[Errno 22\]|JSONDecodeError|Unsupported operand 0\b"
)
WORKER_FRAME = re.compile(r"multiprocessing/(resource_sharer|connection|reduction)")
OFFLINE = re.compile(r"Network is unreachable|name resolution|Name or service not known|ConnectTimeout")
FETCHING = re.compile(r"urllib|requests/|httpx|httpcore|huggingface_hub|wandb|aiohttp|fsspec|http/client|download")
FILE_SYSTEM = re.compile(r"Stale (NFS )?file handle|Input/output error|Device or resource busy")  # ESTALE, EIO, EBUSY
FAILURE = re.compile(r"(?i)fail|error|could not")
LIBRARY_FRAME = re.compile(r"-packages/|/lib/python|<frozen")
LAUNCHER_FRAME = re.compile("launch|torchrun|accelerate")
FROM_LOADER_WORKER = re.compile(r": Caught \w+ in ")

TROUBLE = ERRORS | SIGNALS | STOPS
SPECIFIC_FAULTS = FAULTS - {CauseId.USER_EXCEPTION}
MAX_FRAMES = 60
MAX_CHAINED_EXCEPTIONS = 10
MAX_MESSAGE_LINES = 6  # after an exception's first line, this many lines may still belong to its message


def mark_tracebacks(lines: list[LogLine]) -> None:
    """Set each line's `raised`, `frames` and `handled`, and correct the kinds of the lines in tracebacks."""
    readers: dict[tuple[int | None, int | None], _TracebackReader] = defaultdict(_TracebackReader)
    for line in lines:
        message = line.message.strip().lstrip("│| ")  # rich and exception groups draw a border
        if line.kind in TROUBLE:
            line.handled = bool(WARNING.search(message) or CONTINUES.search(message))
        if "%|" not in message:  # another process's progress bar can appear inside a traceback
            readers[line.task, _rank_in_label(line)].read(line, message)


def innermost_own_frame(line: LogLine) -> list[str]:
    """Return the innermost frame of the user's own code, with its line of source. Fall back to a library's frame."""
    file_indices = [index for index, frame in enumerate(line.frames) if FRAME.match(frame)]
    if not file_indices:
        return []
    own_indices = [index for index in file_indices if not LIBRARY_FRAME.search(line.frames[index])]
    index = (own_indices or file_indices)[-1]
    if index + 1 in file_indices:  # the traceback shows no source for it
        return [line.frames[index]]
    return list(line.frames[index : index + 2])


def _rank_in_label(line: LogLine) -> int | None:
    """Return the rank in the line's label. A rank inside the message, as in "on rank 3", may not be the writer."""
    label = line.text.removesuffix(line.message)
    return line.rank if "[rank" in label else None


@dataclass
class _TracebackReader:
    """Follows the lines of one process."""

    in_traceback: bool = False  # between "Traceback" and the exception
    frames: list[str] = field(default_factory=list)
    chain: list[LogLine] = field(default_factory=list)  # exceptions that led to each other, the first one first
    chain_continues: bool = False  # Python has announced that another traceback belongs to this chain
    is_handled: bool = False  # the chain did not end the program
    lines_since_exception: int = 0
    previous_message: str = ""

    def read(self, line: LogLine, message: str) -> None:
        """Take the process's next line."""
        if CHAINED.match(message):
            self.chain_continues = True
        if "Traceback (most recent call last)" in message:
            self._start_traceback()
        elif FRAME.match(message):
            line.kind = Sign.FRAME
            self.in_traceback = True
            self.frames = [*self.frames[-MAX_FRAMES:], message]
        elif EXCEPTION.match(message) or self._is_other_exception_class(line):
            self._read_exception(line, message)
        elif FRAME.match(self.previous_message) and line.message.startswith("  "):
            line.kind = Sign.FRAME  # source code, which may quote any error
            self.frames.append(message)
        elif self.chain and not self.in_traceback:
            self._read_after_exception(line, message)
        self.previous_message = message

    def _start_traceback(self) -> None:
        if not self.chain_continues and not self._is_quoted_by_last_exception():
            self.chain = []
            self.is_handled = _announces_handled_error(self.previous_message)
        self.in_traceback = True
        self.chain_continues = False
        self.frames = []

    def _is_quoted_by_last_exception(self) -> bool:
        """Return whether a traceback that starts now is part of the last exception's message."""
        if not self.chain or self.lines_since_exception > 1 or NOT_FATAL.search(self.previous_message):
            return False
        last = self.chain[-1]
        return last.kind is Sign.WRAPPER or last.message.endswith(" subprocess:")

    def _is_other_exception_class(self, line: LogLine) -> bool:
        """Return whether the line ends a traceback with a class whose name is not like "...Error"."""
        if not self.in_traceback or not self.frames or line.kind in STOPS:
            return False
        return bool(ANY_CLASS.match(line.message))

    def _read_exception(self, line: LogLine, message: str) -> None:
        if not self.in_traceback:  # its frames are lost, or mixed into those of another rank
            if self.lines_since_exception > MAX_MESSAGE_LINES:
                self.chain = []
                self.is_handled = False
            elif self.chain and self.chain[-1].kind is not CauseId.USER_EXCEPTION:
                self.chain = []

        line.raised = True
        line.frames = tuple(self.frames)
        line.handled = self.is_handled
        line.kind = _classify_exception(line, message)

        self.chain = [*self.chain[-MAX_CHAINED_EXCEPTIONS:], line]
        self.in_traceback = False
        self.frames = []
        self.lines_since_exception = 0
        _mark_wrappers(self.chain)

    def _read_after_exception(self, line: LogLine, message: str) -> None:
        self.lines_since_exception += 1
        if self.lines_since_exception == 1 and CONTINUES.search(message) and line.kind not in SYMPTOMS:
            for exception in self.chain:
                exception.handled = True
        if self.lines_since_exception <= MAX_MESSAGE_LINES and line.kind in FAULTS:
            had_only_class_name = " " not in self.chain[-1].message.strip(": ")
            if had_only_class_name:  # so this line is the exception's message
                _mark_wrappers([*self.chain, line])


def _announces_handled_error(message: str) -> bool:
    """Return whether this line, just before a traceback, says that the program continues."""
    if NOT_FATAL.search(message):
        return True
    if message.startswith("wandb"):  # W&B's retries have nothing to do with the traceback
        return False
    return bool(CONTINUES.search(message) and FAILURE.search(message))


def _classify_exception(line: LogLine, message: str) -> Kind:
    """Return the kind of an exception, now that its frames are known."""
    frames = "\n".join(line.frames)
    if "_exit_barrier" in frames:  # torchrun waits there after its own workers have finished
        return Sign.LOST_PEER
    if line.kind not in TROUBLE:
        return _classify_unmatched_exception(message, frames)
    if line.kind is Sign.EXIT and "CalledProcessError" in message and frames and not LAUNCHER_FRAME.search(frames):
        return CauseId.USER_EXCEPTION  # the command that failed was the program's own, and not a rank
    return line.kind


def _classify_unmatched_exception(message: str, frames: str) -> Kind:
    """Return the kind of an exception that matches no pattern of a cause or a symptom."""
    if FILE_SYSTEM.search(message):
        return CauseId.FILE_SYSTEM_ERROR
    if _is_damaged_checkpoint(message, frames):
        return CauseId.CORRUPT_CHECKPOINT
    if message.startswith(("EOFError", "FileNotFoundError", "OSError")) and WORKER_FRAME.search(frames):
        return Sign.LOST_WORKER
    if OFFLINE.search(message):
        if FETCHING.search(frames) or "http" in message:
            return CauseId.NO_INTERNET
        if "torch/distributed" in frames:
            return CauseId.RENDEZVOUS_FAILED
    if message.startswith("SystemExit"):
        return Sign.EXIT
    return CauseId.USER_EXCEPTION


def _is_damaged_checkpoint(message: str, frames: str) -> bool:
    if not frames:
        return "Ran out of input" in message
    if "distributed_c10d" in frames:  # the damaged pickle came from another rank, and not from a file
        return False
    return bool(DAMAGE.search(message) and LOADING.search(frames))


def _mark_wrappers(chain: list[LogLine]) -> None:
    """Mark the exceptions in a chain that only follow from another one.

    A known cause anywhere in the chain explains all of it. Otherwise the first exception does.
    """
    for line in chain[:-1]:
        if line.kind is CauseId.USER_EXCEPTION and FROM_LOADER_WORKER.search(line.message):
            line.kind = Sign.WRAPPER

    kinds = [line.kind for line in chain if line.kind is not Sign.WRAPPER]
    if not kinds:
        return
    has_known_cause = any(kind in SPECIFIC_FAULTS for kind in kinds)
    if has_known_cause or kinds[0] is not CauseId.USER_EXCEPTION:
        for line in chain:
            if line.kind is CauseId.USER_EXCEPTION:
                line.kind = Sign.WRAPPER
