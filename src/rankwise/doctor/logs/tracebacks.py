"""Python's tracebacks, told apart where several ranks print theirs into one log."""

import re
from dataclasses import dataclass, field

from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.patterns import ENDINGS, FAULTS, SIGNALS, SYMPTOMS
from rankwise.verdict import CauseId

EXCEPTION = re.compile(r"(?:[a-z_]\w*\.)*[A-Z_]?\w*(?:Error|Exception|Interrupt|StopIteration)(?::|$)")
ANY_CLASS = re.compile(r"(?:[\w<>]+\.)+[A-Za-z_]\w*(?::|$)|(?:[A-Z][a-z]+){2,}(?::|$)")
FRAME = re.compile(r'File "[^"]*", line \d+')
LINK = re.compile(r"During handling of the above|The above exception was the direct|Original Traceback")
# Before a traceback, these say that it did not end the program.
ASIDE = re.compile(r"Exception ignored|--- Logging error|Exception in thread|Error in atexit")
GOES_ON = re.compile(
    r"(?i)\b(retry(ing)?|will retry|skipp(ing|ed)|ignor(ing|ed)|continuing|falling back|recover(ed|ing)|non-fatal)\b"
)
WARNING = re.compile(r"\[W\d* |^W\d{4} |\bWARNING\b|Warning\b|\bwarning:|\bINFO\b|thrown while requesting|^wandb: ")
LOADING = re.compile(r"serialization\.py|distributed/checkpoint|torch\.load|(?i:ckpt|checkpoint|resume)")
DAMAGE = re.compile(
    r"^EOFError|Ran out of input|pickle data was truncated|invalid load key|BadZipFile|Invalid magic number"
    r"|^OSError: \[Errno 22\]|JSONDecodeError|Unsupported operand 0\b"
)
LOST_WORKER = re.compile(r"multiprocessing/(resource_sharer|connection|reduction)")
OFFLINE = re.compile(r"Network is unreachable|name resolution|Name or service not known|ConnectTimeout")
FETCHING = re.compile(r"urllib|requests/|httpx|httpcore|huggingface_hub|wandb|aiohttp|fsspec|http/client|download")
FILE_SYSTEM = re.compile(r"Stale (NFS )?file handle|Input/output error|Device or resource busy")  # ESTALE, EIO, EBUSY
TROUBLE = FAULTS | SYMPTOMS | SIGNALS | ENDINGS
MOST_FRAMES = 60
MESSAGE_LINES = 6  # after an exception's first line, this many may still belong to its message


@dataclass
class _Stream:
    frames: list[str] = field(default_factory=list)
    open: bool = False  # between "Traceback" and the exception
    linked: bool = False
    aside: bool = False
    chain: list[LogLine] = field(default_factory=list)
    since: int = 0  # lines since the chain's last exception
    previous: str = ""


def mark(lines: list[LogLine]) -> None:
    """Set `raised`, `frames` and `handled`, and give each exception the kind of its whole chain."""
    streams: dict[tuple[int | None, int | None], _Stream] = {}
    for line in lines:
        # A rank that is only named inside a message, as in "on rank 3", does not say whose stream this is.
        key = (line.task, line.rank if "[rank" in line.text[: len(line.text) - len(line.message)] else None)
        stream = streams.get(key) or streams.setdefault(key, _Stream())
        message = line.message.strip().lstrip("│| ")
        if line.kind in TROUBLE:
            line.handled = bool(WARNING.search(message) or GOES_ON.search(message))
        if "%|" not in message:  # another process's bar goes on drawing
            _follow(stream, line, message)
            stream.previous = message


def place(line: LogLine) -> list[str]:
    """The innermost frame of the user's own code, with its line of source."""
    files = [at for at, frame in enumerate(line.frames) if FRAME.match(frame)]
    own = [at for at in files if not re.search(r"-packages/|/lib/python|<frozen", line.frames[at])] or files
    return list(line.frames[own[-1] :][: 1 if own[-1] + 1 in files else 2]) if own else []


