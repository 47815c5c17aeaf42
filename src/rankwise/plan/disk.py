"""The disk space that a run's checkpoints take."""

import math

from rankwise.config import Config
from rankwise.model.measured import MeasuredModel, ModelFacts
from rankwise.plan.optimizers import find_cost
from rankwise.plan.step import FP32, count_trained


def checkpoint_bytes(config: Config, shape: ModelFacts) -> int:
    """Return the size of one checkpoint: the weights in fp32, and the optimizer's state. LoRA saves no frozen one."""
    size = find_cost(config.optim.name, shape).state_bytes(shape)
    size += FP32 * (count_trained(shape) if config.lora.rank else shape.parameters)
    if isinstance(shape, MeasuredModel):
        size += shape.stored_buffer_bytes
    return size


def checkpoints_at_once(config: Config, first_step: int = 0) -> int:
    """Count the checkpoints that can exist at the same time: those that are kept, and one that is being written.

    A branch has none from before its `first_step`.
    """
    checkpoint = config.checkpoint
    for_good = 0
    if checkpoint.keep_every:
        for_good = config.steps // checkpoint.keep_every - first_step // checkpoint.keep_every
    saves = config.steps if checkpoint.minutes else math.ceil(config.steps / checkpoint.every)
    return min(checkpoint.keep, saves) + for_good + 1
