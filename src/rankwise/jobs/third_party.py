"""`rankwise watch`: anybody's command under a watcher, as if nothing stood between it and its caller."""

import itertools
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
from rankwise.core.console import log, signed
from rankwise.core.processes import handle_signals, host_name, terminate_with_parent
from rankwise.doctor.render import render
from rankwise.errors import UserError, ignore
from rankwise.jobs.queued import ensure_not_queued
from rankwise.slurm import env
from rankwise.store.events import EndEvent, EndState, StartEvent
from rankwise.store.run import RunFolder
from rankwise.verdict import CauseId, Verdict
from rankwise.watch.options import WatchOptions
from rankwise.watch.postmortem import read_logs
from rankwise.watch.process_tree import catches
from rankwise.watch.tee import LogCopy, Tee
from rankwise.watch.watcher import LOOK_SECONDS, Watcher

FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)  # these go to a whole process group
FROM_KILL = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
SAVE_SECONDS = 300
STOP_LOOKS = 4  # between checks for `rankwise stop`


def watch(command: Sequence[str], run: RunFolder, options: WatchOptions) -> tuple[int, Verdict | None]:
    """The exit status, and a verdict unless it finished or was ended from outside while it was well."""
    check_program(command)
    if run.path.exists() and not run.path.is_dir():
        raise UserError(f"{run.path} is a file. Give a folder for --out.")
    if run.is_training_run():
        raise UserError(f"{run.path} is a training run. Give watch an --out of its own.")
    ensure_not_queued(run)
    signals: list[int] = []
    with Watcher(run, options) as watcher:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{host_name()}-{os.getpid()}.log"
        copy = LogCopy(run.logs / name)
        if watcher.leads:
            _note_start(command, run, name)
        status, decided = _run(command, run, watcher, copy, signals)
        from_outside = bool(signals) and status != 0 and not decided
        failed = bool(decided) or (not from_outside and (status != 0 or watcher.raised()))
        found = None if decided or from_outside else read_logs(copy.sources())
        if not failed and found and found.cause == CauseId.LOSS_DIVERGED:  # which usually ends with status 0
            failed, decided = True, found
        verdict = watcher.conclude(failed=failed, decided=decided, found=found)

    if verdict and (watcher.has_last_word or "SLURM_STEP_ID" not in os.environ):  # srun's tasks share one log
        log.error(signed(render(verdict)))
    if not watcher.ranks and watcher.leads:
        log.info("rankwise: no PyTorch process was seen. Does the command clear PYTHONPATH, or run on another node?")
    if watcher.has_last_word:
        state = EndState.FAILED if verdict else EndState.STOPPED if signals else EndState.FINISHED
        name_of_signal = signal.Signals(signals[-1]).name if signals else None
        with ignore(OSError):
            requested = run.stop_file.exists() or None
            run.record(
                EndEvent(state=state, status=status, verdict=verdict, signal=name_of_signal, requested=requested)
            )
    return status, verdict


def check_program(command: Sequence[str], *, through: str = "watch", must_exist: bool = True) -> None:
    if not command:
        raise UserError(f"There is no command. Put it after --, as in: rankwise {through} --out RUN -- torchrun ...")
    if Path(command[0]).name in ("srun", "sbatch") and through == "watch":
        raise UserError(
            f"{command[0]} starts the job outside watch's reach, and each node needs a watcher. Turn it around: "
            "srun rankwise watch --out RUN -- COMMAND."
        )
    is_file = Path(command[0]).is_file()
    if not shutil.which(command[0]) and (must_exist or is_file):
        interpreter = "python" if command[0].endswith(".py") else "bash"
        hint = f"Write: {interpreter} {shlex.quote(command[0])}" if is_file else "Check PATH."
        raise UserError(f"There is no program {command[0]!r} to run. {hint}")


def _note_start(command: Sequence[str], run: RunFolder, log_name: str) -> None:
    with ignore(OSError):
        run.record_program(command)
        run.stop_file.unlink(missing_ok=True)
        versions = {"rankwise": __version__}
        run.record(StartEvent(host=host_name(), job_id=env.job_id(), versions=versions, log=f"logs/{log_name}"))


