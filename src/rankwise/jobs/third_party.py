"""`rankwise watch`: running a third-party command under a watcher.

The command's input, output, signals and exit status are passed on, so neither it nor its caller notices the watcher.
"""

import os
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rankwise import __version__
from rankwise.core import guard, redact
from rankwise.core.console import log, signed
from rankwise.core.exit_status import FAILED, note_work_began
from rankwise.core.processes import handle_signals, has_slurm_driver, host_name, terminate_with_parent
from rankwise.doctor.render import render
from rankwise.errors import UserError, ignore
from rankwise.jobs.queued import ensure_not_queued
from rankwise.slurm import env
from rankwise.store.events import EndEvent, EndState, StartEvent
from rankwise.store.run import RunFolder
from rankwise.verdict import CauseId, Verdict
from rankwise.watch.options import WatchOptions
from rankwise.watch.postmortem import read_logs
from rankwise.watch.process_tree import handles_signal
from rankwise.watch.ranks import select_alive
from rankwise.watch.tee import LogCopy, Tee
from rankwise.watch.watcher import POLL_SECONDS, Watcher

TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)  # a terminal sends these to a whole process group
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # Slurm can send these as a warning of the time limit
FORWARDED_SIGNALS = (*TERMINAL_SIGNALS, signal.SIGTERM, *USER_SIGNALS)
SIGNAL_STATUS_BASE = 128  # a shell adds the number of the fatal signal to this
SAVE_SECONDS = 300  # a job that is being stopped gets this long to save its work
POLLS_PER_STOP_CHECK = 4
# How a program may seem to end once it has saved on the warning.
ENDINGS_AFTER_WARNING = (CauseId.UNKNOWN, CauseId.CANCELLED, CauseId.HEALTHY)
STDOUT = 1
STDERR = 2


def watch(command: Sequence[str], run: RunFolder, options: WatchOptions) -> tuple[int, Verdict | None]:
    """Run the command, and return its exit status and the verdict.

    There is no verdict if the command finished, or if it was running normally when it was ended from outside.
    """
    redact.remember(command)
    check_program(command)
    _check_folder(run)
    run.path.mkdir(parents=True, exist_ok=True)
    with guard.hold(run.path):
        return _run_watched(command, run, options)


def _run_watched(command: Sequence[str], run: RunFolder, options: WatchOptions) -> tuple[int, Verdict | None]:
    with Watcher(run, options) as watcher:
        log_name = f"{time.strftime('%Y%m%d-%H%M%S')}-{host_name()}-{os.getpid()}.log"
        log_copy = LogCopy(run.logs / log_name)
        if watcher.is_leader:
            _record_start(command, run, log_name)
        job = _WatchedCommand(command, run, watcher, log_copy)
        status, decided = job.run()
        if status != 0 and job.recent_warning and not decided and _is_orderly_end(log_copy):
            job.stop_signals.append(job.recent_warning)
        verdict = _conclude(watcher, log_copy, status, decided, was_signalled=bool(job.stop_signals))

    if verdict and (watcher.is_reporter or not env.in_step()):  # the tasks of an srun step share one log
        log.error(signed(render(verdict)))
    if not watcher.ranks and watcher.is_leader:
        log.info("rankwise: no PyTorch process was seen. Does the command clear PYTHONPATH, or run on another node?")
    if watcher.is_reporter:
        _record_end(run, status, verdict, job.stop_signals)
    return status, verdict


def check_program(command: Sequence[str], *, through: str = "watch", must_exist: bool = True) -> None:
    """Refuse a command that cannot be run. `through` is the rankwise command that was given it."""
    if not command:
        raise UserError(f"There is no command. Put it after --, as in: rankwise {through} --out RUN -- torchrun ...")
    program = command[0]
    if Path(program).name in ("srun", "sbatch") and through == "watch":
        raise UserError(
            f"{program} starts the job where watch cannot see it, and each node needs its own watcher. "
            "Put srun first: srun rankwise watch --out RUN -- COMMAND."
        )
    if shutil.which(program):
        return
    if Path(program).is_file():  # a script that is not executable, or not on PATH
        interpreter = "python" if program.endswith(".py") else "bash"
        raise UserError(f"There is no program {program!r} to run. Write: {interpreter} {shlex.quote(program)}")
    if must_exist:
        raise UserError(f"There is no program {program!r} to run. Check PATH.")


def _check_folder(run: RunFolder) -> None:
    if run.path.exists() and not run.path.is_dir():
        raise UserError(f"{run.path} is a file. Give a folder for --out.")
    if run.is_training_run():
        raise UserError(f"{run.path} is a training run. Give watch another folder for --out.")
    ensure_not_queued(run)


