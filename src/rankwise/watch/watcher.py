"""Watching one attempt on one node. The owner starts the processes, calls `look` in a loop, then `conclude`."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from rankwise.core.console import format_duration, log, warn_signed
from rankwise.core.processes import host_name
from rankwise.doctor.causes import verdict
from rankwise.errors import first_line, ignore
from rankwise.store.events import MovingEvent, WarningEvent
from rankwise.store.single_job import SingleJobFolder
from rankwise.verdict import CauseId, Verdict
from rankwise.watch import injection, stacks, stalls
from rankwise.watch.gpu import Gpus
from rankwise.watch.host import Host
from rankwise.watch.options import WatchOptions
from rankwise.watch.peers import NodeState, Peers
from rankwise.watch.postmortem import SECONDARY, explain_death, explain_silence
from rankwise.watch.probe.reporter import PAUSE_SECONDS
from rankwise.watch.process_tree import ProcessTree
from rankwise.watch.ranks import Boards, RankState
from rankwise.watch.telemetry import Telemetry
from rankwise.watch.trends import Stragglers

LOOK_SECONDS = 0.5
POST_SECONDS = 2
STRAGGLER_SECONDS = 4
SUSPICIOUS_SECONDS = 60, 300  # a wait is announced at half of --stall-after, within these bounds
FOLLOW_SECONDS = 5  # of waiting, after which another node's verdict ends this one's ranks too
TERM_SECONDS, PROFILER_SECONDS = 5, 120  # from SIGTERM to SIGKILL
PEER_SECONDS = 40  # for other nodes' accounts; torchrun gives its workers 30 to end
IDLE_CPU = 0.05


class Watcher:
    """`steady` says that the program never pauses of its own accord, so that idle ranks are hung even if none waits."""

    def __init__(self, run: SingleJobFolder, options: WatchOptions, *, steady: bool = False, gpus: bool = True) -> None:
        self._run, self._options, self._steady = run, options, steady
        self._wants_gpus = gpus and options.collects_here()
        self._node = NodeState(host_name(), os.getpid())
        self._due: dict[str, float] = {}
        self._said: set[str] = set()
        self._suspicious = False
        self._stragglers = Stragglers()
        self._peer_count, self._measured = 0, time.monotonic()
        self._busy = (time.monotonic(), 0.0)  # when the ranks last used the CPU, and how much by then
        self.has_last_word = False  # among the job's watchers: it is the one to record and print the verdict

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for folder in (self._run.ranks, self._run.logs):
                folder.mkdir(parents=True, exist_ok=True)
            probes = stack.enter_context(injection.probe_folder())
            self.environment = injection.environment(probes, self._options, self._run.profiles)
            self.family = ProcessTree(str(probes))
            stack.callback(self.family.end, 0)
            self._boards = Boards(probes, self._node.host)
            self._host = Host(self._node.host, self.family, self._options.memory_limit)
            self._gpus = Gpus() if self._wants_gpus else None
            if self._gpus:
                stack.callback(self._gpus.close)
                self._mention_missing_metrics()
            self._telemetry = Telemetry(self._run.ranks, self._host, self._gpus)
            self._peers = Peers(self._run.live)
            self.leads = self._peers.leads
            self._guarded(self._post)
            self._closing = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()
        if not self._node.ended:
            self._node.ended = True
            self._guarded(self._post)

    @property
    def ranks(self) -> list[RankState]:
        return self._node.ranks

    def look(self) -> Verdict | None:
        """A verdict if the job is to be ended."""
        self._guarded(self._measure)
        self._guarded(self._record)
        return self._guarded(self._judge)

    def hanging(self) -> Verdict | None:
        """For a job that is being ended from outside: was it already stuck?"""
        return self._guarded(lambda: self._stall(min(self._options.stall_after, SUSPICIOUS_SECONDS[0]), final=True))

    def end_job(self, *, at_once: bool = False) -> None:
        if self._options.profile == "nsys" and not at_once:
            self.wait_for_profiles(signal.SIGTERM)
        self.family.end(0 if at_once else TERM_SECONDS)

    def wait_for_profiles(self, first: int = 0) -> None:
        """nsys writes a report once its rank has ended, so the ranks alone are ended: by `first`, then SIGKILL."""
        pids = [rank.pid for rank in self._boards.read() if not rank.gone]
        for number in (first, signal.SIGKILL):
            self.family.send(pids, number)
            self.family.wait(TERM_SECONDS, pids)
        self.family.refresh()
        self.family.wait(PROFILER_SECONDS, self.family.running("nsys"))
        self.family.wait(1)  # for the stand-ins, which give the reports their names

    def conclude(self, *, failed: bool, decided: Verdict | None = None, found: Verdict | None = None) -> Verdict | None:
        """Once the processes have ended. `decided` is a verdict of `look`; `found` is what their output shows.

        None if nothing went wrong here.
        """
        self._node.ended, self._node.failed = True, failed
        if not decided:
            self._guarded(self._last_look)
        self._guarded(lambda: self._telemetry.add(self.ranks, last=True))
        self._node.findings = self._findings(found) if failed else []
        self._guarded(self._post)
        if not failed:
            others = self._peers.others(self._node)
            if self._peers.have_all_come() and all(node.ended and not node.failed for node in others):
                self.has_last_word = self._peers.declare(verdict(CauseId.HEALTHY))
            return None
        self._guarded(lambda: self._telemetry.add_stacks(self.ranks))
        ours = decided or self._guarded(self._confer) or found or verdict(CauseId.UNKNOWN)
        self.has_last_word = self._peers.declare(ours)
        return ours if self.has_last_word else self._peers.verdict() or ours

    def raised(self) -> bool:
        """Whether a rank ended with an exception, which a script around it may have hidden."""
        self._guarded(self._last_look)
        return any(rank.error and rank.gone and (rank.joined or rank.loaders) for rank in self.ranks)

    def _last_look(self) -> None:
        self._node.ranks = self._boards.read()

    def _findings(self, found: Verdict | None) -> list[Verdict]:
        faults = [
            verdict(
                CauseId.GPU_HARDWARE,
                rank=rank,
                host=self._node.host,
                summary=f"NVML says that {text}.",
                evidence=[text],
            )
            for rank, text in (self._gpus.faults.items() if self._gpus else ())
        ]
        killed = found is None or found.cause == CauseId.HOST_OOM or found.cause in SECONDARY
        memory = self._host.killed_by_kernel() if killed else None
        if found and CauseId.HOST_OOM in (found.cause, *found.suspects[:1]):
            memory = memory or self._host.nearly_out()
            found = found if memory else self._host.with_memory(found)
        return [each for each in (memory, found, *faults) if each]

    def _confer(self) -> Verdict:
        """A node that lost its peers must not speak before the one that knows why."""
        deadline = time.monotonic() + PEER_SECONDS
        while not (declared := self._peers.verdict()):
            self._guarded(self._post)
            others = self._peers.others(self._node)
            ours = explain_death([self._node, *others])
            heard = all(node.ended or node.silent for node in others)
            if heard or ours.cause not in SECONDARY or time.monotonic() > deadline:
                return ours
            time.sleep(1 + len(others) / 16)
        return declared

    def _measure(self) -> None:
        gap, self._measured = time.monotonic() - self._measured, time.monotonic()
        if gap > PAUSE_SECONDS:  # we were suspended, and so were the ranks
            self._boards.forgive(gap)
            self._busy = (self._busy[0] + gap, self._busy[1])
        self._node.ranks = self._boards.read()
        for rank in self.ranks:
            if not rank.gone:
                self.family.adopt(rank.pid)
        self._host.sample(self.ranks)
        now, used = time.monotonic(), sum(rank.cpu_seconds for rank in self.ranks)
        if abs(used - self._busy[1]) > max(0.1, IDLE_CPU * len(self.ranks) * min(now - self._busy[0], 60)):
            self._busy = (now, used)
        elif now - self._busy[0] > 60:  # the probes' own use must not add up to work
            self._busy = (self._busy[0], used)

    def _mention_missing_metrics(self) -> None:
        problem = self._gpus and self._gpus.problem
        if problem and "no metrics" not in self._said and os.environ.get("SLURM_LOCALID", "0") == "0":
            self._said.add("no metrics")
            log.info(f"rankwise: no GPU metrics on {self._node.host} ({problem}); the job runs.")

    def _record(self) -> None:
        self._mention_missing_metrics()  # NVML may have taken a while to say so
        for warnings in (self._host.warnings, self._gpus.warnings if self._gpus else {}):
            while warnings:
                self._warn(*warnings.popitem())
        comparing = self.leads and self._is_due("stragglers", STRAGGLER_SECONDS + self._peer_count / 2)
        if comparing and (straggler := self._stragglers.add(self._everyone()[1])):
            self._warn(f"straggler {straggler[0]}", straggler[1])
        if self._is_due("post", POST_SECONDS):
            self._post()
        self._telemetry.add(self.ranks)

    def _judge(self) -> Verdict | None:
        if over := self._host.over_own_limit():
            return over
        limit, waiting = self._options.stall_after, stalls.waiters(self.ranks)
        waited = max((rank.waited or rank.quiet for rank in waiting), default=0)
        held_up = self.ranks and (waited >= FOLLOW_SECONDS or all(rank.frozen for rank in self.ranks))
        if held_up and (declared := self._peers.verdict()) and declared.cause != CauseId.HEALTHY:
            return declared
        if self._steady and (hung := self._idle()):
            return hung
        early = min(max(limit / 2, SUSPICIOUS_SECONDS[0]), SUSPICIOUS_SECONDS[1])
        quiet = min((rank.quiet for rank in self.ranks if not rank.gone), default=0)
        if self._suspicious and quiet < early:
            self._suspicious = False
            self._run.record(MovingEvent())
        if quiet < min(limit, early) or not self._is_due("stall", self._peer_count / 4):
            return None
        if stalled := self._stall(limit, final=True):
            return stalled
        if self.leads and not self._suspicious and (suspected := self._stall(early, final=False)):
            self._suspicious = True
            warn_signed(f"nothing has moved for {format_duration(quiet)}. {suspected.summary}")
            self._run.record(WarningEvent(message=suspected.summary, verdict=suspected))
        return None

    def _stall(self, seconds: float, *, final: bool) -> Verdict | None:
        nodes, ranks = self._everyone()
        heard = [rank for node in nodes if not node.silent for rank in node.ranks]
        if not stalls.is_stalled(heard, seconds):
            return None
        if final:
            self._boards.wake(self.ranks)
        if any(node.findings for node in nodes) or any(rank.error for rank in ranks):
            return explain_death(nodes)  # a launcher has left the survivors waiting
        if any(rank.gone and rank.status is None for rank in self.ranks) and (oom := self._host.killed_by_kernel()):
            return oom
        return explain_silence(nodes) or stalls.explain_stall(ranks)

    def _idle(self) -> Verdict | None:
        seconds, alive = self._options.stall_after, [rank for rank in self.ranks if not rank.gone]
        quiet = alive and all(rank.quiet >= seconds and rank.joined and not rank.waited for rank in alive)
        if not quiet or time.monotonic() - self._busy[0] < seconds or len(self._everyone()[1]) > len(self.ranks):
            return None
        if any(rank.quiet < stalls.least_patience(rank) for rank in alive):
            return None
        self._boards.wake(alive)
        line = stacks.line_of(alive[0].stack)
        summary = f"Rank {alive[0].rank} has done nothing for {format_duration(seconds)}, at {line}."
        evidence = stalls.whereabouts(alive, [])
        return verdict(CauseId.RANK_STALLED, rank=alive[0].rank, host=alive[0].host, summary=summary, evidence=evidence)

    def _everyone(self) -> tuple[list[NodeState], list[RankState]]:
        nodes = [self._node, *self._peers.others(self._node)]
        self._peer_count = len(nodes) - 1
        return nodes, sorted((rank for node in nodes for rank in node.ranks), key=lambda rank: rank.rank)

    def _post(self) -> None:
        self._peers.post(self._node)

    def _is_due(self, chore: str, every: float) -> bool:
        if (now := time.monotonic()) < self._due.get(chore, 0):
            return False
        self._due[chore] = now + every
        return True

    def _warn(self, subject: str, text: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            warn_signed(f"{text}{f' (on {self._node.host})' * (self._node.host not in text)}")
            with ignore(OSError):
                self._run.record(WarningEvent(message=text, host=self._node.host))

    def _guarded(self, chore: Callable[[], Verdict | None]) -> Verdict | None:
        """A full disk, or a bug of ours, must not cost the job."""
        try:
            return chore()
        except Exception as error:
            reason = error.strerror if isinstance(error, OSError) else f"{type(error).__name__}: {first_line(error)}"
            if (subject := f"trouble {type(error)}") not in self._said:
                self._said.add(subject)
                warn_signed(f"the job goes on, but some of the watching failed ({reason}).")
            return None
