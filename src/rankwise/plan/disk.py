"""The disk space that a run's checkpoints take."""

import math

from rankwise.config import Config
from rankwise.model.shape import Shape


def checkpoint_bytes(config: Config, shape: Shape) -> int:
    """A weight and two moments in fp32; Muon's matrices have one."""
    return 12 * shape.parameters - (4 * shape.block_parameters if config.optim.name == "muon" else 0)


def checkpoints_at_once(config: Config) -> int:
    return min(config.checkpoint.keep, math.ceil(config.steps / config.checkpoint.every)) + 1
