"""How much host memory the job may use on this node, and whether the kernel has killed for it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from rankwise.errors import ignore


@dataclass(frozen=True)
class Limit:
    size: int
    name: str  # completes "the limit of 4 GiB (...)"
    cgroup: Path | None = None
    enforced_here: bool = False

    def charged(self) -> int:
        """What a cgroup cannot reclaim. It includes the job's other tasks on this node, and files in /dev/shm."""
        stat = _counters(self.cgroup / "memory.stat") if self.cgroup else {}
        return sum(stat.get(key, 0) for key in (("anon", "shmem") if "anon" in stat else ("total_rss", "total_shmem")))


def find_limit(asked: int | None, proc: Path = Path("/proc")) -> Limit:
    """The lowest that applies."""
    limits = [Limit(asked, "--memory-limit", enforced_here=True)] if asked else []
    for folder in list(_cgroups(proc))[::-1]:  # outermost first: it covers more when two have the same limit
        for name in ("memory.max", "memory.limit_in_bytes"):
            with ignore(OSError, ValueError):  # "max"
                limits.append(Limit(int((folder / name).read_text()), "the job's cgroup", folder))
    if megabytes := _slurm_megabytes():
        limits.append(Limit(megabytes * 2**20, "asked of Slurm"))
    limits.append(Limit(psutil.virtual_memory().total, "all of this machine's"))
    return min(limits, key=lambda limit: limit.size)


def count_oom_kills(proc: Path = Path("/proc")) -> int:
    """Only a rise means anything. Outside a cgroup it counts other people's processes too."""
    files = [folder / name for folder in _cgroups(proc) for name in ("memory.events", "memory.oom_control")]
    kills = [counters["oom_kill"] for counters in map(_counters, files) if "oom_kill" in counters]
    return kills[0] if kills else _counters(proc / "vmstat").get("oom_kill", 0)


def _slurm_megabytes() -> int:
    def number(name: str) -> int:
        return int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0

    by_part = number("MEM_PER_CPU") * number("CPUS_ON_NODE") or number("MEM_PER_GPU") * number("GPUS_ON_NODE")
    return number("MEM_PER_NODE") or by_part


def _cgroups(proc: Path) -> Iterator[Path]:
    """This process's memory cgroup and those around it, in version 1 or 2."""
    with ignore(OSError):
        mounts = [line.split() for line in (proc / "self/mountinfo").read_text(errors="replace").splitlines()]
        for line in (proc / "self/cgroup").read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            for _, _, _, root, point, *_, kind, _, options in mounts:
                is_v1 = kind == "cgroup" and "memory" in options.split(",") and "memory" in controllers.split(",")
                if (is_v1 or (kind == "cgroup2" and not controllers)) and Path(path).is_relative_to(root):
                    inside = Path(path).relative_to(root)
                    yield from (Path(point, part) for part in (inside, *inside.parents))


def _counters(path: Path) -> dict[str, int]:
    with ignore(OSError, ValueError):
        return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
    return {}
