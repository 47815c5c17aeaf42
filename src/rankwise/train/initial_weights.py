"""Filling a new trainer with the weights that its attempt starts from."""

import torch
import torch.distributed as dist
from torch import nn

from rankwise.config import Config
from rankwise.model import lora, weights
from rankwise.model.custom.build import seed_generators
from rankwise.model.custom.restore import build_initial
from rankwise.model.hf import hf_name
from rankwise.store.checkpoints import TensorFiles
from rankwise.train.distributed import Communicator
from rankwise.train.step import Trainer


def fill_initial_weights(trainer: Trainer, pretrained: TensorFiles | None, world: Communicator) -> None:
    """Give the trainer the weights of step 0, which are the same for any layout. All ranks must call this."""
    if not trainer.config.model.is_builtin:
        _receive_from_rank_0(trainer, world)
    elif pretrained:
        is_checkpoint = "embed_tokens.weight" in pretrained.pieces  # a Hugging Face folder has longer names
        weights.load(trainer.weights(), pretrained, str if is_checkpoint else hf_name)
    else:
        config = trainer.config
        weights.initialise(trainer.weights(), config.train.seed, config.init, config.model.arch)


def fill_from_checkpoint(trainer: Trainer, checkpoint: TensorFiles, world: Communicator) -> None:
    """Give the trainer the state in a checkpoint, and under LoRA the frozen model too. All ranks must call this."""
    if not trainer.config.lora.rank:
        trainer.load(checkpoint)
        return
    _receive_from_rank_0(trainer, world)
    found = trainer.weights()[lora.FINGERPRINT].local.clone()
    trainer.load(checkpoint)
    lora.check_base(found, trainer.weights()[lora.FINGERPRINT].local)


def _build_with_adapters(config: Config) -> nn.Module:
    model = build_initial(config)
    if config.lora.rank:
        seed_generators(config.train.seed, config.train.seed)
        lora.add_adapters(model, config.lora)
    return model


@torch.no_grad()
def _receive_from_rank_0(trainer: Trainer, world: Communicator) -> None:
    """Build the model on rank 0, and send it tensor by tensor.

    A model's own code decides its initial values, and it needs the complete model for that. No other rank holds it.
    """
    tensors = {}
    if world.rank == 0:
        model = _build_with_adapters(trainer.config)
        tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
        del model
    sizes = world.broadcast({name: tensor.shape or (1,) for name, tensor in tensors.items()})
    for name, rows in trainer.weights().items():
        complete = rows.local.new_empty(sizes[name])
        if world.rank == 0:
            complete.copy_(tensors.pop(name))  # the host's memory is freed as the model is sent
        dist.broadcast(complete, src=0)
        rows.fill(0, len(complete), complete)
