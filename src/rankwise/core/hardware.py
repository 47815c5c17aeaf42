"""A description of the hardware that a run trains on: the local machine, or the nodes of a site."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Hardware:
    device: Literal["cpu", "cuda"]
    ranks: int
    node_ranks: int  # the ranks on one node
    memory: int  # the bytes that one rank can use
    bf16: bool = False  # whether train.precision=auto means bf16; for a CPU, the memory estimate assumes fp32
    node_gpus: int | None = None  # the GPUs that a node has, which may be more than the job takes
