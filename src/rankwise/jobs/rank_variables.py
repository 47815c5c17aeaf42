"""The variables that tell a third-party program, or its torchrun, its place in a Slurm job."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rankwise.core import processes
from rankwise.jobs.launchers import fill_in_node_flags
from rankwise.slurm import caches, env
from rankwise.slurm.script import SITE_PYTHON


def rank_variables(ranks: int) -> dict[str, str]:
    """Return the variables for this task of srun, in a job of `ranks` ranks."""
    nodes = env.number("STEP_NUM_NODES", 1)
    ranks_per_node = str(ranks // nodes)
    variables = {
        "NODE_RANK": env.text("NODEID"),
        "PET_NODE_RANK": env.text("NODEID"),  # torchrun reads the defaults of its flags from PET_*
        "PET_NNODES": str(nodes),
        "PET_NPROC_PER_NODE": ranks_per_node,
        "PET_MASTER_ADDR": os.environ["MASTER_ADDR"],
        "PET_MASTER_PORT": os.environ["MASTER_PORT"],
    }
    if env.number("STEP_NUM_TASKS") == ranks:  # each task is one rank
        variables["RANK"] = env.text("PROCID")
        variables["LOCAL_RANK"] = env.text("LOCALID")
        variables["WORLD_SIZE"] = str(ranks)
        variables["LOCAL_WORLD_SIZE"] = ranks_per_node
    return variables


def run_with_variables(ranks: int, words: Sequence[str]) -> NoReturn:
    """Replace this process by `rankwise WORDS`, with those variables set."""
    variables = os.environ | caches.cache_variables() | rank_variables(ranks)
    if SITE_PYTHON in os.environ:  # then `python` and `torchrun` in the user's command mean those of the site
        variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    words = fill_in_node_flags(words, variables)
    os.execve(sys.executable, processes.python("rankwise", *words), variables)
