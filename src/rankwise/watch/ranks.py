"""What a watcher knows about one rank.

Watchers exchange these records as JSON in the run's `.live` folder, so the field names are a stored format.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, NamedTuple, Self

from rankwise.core import redact
from rankwise.watch.probe.collectives import Collective


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = list[Frame]  # outermost first


class LoaderCounts(NamedTuple):
    """What one DataLoader has yielded. An epoch is one pass over its data."""

    number: int  # a rank numbers its loaders from 1, in the order of their first use
    batches: int  # in all epochs together
    epochs: int  # only those that have ended
    batches_at_epoch_end: int  # the value of `batches` when the last epoch ended
    epoch_length: int  # the batches in that epoch
    used_at: int  # the time of its last use, by the rank's own clock


class FreezeReason(StrEnum):
    """Why the probe of a living rank has stopped posting. Each value completes "rank 1 is ..."."""

    STOPPED = "stopped by a signal"
    DISK = "waiting for a disk"
    NATIVE_CALL = "in a long call outside Python"
    EXITING = "exiting"


@dataclass
class RankState:
    """The last post of a rank's probe, and what the kernel says about its process.

    Times are given as durations where possible, so that the clocks of the nodes need not agree.
    """

    rank: int
    host: str
    pid: int
    size: int | None = None  # the world size
    joining: bool = False  # it is inside init_process_group
    joined: bool = False
    left: bool = False  # it has destroyed its process group
    enqueued: int = 0  # the collectives that it has begun
    recorded: bool = False  # torch's flight recorder is on
    quiet: float = 0  # seconds since a collective last began or ended
    waited: float = 0  # seconds in the current collective
    pending: Collective | None = None  # the current collective, once the rank has waited in it for long
    # For each channel: the number, operation and shapes of the collectives near the pending one, then of the newest.
    calls: dict[str, list[tuple[int, str, str]]] = field(default_factory=dict)
    stack: Stack = field(default_factory=list)  # the main thread's, followed by that of a thread that compiles
    loaders: list[LoaderCounts] = field(default_factory=list)
    samples: int = 0  # how often the probe has sampled the main thread
    waiting: int = 0  # the samples in a collective
    loading: int = 0  # the samples in a DataLoader
    gpu: str | None = None  # the UUID of its GPU
    status: int | None = None  # its exit status. If it is gone and has none, a signal ended it
    error: str | None = None  # the traceback of the exception that ended it
    error_time: float = 0
    handling: str | None = None  # the traceback of an exception that it has not printed yet
    crash: str | None = None  # the fatal signal, as in "Segmentation fault"
    frozen: str | None = None  # a FreezeReason
    gone: bool = False  # its process has ended
    cpu_seconds: float = 0
    memory: int = 0
    worker_memory: int = 0  # of its subprocesses, which are usually DataLoader workers
    workers: int = 0
    files: int = 0  # the most that one of its processes has open

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        """Build the state from JSON that a probe or another watcher wrote. Unknown keys are ignored."""
        known = {item.name: stored[item.name] for item in fields(cls) if item.name in stored}
        rank = cls(**known)
        frames = stored.get("error_stack") or rank.stack
        rank.stack = [Frame(*frame) for frame in frames]
        rank.loaders = [LoaderCounts(*counts) for counts in rank.loaders]
        rank.error = redact.without_in(rank.error)
        rank.handling = redact.without_in(rank.handling)
        return rank

    @property
    def has_died(self) -> bool:
        """Whether its process has ended in any other way than with exit status 0."""
        return self.gone and self.status != 0


def sort_by_rank(ranks: Iterable[RankState]) -> list[RankState]:
    """Return the states in the order of their rank numbers."""
    return sorted(ranks, key=lambda rank: rank.rank)


def select_alive(ranks: Iterable[RankState]) -> list[RankState]:
    """Return the ranks whose processes have not ended."""
    return [rank for rank in ranks if not rank.gone]


def seconds_without_progress(ranks: Iterable[RankState]) -> float:
    """Return the seconds since any living rank began or ended a collective."""
    return min((rank.quiet for rank in select_alive(ranks)), default=0)