def _is_orderly_end(log_copy: LogCopy) -> bool:
    """Tell whether a program that exited on a warning shows no fault of its own. Many exit with 1 after saving."""
    found = read_logs(log_copy.sources())
    if found is None or found.cause in ENDINGS_AFTER_WARNING:
        return True
    return found.cause is CauseId.USER_EXCEPTION and has_slurm_driver()  # which takes that for the time limit too


def _conclude(
    watcher: Watcher, log_copy: LogCopy, status: int, decided: Verdict | None, *, was_signalled: bool
) -> Verdict | None:
    """Decide whether the command failed, and return the verdict if it did."""
    if decided:
        return watcher.conclude(failed=True, decided=decided)
    if was_signalled and status != 0:  # it was ended from outside
        return watcher.conclude(failed=False)

    failed = status != 0 or watcher.has_rank_raised()
    found = read_logs(log_copy.sources())
    if not failed and found and found.cause == CauseId.LOSS_DIVERGED:  # such a job usually ends with status 0
        return watcher.conclude(failed=True, decided=found, found=found)
    return watcher.conclude(failed=failed, found=found, killed=status == SIGNAL_STATUS_BASE + signal.SIGKILL)


def _record_start(command: Sequence[str], run: RunFolder, log_name: str) -> None:
    with ignore(OSError):
        run.record_program(command)
        run.stop_file.unlink(missing_ok=True)
        versions = {"rankwise": __version__}
        run.record(StartEvent(host=host_name(), job_id=env.job_id(), versions=versions, log=f"logs/{log_name}"))


def _record_end(run: RunFolder, status: int, verdict: Verdict | None, stop_signals: list[int]) -> None:
    if verdict:
        state = EndState.FAILED
    elif stop_signals:
        state = EndState.STOPPED
    else:
        state = EndState.FINISHED
    signal_name = signal.Signals(stop_signals[-1]).name if stop_signals else None
    with ignore(OSError):
        requested = run.stop_file.exists() or None  # None leaves the key out of the event
        run.record(EndEvent(state=state, status=status, verdict=verdict, signal=signal_name, requested=requested))


