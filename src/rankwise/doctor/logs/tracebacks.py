"""Finding Python's tracebacks in a log, where several ranks may print theirs at the same time."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from rankwise.doctor.logs.exceptions import FRAME, TROUBLE, classify_exception, mark_wrappers
from rankwise.doctor.logs.kinds import FAULTS, GENERAL_FAULTS, STOPS, SURVIVABLE_FAULTS, SYMPTOMS
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.signs import Sign
from rankwise.verdict import CauseId

EXCEPTION = re.compile(r"(?:[a-z_]\w*\.)*[A-Z_]?\w*(?:Error|Exception|Interrupt|StopIteration)(?::|$)")
ANY_CLASS = re.compile(r"(?:[\w<>]+\.)+[A-Za-z_]\w*(?::|$)|(?:[A-Z][a-z]+){2,}(?::|$)")
CHAINED = re.compile(r"During handling of the above|The above exception was the direct|Original Traceback")
# In the line before a traceback, these say that the exception did not end the program.
NOT_FATAL = re.compile(r"Exception ignored|--- Logging error|Exception in thread|Error in atexit")
CONTINUES = re.compile(
    r"(?i)\b(retry(ing)?|will retry|skipp(ing|ed)|ignor(ing|ed)|continuing|falling back|recover(ed|ing)|non-fatal)\b"
)
WARNING = re.compile(r"\[W\d* |^W\d{4} |\bWARNING\b|Warning\b|\bwarning:|\bINFO\b|thrown while requesting|^wandb: ")
CLEANUP_FRAME = re.compile(r", in (_run_finalizers|__del__|_exitfunc)$")  # Python only prints their exceptions
FAILURE = re.compile(r"(?i)fail|error|could not")
# A package that cannot load an optional part prints such a line, and then a traceback that starts inside the package.
CANNOT_LOAD = re.compile(r"(?i)\b(could not|cannot|failed to|unable to) (load|import|find|init)")
PACKAGE_IMPORT_FRAME = re.compile(r'File "[^"]*-packages/[^"]*", line \d+, in <module>')
# The real message is on the next lines. TensorFlow lists its "root errors" there.
MESSAGE_FOLLOWS = re.compile(r":$|^\S*$|root error\(s\) found\.$")
TOP_LEVEL_FRAME = re.compile(r'File "(?:[^"]*/)?(?P<name>[^"/]*)", line \d+(, in <module>|$)')
# These lines follow an exception, but are not part of its message.
FROM_SCRIPT_OR_SLURM = re.compile(r"^srun: |slurmstepd|^\S+: (line \d+|error|cannot|can't open)|^usage: ")
OTHER_OUTPUT = re.compile(r"wandb|\[|[\W\d_]*$|.*HYDRA_FULL_ERROR|(?i:job|slurm|end|done|finish)|real\s+\d")

MAX_FRAMES = 60
MAX_CHAINED_EXCEPTIONS = 10
MAX_MESSAGE_LINES = 6  # after an exception's first line, this many lines may still belong to its message


def mark_tracebacks(lines: list[LogLine]) -> None:
    """Set each line's fields about tracebacks, and correct the kinds of the lines in tracebacks."""
    readers: dict[tuple[int | None, int | None], _TracebackReader] = defaultdict(_TracebackReader)
    for line in lines:
        message = line.message.strip().lstrip("│| ")  # rich and exception groups draw a border
        if line.kind in TROUBLE:
            line.handled = bool(WARNING.search(message) or CONTINUES.search(message))
        if "%|" not in message:  # another process's progress bar can appear inside a traceback
            readers[line.task, _rank_in_label(line)].read(line, message)


def _rank_in_label(line: LogLine) -> int | None:
    """Return the rank in the line's label. A rank inside the message, as in "on rank 3", may not be the writer."""
    label = line.text.removesuffix(line.message)
    return line.rank if "[rank" in label else None


