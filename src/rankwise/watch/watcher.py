"""Watching one attempt of a job on one node. A watcher is used like this:

with Watcher(run, options) as watcher:
    start the processes with `watcher.environment`, and add them to `watcher.process_tree`
    call `watcher.poll()` until they have ended or it returns a verdict
    call `watcher.conclude(...)`
"""

import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from rankwise.core.console import log, warn_signed
from rankwise.core.guard import is_lost
from rankwise.core.processes import host_name
from rankwise.doctor.causes import CAUSES, verdict
from rankwise.errors import first_line, ignore
from rankwise.slurm import env
from rankwise.store.events import WarningEvent
from rankwise.store.single_job import SingleJobFolder
from rankwise.verdict import CauseId, Verdict
from rankwise.watch import injection
from rankwise.watch.gpu import GpuMonitor
from rankwise.watch.hangs import CpuActivity, HangDetector
from rankwise.watch.host import HostMonitor
from rankwise.watch.options import WatchOptions
from rankwise.watch.pace import Pace
from rankwise.watch.peers import NodeState, Peers, list_ranks
from rankwise.watch.postmortem import explain_death
from rankwise.watch.probe.reporter import PAUSE_SECONDS
from rankwise.watch.probe_reader import ProbeReader
from rankwise.watch.process_tree import ProcessTree
from rankwise.watch.ranks import RankState, select_alive
from rankwise.watch.stragglers import StragglerDetector
from rankwise.watch.telemetry import Telemetry

POLL_SECONDS = 0.5
POST_SECONDS = 2
TERM_SECONDS = 5  # from SIGTERM to SIGKILL
PROFILER_SECONDS = 120  # for nsys to write its reports
PEER_SECONDS = 40  # for the reports of the other nodes; torchrun gives its workers 30 seconds to end
# These two read the files of all other watchers, so they are done less often in a large job.
STRAGGLER_SECONDS = 4
STRAGGLER_SECONDS_PER_PEER = 1 / 2
AGREEMENT_SECONDS = 1
AGREEMENT_SECONDS_PER_PEER = 1 / 16


