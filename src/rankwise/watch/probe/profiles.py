"""What both profilers need inside a rank: their settings, their notices and the names of their files."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import NamedTuple

from .hooks import PROFILE

CAPTURE_RANGE = "rankwise_profile"  # nsys records only inside the NVTX range of this name


class ProfileSettings(NamedTuple):
    """What the watcher asks of the ranks. It reaches them as JSON in an environment variable."""

    tool: str  # "nsys" or "torch"
    folder: str
    ranks: tuple[int, ...] | None = None  # None means all ranks
    steps: tuple[int, int] | None = None  # the first and the last step; None means all steps
    nsys: str = ""  # the path of the program
    gpu_metrics: bool = False


def read_settings(rank: int) -> ProfileSettings | None:
    """Return the settings of the profiler, or None if this rank is not profiled."""
    text = os.environ.get(PROFILE)
    if not text:
        return None
    settings = ProfileSettings(**json.loads(text))
    if settings.ranks is not None and rank not in settings.ranks:
        return None
    return settings


def print_notice(text: str) -> None:
    """Write a line to stderr, even if the job has replaced `sys.stderr`."""
    with suppress(OSError):
        os.write(2, f"rankwise: {text}\n".encode("utf-8", "replace"))


def partial_path(folder: str) -> str:
    """Return a hidden path, without a suffix, for the profile that this process is writing."""
    return os.path.join(folder, f".{os.uname().nodename}-{os.getpid()}")


def publish(partial: str, rank: int, suffix: str) -> None:
    """Rename a complete profile to rank-N. If an earlier attempt has taken that name, use rank-N-2 and so on."""
    stem = os.path.join(os.path.dirname(partial), f"rank-{rank}")
    final = stem + suffix
    attempt = 1
    while os.path.exists(final):
        attempt += 1
        final = f"{stem}-{attempt}{suffix}"
    os.rename(partial, final)
