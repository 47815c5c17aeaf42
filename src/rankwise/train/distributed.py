"""This process among the ranks, and the ways in which they agree. All of it travels on the CPU, so no GPU waits."""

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


@dataclass(frozen=True)
class Communicator:
    rank: int
    size: int
    local_rank: int
    group: Any = None  # None is the default group

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on rank 0; an empty list elsewhere."""
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]

    def for_thread(self) -> "Communicator":
        """The same ranks in a group of their own, since two threads must not share one."""
        return Communicator(self.rank, self.size, self.local_rank, dist.new_group(backend="gloo"))


def join(address: str = "env://", listener: int | None = None, stall_after: float = 0) -> Communicator:
    """Meet the other ranks, as torchrun's variables describe them. Rank 0 serves HOST:PORT on `listener`."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    _allow_more_open_files()
    # The watcher must speak first. This is for a hang that it cannot see, or excuses.
    timeout = timedelta(seconds=min(max(1800, 2 * stall_after), 10**6))
    if "://" in address:
        dist.init_process_group(device.backend(), address, rank=rank, world_size=size, timeout=timeout)
    else:
        host, _, port = address.rpartition(":")
        serving: dict[str, Any] = {"is_master": True, "master_listen_fd": listener} if rank == 0 else {}
        store = dist.TCPStore(host, int(port), size, timeout=timeout, wait_for_workers=False, **serving)  # type: ignore[attr-defined]
        dist.init_process_group(device.backend(), store=store, rank=rank, world_size=size, timeout=timeout)
    return Communicator(rank, size, int(os.environ.get("LOCAL_RANK", 0)))


def _allow_more_open_files() -> None:
    """Raise the soft limit, which is often 1024. Rank 0 alone has three sockets for every other rank."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with ignore(ValueError):  # macOS has a lower limit than the one that it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
