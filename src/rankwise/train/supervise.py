"""From a request to train to its outcome, through as many attempts as it takes."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace

from rankwise.core.console import log
from rankwise.core.processes import DRIVEN
from rankwise.doctor.causes import verdict
from rankwise.errors import JobFailed, UserError, ignore
from rankwise.jobs.recovery import Overrides
from rankwise.jobs.supervisor import StopSignals, catch_stop_signals, failure, supervise
from rankwise.store.events import EndEvent, EndState
from rankwise.store.run import RunFolder
from rankwise.train.job import Outcome, TrainPlan
from rankwise.train.launch import launch
from rankwise.train.local_scoring import score_during, score_rest
from rankwise.train.prepare import TrainRequest, prepare, prepare_again
from rankwise.train.rendezvous import Rendezvous, RendezvousFile, SrunTasks, meet_here
from rankwise.verdict import CauseId, Verdict
from rankwise.watch.options import WatchOptions


def train_locally(request: TrainRequest, options: WatchOptions) -> Outcome:
    """Train on this machine. A failed attempt is followed by another if that may help."""
    with prepare(request) as first, catch_stop_signals(_announce_stop) as signals:

        def attempt(overrides: Overrides | None) -> Outcome | Verdict:
            plan = first if overrides is None else prepare_again(request, overrides)
            if isinstance(plan, Outcome):  # the run has finished already
                return plan
            with meet_here(plan.layout) as rendezvous:
                return _attempt(plan, rendezvous, options, signals)

        outcome: Outcome = supervise(RunFolder(request.out), attempt, signals)
    if outcome.state == "finished":  # the run is no longer locked, and a signal can no longer harm it
        score_rest(RunFolder(request.out))
    return outcome


def train_under_srun(request: TrainRequest, tasks: SrunTasks, options: WatchOptions) -> Outcome:
    """Make one attempt, as one of srun's tasks. Only the first task says how it ended."""
    if tasks.index > 0:
        return _follow_first_task(request, tasks, options)
    outcome = _lead_tasks(request, tasks, options)
    if outcome.state == "finished" and DRIVEN not in os.environ:
        score_rest(RunFolder(request.out))
    return outcome


def _lead_tasks(request: TrainRequest, tasks: SrunTasks, options: WatchOptions) -> Outcome:
    run = RunFolder(request.out.absolute())
    request = replace(request, tasks=tasks.count, node_tasks=tasks.on_node)
    with catch_stop_signals(_announce_stop) as signals, ExitStack() as stack:
        rendezvous_file = RendezvousFile(run, tasks)
        plan: TrainPlan | Outcome | None = None
        try:
            plan = stack.enter_context(prepare(request, rendezvous_file.check_together))
        except (UserError, JobFailed) as error:
            rendezvous_file.declare(verdict_of(error))
            raise
        finally:
            if not isinstance(plan, TrainPlan):
                rendezvous_file.call_off(plan)
        if isinstance(plan, Outcome):
            return plan
        result = _attempt(plan, stack.enter_context(rendezvous_file.invite(plan.layout)), options, signals)
        if isinstance(result, Verdict):
            raise failure(run, result)
        return result


def _follow_first_task(request: TrainRequest, tasks: SrunTasks, options: WatchOptions) -> Outcome:
    run = RunFolder(request.out.absolute())
    with catch_stop_signals() as signals:
        answer = RendezvousFile(run, tasks).wait()
        result = launch(run, None, answer, options, lambda: bool(signals)) if isinstance(answer, Rendezvous) else answer
    if isinstance(result, Outcome):
        return result
    raise SystemExit(1)


def record_end(plan: TrainPlan, work: Callable[[], Outcome | Verdict], signals: StopSignals) -> Outcome | Verdict:
    """Do the work of an attempt, and record in the run folder how it ended."""
    result: Outcome | Verdict | None = None
    try:
        result = work()
    except KeyboardInterrupt:
        result = Outcome("stopped", max(plan.run.checkpoints.steps(), default=0))
        raise
    except Exception as error:
        result = verdict_of(error)
        raise
    finally:
        if isinstance(result, Outcome):
            end = EndEvent(state=EndState(result.state), step=result.step)
        else:
            end = EndEvent(state=EndState.FAILED, verdict=result)
        if end.state is not EndState.FINISHED:
            end = replace(end, signal=signals.first_name)
        with ignore(OSError):  # the checkpoint is what counts
            plan.run.record(replace(end, requested=plan.run.stop_file.exists() or None))
    return result


def verdict_of(error: Exception) -> Verdict:
    """Return the verdict for an exception in rankwise's own code."""
    if isinstance(error, UserError):
        return Verdict(CauseId.USER_EXCEPTION, str(error), "Fix the error, then run the same command to resume.")
    if isinstance(error, JobFailed) and error.verdict:
        return error.verdict
    return verdict(CauseId.UNKNOWN, summary=f"{type(error).__name__}: {error!s:.500}")


def _attempt(plan: TrainPlan, rendezvous: Rendezvous, options: WatchOptions, signals: StopSignals) -> Outcome | Verdict:
    scoring = nullcontext() if DRIVEN in os.environ else score_during(plan)  # a driver queues a job for it instead
    with scoring:
        return record_end(plan, lambda: launch(plan.run, plan, rendezvous, options, lambda: bool(signals)), signals)


def _announce_stop(number: int) -> None:
    message = f"{signal.Signals(number).name}: saving, then stopping."
    if number == signal.SIGINT:
        message += " Ctrl-C again stops at once, without saving."
    if sys.stderr.isatty():  # rank 0's progress line is there
        message = f"\n{message}"
    log.info(message)
