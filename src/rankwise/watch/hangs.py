"""Checking a running job for a hang: when to compare the ranks of all nodes, when to warn, and when to end the job.

stalls.py judges the states of the ranks. This module decides when that is done, because reading the states of the other
nodes loads the file system.
"""

import time

from rankwise.core.console import format_duration, warn_signed
from rankwise.store.events import MovingEvent, WarningEvent
from rankwise.store.single_job import SingleJobFolder
from rankwise.verdict import CauseId, Verdict
from rankwise.watch import stacks, stalls
from rankwise.watch.evidence import blame, describe_ranks
from rankwise.watch.host import HostMonitor
from rankwise.watch.peers import Peers, list_ranks
from rankwise.watch.postmortem import explain_death, explain_silent_node
from rankwise.watch.probe_reader import ProbeReader
from rankwise.watch.ranks import RankState, seconds_without_progress, select_alive

# A warning comes after half of --stall-after, but within these bounds.
MIN_WARNING_SECONDS = 60
MAX_WARNING_SECONDS = 300
FOLLOW_SECONDS = 5  # once our ranks have waited this long, the verdict of another node ends them too
CHECK_SECONDS_PER_PEER = 0.25  # between two comparisons of all nodes

IDLE_CPU_SHARE = 0.05  # a rank that uses less of a core is idle
MIN_BUSY_CPU_SECONDS = 0.1
CPU_WINDOW_SECONDS = 60


class CpuActivity:
    """Remembers when the ranks on this node last did real work on the CPU."""

    def __init__(self) -> None:
        self._busy_at = time.monotonic()
        self._cpu_seconds = 0.0  # of all ranks, at that time

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._busy_at

    def update(self, ranks: list[RankState]) -> None:
        """Take in the CPU time that the ranks have used so far."""
        cpu_seconds = sum(rank.cpu_seconds for rank in ranks)
        idle_allowance = IDLE_CPU_SHARE * len(ranks) * min(self.idle_seconds, CPU_WINDOW_SECONDS)
        if abs(cpu_seconds - self._cpu_seconds) > max(MIN_BUSY_CPU_SECONDS, idle_allowance):
            self._busy_at = time.monotonic()
            self._cpu_seconds = cpu_seconds
        elif self.idle_seconds > CPU_WINDOW_SECONDS:
            self._cpu_seconds = cpu_seconds  # the little CPU time of the probes must not add up and look like work

    def discount_pause(self, seconds: float) -> None:
        """Do not count these seconds as idle, because the whole job was suspended."""
        self._busy_at += seconds


class HangDetector:
    """Finds the hangs of one attempt, as seen from one node."""

    def __init__(
        self, run: SingleJobFolder, stall_after: float, peers: Peers, probes: ProbeReader, host: HostMonitor
    ) -> None:
        self._run = run
        self._stall_after = stall_after
        self._warn_after = min(max(stall_after / 2, MIN_WARNING_SECONDS), MAX_WARNING_SECONDS)
        self._peers = peers
        self._probes = probes
        self._host = host
        self._has_warned = False
        self._next_check_at = 0.0

    @property
    def _local_ranks(self) -> list[RankState]:
        return self._peers.node.ranks

    def check_other_watchers(self) -> Verdict | None:
        """Return the failure that another watcher has declared, once our own ranks are stuck because of it."""
        ranks = self._local_ranks
        if not ranks:
            return None
        longest_wait = max(map(stalls.seconds_waited, stalls.find_waiting(ranks)), default=0)
        if longest_wait < FOLLOW_SECONDS and not all(rank.frozen for rank in ranks):
            return None
        declared = self._peers.read_verdict()
        if declared and declared.cause != CauseId.HEALTHY:
            return declared
        return None

    def check_idle(self, idle_seconds: float) -> Verdict | None:
        """Return a verdict if the job runs only on this node, and all its ranks have done nothing for too long."""
        alive = select_alive(self._local_ranks)
        if not alive or idle_seconds < self._stall_after:
            return None
        if not all(self._is_overdue(rank) for rank in alive):
            return None
        if any(node.ranks for node in self._peers.read_others()):
            return None

        self._probes.dump_frozen_stacks(alive)
        first = alive[0]
        location = stacks.format_location(first.stack)
        summary = f"Rank {first.rank} has done nothing for {format_duration(self._stall_after)}, at {location}."
        return blame(CauseId.RANK_STALLED, first, summary, describe_ranks(alive))

    def check_stall(self) -> Verdict | None:
        """Return a verdict if the job has stalled for --stall-after. Warn about a shorter stall."""
        quiet_seconds = seconds_without_progress(self._local_ranks)
        if self._has_warned and quiet_seconds < self._warn_after:
            self._has_warned = False
            self._run.record(MovingEvent())  # this takes the warning back

        now = time.monotonic()
        if quiet_seconds < min(self._stall_after, self._warn_after) or now < self._next_check_at:
            return None
        self._next_check_at = now + CHECK_SECONDS_PER_PEER * self._peers.count

        stall = self._find_stall(self._stall_after, is_job_lost=True)
        if stall is None and self._peers.is_leader and not self._has_warned:
            self._warn_if_stalled(quiet_seconds)
        return stall

    def check_before_ending(self) -> Verdict | None:
        """Return a verdict if a job that is being ended from outside had already stalled."""
        return self._find_stall(min(self._stall_after, MIN_WARNING_SECONDS), is_job_lost=True)

    def _is_overdue(self, rank: RankState) -> bool:
        """Tell whether a rank has made no progress for too long, although it is not waiting for another rank."""
        if not rank.joined or rank.waited:
            return False
        return rank.quiet >= max(self._stall_after, stalls.min_patience_seconds(rank))

    def _warn_if_stalled(self, quiet_seconds: float) -> None:
        suspected = self._find_stall(self._warn_after, is_job_lost=False)
        if suspected:
            self._has_warned = True
            warn_signed(f"the job has made no progress for {format_duration(quiet_seconds)}. {suspected.summary}")
            self._run.record(WarningEvent(message=suspected.summary, verdict=suspected))

    def _find_stall(self, seconds: float, *, is_job_lost: bool) -> Verdict | None:
        """Compare the ranks of all nodes. `is_job_lost` says that a stall ends the job, so we may disturb its ranks."""
        nodes = self._peers.read_all()
        reporting_nodes = [node for node in nodes if not node.silent]
        if not stalls.is_stalled(list_ranks(reporting_nodes), seconds):
            return None
        if is_job_lost:
            self._probes.dump_frozen_stacks(self._local_ranks)

        ranks = list_ranks(nodes)
        if any(node.findings for node in nodes) or any(rank.error for rank in ranks):
            return explain_death(nodes)  # a rank has failed, and its launcher has left the others waiting
        if any(rank.gone and rank.status is None for rank in self._local_ranks):
            out_of_memory = self._host.check_kernel_kill()
            if out_of_memory:
                return out_of_memory
        return explain_silent_node(nodes) or stalls.explain_stall(ranks)
