"""How much host memory the job may use on this node, and whether the kernel has killed a process for using more."""

from dataclasses import dataclass
from pathlib import Path

import psutil

from rankwise.errors import ignore
from rankwise.slurm import env

# Each pair has the name in version 2 of cgroups, and then the name in version 1.
LIMIT_FILES = ("memory.max", "memory.limit_in_bytes")
OOM_FILES = ("memory.events", "memory.oom_control")


@dataclass(frozen=True)
class MemoryLimit:
    size: int
    name: str  # completes "the limit of 4 GiB (...)"
    cgroup: Path | None = None
    enforced_by_watcher: bool = False

    def charged(self) -> int:
        """Return the bytes that the cgroup holds and cannot reclaim, or 0 if this is not a cgroup's limit.

        They include the job's other tasks on this node, and files in /dev/shm.
        """
        if self.cgroup is None:
            return 0
        sizes = _read_counters(self.cgroup / "memory.stat")
        if "anon" in sizes:  # version 2
            return sizes["anon"] + sizes.get("shmem", 0)
        return sizes.get("total_rss", 0) + sizes.get("total_shmem", 0)


def find_limit(user_limit: int | None, proc: Path = Path("/proc")) -> MemoryLimit:
    """Return the lowest of the limits that apply. `user_limit` is the value of --memory-limit."""
    limits = []
    if user_limit:
        limits.append(MemoryLimit(user_limit, "--memory-limit", enforced_by_watcher=True))
    # Of two cgroups with the same limit, the outer one must win, because it counts more processes.
    for folder in reversed(_find_cgroups(proc)):
        for name in LIMIT_FILES:
            with ignore(OSError, ValueError):  # the file says "max" if there is no limit
                limits.append(MemoryLimit(int((folder / name).read_text()), "the job's cgroup", folder))
    megabytes = _slurm_megabytes()
    if megabytes:
        limits.append(MemoryLimit(megabytes * 2**20, "requested from Slurm"))
    limits.append(MemoryLimit(psutil.virtual_memory().total, "all the memory of this machine"))
    return min(limits, key=lambda limit: limit.size)


def count_oom_kills(proc: Path = Path("/proc")) -> int:
    """Return the kernel's count of out-of-memory kills. Only an increase of it has a meaning.

    Outside a cgroup, the count includes the processes of other users.
    """
    for folder in _find_cgroups(proc):
        for name in OOM_FILES:
            counters = _read_counters(folder / name)
            if "oom_kill" in counters:
                return counters["oom_kill"]
    return _read_counters(proc / "vmstat").get("oom_kill", 0)


def _slurm_megabytes() -> int:
    """Return the memory that the job has requested on this node, or 0."""
    by_node = env.number("MEM_PER_NODE")
    by_cpus = env.number("MEM_PER_CPU") * env.number("CPUS_ON_NODE")
    by_gpus = env.number("MEM_PER_GPU") * env.number("GPUS_ON_NODE")
    return by_node or by_cpus or by_gpus


def _find_cgroups(proc: Path) -> list[Path]:
    """Return the folders of this process's memory cgroup and of the cgroups around it, innermost first."""
    folders: list[Path] = []
    with ignore(OSError):
        mounts = (proc / "self/mountinfo").read_text(errors="replace").splitlines()
        for line in (proc / "self/cgroup").read_text(errors="replace").splitlines():
            _, controllers, cgroup = line.split(":", 2)
            for mount in mounts:
                folders += _find_folders_in_mount(mount, controllers, Path(cgroup))
    return folders


def _find_folders_in_mount(mount: str, controllers: str, cgroup: Path) -> list[Path]:
    """Return the folders of a cgroup and its parents under one line of mountinfo, if that mount controls memory."""
    _, _, _, root, mount_point, *_, file_system, _, options = mount.split()
    is_version_1 = file_system == "cgroup" and "memory" in options.split(",") and "memory" in controllers.split(",")
    is_version_2 = file_system == "cgroup2" and not controllers
    if not (is_version_1 or is_version_2) or not cgroup.is_relative_to(root):
        return []
    relative = cgroup.relative_to(root)
    return [Path(mount_point, part) for part in (relative, *relative.parents)]


def _read_counters(path: Path) -> dict[str, int]:
    """Read a file that has a name and a number on each line."""
    with ignore(OSError, ValueError):
        rows = [line.split() for line in path.read_text().splitlines()]
        return {name: int(value) for name, value in rows}
    return {}
