"""Running one attempt's ranks on this machine: a process for each, under a watcher, and one verdict if any fails.

Each rank has a connection to the launcher. It carries the rank's arguments and its result, and by closing it tells the
rank that the launcher has died.
"""

import math
import multiprocessing.connection
import os
import signal
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe

from rankwise.core import guard, processes
from rankwise.core.processes import STOP_SIGNALS, cpu_threads, host_name
from rankwise.doctor.causes import verdict
from rankwise.doctor.logs.diagnose import LogFile, diagnose_text
from rankwise.errors import ignore
from rankwise.jobs.supervisor import StopSignals
from rankwise.store.run import RunFolder
from rankwise.train.job import Outcome, RankArgs, RankFailure, TrainPlan
from rankwise.train.rendezvous import Rendezvous
from rankwise.verdict import CauseId, Verdict
from rankwise.watch.options import WatchOptions
from rankwise.watch.postmortem import read_logs
from rankwise.watch.probe.hooks import PROFILE
from rankwise.watch.tee import LogCopy, Tee
from rankwise.watch.watcher import POLL_SECONDS, Watcher

GRACE_SECONDS = 3  # after one rank has failed, for the others to report what they saw
LAST_RANK_SECONDS = 600  # after one rank has finished, and so all is saved, for rank 0 to close its trackers
KILL_SECONDS = 10
STDERR = 2
# A dead rank's log may suggest one of these, but none of them explains why a process died.
NOT_FATAL = (CauseId.HEALTHY, CauseId.UNKNOWN, CauseId.LOSS_DIVERGED)


@dataclass
class _RankProcess:
    number: int
    process: subprocess.Popen[bytes]
    connection: Connection
    log: LogFile
    is_done: bool = False  # it has sent its result, or has died
    result: Outcome | RankFailure | None = None

    def send(self, message: object) -> None:
        with ignore(OSError):  # the rank has died, which `_wait_for_results` finds out
            self.connection.send(message)

    def receive_result(self) -> None:
        """Take the result of a rank that has sent one or has died."""
        self.is_done = True
        with ignore(EOFError, OSError):
            if self.connection.poll():
                self.result = self.connection.recv()

    def kill(self) -> None:
        """Kill the rank, and any compiler processes that it has started."""
        with ignore(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with ignore(subprocess.TimeoutExpired):  # not even SIGKILL ends a process that is stuck in a driver
            self.process.wait(KILL_SECONDS)
        self.connection.close()


def launch(
    run: RunFolder, plan: TrainPlan | None, rendezvous: Rendezvous, options: WatchOptions, signals: StopSignals
) -> Outcome | Verdict:
    """Start this launcher's ranks, and wait for them. Return a verdict if the attempt failed.

    Of srun's tasks only the first has a `plan`. The ranks of the others get it from rank 0.
    """
    watches_gpus = rendezvous.device == "cuda" or options.gpu_metrics_nodes is not None
    arguments = RankArgs(plan, rendezvous.address, rendezvous.device, rendezvous.listener, options.stall_after)
    with Watcher(run, options, steady=True, gpus=watches_gpus) as watcher:
        with ExitStack() as cleanup:
            ranks = [_start_rank(run, rendezvous, number, watcher, cleanup) for number in rendezvous.own_ranks()]
            for rank in ranks:
                rank.send(arguments)
            watcher_verdict = _wait_for_results(run, ranks, watcher, signals)
            if options.profile == "nsys":  # nsys gets all its data only from a process that exits normally
                for rank in ranks:
                    rank.send("exit")
                watcher.wait_for_profiles()
        rank_verdict = _find_first_failure(ranks)
        has_failed = rank_verdict is not None or watcher_verdict is not None
        failure = watcher.conclude(failed=has_failed, decided=watcher_verdict, found=rank_verdict)
    if failure:
        return failure
    outcomes = [rank.result for rank in ranks if isinstance(rank.result, Outcome)]
    return outcomes[0]  # they are all the same


def _start_rank(
    run: RunFolder, rendezvous: Rendezvous, number: int, watcher: Watcher, cleanup: ExitStack
) -> _RankProcess:
    """Start a rank's process, which `cleanup` will kill."""
    variables = {"OMP_NUM_THREADS": str(cpu_threads(rendezvous.ranks_per_task))}
    variables.update(rendezvous.interface_variables())
    variables.update(watcher.environment)
    variables.update(guard.child_variables())
    variables.update(rendezvous.rank_variables(number))
    our_end, rank_end = Pipe()
    descriptors = [rank_end.fileno()]
    if number == 0 and rendezvous.listener is not None:
        descriptors.append(rendezvous.listener)

    log_path = run.logs / f"rank-{number}.log"
    with rank_end, log_path.open("ab") as output:
        log = LogFile(log_path, output.tell(), number, host_name())
        tee = None
        if number == 0 or PROFILE in watcher.environment:  # the user must see this rank's messages
            tee = Tee(STDERR, LogCopy(log_path))
        # A child inherits the blocked signals, and so cannot die of one before it has set its own handlers.
        old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            command = processes.python("rankwise.train.rank", rank_end.fileno())
            stderr = tee.inlet if tee else output
            process = processes.start(command, variables, stdout=output, stderr=stderr, pass_fds=descriptors)
        finally:
            if tee:
                tee.start()
                cleanup.callback(tee.finish)
            signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)

    rank = _RankProcess(number, process, our_end, log)
    watcher.process_tree.adopt(process.pid)
    cleanup.callback(rank.kill)
    return rank