def _run(
    command: Sequence[str], run: RunFolder, watcher: Watcher, copy: LogCopy, signals: list[int]
) -> tuple[int, Verdict | None]:
    """The exit status as a shell gives it, and the verdict if the watcher ended the job or found it hung."""
    relays = [Tee(1, copy)] + ([] if _is_one_stream() else [Tee(2, copy)])
    process: subprocess.Popen[bytes] | None = None
    unsent: list[int] = []

    def receive(number: int) -> None:
        unsent.append(number)
        while process and unsent:
            with ignore(OSError, IndexError):
                signals.extend(_pass_on(unsent.pop(0), process.pid, watcher))

    def resize(_: int) -> None:
        for relay in relays:
            relay.resize()

    with ExitStack() as stack:
        stack.enter_context(handle_signals(FROM_TERMINAL + FROM_KILL, receive))
        stack.enter_context(handle_signals([signal.SIGWINCH], resize))
        try:
            process = subprocess.Popen(
                command,
                env=watcher.environment,
                stdout=relays[0].inlet,
                stderr=relays[-1].inlet,
                close_fds=False,  # MPI's launchers pass descriptors; ours are not inheritable
                start_new_session=True,
                preexec_fn=terminate_with_parent(),
            )
        except OSError as error:
            raise UserError(
                f"{command[0]} cannot be run: {error.strerror}. Check its first line for #! and CRLF."
            ) from None
        finally:
            for relay in relays:
                relay.start()
                stack.callback(relay.finish)
        watcher.family.adopt(process.pid)
        if unsent:
            receive(unsent.pop())
        verdict, hung, looks, signalled, stop_by = None, None, itertools.count(1), False, 0.0
        while not verdict and not _has_ended(process):
            if signals and not signalled:  # later on, a wait may be for a rank that is saving
                hung, signalled = watcher.hanging(), True
            if next(looks) % STOP_LOOKS == 0 and not stop_by and run.stop_file.exists():
                stop_by = time.monotonic() + SAVE_SECONDS
                receive(signal.SIGTERM)
            if stop_by and time.monotonic() > stop_by:
                watcher.end_job()
            verdict = watcher.look()
        if signals and not verdict:
            hung = hung if signalled else watcher.hanging()
            _let_ranks_save(watcher, signals)
        watcher.end_job(at_once=verdict is not None and verdict.cause == CauseId.HOST_OOM)
        status = process.wait()
    return (1 if verdict else 128 - status if status < 0 else status), verdict or hung


def _pass_on(number: int, pid: int, watcher: Watcher) -> list[int]:
    """Returns the signal if it is one to end the job."""
    if number in FROM_TERMINAL:
        os.killpg(pid, number)
        return [number]
    if number != signal.SIGTERM:
        # Slurm's warning would kill torchrun or a shell, and never reach the ranks that are to save on it.
        ranks = [rank.pid for rank in watcher.ranks if not rank.gone]
        if listening := [pid] if catches(pid, number) else [rank for rank in ranks if catches(rank, number)]:
            watcher.family.send(listening, number)
            return []
    watcher.family.send([pid], signal.SIGTERM)  # which more programs are ready for
    return [number]


def _let_ranks_save(watcher: Watcher, signals: list[int]) -> None:
    """A shell dies of SIGTERM at once, and passes it on to nobody. A further Ctrl-C ends this wait."""
    if signals[-1] not in FROM_TERMINAL:
        parents = watcher.family.refresh()
        watcher.family.send([pid for pid, parent in parents.items() if parent not in parents], signal.SIGTERM)
    deadline, interrupts = time.monotonic() + SAVE_SECONDS, signals.count(signal.SIGINT)
    while any(not rank.gone for rank in watcher.ranks) and signals.count(signal.SIGINT) == interrupts:
        if watcher.look() or time.monotonic() > deadline:
            return
        time.sleep(LOOK_SECONDS)


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    time.sleep(LOOK_SECONDS)  # Popen.wait(timeout) would wake up twenty times a second
    return process.poll() is not None


def _is_one_stream() -> bool:
    """Then one relay serves both, which keeps their lines in order."""
    with ignore(OSError):
        return os.path.samestat(os.fstat(1), os.fstat(2))
    return False
