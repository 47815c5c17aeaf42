"""The optimizers that `optim.name` chooses among.

To add one, write its module in this package, and add its name to `OPTIMIZERS` below, to `OptimConfig.name` in
config.py and to the table of costs in plan/optimizers.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from rankwise.config import OptimConfig
from rankwise.model.trainable import Role
from rankwise.model.weights import Rows
from rankwise.store.checkpoints import TensorFiles
from rankwise.train.optim.adamw import AdamW
from rankwise.train.optim.muon import Muon
from rankwise.train.optim.user import UserOptimizer
from rankwise.train.parallel import Mesh, Weight


class Optimizer(Protocol):
    """Updates this rank's rows of some of the weights."""

    def state(self) -> dict[str, Rows]:
        """Return this rank's rows of the optimizer's state, by their names in a checkpoint."""

    def load(self, source: TensorFiles) -> None:
        """Fill the state from a checkpoint, after the weights have been filled from it."""

    def step(self, lr_factor: float, divisor: Tensor, skip: Tensor, step: int = 1) -> None:
        """Update the weights from their gradients divided by `divisor`. Change nothing if `skip` is 1.

        `divisor` and `skip` are tensors on the device, so that the host need not wait for their values. `step` is the
        run's step, counted from 1.
        """


@dataclass(frozen=True)
class OptimizerSetup:
    """All that an optimizer is built from, apart from its weights."""

    config: OptimConfig
    mesh: Mesh
    dtype: torch.dtype  # of the matmuls
    compiled: bool


@dataclass(frozen=True)
class OptimizerKind:
    """One value of `optim.name`."""

    build: Callable[[Sequence[Weight], OptimizerSetup], list[Optimizer]]  # together, they update every weight
    lr_keys: tuple[str, ...]  # the settings to lower if a run diverges


def _build_adamw(weights: Sequence[Weight], setup: OptimizerSetup) -> list[Optimizer]:
    """Use AdamW for all weights."""
    return [AdamW(weights, setup.config, compiled=setup.compiled)]


def _build_muon(weights: Sequence[Weight], setup: OptimizerSetup) -> list[Optimizer]:
    """Use Muon for the matrices inside the blocks, and AdamW for the embeddings, the output head and the norms."""
    matrices = [weight for weight in weights if weight.role is Role.HIDDEN_MATRIX]
    others = [weight for weight in weights if weight.role is not Role.HIDDEN_MATRIX]
    optimizers: list[Optimizer] = []
    if others:
        optimizers.append(AdamW(others, setup.config, compiled=setup.compiled))
    if matrices:
        optimizers.append(Muon(matrices, setup.config, setup.mesh, setup.dtype, compiled=setup.compiled))
    return optimizers


def _build_user_optimizer(weights: Sequence[Weight], setup: OptimizerSetup) -> list[Optimizer]:
    """Use the optimizer in optim.code for all weights."""
    return [UserOptimizer(weights, setup.config, setup.mesh)]


def find_optimizer(config: OptimConfig) -> OptimizerKind:
    """Return the optimizer that the settings choose."""
    if config.code:
        return OptimizerKind(_build_user_optimizer, lr_keys=("optim.lr",))
    return OPTIMIZERS[config.name]


OPTIMIZERS = {
    "adamw": OptimizerKind(_build_adamw, lr_keys=("optim.lr",)),
    "muon": OptimizerKind(_build_muon, lr_keys=("optim.muon_lr", "optim.lr")),
}
