"""Why a job ended: what `doctor` prints, and what a supervisor stores and acts on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from rankwise.core import redact


class CauseId(StrEnum):
    """The causes that a verdict can name. Each has a row in doctor/causes. The values are public and stored."""

    UNEVEN_BATCHES = "uneven-batches"
    COLLECTIVE_MISMATCH = "collective-mismatch"
    RANK_STALLED = "rank-stalled"
    UNUSED_PARAMETERS = "unused-parameters"
    HOST_OOM = "host-oom"
    SHM_EXHAUSTED = "shm-exhausted"
    TOO_MANY_OPEN_FILES = "too-many-open-files"
    CUDA_OOM = "cuda-oom"
    CUDA_FRAGMENTATION = "cuda-fragmentation"
    TASK_COUNT_MISMATCH = "task-count-mismatch"
    DUPLICATE_GPU = "duplicate-gpu"
    PORT_IN_USE = "port-in-use"
    RENDEZVOUS_FAILED = "rendezvous-failed"
    NETWORK_INTERFACE = "network-interface"
    INFINIBAND_ERROR = "infiniband-error"
    GPU_HARDWARE = "gpu-hardware"
    TIME_LIMIT = "time-limit"
    PREEMPTED = "preempted"
    NODE_FAILURE = "node-failure"
    CANCELLED = "cancelled"
    DISK_FULL = "disk-full"
    FILE_SYSTEM_ERROR = "file-system-error"
    CORRUPT_CHECKPOINT = "corrupt-checkpoint"
    TOKEN_OUT_OF_RANGE = "token-out-of-range"
    LOSS_DIVERGED = "loss-diverged"
    CRLF_SCRIPT = "crlf-script"
    SBATCH_DIRECTIVE_IGNORED = "sbatch-directive-ignored"
    MISSING_LOG_DIR = "missing-log-dir"
    NSYS_PERMISSION = "nsys-permission"
    NSYS_BUSY = "nsys-busy"
    NO_INTERNET = "no-internet"
    ENVIRONMENT = "environment"
    MISSING_FILE = "missing-file"
    SCRIPT_ERROR = "script-error"
    BAD_ARGUMENTS = "bad-arguments"
    GPU_MISSING = "gpu-missing"
    GPU_BUILD_MISMATCH = "gpu-build-mismatch"
    BINARY_MISMATCH = "binary-mismatch"
    SLURM_REFUSED = "slurm-refused"
    HUB_ACCESS = "hub-access"
    LAUNCHER_MISSING = "launcher-missing"
    COMPILE_CACHE = "compile-cache"
    CHECKPOINT_MISMATCH = "checkpoint-mismatch"
    BAD_INPUT = "bad-input"
    FOLDER_LOST = "folder-lost"
    DATA_CHANGED = "data-changed"
    USER_EXCEPTION = "user-exception"
    UNKNOWN = "unknown"
    HEALTHY = "healthy"

    def __repr__(self) -> str:
        return repr(self.value)  # users' programs know a cause as a plain string

    @classmethod
    def parse(cls, text: object) -> "CauseId":
        """Return the cause with this id, or UNKNOWN for an id that only a later version has."""
        try:
            return cls(str(text))
        except ValueError:
            return cls.UNKNOWN


@dataclass(frozen=True)
class Verdict:
    cause: CauseId  # a string: one id of the table in docs/failures.md
    summary: str  # what happened, in a sentence or two
    fix: str  # for `unknown`, what to collect next
    rank: int | None = None  # the rank that is at fault
    host: str | None = None
    evidence: list[str] = field(default_factory=list)
    symptoms: str = ""  # why the other errors in the log are not the cause
    suspects: list[CauseId] = field(default_factory=list)  # for `unknown`, the likeliest causes first

    def __post_init__(self) -> None:
        """Hide secrets. A verdict quotes logs and exceptions, and it is stored, printed and passed on."""
        for name in ("summary", "fix", "evidence", "symptoms"):
            object.__setattr__(self, name, _storable(redact.without_in(getattr(self, name))))


def _storable(text: Any) -> Any:
    """Write the bytes of a file name that is not UTF-8 as their codes. Strict JSON cannot hold them."""
    if isinstance(text, list):
        return [_storable(line) for line in text]
    return text.encode(errors="backslashreplace").decode()


def parse_verdict(stored: Mapping[str, Any] | None) -> Verdict | None:
    """Build a verdict from its stored JSON form. Damaged values, and keys of a later version, are ignored."""
    if not stored or not isinstance(stored, Mapping):
        return None

    def read(key: str, kind: type, default: Any) -> Any:
        value = stored.get(key)
        return value if isinstance(value, kind) else default

    return Verdict(
        cause=CauseId.parse(read("cause", str, "")),
        summary=read("summary", str, ""),
        fix=read("fix", str, ""),
        rank=read("rank", int, None),
        host=read("host", str, None),
        evidence=[line for line in read("evidence", list, []) if isinstance(line, str)],
        symptoms=read("symptoms", str, ""),
        suspects=[CauseId.parse(name) for name in read("suspects", list, []) if isinstance(name, str)],
    )
