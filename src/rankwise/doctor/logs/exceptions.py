"""Giving an exception its kind, from its frames and from the other exceptions in its chain."""

import re

from rankwise.doctor.logs.kinds import ERRORS, FAULTS, GENERAL_FAULTS, SIGNALS, STOPS, SURVIVABLE_FAULTS
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.signs import Kind, Sign
from rankwise.verdict import CauseId

FRAME = re.compile(r'File "(?P<path>[^"]*)", line \d+')
LIBRARY_FRAME = re.compile(r'-packages/|/lib/python|<frozen|\.px[di]"|\.pyx"|/bin/[\w-]+", line')
LAUNCHER_FRAME = re.compile(r"torch/distributed/(run|launch)\.py|/bin/torchrun|accelerate/commands|deepspeed/launcher")
STARTS_RANKS = re.compile("launch|torchrun|accelerate")
WORKER_FRAME = re.compile(r"multiprocessing/(resource_sharer|connection|reduction|synchronize)")
FROM_LOADER_WORKER = re.compile(r": Caught \w+ in ")

LOADING = re.compile(r"serialization\.py|distributed/checkpoint|torch\.load|(?i:ckpt|checkpoint|resume)")
DAMAGE = re.compile(
    r"^EOFError|Ran out of input|pickle data was truncated|invalid load key|BadZipFile|Invalid magic number"
    r"|^OSError: \[Errno 22\]|JSONDecodeError|Unsupported operand 0\b"
)
OFFLINE = re.compile(r"Network is unreachable|name resolution|Name or service not known|ConnectTimeout")
FETCHING = re.compile(r"urllib|requests/|httpx|httpcore|huggingface_hub|wandb|aiohttp|fsspec|http/client|download")
FILE_SYSTEM = re.compile(r"Stale (NFS )?file handle|Input/output error|Device or resource busy")  # ESTALE, EIO, EBUSY

CACHE_PATH = re.compile(
    r"(?i)\.triton/|triton[_-]?cache|inductor[_-]?cache|torchinductor|torch_compile_cache|__triton_"
)
CACHE_FRAME = re.compile(
    r"triton/(runtime/cache|compiler/compiler)|_inductor/(\w*cache|\S*(heuristics|autotune_cache))"
)
BAD_CACHE_FILE = re.compile(
    rf"{FILE_SYSTEM.pattern}|No such file|Directory not empty|File exists|file too short|invalid ELF header"
    r"|JSONDecodeError|Ran out of input|pickle data was truncated"
)
# torchrun raises this when it ends without having taken part, because the others had filled the rendezvous.
SPARE_LAUNCHER = "'NoneType' object has no attribute 'is_failed'"

TROUBLE = ERRORS | SIGNALS | STOPS
# The frames of these can show a more exact cause.
VAGUE_FAULTS = frozenset({CauseId.MISSING_FILE, CauseId.ENVIRONMENT, CauseId.CHECKPOINT_MISMATCH})
MAX_CACHE_FRAME_LINES = 16  # from the end of the traceback


def classify_exception(line: LogLine, message: str) -> Kind:
    """Return the kind of an exception, now that its frames are known."""
    frames = "\n".join(line.frames)
    if "_exit_barrier" in frames:  # torchrun waits there after its own workers have finished
        return Sign.LOST_PEER
    if line.kind is Sign.HARMLESS and not frames:
        return line.kind
    if line.kind in VAGUE_FAULTS:
        return _classify_by_frames(line, message, frames) or line.kind
    if line.kind not in TROUBLE:
        return _classify_by_frames(line, message, frames) or _classify_unmatched(line, message)
    if line.kind is Sign.EXIT and "CalledProcessError" in message and frames and not STARTS_RANKS.search(frames):
        return CauseId.USER_EXCEPTION  # the command that failed was the program's own, and not a rank
    return line.kind


