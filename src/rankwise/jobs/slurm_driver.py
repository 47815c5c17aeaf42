"""The driver of one folder: it runs srun again and again, until the work has finished or must leave its nodes.

The driver warns the tasks of the time limit with SIGUSR1. It never sends srun SIGTERM while they may be saving, since
srun answers that by killing them. When Slurm ends the job, the tasks get their own SIGTERM.
"""

import shutil
import signal
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from rankwise import slurm
from rankwise.core import guard
from rankwise.core.console import log, signed, warn_signed
from rankwise.doctor.causes import verdict
from rankwise.doctor.logs.diagnose import LogFile
from rankwise.doctor.own_job import fit_advice
from rankwise.errors import UserError, ignore
from rankwise.jobs import exit_reasons, queued, recovery, turns
from rankwise.jobs.allocation import Allocation
from rankwise.jobs.own_folder import check_submission
from rankwise.jobs.recovery import GIVE_UP, Decision
from rankwise.jobs.scoring import queue_scoring_jobs
from rankwise.jobs.srun import Srun, task_variables
from rankwise.jobs.successor import submit_successor
from rankwise.slurm import env
from rankwise.store.array_job import ArrayFolder
from rankwise.store.events import Action, EndEvent, EndState, ReadyEvent, ReleaseEvent, StartEvent, WithdrawEvent
from rankwise.store.history import Attempt
from rankwise.store.run import RunFolder
from rankwise.store.single_job import SingleJobFolder
from rankwise.store.task import MERGE, TaskFolder
from rankwise.verdict import CauseId, Verdict

POLL_SECONDS = 0.2
# How a third-party program may seem to end once it has saved on the warning.
ENDINGS_AFTER_WARNING = (CauseId.UNKNOWN, CauseId.CANCELLED, CauseId.USER_EXCEPTION)


@dataclass(frozen=True)
class DriverOptions:
    command: Sequence[str]
    max_attempts: int | None  # only a third-party job has a limit
    rendezvous_host: str | None
    hub_cache: str | None
    submission: str | None = None

    @property
    def is_third_party(self) -> bool:
        return self.max_attempts is not None