class _WatchedCommand:
    """Starts the command, passes on its output and signals, and polls the watcher until the command has ended."""

    def __init__(self, command: Sequence[str], run: RunFolder, watcher: Watcher, log_copy: LogCopy) -> None:
        self.stop_signals: list[int] = []  # the signals that we have passed on to end the job
        self._command = command
        self._run = run
        self._watcher = watcher
        self._tees = [Tee(STDOUT, log_copy)]
        if not _are_streams_the_same():  # if they are, one tee serves both, which keeps their lines in order
            self._tees.append(Tee(STDERR, log_copy))
        self._process: subprocess.Popen[bytes] | None = None
        self._unsent_signals: list[int] = []
        self._warning: int | None = None  # the last user signal that the job has handled itself
        self._warned_at = 0.0
        self._has_checked_for_hang = False
        self._hang: Verdict | None = None  # set if the job had already stalled when the first stop signal came

    @property
    def recent_warning(self) -> int | None:
        """The warning on which the job may have saved and exited. Only a driver is sure to send it near the end."""
        if has_slurm_driver() or time.monotonic() - self._warned_at < SAVE_SECONDS:
            return self._warning
        return None

    def run(self) -> tuple[int, Verdict | None]:
        """Return the exit status as a shell gives it, and the verdict if the watcher ended the job or found it hung."""
        with ExitStack() as stack:
            stack.enter_context(handle_signals(FORWARDED_SIGNALS, self._receive_signal))
            stack.enter_context(handle_signals([signal.SIGWINCH], self._resize_terminals))
            process = self._start(stack)
            verdict = self._poll_until_ended(process)
            if self.stop_signals and not verdict:
                self._check_for_hang_once()
                self._let_ranks_save()
            is_out_of_memory = verdict is not None and verdict.cause == CauseId.HOST_OOM
            self._watcher.end_job(at_once=is_out_of_memory)
            status = process.wait()

        if verdict:
            return FAILED, verdict
        if status < 0:
            status = SIGNAL_STATUS_BASE + abs(status)
        return status, self._hang

    def _start(self, stack: ExitStack) -> subprocess.Popen[bytes]:
        try:
            process = subprocess.Popen(
                self._command,
                env=self._watcher.environment,
                stdout=self._tees[0].inlet,
                stderr=self._tees[-1].inlet,
                close_fds=False,  # MPI's launchers pass descriptors to their programs; our own are not inheritable
                start_new_session=True,
                preexec_fn=terminate_with_parent(),
            )
        except OSError as error:
            raise UserError(
                f"{self._command[0]} cannot be run: {error.strerror}. "
                "Check that its first line starts with #! and has no Windows line ending (CRLF)."
            ) from None
        finally:
            for tee in self._tees:
                tee.start()
                stack.callback(tee.finish)
        note_work_began()
        self._process = process
        self._watcher.process_tree.adopt(process.pid)
        self._forward_signals()
        return process

    def _poll_until_ended(self, process: subprocess.Popen[bytes]) -> Verdict | None:
        """Return None when the command has ended, or a verdict as soon as the watcher wants to end it."""
        polls = 0
        kill_at = None  # set by `rankwise stop`
        while True:
            time.sleep(POLL_SECONDS)  # Popen.wait(timeout) would wake up twenty times a second
            if process.poll() is not None:
                return None
            polls += 1
            if guard.is_lost(self._run.path):  # the program saves where it likes, so it is not ended for that
                self._watcher.warn_of_lost_folder()
            if self.stop_signals:
                self._check_for_hang_once()
            if kill_at is None and polls % POLLS_PER_STOP_CHECK == 0 and self._is_asked_to_stop():
                kill_at = time.monotonic() + SAVE_SECONDS
                self._receive_signal(signal.SIGTERM)
            if kill_at is not None and time.monotonic() > kill_at:
                self._watcher.end_job()
            verdict = self._watcher.poll()
            if verdict:
                return verdict

    def _is_asked_to_stop(self) -> bool:
        return self._run.stop_file.exists() and not guard.is_lost(self._run.path)

    def _check_for_hang_once(self) -> None:
        """Check for a hang right after the first stop signal. Later, ranks may be waiting for one that is saving."""
        if not self._has_checked_for_hang:
            self._has_checked_for_hang = True
            self._hang = self._watcher.check_before_ending()

    def _let_ranks_save(self) -> None:
        """Wait for the ranks that are still running after the command has ended. One more Ctrl-C ends the wait."""
        if self.stop_signals[-1] not in TERMINAL_SIGNALS:
            # A shell dies of SIGTERM at once, without passing it on to its children.
            parents = self._watcher.process_tree.refresh()
            orphans = [pid for pid, parent in parents.items() if parent not in parents]
            self._watcher.process_tree.send(orphans, signal.SIGTERM)

        deadline = time.monotonic() + SAVE_SECONDS
        interrupts = self.stop_signals.count(signal.SIGINT)
        while select_alive(self._watcher.ranks) and self.stop_signals.count(signal.SIGINT) == interrupts:
            if self._watcher.poll() or time.monotonic() > deadline:
                return
            time.sleep(POLL_SECONDS)

    def _receive_signal(self, number: int) -> None:
        self._unsent_signals.append(number)
        self._forward_signals()

    def _forward_signals(self) -> None:
        """Pass on the signals that we have received. They wait in the list until the command has started."""
        while self._process and self._unsent_signals:
            with ignore(OSError, IndexError):  # the handler of another signal may have emptied the list
                self._forward_signal(self._unsent_signals.pop(0), self._process.pid)

    def _forward_signal(self, number: int, pid: int) -> None:
        if number in USER_SIGNALS:
            listeners = self._find_listeners(number, pid)
            if listeners:
                self._watcher.process_tree.send(listeners, number)
                self._warning = number
                self._warned_at = time.monotonic()
                return
        if number in TERMINAL_SIGNALS:
            os.killpg(pid, number)
        else:  # a user signal that no process handles becomes SIGTERM, for which more programs are prepared
            self._watcher.process_tree.send([pid], signal.SIGTERM)
        self.stop_signals.append(number)

    def _find_listeners(self, number: int, pid: int) -> list[int]:
        """Return the command if it handles the signal, or else the ranks that do.

        Slurm's warning would kill torchrun or a shell, and would never reach the ranks that want to save on it.
        """
        if handles_signal(pid, number):
            return [pid]
        return [rank.pid for rank in select_alive(self._watcher.ranks) if handles_signal(rank.pid, number)]

    def _resize_terminals(self, _: int) -> None:
        for tee in self._tees:
            tee.resize()


def _are_streams_the_same() -> bool:
    """Tell whether our stdout and stderr go to the same file."""
    with ignore(OSError):
        return os.path.samestat(os.fstat(STDOUT), os.fstat(STDERR))
    return False
