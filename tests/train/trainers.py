"""A trainer of the tiny model in this process, as one rank of the process group that the caller has joined."""

import torch.distributed as dist

from rankwise.core import device as devices
from rankwise.core.hardware import Hardware
from rankwise.model import weights
from rankwise.model.shape import resolve_shape
from rankwise.plan.layout import choose_layout
from rankwise.recipe import load_config
from rankwise.train.step import Trainer
from tests.tiny import SETTINGS


def build_trainer(settings, device="cpu"):
    config = load_config("tiny", SETTINGS | settings)
    shape = resolve_shape(config.model, config.data.seq_len, 257)
    ranks = dist.get_world_size()
    layout = choose_layout(config, shape, Hardware(device, ranks, ranks, 2**34, bf16=True))
    trainer = Trainer(config, shape, layout, devices.claim(device, 0))
    weights.initialise(trainer.weights(), seed=1)
    trainer.warm_up()
    return trainer
