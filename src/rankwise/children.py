"""Starting a process of our own: a rank, a trial, a lens's shard, a scorer, or what a Slurm job runs."""

import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any


def python(module: str, *words: object) -> list[str]:
    # -P: a file called random.py in the working directory must not be imported in place of the real one.
    return [sys.executable, "-P", "-m", module, *map(str, words)]


def start(words: Sequence[str], env: Mapping[str, str], **options: Any) -> subprocess.Popen[bytes]:
    """In a session of its own, so that Ctrl-C reaches us alone, and neither it nor a compiler that it runs."""
    options = {"stdin": subprocess.DEVNULL} | options
    return subprocess.Popen(words, env=env, start_new_session=True, **options)


def ending(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if -32 < status < 0 else f"exited with status {status}"


def death(subject: str, status: int) -> str:
    """For a process whose memory nobody watched."""
    return f"{subject} {ending(status)}." + " If nobody sent that, host memory ran out." * (status == -signal.SIGKILL)
