"""From a request to its outcome, through as many attempts as it takes, each noted in the run folder."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace

from rankwise import recovery
from rankwise.console import log
from rankwise.doctor.causes import verdict
from rankwise.errors import JobFailed, UserError
from rankwise.rundir import RunDir
from rankwise.signals import handling
from rankwise.train import scoring
from rankwise.train.hardware import DRIVEN
from rankwise.train.job import STOP_SIGNALS, Job, Outcome
from rankwise.train.launch import launch
from rankwise.train.meeting import Meeting, Notice, Tasks, meet_here
from rankwise.train.prepare import Request, prepare, prepare_again
from rankwise.verdict import Verdict
from rankwise.watch.options import Options


def supervise(request: Request, options: Options) -> Outcome:
    """On one machine, where a failed attempt is followed by another if that may help."""
    outcome = _until_done(request, options)
    if outcome.state == "finished":  # the run is no longer locked, and a signal can no longer harm it
        scoring.score_rest(RunDir(request.out))
    return outcome


def _until_done(request: Request, options: Options) -> Outcome:
    with prepare(request) as job, _stop_signals() as signals:
        earlier = len(job.run.events()) - 1 if isinstance(job, Job) else 0
        while isinstance(job, Job):
            with meet_here(job.layout) as meeting:
                result = _attempt(job, meeting, options, signals)
            if isinstance(result, Outcome):
                return result
            decision = recovery.for_training(result, job.run.events()[earlier:], can_move=False)
            if signals or job.run.stop_file.exists():
                decision = recovery.Decision("stop")
            if decision.action == "stop":
                raise failure(job.run, result, decision.reason)
            log.warning(f"rankwise: {result.cause}: {result.summary} {decision.reason}")
            job.run.note_recovery(result, decision.action, decision.reason)
            job = prepare_again(request, decision.overrides)
        return job


def supervise_task(request: Request, tasks: Tasks, options: Options) -> Outcome:
    """As one of srun's tasks, for one attempt. Only the first says how it ended; the others just exit."""
    outcome = _one_attempt(request, tasks, options)
    if outcome.state == "finished" and tasks.index == 0 and DRIVEN not in os.environ:
        scoring.score_rest(RunDir(request.out))
    return outcome


def _one_attempt(request: Request, tasks: Tasks, options: Options) -> Outcome:
    run = RunDir(request.out.absolute())
    with _stop_signals(quietly=tasks.index > 0) as signals, ExitStack() as stack:
        notice = Notice(run, tasks)
        if tasks.index > 0:
            told = notice.wait()
            result = launch(run, None, told, options, lambda: bool(signals)) if isinstance(told, Meeting) else told
            if isinstance(result, Outcome):
                return result
            raise SystemExit(1)
        job: Job | Outcome | None = None
        try:
            request = replace(request, tasks=tasks.count, node_tasks=tasks.on_node)
            job = stack.enter_context(prepare(request, notice.check_together))
        except (UserError, JobFailed) as error:
            notice.declare(verdict_of(error))
            raise
        finally:
            if not isinstance(job, Job):
                notice.call_off(job)
        if isinstance(job, Outcome):
            return job
        result = _attempt(job, stack.enter_context(notice.invite(job.layout)), options, signals)
        if isinstance(result, Verdict):
            raise failure(run, result)
        return result


def noted(job: Job, work: Callable[[], Outcome | Verdict], signals: list[int]) -> Outcome | Verdict:
    """Do the work, and note in the run folder how the attempt ended."""
    result: Outcome | Verdict | None = None
    try:
        result = work()
    except KeyboardInterrupt:
        result = Outcome("stopped", max(job.run.checkpoints.steps(), default=0))
        raise
    except Exception as error:
        result = verdict_of(error)
        raise
    finally:
        facts = asdict(result) if isinstance(result, Outcome) else {"state": "failed", "verdict": result}
        if signals and facts["state"] != "finished":
            facts["signal"] = signal.Signals(signals[0]).name
        with suppress(OSError):  # the checkpoint is what counts
            job.run.note_attempt("end", **facts, **({"requested": True} if job.run.stop_file.exists() else {}))
    return result


def verdict_of(error: Exception) -> Verdict:
    if isinstance(error, UserError):
        return Verdict("user-exception", str(error), "Once that is mended, the same command resumes.")
    known = error.verdict if isinstance(error, JobFailed) else None
    return known or verdict("unknown", summary=f"{type(error).__name__}: {error!s:.500}")


def failure(run: RunDir, found: Verdict, reason: str = "") -> JobFailed:
    return JobFailed(recovery.last_words(found, reason, run.checkpoints.steps()), found)


def _attempt(job: Job, meeting: Meeting, options: Options, signals: list[int]) -> Outcome | Verdict:
    with nullcontext() if DRIVEN in os.environ else scoring.beside(job):  # a driver queues jobs for it instead
        return noted(job, lambda: launch(job.run, job, meeting, options, lambda: bool(signals)), signals)


@contextmanager
def _stop_signals(*, quietly: bool = False) -> Iterator[list[int]]:
    received: list[int] = []

    def receive(number: int) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        if not received and not quietly:
            again = " Ctrl-C again stops at once, without saving." if number == signal.SIGINT else ""
            new_line = "\n" if sys.stderr.isatty() else ""  # rank 0's live line is there
            log.info(f"{new_line}{signal.Signals(number).name}: saving, then stopping.{again}")
        received.append(number)

    with handling(STOP_SIGNALS, receive):
        yield received