def _follow(stream: _Stream, line: LogLine, message: str) -> None:
    if LINK.match(message):
        stream.linked = True
    if "Traceback (most recent call last)" in message:
        if not stream.linked and not ASIDE.search(stream.previous) and stream.since < 2 and stream.chain:
            stream.linked = stream.chain[-1].kind == "wrapper" or stream.chain[-1].message.endswith(" subprocess:")
        if not stream.linked:
            stream.chain = []
            caught = GOES_ON.search(stream.previous) and re.search(r"(?i)fail|error|could not", stream.previous)
            stream.aside = bool(ASIDE.search(stream.previous) or (caught and not stream.previous.startswith("wandb")))
        stream.open, stream.linked, stream.frames = True, False, []
    elif FRAME.match(message):
        stream.open, line.kind = True, "frame"
        stream.frames = [*stream.frames[-MOST_FRAMES:], message]
    elif EXCEPTION.match(message) or (stream.open and stream.frames and _ends_traceback(line)):
        _raise(stream, line, message)
    elif FRAME.match(stream.previous) and line.message.startswith("  "):
        line.kind = "frame"  # source code, which may quote any error
        stream.frames.append(message)
    elif stream.chain and not stream.open:
        stream.since += 1
        if stream.since == 1 and GOES_ON.search(message) and line.kind not in SYMPTOMS:
            for earlier in stream.chain:
                earlier.handled = True
        if (
            stream.since <= MESSAGE_LINES
            and line.kind in FAULTS
            and not stream.chain[-1].message.strip(": ").count(" ")
        ):
            _settle([*stream.chain, line])  # the exception's message began on the next line


def _ends_traceback(line: LogLine) -> bool:
    return bool(ANY_CLASS.match(line.message)) and line.kind not in ENDINGS


def _raise(stream: _Stream, line: LogLine, message: str) -> None:
    if not stream.open and stream.since > MESSAGE_LINES:
        stream.chain, stream.aside = [], False
    elif not stream.open and stream.chain and stream.chain[-1].kind != CauseId.USER_EXCEPTION:
        stream.chain = []  # with its frames lost, or mixed into another rank's
    line.raised, line.frames, line.handled = True, tuple(stream.frames), stream.aside
    if any("_exit_barrier" in frame for frame in line.frames):  # torchrun's, after its own workers have finished
        line.kind = "peer"
    elif line.kind not in TROUBLE:
        line.kind = _by_frames(message, "\n".join(stream.frames))
    elif line.kind == "exit" and "CalledProcessError" in message and line.frames:
        line.kind = "exit" if re.search("launch|torchrun|accelerate", str(line.frames)) else CauseId.USER_EXCEPTION
    stream.chain = [*stream.chain[-10:], line]
    stream.open, stream.frames, stream.since = False, [], 0
    _settle(stream.chain)


def _by_frames(message: str, frames: str) -> str:
    if FILE_SYSTEM.search(message):
        return CauseId.FILE_SYSTEM_ERROR
    if DAMAGE.search(message) and (LOADING.search(frames) or (not frames and "Ran out of input" in message)):
        return CauseId.USER_EXCEPTION if "distributed_c10d" in frames else CauseId.CORRUPT_CHECKPOINT
    if message.startswith(("EOFError", "FileNotFoundError", "OSError")) and LOST_WORKER.search(frames):
        return "worker"
    if OFFLINE.search(message):
        if FETCHING.search(frames) or "http" in message:
            return CauseId.NO_INTERNET
        if "torch/distributed" in frames:
            return CauseId.RENDEZVOUS_FAILED
    return "exit" if message.startswith("SystemExit") else CauseId.USER_EXCEPTION


def _settle(chain: list[LogLine]) -> None:
    """A known cause anywhere in a chain names it. Otherwise a later exception only follows from the first."""
    for line in chain[:-1]:
        if line.kind == CauseId.USER_EXCEPTION and re.search(r": Caught \w+ in ", line.message):  # in a loader's worker
            line.kind = "wrapper"
    named = next((line.kind for line in chain if line.kind in FAULTS - {CauseId.USER_EXCEPTION}), None)
    first = next((line.kind for line in chain if line.kind != "wrapper"), "wrapper")
    for line in chain:
        if line.kind == CauseId.USER_EXCEPTION and (named or first != CauseId.USER_EXCEPTION):
            line.kind = "wrapper"
