"""What `prepare` hands to the ranks, and what they hand back."""

from dataclasses import dataclass
from typing import Literal

from rankwise.config import Config
from rankwise.data.batches import plan_passes
from rankwise.data.stream import TokenStream
from rankwise.model.shape import Shape
from rankwise.plan.layout import Layout
from rankwise.store.checkpoints import Checkpoint, TensorFiles
from rankwise.store.run import RunFolder
from rankwise.store.sweep import Rungs
from rankwise.verdict import Verdict


@dataclass(frozen=True)
class TrainPlan:
    run: RunFolder
    run_id: str
    config: Config
    shape: Shape
    layout: Layout
    train: TokenStream
    val: TokenStream | None
    resume: Checkpoint | None
    pretrained: TensorFiles | None
    rungs: Rungs | None  # for a trial that its sweep may prune

    @property
    def pass_size(self) -> int:
        """The sequences that a rank takes at a time: the micro-batch, or fewer where the batch has no more."""
        return plan_passes(self.config.train.batch, self.layout.ranks, self.layout.micro_batch)[1]


@dataclass(frozen=True)
class Outcome:
    """How a call to `train` ended, and the step of the run's newest checkpoint."""

    state: Literal["finished", "stopped"]
    step: int


@dataclass(frozen=True)
class RankArgs:
    """From a launcher to one of its ranks."""

    job: TrainPlan | None  # None if it is to come from rank 0
    address: str
    device: str
    listener: int | None
    stall_after: float


@dataclass(frozen=True)
class RankFailure:
    time: float
    traceback: str
    verdict: Verdict | None  # if the code foresaw it
