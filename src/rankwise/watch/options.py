"""How a job is to be watched and profiled, checked before it starts."""

import math
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rankwise.errors import UserError

Numbers = str | Iterable[int]
STALL_SECONDS = 600.0
TORCH_PROFILE_STEPS = (10, 14)  # its trace is kept in memory, so it always has a range
NODES_VARIABLE = "GPU_METRICS_NODES"


@dataclass(frozen=True)
class WatchOptions:
    stall_after: float = STALL_SECONDS
    memory_limit: int | None = None
    gpu_metrics_nodes: tuple[int, ...] | None = None  # None is all
    profile: Literal["nsys", "torch"] | None = None
    profile_ranks: tuple[int, ...] | None = None
    profile_steps: tuple[int, int] | None = None

    def collects_here(self) -> bool:
        return self.gpu_metrics_nodes is None or node_index() in self.gpu_metrics_nodes

    def flags(self) -> list[str]:
        """As a command line would give them."""

        def listed(numbers: tuple[int, ...] | None) -> str | None:
            return None if numbers is None else ",".join(map(str, numbers)) or "none"

        values = {
            "stall-after": self.stall_after != STALL_SECONDS and f"{self.stall_after:g}",
            "memory-limit": self.memory_limit and f"{math.ceil(self.memory_limit / 2**20)}M",
            "gpu-metrics-nodes": listed(self.gpu_metrics_nodes),
            "profile": self.profile,
            "profile-ranks": listed(self.profile_ranks),
            "profile-steps": self.profile_steps and "-".join(map(str, self.profile_steps)),
        }
        return [f"--{name}={value}" for name, value in values.items() if value]


def node_index() -> int:
    return int(os.environ.get("SLURM_NODEID") or 0)


def check_options(
    *,
    stall_after: float = STALL_SECONDS,
    memory_limit: str | int | None = None,
    gpu_metrics_nodes: Numbers | None = None,
    profile: str | None = None,
    profile_ranks: Numbers | None = None,
    profile_steps: str | None = None,
) -> WatchOptions:
    if math.isnan(stall_after) or stall_after < 2:
        raise UserError(f"--stall-after {stall_after:g} is too short. Give 2 seconds or more, or inf for never.")
    if profile not in (None, "nsys", "torch"):
        raise UserError(f"--profile {profile} is not a profiler. Choose nsys or torch.")
    if profile is None and (profile_ranks is not None or profile_steps):
        raise UserError("--profile-ranks and --profile-steps need a profiler. Add --profile nsys or --profile torch.")
    nodes_from = "--gpu-metrics-nodes"
    if gpu_metrics_nodes is None:
        gpu_metrics_nodes, nodes_from = os.environ.get(NODES_VARIABLE), NODES_VARIABLE
    return WatchOptions(
        stall_after,
        None if memory_limit is None else _size(memory_limit),
        _numbers(gpu_metrics_nodes, nodes_from),
        "nsys" if profile == "nsys" else "torch" if profile else None,
        _numbers(profile_ranks, "--profile-ranks"),
        _steps(profile_steps) if profile_steps else TORCH_PROFILE_STEPS if profile == "torch" else None,
    )


def find_nsys() -> str | None:
    found = shutil.which("nsys")
    return found and os.path.abspath(found)  # noqa: PTH100 (nsys finds its libraries through the link as it is)


def _size(value: str | int) -> int:
    if isinstance(value, int) and value > 0:
        return value
    match = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]+)?)\s*([KMGT])(?:I?B)?\s*", str(value).upper())
    if not match or not float(match[1]):
        raise UserError(f"--memory-limit {value} is not a size. Write a number and a unit, such as 64G or 1500M.")
    return math.ceil(float(match[1]) * 1024 ** (1 + "KMGT".index(match[2])))


def _numbers(value: Numbers | None, name: str) -> tuple[int, ...] | None:
    """Whole numbers, never text to search in: 1 must not match 10."""
    if not isinstance(value, str):
        return None if value is None else tuple(sorted(set(value)))
    if (text := value.strip().lower()) in ("all", "none", ""):
        return None if text == "all" else ()
    numbers: set[int] = set()
    for part in filter(str.strip, text.split(",")):
        match = re.fullmatch(r"\s*([0-9]{1,4})(?:-([0-9]{1,4}))?\s*", part)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise UserError(f"{name} has {part.strip()!r}, which is no index. Write a list such as 0,2 or 0-3, or all.")
        numbers.update(span)
    return tuple(sorted(numbers))


def _steps(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,15})(?:[-:]([0-9]{1,15}))?\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise UserError(f"--profile-steps {text} is not a range. Give the first and last step, from 1, as in 10-14.")
    return int(match[1]), int(match[2] or match[1])
