"""What there is to train on: this machine, or the nodes of a site."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Hardware:
    device: Literal["cpu", "cuda"]
    ranks: int
    node_ranks: int
    memory: int  # bytes that one rank can have
    bf16: bool = False  # what train.precision=auto comes to; for a CPU, the count of memory assumes not
    node_gpus: int | None = None  # that a node has, where the job does not take them all
