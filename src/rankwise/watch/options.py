"""The options for watching and profiling a job. They are checked before the job starts."""

import math
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rankwise.core.units import parse_ranges, parse_size
from rankwise.errors import UserError

STALL_SECONDS = 600.0
MIN_STALL_SECONDS = 2
TORCH_PROFILE_STEPS = (10, 14)  # torch keeps its trace in memory, so it always needs a range of steps
NODES_VARIABLE = "GPU_METRICS_NODES"
MAX_INDEX = 9999  # of a node or a rank
TOO_MANY_DIGITS = re.compile(r"\s*[0-9]{10}")  # for a size
STEP_RANGE = re.compile(r"([0-9]{1,15})(?:[-:]([0-9]{1,15}))?")

Numbers = str | Iterable[int]
Profiler = Literal["nsys", "torch"]


@dataclass(frozen=True)
class WatchOptions:
    stall_after: float = STALL_SECONDS
    memory_limit: int | None = None  # in bytes
    gpu_metrics_nodes: tuple[int, ...] | None = None  # None means all nodes
    profile: Profiler | None = None
    profile_ranks: tuple[int, ...] | None = None  # None means all ranks
    profile_steps: tuple[int, int] | None = None  # the first and the last step; None means all steps

    def node_collects_gpu_metrics(self) -> bool:
        """Tell whether the node that we run on is one of those that collect GPU metrics."""
        from rankwise.slurm import env  # every command imports this module, and most of them need no Slurm

        return self.gpu_metrics_nodes is None or env.number("NODEID") in self.gpu_metrics_nodes

    def flags(self) -> list[str]:
        """Return the command-line flags that give these options."""
        flags = []
        if self.stall_after != STALL_SECONDS:
            flags.append(f"--stall-after={self.stall_after:g}")
        if self.memory_limit:
            flags.append(f"--memory-limit={math.ceil(self.memory_limit / 2**20)}M")
        if self.gpu_metrics_nodes is not None:
            flags.append(f"--gpu-metrics-nodes={_format_indices(self.gpu_metrics_nodes)}")
        if self.profile:
            flags.append(f"--profile={self.profile}")
        if self.profile_ranks is not None:
            flags.append(f"--profile-ranks={_format_indices(self.profile_ranks)}")
        if self.profile_steps:
            first, last = self.profile_steps
            flags.append(f"--profile-steps={first}-{last}")
        return flags


def check_options(
    *,
    stall_after: float = STALL_SECONDS,
    memory_limit: str | int | None = None,
    gpu_metrics_nodes: Numbers | None = None,
    profile: str | None = None,
    profile_ranks: Numbers | None = None,
    profile_steps: str | None = None,
) -> WatchOptions:
    """Parse the options as the user gave them. Raises UserError."""
    if math.isnan(stall_after) or stall_after < MIN_STALL_SECONDS:
        raise UserError(
            f"--stall-after {stall_after:g} is too short. Give {MIN_STALL_SECONDS} seconds or more, or inf for never."
        )
    profiler = _parse_profiler(profile)
    if profiler is None and (profile_ranks is not None or profile_steps):
        raise UserError("--profile-ranks and --profile-steps need a profiler. Add --profile nsys or --profile torch.")
    return WatchOptions(
        stall_after=stall_after,
        memory_limit=_parse_memory_limit(memory_limit),
        gpu_metrics_nodes=_parse_nodes(gpu_metrics_nodes),
        profile=profiler,
        profile_ranks=_parse_indices(profile_ranks, "--profile-ranks"),
        profile_steps=_parse_steps(profile_steps, profiler),
    )


def find_nsys() -> str | None:
    """Return the absolute path of nsys, or None if it is not on PATH."""
    found = shutil.which("nsys")
    if found is None:
        return None
    return os.path.abspath(found)  # noqa: PTH100 (a link must not be resolved: nsys finds its libraries through it)


def _parse_profiler(name: str | None) -> Profiler | None:
    if name is None:
        return None
    if name == "nsys":
        return "nsys"
    if name == "torch":
        return "torch"
    raise UserError(f"--profile {name} is not a profiler. Choose nsys or torch.")


def _parse_memory_limit(value: str | int | None) -> int | None:
    """Return the limit in bytes. An int is a number of bytes, but text needs a unit."""
    if value is None:
        return None
    if isinstance(value, int) and value > 0:
        return value
    message = f"--memory-limit {value} is not a size. Write a number and a unit, such as 64G or 1500M."
    try:
        size = parse_size(str(value))
    except ValueError:
        raise UserError(message) from None
    if size == 0 or TOO_MANY_DIGITS.match(str(value)):
        raise UserError(message)
    return size


def _parse_nodes(value: Numbers | None) -> tuple[int, ...] | None:
    if value is None:
        return _parse_indices(os.environ.get(NODES_VARIABLE), NODES_VARIABLE)
    return _parse_indices(value, "--gpu-metrics-nodes")


def _parse_indices(value: Numbers | None, option: str) -> tuple[int, ...] | None:
    """Return the sorted indices in a list such as "0,2-3", or None for "all"."""
    if value is None:
        return None
    if not isinstance(value, str):
        return tuple(sorted(set(value)))
    text = value.strip().lower()
    if text == "all":
        return None
    if text == "none":
        return ()

    advice = "Write a list such as 0,2 or 0-3, or all."
    try:
        ranges = parse_ranges(text)
    except ValueError as bad_part:
        raise UserError(f"{option} has {str(bad_part)!r}, which is not an index. {advice}") from None
    indices: set[int] = set()
    for span in ranges:
        if span[-1] > MAX_INDEX:
            raise UserError(f"{option} has {span[-1]}, but the highest possible index is {MAX_INDEX}. {advice}")
        indices.update(span)
    return tuple(sorted(indices))


def _format_indices(indices: tuple[int, ...]) -> str:
    if not indices:
        return "none"
    return ",".join(map(str, indices))


def _parse_steps(text: str | None, profiler: Profiler | None) -> tuple[int, int] | None:
    """Return the first and the last step to profile, or None for all steps."""
    if not text:
        return TORCH_PROFILE_STEPS if profiler == "torch" else None
    match = STEP_RANGE.fullmatch(text.strip())
    if match:
        first = int(match[1])
        last = int(match[2] or first)
        if 1 <= first <= last:
            return first, last
    raise UserError(f"--profile-steps {text} is not a range. Give the first and last step, from 1, as in 10-14.")
