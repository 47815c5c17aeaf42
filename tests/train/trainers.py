"""What the tests of the trainer share."""

import torch.distributed as dist

from rankwise.core import device as devices
from rankwise.core.hardware import Hardware
from rankwise.model import weights
from rankwise.model.shape import resolve_shape
from rankwise.plan.layout import choose_layout
from rankwise.recipe import load_config
from rankwise.train.step import Trainer
from tests.tiny import SETTINGS

# The settings of a run that continues until the test stops it.
ENDLESS = ["train.steps=1000000", "checkpoint.every=1000000", "optim.schedule=constant"]


def build_trainer(settings, device="cpu"):
    """Build a trainer of the tiny model, as one rank of the process group that the caller has joined."""
    config = load_config("tiny", SETTINGS | settings)
    shape = resolve_shape(config.model, config.data.seq_len, 257)
    ranks = dist.get_world_size()
    layout = choose_layout(config, shape, Hardware(device, ranks, ranks, 2**34, bf16=True))
    trainer = Trainer(config, shape, layout, devices.claim(device, 0))
    weights.initialise(trainer.weights(), seed=1)
    trainer.make_bf16_copies()
    return trainer


def flip_last_bit(path):
    """Damage a file. It is replaced, because tensors that were loaded from it may be views of it."""
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