def mark_wrappers(chain: list[LogLine]) -> None:
    """Mark the exceptions in a chain that only follow from another one, or that the program had dealt with.

    A known cause anywhere in the chain explains all of it. Otherwise the first exception does.
    """
    for line in chain[:-1]:
        is_repeated = line.kind in GENERAL_FAULTS and FROM_LOADER_WORKER.search(line.message)
        # A program often tries an import or a file, and then tries something else.
        had_alternative = line.kind in SURVIVABLE_FAULTS and _is_new_error(chain[-1])
        if is_repeated or had_alternative:
            line.kind = Sign.WRAPPER

    kinds = [line.kind for line in chain if line.kind is not Sign.WRAPPER]
    if not kinds:
        return
    if kinds[0] not in GENERAL_FAULTS or any(kind in FAULTS - GENERAL_FAULTS for kind in kinds):
        explained = GENERAL_FAULTS
    elif CauseId.MISSING_FILE in kinds:
        explained = frozenset({CauseId.USER_EXCEPTION})
    else:
        return
    for line in chain:
        if line.kind in explained:
            line.kind = Sign.WRAPPER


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


def has_own_frame(line: LogLine) -> bool:
    """Return whether the exception's traceback passes through the user's own code."""
    return any(FRAME.match(frame) and not LIBRARY_FRAME.search(frame) for frame in line.frames)


def _classify_by_frames(line: LogLine, message: str, frames: str) -> Kind | None:
    """Return the kind of an exception whose message means something only together with its frames."""
    if _is_bad_cache_file(line, message):
        return CauseId.COMPILE_CACHE
    if FILE_SYSTEM.search(message):
        return CauseId.FILE_SYSTEM_ERROR
    if _is_damaged_checkpoint(message, frames):
        return CauseId.CORRUPT_CHECKPOINT
    if message.startswith(("EOFError", "FileNotFoundError", "OSError")) and WORKER_FRAME.search(frames):
        return Sign.LOST_WORKER
    if message.startswith("FileNotFoundError") and "in _execute_child" in frames:
        return CauseId.ENVIRONMENT  # the file is a program
    if OFFLINE.search(message):
        if FETCHING.search(frames) or "http" in message:
            return CauseId.NO_INTERNET
        if "torch/distributed" in frames:
            return CauseId.RENDEZVOUS_FAILED
    return None


def _classify_unmatched(line: LogLine, message: str) -> Kind:
    """Return the kind of an exception that shows no cause, which depends on who raised it."""
    if message.startswith("SystemExit"):
        return Sign.EXIT
    if message == "AssertionError" and "torch.cuda.is_available()" in "".join(line.frames[-1:]):
        return CauseId.GPU_MISSING
    if not _is_raised_by_launcher(line):
        return CauseId.USER_EXCEPTION
    if SPARE_LAUNCHER in message:
        return CauseId.TASK_COUNT_MISMATCH
    if "invalid literal for int()" in message:  # as from --nnodes=$EMPTY
        return CauseId.BAD_ARGUMENTS
    return Sign.LAUNCHER_ERROR


def _is_raised_by_launcher(line: LogLine) -> bool:
    files = [frame for frame in line.frames if FRAME.match(frame)]
    if not any(LAUNCHER_FRAME.search(frame) for frame in files):
        return False
    return all(LIBRARY_FRAME.search(frame) for frame in files)


def _is_bad_cache_file(line: LogLine, message: str) -> bool:
    if not BAD_CACHE_FILE.search(message) or "_execute_child" in "".join(line.frames):
        return False
    innermost_frames = "\n".join(line.frames[-MAX_CACHE_FRAME_LINES:])
    return bool(CACHE_PATH.search(message) or CACHE_FRAME.search(innermost_frames))


def _is_damaged_checkpoint(message: str, frames: str) -> bool:
    if not frames:
        return "Ran out of input" in message
    if "distributed_c10d" in frames:  # the damaged pickle came from another rank, and not from a file
        return False
    return bool(DAMAGE.search(message) and LOADING.search(frames))


def _is_new_error(line: LogLine) -> bool:
    """Return whether the exception is an accident of its own, and not a `raise` that reports an earlier one."""
    if line.kind not in FAULTS or not line.frames or FRAME.match(line.frames[-1]):
        return False
    return not line.frames[-1].startswith("raise")