class Driver:
    def __init__(self, folder: SingleJobFolder, options: DriverOptions, allocation: Allocation) -> None:
        self._folder = folder
        self._options = options
        self._allocation = allocation
        self._job_id = allocation.job_id
        self._nodes = allocation.nodes
        self._log = LogFile(folder.slurm_log(self._job_id))  # from the start of the current attempt
        self._overrides: recovery.Overrides = {}
        self._has_warned = False  # the tasks of the time limit
        self._has_decided = False  # what follows the current attempt is recorded
        self._unrecorded = 0  # the number of decisions in a row that could not be recorded

    def run(self) -> int:
        """Make attempts as long as they may help here. Return the exit status. The caller holds the folder."""
        self._check_folder()
        status = self._catch_up()
        if status is None and self._postpone_merge():
            return 0
        with self._scoring():
            while status is None:
                status = 0 if self._is_held() else self._attempt()
        self._release()
        return status

    def _check_folder(self) -> None:
        """Raise if the folder is not this job's. It may also have been emptied, and then used for another job."""
        guard.check(self._folder.path)
        check_submission(self._folder, self._job_id, self._options.submission)

    def _release(self) -> None:
        """Record that nothing more will happen here, so that whoever waits for the job need not ask Slurm."""
        if self._allocation.is_taken_away or self._allocation.is_leaving:
            return
        with ignore(OSError):
            if self._folder.history().expects_attempt:  # `rankwise stop` came before it
                self._folder.record(WithdrawEvent(job_id=self._job_id))
            self._folder.record(ReleaseEvent(job_id=self._job_id))

    def _is_held(self) -> bool:
        """Tell whether `rankwise stop` forbids further attempts. An array may be stopped before its tasks exist."""
        folder = self._folder
        if isinstance(folder, TaskFolder) and isinstance(folder.owner, ArrayFolder) and folder.owner.stop_file.exists():
            return True
        return folder.hold_file.exists()

    def _scoring(self) -> AbstractContextManager[None]:
        if isinstance(self._folder, RunFolder):
            return queue_scoring_jobs(self._folder, lambda: self._allocation.is_taken_away)
        return nullcontext()

    def _catch_up(self) -> int | None:
        """Record what happened before this job began. Return an exit status if the job must not run."""
        folder = self._folder
        folder.path.mkdir(parents=True, exist_ok=True)
        history = folder.history()
        if history.job_id != self._job_id or not history.submission:  # the script was given to sbatch directly
            folder.hold_file.unlink(missing_ok=True)
            folder.record_submission(self._job_id, folder.submitted_ranks() or 1)
        elif not history.awaits_attempt and history.last and history.last.state is None:
            # The last attempt's driver died with it, and Slurm has requeued the job.
            ready = [event for event in history.recent if isinstance(event, ReadyEvent)]
            found = exit_reasons.diagnose_unrecorded_attempt(self._log, ready[-1].hosts if ready else [])
            decision = self._decide(found)
            if decision.action is Action.STOP:
                return self._give_up(found, decision)
            self._record(found, Decision(Action.REQUEUE, "Slurm requeued the job."))
        return None

    def _postpone_merge(self) -> bool:
        """Queue a merge again if a task has handed over to a successor, which this job did not wait for."""
        folder = self._folder
        if not (isinstance(folder, TaskFolder) and isinstance(folder.owner, ArrayFolder) and folder.key == MERGE):
            return False
        histories = [task.history() for task in folder.owner.numbered_tasks()]
        job_ids = [history.job_id or "" for history in histories if not history.released]
        entries = queued.live_entries([job_id for job_id in job_ids if job_id != self._job_id])
        waiting = [entry.id for entry in entries if entry.state != "COMPLETING"]
        if not waiting or self._is_held():
            return False
        successor = slurm.submit(folder.script_file, f"--dependency=afterany:{':'.join(waiting)}")
        folder.record_submission(successor, ranks=1)
        log.info(f"rankwise: some tasks have not ended, so job {successor} will merge after them.")
        return True

    def _attempt(self) -> int | None:
        """Run srun once. Return the job's exit status, or None to try again on these nodes."""
        folder = self._folder
        earlier = len(folder.history().attempts)
        self._has_decided = False
        shutil.rmtree(folder.live, ignore_errors=True)
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        log.info(f"rankwise: attempt {earlier + 1}, job {self._job_id} on {env.text('JOB_NODELIST')}, {now}")
        log_size = self._log.path.stat().st_size if self._log.path.exists() else 0
        self._log = LogFile(self._log.path, log_size)

        srun = self._start_srun()
        status = self._follow(srun)
        if self._allocation.is_taken_away:
            return 0 if status == 0 else 1
        if self._options.is_third_party and status == 0 and guard.is_lost(folder.path) and not self._has_warned:
            return 0  # the program may have made the folder anew itself
        self._check_folder()
        self._allocation.wait_for_lock(folder.path)
        attempts = folder.history().attempts[earlier:]
        attempt = attempts[0] if attempts else None
        if status == 0 and attempt is None and not self._has_been_interrupted():
            # It had finished already, as when it was preempted in its last save.
            folder.record(StartEvent(job_id=self._job_id))
            folder.record(EndEvent(state=EndState.FINISHED, step=max(folder.saved_steps(), default=0)))
            return 0
        if status == 0 and attempt and not attempt.end:  # over NFS, each watcher may think that another one is left
            attempt.end = EndEvent(state=EndState.FINISHED, status=0)
            folder.record(attempt.end)
        return self._after_attempt(attempt, status, srun.start_failure)

    def _has_been_interrupted(self) -> bool:
        """Tell whether the tasks were asked to stop. If attempts.jsonl was deleted meanwhile, nothing else shows it."""
        return self._has_warned or self._is_held()

    def _after_attempt(self, attempt: Attempt | None, status: int, start_failure: Verdict | None) -> int | None:
        state = attempt.state if attempt else None
        # A third-party program may exit with 0 once it has saved on the warning.
        may_be_interrupted = self._has_warned and self._options.is_third_party
        if state is EndState.FINISHED and status == 0 and not may_be_interrupted:
            return 0
        if self._was_stopped(attempt):
            return 0
        job = self._allocation.ask_slurm()
        if job and _is_being_ended(job):
            self._on_taken_away(job)
            return 1
        if job and job.preempted:
            found = verdict(CauseId.PREEMPTED, evidence=[f"Slurm: job {job.id} is in its grace time"])
        elif start_failure:
            found = start_failure
        elif self._ended_on_warning(attempt):
            found = verdict(CauseId.TIME_LIMIT, summary="The job was stopped just before its time limit.")
        elif state is EndState.STOPPED and status == 0:
            self._record(verdict(CauseId.CANCELLED, summary="A signal from outside stopped the tasks."), GIVE_UP)
            return 0
        else:
            found = exit_reasons.diagnose_failure(self._folder, attempt, status, self._log, self._nodes)
        return self._recover(found, job)

    def _ended_on_warning(self, attempt: Attempt | None) -> bool:
        if not self._has_warned:
            return False
        if attempt is None or attempt.cause is None:
            return True
        return self._options.is_third_party and attempt.cause in ENDINGS_AFTER_WARNING

    def _was_stopped(self, attempt: Attempt | None) -> bool:
        """Tell whether the user or the sweep has ended the job."""
        if self._is_held():
            return True
        if attempt is None:
            return False
        return attempt.pruned or bool(attempt.end and attempt.end.requested)

    def _start_srun(self) -> Srun:
        options = self._options
        variables = task_variables(options.rendezvous_host, self._nodes, options.hub_cache)
        overrides = [f"{key}={value}" for key, value in self._overrides.items()]
        return Srun([*options.command, *overrides], variables, self._folder, self._log)

    def _follow(self, srun: Srun) -> int:
        """Wait for srun, and warn it of the time limit. Return its exit status."""
        signals = self._allocation.signals
        is_starting = True
        while srun.process.poll() is None:
            if guard.is_lost(self._folder.path):
                return self._follow_without_folder(srun)
            if signal.SIGTERM in signals:
                signals.remove(signal.SIGTERM)
                self._on_sigterm()
            self._warn_if_time_is_up(srun)
            if is_starting and srun.has_tasks():
                is_starting = False
                if self._is_held():  # `rankwise stop` came while no task could hear it
                    self._ask_to_stop()
            srun.end_if_idle()
            time.sleep(POLL_SECONDS)
        return srun.process.returncode

    def _follow_without_folder(self, srun: Srun) -> int:
        """End our own tasks, which can save nothing now. A third-party program saves where it likes, so it goes on."""
        if not self._options.is_third_party:
            srun.process.terminate()
        while srun.process.poll() is None:
            self._warn_if_time_is_up(srun)
            time.sleep(POLL_SECONDS)
        return srun.process.returncode

    def _warn_if_time_is_up(self, srun: Srun) -> None:
        if self._has_warned or self._allocation.is_taken_away or not self._allocation.is_time_up(self._folder):
            return
        self._has_warned = True
        log.info("rankwise: the time limit is near, so the job is asked to save and stop.")
        srun.warn_of_time_limit()

    def _ask_to_stop(self) -> None:
        with ignore(OSError):
            self._folder.stop_file.touch()

    def _on_sigterm(self) -> None:
        """Handle SIGTERM. SIGKILL follows within seconds, so this cannot wait for the tasks."""
        job = self._allocation.ask_slurm()
        if job is None:
            return
        if _is_being_ended(job):
            self._on_taken_away(job)
        elif not job.preempted:  # the signal was sent to the script alone
            self._ask_to_stop()

    def _on_taken_away(self, job: slurm.SlurmJob) -> None:
        """Record why Slurm is ending the job, and see to it that the work continues if it should."""
        if self._allocation.is_taken_away:
            return
        self._allocation.is_taken_away = True
        found = exit_reasons.diagnose_interruption(job, self._nodes, self._log, warned=self._has_warned)
        if found.cause is CauseId.CANCELLED or self._is_held():
            last = self._folder.history().last
            hang = last.suspected_hang if last else None  # it is probably why the user cancelled
            self._record(hang or found, GIVE_UP)
            if found.cause is not CauseId.CANCELLED:
                self._end_with_job(job)
            return
        decision = self._decide(found, job)
        if decision.action is Action.STOP:
            self._give_up(found, decision)
            self._end_with_job(job)
        elif exit_reasons.was_requeued(job):
            self._record(found, decision)
            with ignore(UserError):
                slurm.exclude_nodes(self._job_id, decision.excluded_nodes)
        else:
            self._hand_over(found, decision, job)

    def _recover(self, found: Verdict, job: slurm.SlurmJob | None) -> int | None:
        decision = self._decide(found, job)
        self._overrides |= decision.overrides
        if decision.action is Action.STOP:
            return self._give_up(found, decision)
        if decision.action is Action.RESTART and (not self._has_warned or decision.overrides):
            self._record(found, decision)
            self._has_warned = False  # the new tasks have not had the warning
            return None
        decision = replace(decision, action=Action.REQUEUE)
        may_requeue = job is None or job.requeue
        if may_requeue and self._requeue(found, decision):
            return 0
        return self._hand_over(found, decision, job)

    def _requeue(self, found: Verdict, decision: Decision) -> bool:
        self._record(found, decision)  # first, since the requeue kills this process
        self._allocation.is_leaving = True
        try:
            slurm.requeue(self._job_id, decision.excluded_nodes)
        except UserError as error:
            warn_signed(str(error))
            job = self._allocation.ask_slurm()
            return job is not None and exit_reasons.was_requeued(job)  # then Slurm refused only the exclusion
        return True

    def _hand_over(self, found: Verdict, decision: Decision, job: slurm.SlurmJob | None) -> int:
        """Submit a successor, where the job itself cannot go back to the queue."""
        self._allocation.is_leaving = True
        try:
            successor = submit_successor(self._folder, self._job_id, job, decision.excluded_nodes)
        except (UserError, OSError) as error:
            return self._give_up(found, Decision(Action.STOP, f"No successor could be queued: {error}"))
        without = f", without {decision.exclude}" if decision.exclude else ""
        reason = f"Job {successor} will resume the work{without}."
        self._record(found, replace(decision, action=Action.REQUEUE, reason=reason), successor)
        with ignore(OSError):
            turns.pass_on(turns.others_of(self._job_id, self._folder), successor)
        return 0

    def _end_with_job(self, job: slurm.SlurmJob) -> None:
        """Keep a job that Slurm is ending from coming back, unless other folders still wait for their turn in it."""
        others = turns.others_of(self._job_id, self._folder)
        try:
            if not others:
                slurm.cancel(self._job_id)  # in case it has been requeued
            elif not exit_reasons.was_requeued(job):
                turns.pass_on(others, submit_successor(others[0], self._job_id, job))
        except (UserError, OSError) as error:
            warn_signed(str(error))

    def _decide(self, found: Verdict, job: slurm.SlurmJob | None = None) -> Decision:
        events = self._folder.history().recent
        if self._options.max_attempts is None:
            decision = recovery.for_own_job(found, events, can_requeue=True)
        else:
            decision = recovery.for_third_party_job(found, events, self._options.max_attempts)
        # The limits on restarts count recorded events, so on a full disk they would never be reached.
        if decision.action is Action.RESTART and self._unrecorded >= recovery.MAX_ATTEMPTS_WITHOUT_PROGRESS:
            reason = f"Giving up: {self._folder.attempts_file} cannot be written. Check the disk and the quota."
            return Decision(Action.STOP, reason)
        excluded = job.excluded if job else []
        if decision.exclude and not exit_reasons.can_exclude(decision.exclude, self._nodes, excluded):
            reason = f"Going back to the queue; there are too few nodes to avoid {decision.exclude}."
            return Decision(Action.REQUEUE, reason)
        return decision

    def _give_up(self, found: Verdict, decision: Decision) -> int:
        self._record(found, decision)
        log.error(signed(recovery.failure_message(fit_advice(found), decision.reason, self._folder.saved_steps())))
        return 1

    def _record(self, found: Verdict, decision: Decision, successor: str | None = None) -> None:
        if decision.action is not Action.STOP:
            log.info(signed(f"{found.cause}: {found.summary} {decision.reason}"))
        event = recovery.to_event(found, decision, successor)
        if self._has_decided:  # Slurm has refused what was recorded
            event = replace(event, corrects=True)
        self._unrecorded += 1
        with ignore(OSError):
            self._folder.record(event)
            self._has_decided = True
            self._unrecorded = 0


def _is_being_ended(job: slurm.SlurmJob) -> bool:
    return job.state != "RUNNING" or exit_reasons.was_requeued(job)
