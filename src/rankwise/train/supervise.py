"""From a request to train to its outcome, through as many attempts as it takes."""

import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

from rankwise.core import guard
from rankwise.core.console import log
from rankwise.core.exit_status import FAILED, note_work_began
from rankwise.core.processes import has_slurm_driver
from rankwise.doctor.causes import verdict
from rankwise.doctor.foreseen import diagnose_file_error, diagnose_own_error
from rankwise.errors import JobFailed, UserError, ignore
from rankwise.jobs.recovery import Overrides
from rankwise.jobs.supervisor import StopSignals, catch_stop_signals, failure, supervise
from rankwise.store.events import EndEvent, EndState
from rankwise.store.run import RunFolder
from rankwise.train.job import Outcome, TrainPlan, TrainRequest
from rankwise.train.launch import launch
from rankwise.train.local_scoring import score_during, score_rest
from rankwise.train.prepare import prepare, prepare_again
from rankwise.train.rendezvous import Rendezvous, RendezvousFile, SrunTasks, local_rendezvous
from rankwise.verdict import CauseId, Verdict
from rankwise.watch.options import WatchOptions

Result = TypeVar("Result", bound=Outcome | Verdict)


def train_locally(request: TrainRequest, options: WatchOptions) -> Outcome:
    """Train on this machine. A failed attempt is followed by another if that may help."""
    run = RunFolder(request.out)
    with prepare(request) as first_plan, catch_stop_signals(_announce_stop) as signals:

        def attempt(overrides: Overrides | None) -> Outcome | Verdict:
            plan = first_plan if overrides is None else prepare_again(request, overrides)
            if isinstance(plan, Outcome):  # the run has finished already
                return plan
            with local_rendezvous(plan.layout) as rendezvous:
                return _run_attempt(plan, rendezvous, options, signals)

        outcome: Outcome = supervise(run, attempt, signals)
    if outcome.state == "finished":  # the run is no longer locked, and a signal can no longer harm it
        score_rest(run)
    return outcome


def train_under_srun(request: TrainRequest, tasks: SrunTasks, options: WatchOptions) -> Outcome:
    """Make one attempt, as one of srun's tasks. Only the first task says how it ended."""
    request.out.mkdir(parents=True, exist_ok=True)  # the tasks meet there
    with guard.hold(request.out):
        if tasks.index > 0:
            return _follow_first_task(request, tasks, options)
        outcome = _lead_tasks(request, tasks, options)
    if outcome.state == "finished" and not has_slurm_driver():
        score_rest(RunFolder(request.out))
    return outcome


def record_end(plan: TrainPlan, work: Callable[[], Result], signals: StopSignals) -> Result:
    """Do the work of an attempt, and record in the run folder how it ended."""
    ending: Outcome | Verdict | None = None
    try:
        result = work()
        ending = result
    except KeyboardInterrupt:
        ending = Outcome("stopped", max(plan.run.checkpoints.steps(), default=0))
        raise
    except Exception as error:
        ending = verdict_of(error)
        raise
    finally:
        with ignore(OSError):  # the checkpoint is what counts
            plan.run.record(_make_end_event(plan.run, ending, signals))
    return result


def verdict_of(error: Exception) -> Verdict:
    """Return the verdict for an exception in rankwise's own code."""
    if isinstance(error, UserError | JobFailed):
        return diagnose_own_error(error)
    if isinstance(error, OSError):
        return diagnose_file_error(error)
    return verdict(CauseId.UNKNOWN, summary=f"{type(error).__name__}: {error!s:.500}")


def _lead_tasks(request: TrainRequest, tasks: SrunTasks, options: WatchOptions) -> Outcome:
    """Prepare the attempt for all of srun's tasks, and run the first task's ranks."""
    run = RunFolder(request.out.absolute())
    request = replace(request, tasks=tasks.count, node_tasks=tasks.on_node)
    with catch_stop_signals(_announce_stop) as signals, ExitStack() as stack:
        rendezvous_file = RendezvousFile(run, tasks)
        try:
            plan = stack.enter_context(prepare(request, rendezvous_file.check_together))
        except BaseException as error:  # whatever went wrong, the other tasks must not wait for us
            if isinstance(error, UserError | JobFailed | OSError):
                rendezvous_file.store_verdict(verdict_of(error))
            rendezvous_file.post_refused()
            raise
        if isinstance(plan, Outcome):
            rendezvous_file.post_finished(plan)
            return plan

        rendezvous = stack.enter_context(rendezvous_file.open_port(plan.layout))
        result = _run_attempt(plan, rendezvous, options, signals)
        if isinstance(result, Verdict):
            raise failure(run, result)
        return result


def _follow_first_task(request: TrainRequest, tasks: SrunTasks, options: WatchOptions) -> Outcome:
    """Run the ranks of one of srun's other tasks. After a failure, exit without a message."""
    run = RunFolder(request.out.absolute())
    with catch_stop_signals() as signals:
        answer = RendezvousFile(run, tasks).wait()
        if isinstance(answer, Outcome):  # the run has finished already
            return answer
        if isinstance(answer, Rendezvous):
            result = launch(run, None, answer, options, signals)
            if isinstance(result, Outcome):
                return result
    raise SystemExit(FAILED)


def _run_attempt(
    plan: TrainPlan, rendezvous: Rendezvous, options: WatchOptions, signals: StopSignals
) -> Outcome | Verdict:
    with ExitStack() as stack:
        if not has_slurm_driver():
            stack.enter_context(score_during(plan))
        note_work_began()
        return record_end(plan, lambda: launch(plan.run, plan, rendezvous, options, signals), signals)


def _make_end_event(run: RunFolder, result: Outcome | Verdict | None, signals: StopSignals) -> EndEvent:
    if isinstance(result, Outcome):
        event = EndEvent(state=EndState(result.state), step=result.step)
    else:
        event = EndEvent(state=EndState.FAILED, verdict=result)
    if event.state is not EndState.FINISHED:
        event = replace(event, signal=signals.first_name)
    if run.stop_file.exists():
        event = replace(event, requested=True)
    return event


def _announce_stop(number: int) -> None:
    message = f"{signal.Signals(number).name}: saving a checkpoint, then stopping."
    if number == signal.SIGINT:
        message += " Press Ctrl-C again to stop at once, without saving."
    if sys.stderr.isatty():  # rank 0's progress line is there
        message = f"\n{message}"
    log.info(message)
