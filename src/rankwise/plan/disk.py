"""The disk space that a run's checkpoints take."""

import math

from rankwise.config import Config
from rankwise.model.measured import MeasuredModel, ModelFacts
from rankwise.plan.optimizers import OPTIMIZER_COSTS
from rankwise.plan.step import FP32


def checkpoint_bytes(config: Config, shape: ModelFacts) -> int:
    """Return the size of one checkpoint: the weights in fp32, and the optimizer's state."""
    if isinstance(shape, MeasuredModel):
        return FP32 * (shape.parameters + 2 * shape.trained_parameters)
    return FP32 * shape.parameters + OPTIMIZER_COSTS[config.optim.name].state_bytes(shape)


def checkpoints_at_once(config: Config) -> int:
    """Count the checkpoints that can exist at the same time: those that are kept, and one that is being written."""
    saves = math.ceil(config.steps / config.checkpoint.every)
    return min(config.checkpoint.keep, saves) + 1
