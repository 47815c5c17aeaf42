"""Finding a straggler: a rank that is always slower than the others. It is the rank that never has to wait."""

import math
import statistics
from collections import deque
from typing import NamedTuple

from rankwise.watch.ranks import RankState

KEPT_SNAPSHOTS = 64
MIN_WAIT_GAP = 0.25  # the other ranks must wait this much more than the straggler, as a share of all time
MIN_COLLECTIVES = 10  # one long wait does not make a straggler
MIN_STANDARD_ERRORS = 5  # this is high, because the test is repeated every few seconds for days


class _SampleCounts(NamedTuple):
    """The counters of `RankState` that have the same names."""

    samples: int
    waiting: int
    loading: int
    enqueued: int


Snapshot = dict[int, _SampleCounts]  # by rank


class _SlowestRank(NamedTuple):
    rank: int
    wait_gap: float
    samples: int
    loading_share: float  # of its time, that it spends in its DataLoader


class StragglerWarning(NamedTuple):
    rank: int
    message: str


class StragglerDetector:
    """Compares how much the ranks have waited in the recent past."""

    def __init__(self) -> None:
        self._snapshots: deque[Snapshot] = deque(maxlen=KEPT_SNAPSHOTS)
        self._pids: list[int] = []

    def add(self, ranks: list[RankState]) -> StragglerWarning | None:
        """Add the current states of all ranks, and return a warning if one rank is a straggler."""
        if len(ranks) < 2 or any(rank.gone or not rank.enqueued for rank in ranks):
            return None
        pids = [rank.pid for rank in ranks]
        if pids != self._pids:  # the ranks have been restarted
            self._pids = pids
            self._snapshots.clear()
        self._snapshots.append(
            {rank.rank: _SampleCounts(rank.samples, rank.waiting, rank.loading, rank.enqueued) for rank in ranks}
        )

        slowest = self._find_consistently_slowest()
        if slowest is None:
            return None
        hosts = {rank.rank: rank.host for rank in ranks}
        message = f"rank {slowest.rank} on {hosts[slowest.rank]} is a straggler: "
        message += f"the others wait for it {slowest.wait_gap:.0%} of the time"
        if slowest.loading_share > slowest.wait_gap / 2:
            message += f"; it spends {slowest.loading_share:.0%} waiting for its DataLoader"
        return StragglerWarning(slowest.rank, message)

    def _find_consistently_slowest(self) -> _SlowestRank | None:
        """Return the slowest rank, if it is the same one in both halves of the time and chance cannot explain that."""
        first = self._snapshots[0]
        middle = self._snapshots[len(self._snapshots) // 2]
        last = self._snapshots[-1]
        overall = _find_slowest(first, last)
        if overall is None:
            return None
        for half in (_find_slowest(first, middle), _find_slowest(middle, last)):
            if half is None or half.rank != overall.rank:
                return None
        standard_error = math.sqrt(0.5 / overall.samples)  # its largest value for a difference of two shares
        if overall.wait_gap < MIN_STANDARD_ERRORS * standard_error:
            return None
        return overall


def _find_slowest(before: Snapshot, after: Snapshot) -> _SlowestRank | None:
    """Return the rank that waited least between two snapshots, if the other ranks waited clearly more."""
    increases = {rank: _subtract(after[rank], before[rank]) for rank in after}
    if any(counts.samples < 1 or counts.enqueued < MIN_COLLECTIVES for counts in increases.values()):
        return None
    waiting_shares = {rank: counts.waiting / counts.samples for rank, counts in increases.items()}
    slowest = min(waiting_shares, key=lambda rank: waiting_shares[rank])
    usual_share = statistics.median(share for rank, share in waiting_shares.items() if rank != slowest)
    wait_gap = usual_share - waiting_shares[slowest]
    if wait_gap < MIN_WAIT_GAP:
        return None
    counts = increases[slowest]
    return _SlowestRank(slowest, wait_gap, counts.samples, counts.loading / counts.samples)


def _subtract(after: _SampleCounts, before: _SampleCounts) -> _SampleCounts:
    return _SampleCounts(*(new - old for new, old in zip(after, before, strict=True)))
