"""The learning-rate schedules."""

import math

from rankwise.config import OptimConfig


def schedule(optim: OptimConfig, step: int, steps: int) -> float:
    """Return the fraction of the peak learning rate at `step`, counted from 1, in a run of `steps` steps."""
    warmup = optim.warmup_steps(steps)
    if step <= warmup:
        return step / warmup

    # `height` falls from 1 at the peak rate to 0 at the minimum rate.
    steps_after_warmup = steps - warmup
    if optim.schedule == "cosine":
        angle = math.pi * (step - warmup) / steps_after_warmup
        height = (1 + math.cos(angle)) / 2
    elif optim.schedule == "wsd" and optim.decay_fraction:
        decay_steps = min(optim.decay_fraction * steps, steps_after_warmup)
        height = min(1.0, (steps - step) / decay_steps)
    else:
        return 1.0
    return optim.min_lr_ratio + (1 - optim.min_lr_ratio) * height
