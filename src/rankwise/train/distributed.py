"""Joining the other ranks, and exchanging Python objects with them. Those travel on the CPU, so no GPU waits."""

import os
import resource
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from rankwise.core import device
from rankwise.errors import ignore

T = TypeVar("T")
OPEN_FILES = 2**16
MIN_TIMEOUT_SECONDS = 1800
MAX_TIMEOUT_SECONDS = 10**6


@dataclass(frozen=True)
class Communicator:
    """This process among the ranks. All ranks must call the same methods, in the same order."""

    rank: int
    size: int
    local_rank: int
    group: Any = None  # None is the default group

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the other ranks."""
        if self.rank > 0:
            dist.gather_object(value, None, dst=0, group=self.group)
            return []
        values: list[Any] = [None] * self.size
        dist.gather_object(value, values, dst=0, group=self.group)
        return values

    def broadcast(self, value: T) -> T:
        """Return rank 0's value on every rank."""
        values = [value]
        dist.broadcast_object_list(values, src=0, group=self.group)
        return values[0]

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value on every rank."""
        return self.broadcast(self.gather(value))

    def for_thread(self) -> "Communicator":
        """Return the same ranks in a new process group, because two threads must not share one."""
        return Communicator(self.rank, self.size, self.local_rank, dist.new_group(backend="gloo"))


def join(address: str = "env://", listener: int | None = None, stall_after: float = 0) -> Communicator:
    """Connect to the other ranks. RANK, WORLD_SIZE and LOCAL_RANK give this one's place, as torchrun sets them.

    `address` is one of torch's URLs, or HOST:PORT. Rank 0 serves that port on the open socket `listener`.
    """
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    timeout = _collective_timeout(stall_after)
    _allow_more_open_files()
    if address.startswith("file://"):  # torch would read a # or a ? in the path as a part of a URL
        file_store: Any = dist.FileStore(os.fsencode(address.removeprefix("file://")), size)  # type: ignore[attr-defined, arg-type]
        file_store.set_timeout(timeout)
        dist.init_process_group(device.backend(), store=file_store, rank=rank, world_size=size, timeout=timeout)
    elif "://" in address:
        dist.init_process_group(device.backend(), address, rank=rank, world_size=size, timeout=timeout)
    else:
        host, _, port = address.rpartition(":")
        options: dict[str, Any] = {"timeout": timeout, "wait_for_workers": False}
        if rank == 0:
            options.update(is_master=True, master_listen_fd=listener)
        store = dist.TCPStore(host, int(port), size, **options)  # type: ignore[attr-defined]
        dist.init_process_group(device.backend(), store=store, rank=rank, world_size=size, timeout=timeout)
    return Communicator(rank, size, local_rank)


def _collective_timeout(stall_after: float) -> timedelta:
    """Return a timeout so long that the watcher reports a hang first. It ends the hangs that the watcher does not."""
    seconds = max(MIN_TIMEOUT_SECONDS, 2 * stall_after)
    return timedelta(seconds=min(seconds, MAX_TIMEOUT_SECONDS))


def _allow_more_open_files() -> None:
    """Raise the soft limit, which is often 1024. Rank 0 alone has three sockets for every other rank."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with ignore(ValueError):  # macOS has a lower limit than the one that it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
