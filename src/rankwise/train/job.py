"""What the processes of a training job pass to each other: the request, the plan for an attempt, and the result."""

import errno
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rankwise.config import Config
from rankwise.core.processes import host_name
from rankwise.data.batches import plan_micro_steps
from rankwise.data.chat_data import ChatData
from rankwise.data.stream import TokenStream
from rankwise.errors import JobFailed, fault
from rankwise.model.measured import ModelFacts
from rankwise.own_code.gather import KnownSources
from rankwise.plan.layout import Layout
from rankwise.store.checkpoints import Checkpoint, TensorFiles
from rankwise.store.fork import BEGINNING, DataPosition, Fork
from rankwise.store.run import RunFolder
from rankwise.store.sweep import Rungs
from rankwise.train.fork_point import ForkPoint, ForkRequest
from rankwise.verdict import CauseId, Verdict

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class TrainRequest:
    """What the user asked for."""

    out: Path
    recipe: str | Path | None
    overrides: Mapping[str, Any]
    ranks: int | None
    # Under srun or torchrun: the number of processes that share the ranks, in all and on this node.
    tasks: int = 1
    node_tasks: int = 1
    trust_code: bool = False  # whether to run the code of a run that somebody else made
    known_sources: KnownSources = field(default_factory=dict)  # the trials of a sweep share this
    fork: ForkRequest | None = None  # the run is a branch
    fork_point: ForkPoint | None = None  # in place of `fork`, as a sweep opens it once for all its trials


@dataclass(frozen=True)
class TrainPlan:
    """All that the ranks need for one attempt. `prepare` makes it."""

    run: RunFolder
    run_id: str
    config: Config
    shape: ModelFacts
    layout: Layout
    train: TokenStream | ChatData
    val: TokenStream | ChatData | None
    resume: Checkpoint | None
    pretrained: TensorFiles | None
    rungs: Rungs | None  # set for a trial that its sweep may prune
    fork: Fork | None  # set for a branch

    @property
    def position(self) -> DataPosition:
        """Where the run's batches count from."""
        return self.fork.position if self.fork else BEGINNING

    @property
    def start_step(self) -> int:
        """The number of steps that were taken before this attempt."""
        return self.resume.step if self.resume else 0

    @property
    def micro_batch(self) -> int:
        """The sequences in one micro-step of a rank. That is fewer than the layout allows if the batch has no more."""
        _, sequences = plan_micro_steps(self.config.train.batch, self.layout.ranks, self.layout.micro_batch)
        return sequences


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended if it did not fail, and the step of the run's newest checkpoint."""

    state: Literal["finished", "stopped"]
    step: int


@dataclass(frozen=True)
class RankArgs:
    """What a launcher sends to each of its ranks."""

    plan: TrainPlan | None  # None if the rank gets it from rank 0
    address: str  # where the ranks find each other
    device: str
    listener: int | None  # the descriptor of the socket at that address, for rank 0
    stall_after: float


@dataclass(frozen=True)
class RankFailure:
    """What a rank sends back to its launcher after an exception."""

    time: float
    traceback: str
    verdict: Verdict | None  # set if the code that raised the exception knew the cause


def node_fault(rank: int, problem: str) -> JobFailed:
    """Build the exception for broken hardware on this node. `problem` ends the sentence "Rank N on HOST ..."."""
    host = host_name()
    summary = f"Rank {rank} on {host} {problem}."
    return fault(CauseId.GPU_HARDWARE, summary, f"Run without {host}, and tell the admins.", rank=rank)