class Watcher:
    """Measures the ranks on this node, warns about problems, and finds the cause of a failure.

    `steady` says that the program never pauses on purpose. Then idle ranks have hung, even if no rank waits for them.
    """

    def __init__(self, run: SingleJobFolder, options: WatchOptions, *, steady: bool = False, gpus: bool = True) -> None:
        self.is_reporter = False  # `conclude` sets this in the one watcher that records and prints the job's verdict
        self._run = run
        self._options = options
        self._is_steady = steady
        self._collects_gpu_metrics = gpus and options.node_collects_gpu_metrics()
        self._node = NodeState(host_name(), os.getpid())
        self._gpus: GpuMonitor | None = None
        self._stragglers = StragglerDetector()
        self._activity = CpuActivity()
        self._reported_subjects: set[str] = set()
        self._measured_at = time.monotonic()
        self._next_post_at = 0.0
        self._next_straggler_check_at = 0.0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._run.ranks.mkdir(parents=True, exist_ok=True)
            self._run.logs.mkdir(parents=True, exist_ok=True)
            probe_folder = stack.enter_context(injection.probe_folder())
            self.environment = injection.build_environment(probe_folder, self._options, self._run.profiles)
            self.process_tree = ProcessTree(str(probe_folder))
            stack.callback(self.process_tree.end, 0)

            self._probes = ProbeReader(probe_folder, self._node.host)
            self._peers = Peers(self._run.live, self._node)
            pace = Pace(has_backward=self._is_steady)
            self._host = HostMonitor(
                self._node.host, self.process_tree, self._options.memory_limit, pace, self._peers.read_neighbours
            )
            if self._collects_gpu_metrics:
                self._gpus = GpuMonitor()
                stack.callback(self._gpus.close)
                self._report_missing_gpu_metrics()
            self._telemetry = Telemetry(self._run.ranks, self._host, self._gpus)
            self._hangs = HangDetector(self._run, self._options.stall_after, self._peers, self._probes, self._host)
            self._run_guarded(self._peers.post)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
        if not self._node.ended:
            self._node.ended = True
            self._run_guarded(self._peers.post)

    @property
    def ranks(self) -> list[RankState]:
        """The ranks on this node, as they were last seen."""
        return self._node.ranks

    @property
    def is_leader(self) -> bool:
        """Whether this is the first of the job's watchers, which does the work that a job needs only once."""
        return self._peers.is_leader

    def poll(self) -> Verdict | None:
        """Measure and check the job once. Return a verdict if the job must be ended."""
        self._run_guarded(self._measure)
        if is_lost(self._run.path):  # the other watchers' files there may be those of another job
            return None
        self._run_guarded(self._record)
        return self._run_guarded(self._check)

    def warn_of_lost_folder(self) -> None:
        """Say once that nothing more is recorded. A write that failed during the deletion has said so already."""
        if self._is_new_subject(f"error {FileNotFoundError}"):
            warn_signed(f"the job continues unwatched, because {self._run.path} was moved, deleted or replaced.")

    def check_before_ending(self) -> Verdict | None:
        """Return a verdict if a job that is being ended from outside had already stalled."""
        return self._run_guarded(self._hangs.check_before_ending)

    def end_job(self, *, at_once: bool = False) -> None:
        """End all the job's processes on this node. With `at_once`, they get no time to clean up."""
        if at_once:
            self.process_tree.end(0)
            return
        if self._options.profile == "nsys":
            self.wait_for_profiles(signal.SIGTERM)
        self.process_tree.end(TERM_SECONDS)

    def wait_for_profiles(self, first_signal: int = 0) -> None:
        """End only the ranks, and wait for nsys. It writes a report when its rank has ended.

        The ranks get `first_signal`, unless that is 0, and SIGKILL if they do not end soon.
        """
        pids = [rank.pid for rank in select_alive(self._probes.read())]
        for number in (first_signal, signal.SIGKILL):
            self.process_tree.send(pids, number)
            self.process_tree.wait(TERM_SECONDS, pids)
        self.process_tree.refresh()
        self.process_tree.wait(PROFILER_SECONDS, self.process_tree.find_by_name("nsys"))
        self.process_tree.wait(1)  # for the proxies of probe/nsys.py, which give the reports their names

    def has_rank_raised(self) -> bool:
        """Tell whether a rank ended with an exception. A script around the rank may have hidden its exit status."""
        self._run_guarded(self._read_ranks)
        failed = [rank for rank in self.ranks if rank.error and rank.gone]
        return any(rank.joined or rank.loaders for rank in failed)

    def conclude(
        self, *, failed: bool, decided: Verdict | None = None, found: Verdict | None = None, killed: bool = False
    ) -> Verdict | None:
        """Return the job's verdict once its processes have ended, or None if nothing failed on this node.

        `decided` is the verdict for which the watcher ended the job. `found` is what the job's output shows.
        `killed` says that SIGKILL ended the job's command, which leaves nothing in the output.
        """
        self._node.ended = True
        self._node.failed = failed
        if not decided:
            self._run_guarded(self._read_ranks)
        self._run_guarded(lambda: self._telemetry.add(self.ranks, last=True))
        if not failed:
            self._conclude_success()
            return None

        self._node.findings = self._collect_findings(found, killed)
        self._run_guarded(self._peers.post)
        self._run_guarded(lambda: self._telemetry.add_stacks(self.ranks))
        ours = decided or self._run_guarded(self._agree_on_verdict) or found or verdict(CauseId.UNKNOWN)
        self.is_reporter = self._peers.declare(ours)
        if self.is_reporter:
            return ours
        return self._peers.read_verdict() or ours

    def _conclude_success(self) -> None:
        """Post that this node has finished. The last watcher to finish declares the job healthy."""
        self._run_guarded(self._peers.post)
        have_others_finished = all(node.ended and not node.failed for node in self._peers.read_others())
        if self._peers.have_all_started() and have_others_finished:
            self.is_reporter = self._peers.declare(verdict(CauseId.HEALTHY))

    def _collect_findings(self, found: Verdict | None, killed: bool) -> list[Verdict]:
        """Return what this node's kernel, log and GPUs say about a failure, the most certain finding first."""
        out_of_memory = None
        if found is None or found.cause == CauseId.HOST_OOM or CAUSES[found.cause].secondary:
            out_of_memory = self._host.check_kernel_kill()
        if found and not out_of_memory and _points_to_memory(found):
            out_of_memory = self._host.check_kill_at_limit()
            if not out_of_memory:
                found = self._host.add_memory_evidence(found)
        if killed and not out_of_memory and (found is None or found.cause in (CauseId.UNKNOWN, CauseId.HEALTHY)):
            out_of_memory = self._host.check_kill_at_limit()

        findings = [finding for finding in (out_of_memory, found) if finding]
        if self._gpus:
            for rank, text in self._gpus.faults.items():
                summary = f"NVML says that {text}."
                host = self._node.host
                findings.append(verdict(CauseId.GPU_HARDWARE, rank=rank, host=host, summary=summary, evidence=[text]))
        return findings

    def _agree_on_verdict(self) -> Verdict:
        """Wait up to PEER_SECONDS for the reports of the other nodes, then choose the verdict.

        A node that has only lost its connections must not declare a verdict before the node that knows the cause.
        """
        deadline = time.monotonic() + PEER_SECONDS
        while True:
            declared = self._peers.read_verdict()
            if declared:
                return declared
            self._run_guarded(self._peers.post)
            others = self._peers.read_others()
            ours = explain_death([self._node, *others])
            have_all_reported = all(node.ended or node.silent for node in others)
            if have_all_reported or not CAUSES[ours.cause].secondary or time.monotonic() > deadline:
                return ours
            time.sleep(AGREEMENT_SECONDS + AGREEMENT_SECONDS_PER_PEER * len(others))

    def _read_ranks(self) -> None:
        self._node.ranks = self._probes.read()

    def _measure(self) -> None:
        now = time.monotonic()
        gap = now - self._measured_at
        self._measured_at = now
        if gap > PAUSE_SECONDS:  # we were suspended, and so were the ranks
            self._probes.discount_pause(gap)
            self._activity.discount_pause(gap)

        self._read_ranks()
        for rank in select_alive(self.ranks):
            self.process_tree.adopt(rank.pid)
        self._host.sample(self.ranks)
        self._activity.update(self.ranks)

    def _record(self) -> None:
        """Give the warnings that are due, post our state for the other watchers, and write the telemetry."""
        self._warn_about_all(self._host.warnings)
        if self._gpus:
            self._report_missing_gpu_metrics()  # NVML may have taken a while to answer
            self._warn_about_all(self._gpus.warnings)

        now = time.monotonic()
        if self.is_leader and now >= self._next_straggler_check_at:
            self._next_straggler_check_at = now + STRAGGLER_SECONDS + STRAGGLER_SECONDS_PER_PEER * self._peers.count
            straggler = self._stragglers.add(list_ranks(self._peers.read_all()))
            if straggler:
                self._warn_once(f"straggler {straggler.rank}", straggler.message)
        if now >= self._next_post_at:
            self._next_post_at = now + POST_SECONDS
            self._peers.post()
        self._telemetry.add(self.ranks)

    def _check(self) -> Verdict | None:
        failure = self._host.check_user_limit() or self._hangs.check_other_watchers()
        if not failure and self._is_steady:
            failure = self._hangs.check_idle(self._activity.idle_seconds)
        return failure or self._hangs.check_stall()

    def _report_missing_gpu_metrics(self) -> None:
        is_first_task_on_node = env.number("LOCALID") == 0
        if self._gpus and self._gpus.problem and is_first_task_on_node and self._is_new_subject("no GPU metrics"):
            log.info(
                f"rankwise: no GPU metrics on {self._node.host} ({self._gpus.problem}). The job runs without them."
            )

    def _warn_about_all(self, warnings: dict[str, str]) -> None:
        """Give these warnings, and remove them from the dict."""
        while warnings:
            subject, text = warnings.popitem()
            self._warn_once(subject, text)

    def _warn_once(self, subject: str, text: str) -> None:
        if not self._is_new_subject(subject):
            return
        host = self._node.host
        warn_signed(text if host in text else f"{text} (on {host})")
        with ignore(OSError):
            self._run.record(WarningEvent(message=text, host=host))

    def _is_new_subject(self, subject: str) -> bool:
        """Return True the first time that a subject comes up."""
        is_new = subject not in self._reported_subjects
        self._reported_subjects.add(subject)
        return is_new

    def _run_guarded(self, action: Callable[[], Verdict | None]) -> Verdict | None:
        """Run a part of the watching. If it fails, only warn: a full disk or a bug in rankwise must not end the job."""
        try:
            return action()
        except Exception as error:
            log.debug("A part of the watching failed.", exc_info=True)
            if is_lost(self._run.path):  # the job's supervisor reports that
                return None
            if isinstance(error, OSError):
                reason = error.strerror
            else:
                reason = f"{type(error).__name__}: {first_line(error)}"
            if self._is_new_subject(f"error {type(error)}"):
                warn_signed(f"the job continues, but some of the watching failed ({reason}).")
            return None


def _points_to_memory(found: Verdict) -> bool:
    """Tell whether host memory is the cause in a verdict, or its first suspect."""
    return found.cause == CauseId.HOST_OOM or found.suspects[:1] == [CauseId.HOST_OOM]