def _wait_for_results(
    run: RunFolder, ranks: list[_RankProcess], watcher: Watcher, signals: StopSignals
) -> Verdict | None:
    """Wait until the ranks are done. Return the watcher's verdict if it ends the attempt before that."""
    deadline = math.inf  # until the first rank is done
    has_forwarded_signal = False
    running = ranks
    while running and time.monotonic() < deadline:
        if signals and not has_forwarded_signal:
            has_forwarded_signal = True
            for rank in running:
                rank.process.terminate()

        readable = multiprocessing.connection.wait([rank.connection for rank in running], POLL_SECONDS)
        for rank in running:
            # A dead rank's connection may stay open, if one of its compiler processes still holds it.
            if rank.connection in readable or rank.process.poll() is not None:
                rank.receive_result()
                patience = LAST_RANK_SECONDS if isinstance(rank.result, Outcome) else GRACE_SECONDS
                deadline = min(deadline, time.monotonic() + patience)
        running = [rank for rank in ranks if not rank.is_done]

        guard.check(run.path)
        if len(running) == len(ranks):
            watcher_verdict = watcher.poll()
            if watcher_verdict:
                return watcher_verdict
    return None


def _find_first_failure(ranks: list[_RankProcess]) -> Verdict | None:
    """Explain the failure that caused all others, or return None if no rank failed.

    An unexpected exception is often only the result of another rank's death, so it is considered last.
    """
    failures = [(rank, rank.result) for rank in ranks if isinstance(rank.result, RankFailure)]
    failures.sort(key=lambda pair: pair[1].time)
    for _, failure in failures:
        if failure.verdict:
            host = None if failure.verdict.rank is None else host_name()
            return replace(failure.verdict, host=host)
    for rank in ranks:
        if rank.is_done and rank.result is None:
            return _explain_death(rank)
    if failures:
        return _explain_exceptions(failures)
    return None


def _explain_exceptions(failures: list[tuple[_RankProcess, RankFailure]]) -> Verdict:
    """Return the verdict for the first traceback that has a known cause. If none has one, blame no rank."""
    unknown = []
    for rank, failure in failures:
        found = diagnose_text(failure.traceback, rank.number)
        if found.cause != CauseId.UNKNOWN:
            evidence = [*found.evidence, f"the complete traceback is in {rank.log.path}"]
            return replace(found, rank=rank.number, host=host_name(), evidence=evidence)
        unknown.append(found)
    return replace(unknown[0], rank=None)


def _explain_death(rank: _RankProcess) -> Verdict:
    """Return the verdict for a rank that died without sending a result."""
    found = read_logs([rank.log]) or verdict(CauseId.UNKNOWN)
    if found.cause not in NOT_FATAL:  # such as the reason for which NCCL's watchdog aborted the process
        return found

    status = rank.process.returncode or 0
    summary = f"Rank {rank.number} {processes.describe_exit(status)}."
    # A rank that aborts on a timeout is not at fault, and the watcher knows which rank it waited for.
    culprit = None if status == -signal.SIGABRT else rank.number
    if status == -signal.SIGKILL:
        evidence = []
        suspects = [CauseId.HOST_OOM]
    else:
        evidence = [*found.evidence, f"its output is in {rank.log.path}"]
        suspects = found.suspects
    return verdict(
        CauseId.UNKNOWN, rank=culprit, host=host_name(), summary=summary, evidence=evidence, suspects=suspects
    )
