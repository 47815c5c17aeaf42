"""One attempt's ranks on this machine: a process each, under a watcher, and one verdict if any of them fails.

Each rank has a line to the launcher, which brings it its orders, takes back its result, and by closing tells it that
the launcher has died.
"""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe, wait

from rankwise.core import processes
from rankwise.core.processes import STOP_SIGNALS, cpu_threads, host_name
from rankwise.doctor.causes import verdict
from rankwise.doctor.logs.diagnose import LogFile, diagnose_text
from rankwise.errors import ignore
from rankwise.store.run import RunFolder
from rankwise.train.job import Outcome, RankArgs, RankFailure, TrainPlan
from rankwise.train.rendezvous import Rendezvous
from rankwise.verdict import CauseId, Verdict
from rankwise.watch.options import WatchOptions
from rankwise.watch.postmortem import read_logs
from rankwise.watch.probe.hooks import PROFILE
from rankwise.watch.tee import LogCopy, Tee
from rankwise.watch.watcher import LOOK_SECONDS, Watcher

GRACE_SECONDS = 3  # after one rank has failed, for the others to say what they saw
LAST_RANK_SECONDS = 600  # after one has finished, and so all is saved, for rank 0 to flush its mirrors


@dataclass(frozen=True)
class _RankProcess:
    number: int
    process: subprocess.Popen[bytes]
    line: Connection
    log: LogFile


def launch(
    run: RunFolder, job: TrainPlan | None, meeting: Rendezvous, options: WatchOptions, signalled: Callable[[], bool]
) -> Outcome | Verdict:
    """`job` is None on all but the first of srun's tasks, whose ranks get it from rank 0."""
    gpus = meeting.device == "cuda" or options.gpu_metrics_nodes is not None
    with Watcher(run, options, steady=True, gpus=gpus) as watcher:
        with ExitStack() as stack:
            ranks = [_start(run, meeting, number, watcher, stack) for number in meeting.ranks_here()]
            for rank in ranks:
                with ignore(OSError):  # it has died already, as `_collect` will find
                    rank.line.send(
                        RankArgs(job, meeting.address, meeting.device, meeting.listener, options.stall_after)
                    )
            results, decided = _collect(ranks, watcher, signalled)
            if options.profile == "nsys":  # which gets all its data only from a process that exits in order
                for rank in ranks:
                    with ignore(OSError):
                        rank.line.send("leave")
                watcher.wait_for_profiles()
        found = _first_failure(ranks, results)
        failure = watcher.conclude(failed=bool(found or decided), decided=decided, found=found)
    return failure or next(result for result in results.values() if isinstance(result, Outcome))


def _start(run: RunFolder, meeting: Rendezvous, number: int, watcher: Watcher, stack: ExitStack) -> _RankProcess:
    path = run.logs / f"rank-{number}.log"
    ours, theirs = Pipe()
    with theirs, path.open("ab") as output:
        log = LogFile(path, output.tell(), number, host_name())
        relay = Tee(2, LogCopy(path)) if number == 0 or PROFILE in watcher.environment else None
        listener = [meeting.listener] if number == 0 and meeting.listener is not None else []
        threads = {"OMP_NUM_THREADS": str(cpu_threads(meeting.task_ranks))}
        # A child inherits the blocked signals, and so cannot die of one before it has set its own handlers.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            process = processes.start(
                processes.python("rankwise.train.rank", theirs.fileno()),
                threads | meeting.interfaces() | watcher.environment | meeting.place(number),
                stdout=output,
                stderr=relay.inlet if relay else output,
                pass_fds=[theirs.fileno(), *listener],
            )
        finally:
            if relay:
                relay.start()
                stack.callback(relay.finish)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    rank = _RankProcess(number, process, ours, log)
    watcher.family.adopt(process.pid)
    stack.callback(_end, rank)
    return rank


def _end(rank: _RankProcess) -> None:
    with ignore(ProcessLookupError, PermissionError):
        os.killpg(rank.process.pid, signal.SIGKILL)
    with ignore(subprocess.TimeoutExpired):  # not even SIGKILL ends one that is stuck in a driver
        rank.process.wait(10)
    rank.line.close()


def _collect(
    ranks: list[_RankProcess], watcher: Watcher, signalled: Callable[[], bool]
) -> tuple[dict[int, Outcome | RankFailure | None], Verdict | None]:
    """What each rank said, or None if it died; and the watcher's verdict if that ended the attempt."""
    results: dict[int, Outcome | RankFailure | None] = {}
    deadline, told = float("inf"), False
    while (waiting := [rank for rank in ranks if rank.number not in results]) and time.monotonic() < deadline:
        if signalled() and not told:
            told = True
            for rank in waiting:
                rank.process.terminate()
        ready = wait([rank.line for rank in waiting], LOOK_SECONDS)
        # A compiler process of a dead rank may still hold its end of the line.
        for rank in [rank for rank in waiting if rank.line in ready or rank.process.poll() is not None]:
            results[rank.number] = None
            with ignore(EOFError, OSError):
                results[rank.number] = rank.line.recv() if rank.line.poll() else None
            patience = LAST_RANK_SECONDS if isinstance(results[rank.number], Outcome) else GRACE_SECONDS
            deadline = min(deadline, time.monotonic() + patience)
        if not ready and not results and (decided := watcher.look()):
            return results, decided
    return results, None


def _first_failure(ranks: list[_RankProcess], results: dict[int, Outcome | RankFailure | None]) -> Verdict | None:
    """An exception is often only the echo of another rank's death, so it comes last."""
    failures = [(result, rank) for rank in ranks if isinstance(result := results.get(rank.number), RankFailure)]
    failures.sort(key=lambda pair: pair[0].time)
    for failure, _ in failures:
        if failure.verdict:
            return replace(failure.verdict, host=None if failure.verdict.rank is None else host_name())
    for rank in ranks:
        if results.get(rank.number, ...) is None:
            return _explain_death(rank)
    raised = [(diagnose_text(failure.traceback, rank.number), rank) for failure, rank in failures]
    for found, rank in raised:
        if found.cause != CauseId.UNKNOWN:
            evidence = [*found.evidence, f"the whole traceback is in {rank.log.path}"]
            return replace(found, rank=rank.number, host=host_name(), evidence=evidence)
    return replace(raised[0][0], rank=None) if raised else None


def _explain_death(rank: _RankProcess) -> Verdict:
    found, status = read_logs([rank.log]) or verdict(CauseId.UNKNOWN), rank.process.returncode or 0
    if found.cause not in (
        CauseId.HEALTHY,
        CauseId.UNKNOWN,
        CauseId.LOSS_DIVERGED,
    ):  # such as what NCCL's watchdog aborted for
        return found
    killed = status == -signal.SIGKILL
    summary = f"Rank {rank.number} {processes.describe_exit(status)}."
    evidence = [] if killed else [*found.evidence, f"its output is in {rank.log.path}"]
    # A rank that aborts on a timeout is a victim, and the watcher knows whom it waited for.
    culprit = None if status == -signal.SIGABRT else rank.number
    suspects = [CauseId.HOST_OOM] if killed else found.suspects
    return verdict(
        CauseId.UNKNOWN, rank=culprit, host=host_name(), summary=summary, evidence=evidence, suspects=suspects
    )
