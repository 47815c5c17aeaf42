"""Guessing which rank a process is, before it has joined a process group. Such a guess is called a claim."""

from __future__ import annotations

import os
import sys

SPAWNED = "RANKWISE_SPAWNED"  # the number of a child of mp.spawn, which otherwise gets it only as an argument
CLAIMED = "RANKWISE_CLAIMED"  # the subprocesses of a rank inherit its RANK, and this tells them that it is taken
LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed", "fabric"}


def read_command_line() -> list[str]:
    """Return the complete command line of this process, with the interpreter and its options."""
    if hasattr(sys, "orig_argv"):  # from Python 3.10 on
        return sys.orig_argv
    with open("/proc/self/cmdline", "rb") as file:
        words = file.read().split(b"\0")[:-1]
    return [os.fsdecode(word) for word in words]


def claim_rank() -> tuple[int, int] | None:
    """Return the rank and local rank that this process seems to have, or None for a launcher or a rank's subprocess."""
    words = read_command_line()
    spawn_index = read_number(SPAWNED)
    os.environ.pop(SPAWNED, None)

    claim_key = f"{os.environ.get('RANK')}/{os.environ.get('LOCAL_RANK', '0')}"
    is_subprocess = os.environ.get(CLAIMED) == claim_key or "--multiprocessing-fork" in words
    if is_subprocess and spawn_index is None:
        return None
    is_launcher = any(os.path.basename(word) in LAUNCHERS for word in words[1:4])
    if is_launcher:
        return None

    os.environ[CLAIMED] = claim_key
    if spawn_index is not None:
        return spawn_index, spawn_index
    rank = read_number("RANK", "LOCAL_RANK", "SLURM_PROCID") or 0
    local_rank = read_number("LOCAL_RANK", "SLURM_LOCALID") or 0
    return rank, local_rank


def read_number(*names: str) -> int | None:
    """Return the value of the first of these environment variables that holds a number."""
    for name in names:
        value = os.environ.get(name, "")
        if value.isdigit():
            return int(value)
    return None
