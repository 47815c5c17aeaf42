"""What is known of each rank: its probe's last post, and what the kernel says of its process."""

import os
import re
import time
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil

from rankwise.errors import ignore
from rankwise.watch.probe import board
from rankwise.watch.probe.reporter import STACK_SIGNAL

SILENT_SECONDS = 3  # a probe posts twice a second
STOPPED = "stopped by a signal"


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Loader(NamedTuple):
    number: int
    batches: int
    passes: int  # that have ended
    ended_at: int  # `batches` when the last of them did
    length: int  # of that pass
    used: int  # when, by the rank's own clock


@dataclass
class RankState:
    """Times are durations, so that nodes need not agree on the clock."""

    rank: int
    host: str
    pid: int
    size: int | None = None
    joining: bool = False
    joined: bool = False
    left: bool = False  # it has destroyed its process group
    enqueued: int = 0  # collectives
    recorded: bool = False
    quiet: float = 0  # since a collective began or ended
    waited: float = 0  # in the one it is in now
    pending: dict[str, Any] | None = None  # that one: operation, group, channel, number, shapes, point_to_point
    # By channel, the number, operation and shapes of the collectives near that one, and last those of the newest.
    calls: dict[str, list[tuple[int, str, str]]] = field(default_factory=dict)
    stack: list[Frame] = field(default_factory=list)  # the main thread's, outermost first, then a compiler's thread's
    loaders: list[Loader] = field(default_factory=list)
    samples: int = 0
    waiting: int = 0  # samples in a collective
    loading: int = 0  # samples in a DataLoader
    gpu: str | None = None
    status: int | None = None  # None for one that is gone: a signal ended it
    error: str | None = None
    error_time: float = 0
    handling: str | None = None  # an exception that it has not got to print
    crash: str | None = None  # the fatal signal
    frozen: str | None = None  # why its probe is silent
    gone: bool = False
    cpu_seconds: float = 0
    memory: int = 0
    worker_memory: int = 0
    workers: int = 0
    files: int = 0

    @classmethod
    def of(cls, facts: dict[str, Any]) -> Self:
        rank = cls(**{each.name: facts[each.name] for each in fields(cls) if each.name in facts})
        rank.stack = [Frame(*frame) for frame in facts.get("error_stack") or rank.stack]
        rank.loaders = [Loader(*loader) for loader in rank.loaders]
        return rank


@dataclass
class _Probe:
    rank: RankState
    process: psutil.Process | None
    beat: int
    heard: float


class Boards:
    """The probes of this node."""

    def __init__(self, folder: Path, host: str) -> None:
        self._folder, self._host = folder, host
        self._probes: dict[int, _Probe] = {}  # by pid, oldest first

    def read(self) -> list[RankState]:
        """For each rank the newest process that has proved to be it, else the newest that claims to."""
        for path in sorted(self._folder.glob("*.board"), key=lambda path: int(path.stem)):
            with ignore(OSError):
                self._update(int(path.stem), path)
        chosen: dict[int, RankState] = {}
        for rank in sorted((probe.rank for probe in self._probes.values()), key=lambda r: r.joined or r.joining):
            chosen[rank.rank] = rank
        for pid, probe in list(self._probes.items()):
            if probe.rank.gone and chosen[probe.rank.rank] is not probe.rank:
                del self._probes[pid]
        # mp.spawn numbers its ranks from 0 on every node, and its parent looks like a rank 0 too.
        proved = [rank for rank in chosen.values() if rank.joined]
        all_joined = bool(proved) and not any(rank.joining for rank in chosen.values())
        return sorted(proved if all_joined else chosen.values(), key=lambda rank: rank.rank)

    def forgive(self, seconds: float) -> None:
        """Do not count this much silence against any probe."""
        for probe in self._probes.values():
            probe.heard += seconds

    def wake(self, ranks: list[RankState]) -> None:
        """Get the stacks of ranks whose probes are starved. This can disturb a process, so it is for a lost job."""
        silent = [rank for rank in ranks if rank.frozen and rank.pid in self._probes and rank.host == self._host]
        for rank in silent:
            with ignore(OSError):
                os.kill(rank.pid, STACK_SIGNAL)
        time.sleep(0.3 if silent else 0)
        for rank in silent:
            self._read_dump(rank)

    def _update(self, pid: int, path: Path) -> None:
        known, now = self._probes.get(pid), time.monotonic()
        process = known.process if known and not known.rank.gone else _find(pid)
        state, seconds = _look_at(process)  # first, so that the post of a process that has gone is its last
        if (posted := board.read(str(path))) is None:
            return
        rank = RankState.of(posted | {"host": self._host, "pid": pid})
        heard = known.heard if known and known.beat == posted["beat"] else now
        self._probes[pid] = _Probe(rank, process, posted["beat"], heard)
        rank.cpu_seconds = seconds or (known.rank.cpu_seconds if known else 0)
        if state is None:
            rank.gone = True
            if rank.status is None:
                self._read_dump(rank)
            path.unlink()
            path.with_suffix(".stack").unlink()
        elif now - heard > SILENT_SECONDS or state == psutil.STATUS_STOPPED:
            reasons = {psutil.STATUS_STOPPED: STOPPED, psutil.STATUS_DISK_SLEEP: "waiting for a disk"}
            rank.frozen = reasons.get(state, "in a long call outside Python" if rank.status is None else "exiting")
            rank.quiet, rank.waited = rank.quiet + now - heard, 0

    def _read_dump(self, rank: RankState) -> None:
        """From faulthandler, which lists the main thread last and the innermost frame first."""
        with ignore(OSError):
            text = Path(board.path(str(self._folder), rank.pid, "stack")).read_text(errors="replace")
            main = re.split(r"(?m)^(?:Current t|T)hread .*$", text)[-1]
            frames = re.findall(r'(?m)^  File "(.*)", line (\d+) in (.*)$', main)[::-1]
            ours = str(self._folder)
            rank.stack = [Frame(f, int(n), name) for f, n, name in frames if not f.startswith(ours)] or rank.stack
            rank.crash = match[1] if (match := re.search("Fatal Python error: (.*)", text)) else None


def _find(pid: int) -> psutil.Process | None:
    with ignore(psutil.Error):
        return psutil.Process(pid)
    return None


def _look_at(process: psutil.Process | None) -> tuple[str | None, float]:
    """Its state, or None if it has ended, and its CPU time."""
    with ignore(psutil.Error):
        if process and process.is_running() and (state := process.status()) != psutil.STATUS_ZOMBIE:
            return state, sum(process.cpu_times()[:2])
    return None, 0
