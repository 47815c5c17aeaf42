"""What every batch script runs: srun, again and again, until the job has finished or must leave its nodes.

The driver warns the tasks of the time limit with SIGUSR1. It never sends srun SIGTERM while they may be saving, since
srun answers that by killing them. When Slurm ends the job, the tasks get their own SIGTERM.
"""

import math
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from rankwise import slurm
from rankwise.core import lock
from rankwise.core.console import log, signed, warn_signed
from rankwise.core.processes import DRIVEN, handle_signals
from rankwise.doctor.causes import verdict
from rankwise.doctor.logs.diagnose import LogFile
from rankwise.doctor.render import render
from rankwise.errors import UserError, ignore
from rankwise.jobs import exit_reasons, queued, recovery
from rankwise.jobs.deadline import Deadline
from rankwise.jobs.recovery import GIVE_UP, Decision
from rankwise.jobs.scoring import queue_scoring_jobs
from rankwise.slurm import env
from rankwise.slurm.parse import expand_node_list
from rankwise.store.array_job import ArrayFolder
from rankwise.store.events import Action, EndEvent, EndState, ReadyEvent, StartEvent
from rankwise.store.history import Attempt
from rankwise.store.kinds import find_job
from rankwise.store.run import RunFolder
from rankwise.store.single_job import SingleJobFolder
from rankwise.store.task import MERGE, TaskFolder, TaskOwner
from rankwise.verdict import CauseId, Verdict

LOCK_SECONDS = 120  # for the submission, or the last attempt's first task, to unlock the folder
LINGER_SECONDS = 180  # for srun to exit after its tasks' verdict; a task on a dead node never reports back
VERDICT_SECONDS = 10
POLL_SECONDS = 0.2
# How a third-party program may seem to end once it has saved on the warning.
ENDINGS_AFTER_WARNING = (CauseId.UNKNOWN, CauseId.CANCELLED, CauseId.USER_EXCEPTION)


@dataclass(frozen=True)
class DriverOptions:
    command: Sequence[str]
    max_attempts: int | None  # only a third-party job has a limit
    rendezvous_host: str | None
    hub_cache: str | None

    @property
    def is_third_party(self) -> bool:
        return self.max_attempts is not None


def drive(out: Path, task_key: str | None, options: DriverOptions) -> int:
    """Run the job in `out`, or one of its tasks. Return the batch script's exit status."""
    folder: SingleJobFolder = RunFolder(out)
    if task_key is not None:
        owner = find_job(out)
        if isinstance(owner, ArrayFolder) and owner.is_finished():
            return 0
        if isinstance(owner, TaskOwner):
            folder = owner.task(task_key)
    if not folder.script_file.is_file():
        fix = "Submit with rankwise, and give an --out that the compute nodes can see."
        log.error(signed(render(Verdict(CauseId.MISSING_LOG_DIR, f"{out} is not a submitted job.", fix))))
        return 2
    return Driver(folder, options).run()


