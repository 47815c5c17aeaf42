"""What a batch script runs: srun, again and again, until the run has finished or the job must leave its nodes.

    python -m rankwise.cluster.driver --out RUN [--attempts N] -- srun ...

It warns the tasks of the time limit with SIGUSR1. It never sends srun SIGTERM while they may be saving, since srun
answers that by killing them. When Slurm ends the job, the tasks get their own SIGTERM.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rankwise import lock, recovery, slurm
from rankwise.cluster import endings, scoring
from rankwise.cluster.deadline import Deadline
from rankwise.console import log, show_notices, signed
from rankwise.doctor.causes import verdict
from rankwise.doctor.logs import Source
from rankwise.doctor.show import render
from rankwise.errors import UserError
from rankwise.history import Attempt, History
from rankwise.recovery import Decision
from rankwise.rundir import RunDir
from rankwise.signals import handling
from rankwise.slurm.spelling import expand
from rankwise.train.hardware import DRIVEN
from rankwise.verdict import Verdict

LOCK_SECONDS = 120  # for the submission, or the last attempt's first task, to let go of the run
LINGER_SECONDS = 180  # for srun to follow its tasks' verdict; one on a dead node never reports back
LOOK_SECONDS = 0.2
ON_WARNING = ("unknown", "cancelled", "user-exception")  # how other people's programs may end once they have saved


class Driver:
    def __init__(self, args: Namespace) -> None:
        self._args, self._run, self._job_id = args, RunDir(args.out), str(slurm.own_job_id())
        self._nodes = expand(os.environ["SLURM_JOB_NODELIST"])
        self._deadline = Deadline(self._run, self._job_id)
        self._log = Source(self._run.slurm_log(self._job_id))  # from the start of the attempt in hand
        self._signals: set[int] = set()
        self._overrides: dict[str, int] = {}
        self._warned = False
        self._settled = False  # Slurm is ending the job, and all that there was to do about that is done

    def drive(self) -> int:
        with handling((signal.SIGTERM, signal.SIGUSR1), self._signals.add):
            status = self._catch_up()
            with scoring.queueing(self._run, lambda: self._settled):
                while status is None:
                    status = 0 if self._run.hold_file.exists() else self._attempt()
            return status

    def _catch_up(self) -> int | None:
        self._wait_for_lock(self._run.path.parent if "SLURM_ARRAY_TASK_ID" in os.environ else self._run.path)
        history = self._history()
        if history.job_id != self._job_id or not history.submitted:  # the script was given to sbatch by hand
            ranks = next((event["ranks"] for event in self._run.events()[::-1] if event["event"] == "submitted"), 1)
            self._run.hold_file.unlink(missing_ok=True)
            self._run.note_submission(self._job_id, ranks)
        elif not history.awaits_attempt and history.last and history.last.state is None:
            hosts = [event["hosts"] for event in history.recent if event["event"] == "ready"]
            found = endings.unseen(self._log, hosts[-1] if hosts else [])
            decision = self._decide(found)
            if decision.action == "stop":
                return self._give_up(found, decision)
            self._note(found, Decision("requeue", "Slurm requeued the job."))
        return None

    def _attempt(self) -> int | None:
        """The job's exit status, or None to try again here."""
        earlier = len(self._history().attempts)
        shutil.rmtree(self._run.live, ignore_errors=True)
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        log.info(f"rankwise: attempt {earlier + 1}, job {self._job_id} on {os.environ['SLURM_JOB_NODELIST']}, {now}")
        self._log = Source(self._log.path, self._log.path.stat().st_size if self._log.path.exists() else 0)
        status = self._follow(self._start())
        if self._settled:
            return 0 if status == 0 else 1
        self._wait_for_lock(self._run.path)
        attempt = next(iter(self._history().attempts[earlier:]), None)
        if attempt is None and status == 0:  # the run had finished already, as when it was preempted in its last save
            self._run.note_attempt("start", job_id=self._job_id)
            self._run.note_attempt("end", state="finished", step=max(self._run.checkpoints.steps(), default=0))
            return 0
        if attempt and not attempt.end and status == 0:  # over NFS, each watcher may think that another is still there
            attempt.end = {"state": "finished", "status": 0}
            self._run.note_attempt("end", **attempt.end)
        state = attempt and attempt.state
        # Somebody else's program may exit with 0 once it has saved on the warning.
        interrupted = self._warned and self._args.attempts
        if (state == "finished" and status == 0 and not interrupted) or self._was_stopped(attempt):
            return 0
        job = self._job()
        if job and (job.state != "RUNNING" or endings.was_requeued(job)):
            self._settle(job)
            return 1
        if job and job.preempted:
            found = verdict("preempted", evidence=[f"Slurm: job {job.id} is in its grace time"])
        elif self._warned and (attempt and attempt.cause) in (None, *(ON_WARNING if self._args.attempts else ())):
            found = verdict("time-limit", summary="The job was stopped just before its time limit.")
        elif state == "stopped" and status == 0:
            self._note(verdict("cancelled", summary="A signal from outside stopped the tasks."), Decision("stop"))
            return 0
        else:
            found = endings.failure(self._run, attempt, status, self._log, self._nodes)
        return self._recover(found, job)

    def _start(self) -> subprocess.Popen[bytes]:
        host = self._args.rendezvous_host or (socket.gethostname() if len(self._nodes) > 1 else "127.0.0.1")
        with socket.socket() as probe:  # bound, and never listened on
            probe.bind(("127.0.0.1" if host == "127.0.0.1" else "", 0))
            variables = {"MASTER_ADDR": host, "MASTER_PORT": str(probe.getsockname()[1]), DRIVEN: "1"}
        if self._args.hub_cache:
            variables |= {"HF_HUB_CACHE": self._args.hub_cache, "HF_HUB_OFFLINE": "1"}
        inherited = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
        overrides = [f"{key}={value}" for key, value in self._overrides.items()]
        return subprocess.Popen([*self._args.command, *overrides], env=inherited | variables, stdin=subprocess.DEVNULL)

    def _follow(self, srun: subprocess.Popen[bytes]) -> int:
        next_look, judged = 0.0, float("inf")
        while srun.poll() is None:
            if signal.SIGTERM in self._signals:
                self._signals.remove(signal.SIGTERM)
                self._on_sigterm()
            if not self._warned and not self._settled and (signal.SIGUSR1 in self._signals or self._deadline.is_near()):
                self._warned = True
                log.info("rankwise: the time limit is near, so the job is asked to save and stop.")
                srun.send_signal(signal.SIGUSR1)
            if (now := time.monotonic()) > next_look:
                next_look = now + 10
                judged = min(judged, now) if self._run.declared_verdict() else judged
                if now - judged > LINGER_SECONDS:
                    srun.send_signal(signal.SIGTERM if now - judged < 2 * LINGER_SECONDS else signal.SIGKILL)
            time.sleep(LOOK_SECONDS)
        return srun.returncode

    def _on_sigterm(self) -> None:
        """SIGKILL follows within seconds, so this cannot wait for the tasks."""
        job = self._job()
        if job and (job.state != "RUNNING" or endings.was_requeued(job)):
            self._settle(job)
        elif job and not job.preempted:  # it was sent to the script alone
            with suppress(OSError):
                self._run.stop_file.touch()

    def _settle(self, job: slurm.Job) -> None:
        if self._settled:
            return
        self._settled = True
        found = endings.taken_away(job, self._nodes, self._log, warned=self._warned)
        last = self._history().last
        if found.cause == "cancelled" or self._run.hold_file.exists():
            self._note(last.suspicion or found if last else found, Decision("stop"))
        elif (decision := self._decide(found, job)).action == "stop":
            self._give_up(found, decision)
            with suppress(UserError):
                slurm.cancel(self._job_id)  # in case it has been requeued
        elif endings.was_requeued(job):
            self._note(found, decision)
            with suppress(UserError):
                slurm.exclude_nodes(self._job_id, filter(None, [decision.exclude]))
        else:
            self._hand_over(found, decision, job)

    def _recover(self, found: Verdict, job: slurm.Job | None) -> int | None:
        decision = self._decide(found, job)
        self._overrides |= decision.overrides
        if decision.action == "stop":
            return self._give_up(found, decision)
        if decision.action == "restart" and (not self._warned or decision.overrides):
            self._note(found, decision)
            self._warned = False  # the new tasks have not heard it
            return None
        decision = replace(decision, action="requeue")
        if job is None or job.requeue:
            self._note(found, decision)  # first: the requeue kills this process
            try:
                slurm.requeue(self._job_id, filter(None, [decision.exclude]))
                return 0
            except UserError as error:
                log.warning(f"rankwise: {error}")
                if (job := self._job()) and endings.was_requeued(job):  # it was the exclusion that Slurm refused
                    return 0
        return self._hand_over(found, decision, job)

    def _hand_over(self, found: Verdict, decision: Decision, job: slurm.Job | None) -> int:
        """Where the job cannot go back to the queue, a successor does."""
        excluded = ",".join(filter(None, [*(job.excluded if job else ()), decision.exclude]))
        options = [f"--dependency=afterany:{self._job_id}", *[f"--exclude={excluded}"] * bool(excluded)]
        try:
            successor = slurm.submit(self._run.script_file, *options)
        except (UserError, OSError) as error:
            return self._give_up(found, Decision("stop", f"No successor could be queued: {error}"))
        reason = f"Job {successor} takes over{f', without {decision.exclude}' * bool(decision.exclude)}."
        self._note(found, replace(decision, action="requeue", reason=reason), successor=successor)
        return 0

    def _decide(self, found: Verdict, job: slurm.Job | None = None) -> Decision:
        events = self._history().recent
        if self._args.attempts:
            decision = recovery.for_command(found, events, self._args.attempts)
        else:
            decision = recovery.for_training(found, events, can_move=True)
        if decision.exclude and not endings.can_spare(decision.exclude, self._nodes, job.excluded if job else []):
            return Decision("requeue", f"Going back to the queue; there are too few nodes to avoid {decision.exclude}.")
        return decision

    def _give_up(self, found: Verdict, decision: Decision) -> int:
        self._note(found, decision)
        log.error(signed(recovery.last_words(found, decision.reason, self._run.checkpoints.steps())))
        return 1

    def _note(self, found: Verdict, decision: Decision, **facts: str) -> None:
        if decision.action != "stop":
            log.info(signed(f"{found.cause}: {found.summary} {decision.reason}"))
        with suppress(OSError):
            self._run.note_recovery(found, decision.action, decision.reason, **facts)

    def _was_stopped(self, attempt: Attempt | None) -> bool:
        return self._run.hold_file.exists() or bool(attempt and (attempt.end.get("requested") or attempt.pruned))

    def _history(self) -> History:
        return self._run.history()

    def _job(self) -> slurm.Job | None:
        with suppress(UserError):
            return slurm.job(self._job_id)
        return None

    def _wait_for_lock(self, folder: Path) -> None:
        deadline = time.monotonic() + LOCK_SECONDS
        while lock.is_claimed(folder) and time.monotonic() < deadline and signal.SIGTERM not in self._signals:
            time.sleep(LOOK_SECONDS)


def main() -> int:
    parser = ArgumentParser(prog="rankwise.cluster.driver")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--attempts", type=int, help="the most, for somebody else's program")
    parser.add_argument("--rendezvous-host")
    parser.add_argument("--hub-cache", help="use this Hugging Face cache, offline")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    show_notices()
    if not RunDir(args.out).script_file.is_file():
        fix = "Submit with rankwise, and give an --out that the compute nodes can see."
        log.error(signed(render(Verdict("missing-log-dir", f"{args.out} is not a submitted run.", fix))))
        return 2
    return Driver(args).drive()


if __name__ == "__main__":
    sys.exit(main())
