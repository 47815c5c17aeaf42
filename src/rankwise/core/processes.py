"""Starting our own processes, catching signals, and describing how a process ended."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)  # on these, a job saves and stops
PR_SET_PDEATHSIG = 1
DRIVEN = "RANKWISE_DRIVEN"  # set in the tasks of a Slurm job that rankwise submitted, whose driver restarts them


def python(module: str, *words: object) -> list[str]:
    """Return the command that runs a module with this interpreter."""
    # -P: a file called random.py in the working directory must not be imported in place of the real one.
    return [sys.executable, "-P", "-m", module, *map(str, words)]


def start(
    words: Sequence[str], env: Mapping[str, str], *, end_with_parent: bool = False, **options: Any
) -> subprocess.Popen[bytes]:
    """Start a command in its own session, so that Ctrl-C reaches only us, and not it or a compiler that it runs."""
    options = {"stdin": subprocess.DEVNULL} | options
    if end_with_parent:
        options["preexec_fn"] = terminate_with_parent()
    return subprocess.Popen(words, env=env, start_new_session=True, **options)


def terminate_with_parent() -> Callable[[], object] | None:
    """Return a `preexec_fn` by which a child gets SIGTERM if we are killed, rather than holding its GPUs unseen."""
    if sys.platform != "linux":
        return None
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(PR_SET_PDEATHSIG, int(signal.SIGTERM))


def describe_exit(status: int) -> str:
    """Return the end of a sentence about a process with this exit status."""
    if -32 < status < 0:
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"


def describe_death(subject: str, status: int) -> str:
    """Say how a process ended, if nobody watched its memory."""
    sentence = f"{subject} {describe_exit(status)}."
    if status == -signal.SIGKILL:
        sentence += " If nobody sent that signal, host memory ran out."
    return sentence


@contextmanager
def handle_signals(numbers: Iterable[int], handle: Callable[[int], None]) -> Iterator[None]:
    """Call `handle` for these signals during the block. Python allows that only in the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    with ExitStack() as restore:
        for number in numbers:
            if number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN:
                continue  # the user chose this with nohup
            previous = signal.signal(number, lambda number, _: handle(number))
            restore.callback(signal.signal, number, previous)
        yield


def has_slurm_driver() -> bool:
    """Tell whether this process is part of a Slurm job that rankwise submitted.

    The driver of such a job restarts it after a failure, and submits other jobs to score a run's checkpoints.
    """
    return DRIVEN in os.environ


def host_name() -> str:
    """Return this machine's name as Slurm knows it, so that it can go into --exclude."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def cpu_threads(processes: int) -> int:
    """Return the threads for each of this many processes that share the physical cores we may use."""
    if hasattr(os, "sched_getaffinity"):
        allowed = len(os.sched_getaffinity(0))
    else:
        allowed = os.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or allowed
    return max(1, min(allowed, physical) // processes)