@dataclass
class _TracebackReader:
    """Follows the lines of one process."""

    in_traceback: bool = False  # between "Traceback" and the exception
    heading: LogLine | None = None  # the line with "Traceback"
    frames: list[str] = field(default_factory=list)
    program: str | None = None  # the file of the traceback's first frame at the top level of a module
    chain: list[LogLine] = field(default_factory=list)  # exceptions that led to each other, the first one first
    chain_continues: bool = False  # Python has announced that another traceback belongs to this chain
    is_handled: bool = False  # the chain did not end the program
    follows_failed_load: bool = False  # the line before the traceback says that something could not be loaded
    lines_since_exception: int = 0
    previous_message: str = ""

    def read(self, line: LogLine, message: str) -> None:
        """Take the process's next line."""
        if CHAINED.match(message):
            self.chain_continues = True
        if "Traceback (most recent call last)" in message:
            self._start_traceback()
            self.heading = line
        elif FRAME.match(message):
            self._read_frame(line, message)
        elif self._is_exception(line, message):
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
        self.follows_failed_load = bool(CANNOT_LOAD.search(self.previous_message))
        self.in_traceback = True
        self.chain_continues = False
        self.frames = []
        self.program = None

    def _read_frame(self, line: LogLine, message: str) -> None:
        line.kind = Sign.FRAME
        self.in_traceback = True
        top_level = TOP_LEVEL_FRAME.match(message)
        if top_level and all("runpy" in frame for frame in self.frames if FRAME.match(frame)):
            self.program = top_level["name"]
        self.frames = [*self.frames[-MAX_FRAMES:], message]

    def _is_quoted_by_last_exception(self) -> bool:
        """Return whether a traceback that starts now is part of the last exception's message."""
        if not self.chain or self.lines_since_exception > 1 or NOT_FATAL.search(self.previous_message):
            return False
        last = self.chain[-1]
        return last.kind is Sign.WRAPPER or last.message.endswith(" subprocess:")

    def _is_exception(self, line: LogLine, message: str) -> bool:
        """Return whether the line starts with an exception's class. After a frame, that may have any name."""
        if EXCEPTION.match(message):
            return self.in_traceback or not message.startswith("Error:")  # many programs print their own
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
            elif self._is_message_unfinished():  # as in "backend='inductor' raised:"
                self.chain[-1].details += (message,)
                self.frames = list(self.chain[-1].frames)

        if self.heading and self.heading.kind is Sign.PLAIN:
            self.heading.kind = Sign.FRAME  # the heading of a traceback that is cut off stays suspicious

        line.raised = True
        line.frames = tuple(self.frames)
        line.handled = self.is_handled or self._was_only_printed()
        line.program = self.program
        line.kind = classify_exception(line, message)

        self.chain = [*self.chain[-MAX_CHAINED_EXCEPTIONS:], line]
        self.in_traceback = False
        self.frames = []
        self.program = None
        self.lines_since_exception = 0
        mark_wrappers(self.chain)

    def _was_only_printed(self) -> bool:
        """Return whether the frames show that Python or a package caught the exception."""
        if self.follows_failed_load and self.frames and PACKAGE_IMPORT_FRAME.match(self.frames[0]):
            return True
        return any(CLEANUP_FRAME.search(frame) for frame in self.frames)

    def _read_after_exception(self, line: LogLine, message: str) -> None:
        self.lines_since_exception += 1
        if self.lines_since_exception == 1 and CONTINUES.search(message) and line.kind not in SYMPTOMS:
            for exception in self.chain:
                exception.handled = True
        if self.lines_since_exception > MAX_MESSAGE_LINES:
            return
        exception = self.chain[-1]
        is_from_program = line.kind in FAULTS and not FROM_SCRIPT_OR_SLURM.search(message)
        if is_from_program and exception.kind in GENERAL_FAULTS and self._is_message_unfinished():
            mark_wrappers([*self.chain, line])  # this line is the exception's real message
            line.raised = True
            line.frames = exception.frames
            line.handled = exception.handled
        follows_directly = len(exception.details) == self.lines_since_exception - 1
        if follows_directly and _may_continue_message(line, message):
            exception.details += (message,)
            if line.kind in SURVIVABLE_FAULTS and line.kind is exception.kind:
                line.kind = Sign.FRAME  # it is not a second error

    def _is_message_unfinished(self) -> bool:
        """Return whether the last exception's first line has only its class, or announces more."""
        if not self.chain:
            return False
        return bool(MESSAGE_FOLLOWS.search(self.chain[-1].message.strip()))


def _may_continue_message(line: LogLine, message: str) -> bool:
    if line.time is not None or OTHER_OUTPUT.match(message) or CHAINED.match(message):
        return False
    if FROM_SCRIPT_OR_SLURM.search(message):
        return False
    return line.kind is Sign.PLAIN or line.kind in FAULTS


def _announces_handled_error(message: str) -> bool:
    """Return whether this line, just before a traceback, says that the program continues."""
    if NOT_FATAL.search(message):
        return True
    if message.startswith("wandb"):  # W&B's retries have nothing to do with the traceback
        return False
    return bool(CONTINUES.search(message) and FAILURE.search(message))
