"""One of srun's tasks for `submit`: `rankwise watch`, with the variables that tell a rank or a torchrun its place.

python -m rankwise.cluster.task RANKS watch --out RUN -- COMMAND...
"""

import os
import sys

from rankwise import caches, children


def place(ranks: int) -> dict[str, str]:
    nodes, tasks = int(os.environ["SLURM_STEP_NUM_NODES"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
    node, each = os.environ["SLURM_NODEID"], str(ranks // nodes)
    variables = {"NODE_RANK": node, "PET_NODE_RANK": node, "PET_NNODES": str(nodes), "PET_NPROC_PER_NODE": each}
    variables |= {f"PET_{name}": os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
    if tasks == ranks:
        variables |= {"RANK": os.environ["SLURM_PROCID"], "LOCAL_RANK": os.environ["SLURM_LOCALID"]}
        variables |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": each}
    return variables


if __name__ == "__main__":
    words = children.python("rankwise", *sys.argv[2:])
    os.execve(sys.executable, words, os.environ | caches.on_this_node() | place(int(sys.argv[1])))