class Driver:
    def __init__(self, folder: SingleJobFolder, options: DriverOptions) -> None:
        self._folder = folder
        self._options = options
        self._job_id = str(env.job_id())
        self._nodes = expand_node_list(env.text("JOB_NODELIST"))
        self._deadline = Deadline(folder, self._job_id)
        self._log = LogFile(folder.slurm_log(self._job_id))  # from the start of the current attempt
        self._signals: set[int] = set()
        self._overrides: recovery.Overrides = {}
        self._has_warned = False  # the tasks of the time limit
        self._is_taken_away = False  # Slurm is ending the job, and all that there was to do about that is done

    def run(self) -> int:
        with handle_signals((signal.SIGTERM, signal.SIGUSR1), self._signals.add):
            status = self._catch_up()
            if status is None and self._postpone_merge():
                return 0
            with self._scoring():
                while status is None:
                    status = 0 if self._is_held() else self._attempt()
            return status

    def _is_held(self) -> bool:
        """Tell whether `rankwise stop` forbids further attempts. An array may be stopped before its tasks exist."""
        folder = self._folder
        if isinstance(folder, TaskFolder) and isinstance(folder.owner, ArrayFolder) and folder.owner.stop_file.exists():
            return True
        return folder.hold_file.exists()

    def _scoring(self) -> AbstractContextManager[None]:
        if isinstance(self._folder, RunFolder):
            return queue_scoring_jobs(self._folder, lambda: self._is_taken_away)
        return nullcontext()

    def _catch_up(self) -> int | None:
        """Record what happened before this job began. Return an exit status if the job must not run."""
        folder = self._folder
        self._wait_for_submission()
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

    def _wait_for_submission(self) -> None:
        """Wait for the command that queued this job: it holds a lock until it has recorded the job's id."""
        folder = self._folder
        if isinstance(folder, TaskFolder):
            if isinstance(folder.owner, ArrayFolder):
                self._wait_for_lock(folder.owner.path)
        elif env.in_array():  # a sweep's trial
            self._wait_for_lock(folder.path.parent)
        else:
            self._wait_for_lock(folder.path)

    def _postpone_merge(self) -> bool:
        """Queue a merge again if a task has handed over to a successor, which this job did not wait for."""
        folder = self._folder
        if not (isinstance(folder, TaskFolder) and isinstance(folder.owner, ArrayFolder) and folder.key == MERGE):
            return False
        job_ids = [task.history().job_id or "" for task in folder.owner.numbered_tasks()]
        waiting = [entry.id for entry in queued.live_entries(job_ids) if entry.state != "COMPLETING"]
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
        shutil.rmtree(folder.live, ignore_errors=True)
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        log.info(f"rankwise: attempt {earlier + 1}, job {self._job_id} on {env.text('JOB_NODELIST')}, {now}")
        log_size = self._log.path.stat().st_size if self._log.path.exists() else 0
        self._log = LogFile(self._log.path, log_size)

        status = self._follow(self._start_srun())
        if self._is_taken_away:
            return 0 if status == 0 else 1
        self._wait_for_lock(folder.path)
        attempts = folder.history().attempts[earlier:]
        attempt = attempts[0] if attempts else None
        if status == 0 and attempt is None:  # it had finished already, as when it was preempted in its last save
            folder.record(StartEvent(job_id=self._job_id))
            folder.record(EndEvent(state=EndState.FINISHED, step=max(folder.saved_steps(), default=0)))
            return 0
        if status == 0 and attempt and not attempt.end:  # over NFS, each watcher may think that another one is left
            attempt.end = EndEvent(state=EndState.FINISHED, status=0)
            folder.record(attempt.end)
        return self._after_attempt(attempt, status)

    def _after_attempt(self, attempt: Attempt | None, status: int) -> int | None:
        state = attempt.state if attempt else None
        # A third-party program may exit with 0 once it has saved on the warning.
        may_be_interrupted = self._has_warned and self._options.is_third_party
        if state is EndState.FINISHED and status == 0 and not may_be_interrupted:
            return 0
        if self._was_stopped(attempt):
            return 0
        job = self._own_job()
        if job and _is_being_ended(job):
            self._on_taken_away(job)
            return 1
        if job and job.preempted:
            found = verdict(CauseId.PREEMPTED, evidence=[f"Slurm: job {job.id} is in its grace time"])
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

    def _start_srun(self) -> subprocess.Popen[bytes]:
        host = self._options.rendezvous_host
        if host is None:
            host = socket.gethostname() if len(self._nodes) > 1 else "127.0.0.1"
        variables = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
        variables |= {"MASTER_ADDR": host, "MASTER_PORT": str(_free_port(host)), DRIVEN: "1"}
        if self._options.hub_cache:
            variables |= {"HF_HUB_CACHE": self._options.hub_cache, "HF_HUB_OFFLINE": "1"}
        overrides = [f"{key}={value}" for key, value in self._overrides.items()]
        return subprocess.Popen([*self._options.command, *overrides], env=variables, stdin=subprocess.DEVNULL)

    def _follow(self, srun: subprocess.Popen[bytes]) -> int:
        """Wait for srun. Warn it of the time limit, and end it if it stays long after its tasks have failed."""
        next_check = 0.0
        failed_at = math.inf
        while srun.poll() is None:
            if signal.SIGTERM in self._signals:
                self._signals.remove(signal.SIGTERM)
                self._on_sigterm()
            if self._is_time_to_warn():
                self._has_warned = True
                log.info("rankwise: the time limit is near, so the job is asked to save and stop.")
                srun.send_signal(signal.SIGUSR1)
            now = time.monotonic()
            if now > next_check:
                next_check = now + VERDICT_SECONDS
                if self._folder.declared_verdict():
                    failed_at = min(failed_at, now)
                if now - failed_at > 2 * LINGER_SECONDS:
                    srun.kill()
                elif now - failed_at > LINGER_SECONDS:
                    srun.terminate()
            time.sleep(POLL_SECONDS)
        return srun.returncode

    def _is_time_to_warn(self) -> bool:
        if self._has_warned or self._is_taken_away:
            return False
        return signal.SIGUSR1 in self._signals or self._deadline.is_near()

    def _on_sigterm(self) -> None:
        """Handle SIGTERM. SIGKILL follows within seconds, so this cannot wait for the tasks."""
        job = self._own_job()
        if job is None:
            return
        if _is_being_ended(job):
            self._on_taken_away(job)
        elif not job.preempted:  # the signal was sent to the script alone
            with ignore(OSError):
                self._folder.stop_file.touch()

    def _on_taken_away(self, job: slurm.SlurmJob) -> None:
        """Record why Slurm is ending the job, and see to it that the work continues if it should."""
        if self._is_taken_away:
            return
        self._is_taken_away = True
        found = exit_reasons.diagnose_interruption(job, self._nodes, self._log, warned=self._has_warned)
        if found.cause is CauseId.CANCELLED or self._is_held():
            last = self._folder.history().last
            hang = last.suspected_hang if last else None  # it is probably why the user cancelled
            self._record(hang or found, GIVE_UP)
            return
        decision = self._decide(found, job)
        if decision.action is Action.STOP:
            self._give_up(found, decision)
            with ignore(UserError):
                slurm.cancel(self._job_id)  # in case it has been requeued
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
        try:
            slurm.requeue(self._job_id, decision.excluded_nodes)
        except UserError as error:
            warn_signed(str(error))
            job = self._own_job()
            return job is not None and exit_reasons.was_requeued(job)  # then Slurm refused only the exclusion
        return True

    def _hand_over(self, found: Verdict, decision: Decision, job: slurm.SlurmJob | None) -> int:
        """Submit a successor, where the job itself cannot go back to the queue."""
        options = [f"--dependency=afterany:{self._job_id}"]
        excluded = (job.excluded if job else []) + decision.excluded_nodes
        if excluded:
            options.append(f"--exclude={','.join(excluded)}")
        index = self._folder.index if isinstance(self._folder, TaskFolder) else None
        if index is not None:  # the script is that of the whole array
            options.append(f"--array={index}")
        try:
            successor = slurm.submit(self._folder.script_file, *options)
        except (UserError, OSError) as error:
            return self._give_up(found, Decision(Action.STOP, f"No successor could be queued: {error}"))
        if index is not None:
            successor += f"_{index}"
        without = f", without {decision.exclude}" if decision.exclude else ""
        reason = f"Job {successor} will resume the work{without}."
        self._record(found, replace(decision, action=Action.REQUEUE, reason=reason), successor)
        return 0

    def _decide(self, found: Verdict, job: slurm.SlurmJob | None = None) -> Decision:
        events = self._folder.history().recent
        if self._options.max_attempts is None:
            decision = recovery.for_own_job(found, events, can_requeue=True)
        else:
            decision = recovery.for_third_party_job(found, events, self._options.max_attempts)
        excluded = job.excluded if job else []
        if decision.exclude and not exit_reasons.can_exclude(decision.exclude, self._nodes, excluded):
            reason = f"Going back to the queue; there are too few nodes to avoid {decision.exclude}."
            return Decision(Action.REQUEUE, reason)
        return decision

    def _give_up(self, found: Verdict, decision: Decision) -> int:
        self._record(found, decision)
        log.error(signed(recovery.failure_message(found, decision.reason, self._folder.saved_steps())))
        return 1

    def _record(self, found: Verdict, decision: Decision, successor: str | None = None) -> None:
        if decision.action is not Action.STOP:
            log.info(signed(f"{found.cause}: {found.summary} {decision.reason}"))
        with ignore(OSError):
            self._folder.record(recovery.to_event(found, decision, successor))

    def _own_job(self) -> slurm.SlurmJob | None:
        with ignore(UserError):
            return slurm.job(self._job_id)
        return None

    def _wait_for_lock(self, folder: Path) -> None:
        deadline = time.monotonic() + LOCK_SECONDS
        while lock.is_claimed(folder) and time.monotonic() < deadline and signal.SIGTERM not in self._signals:
            time.sleep(POLL_SECONDS)


def _is_being_ended(job: slurm.SlurmJob) -> bool:
    return job.state != "RUNNING" or exit_reasons.was_requeued(job)


def _free_port(host: str) -> int:
    with socket.socket() as probe:  # it is bound, and never listens
        probe.bind(("127.0.0.1" if host == "127.0.0.1" else "", 0))
        return probe.getsockname()[1]
