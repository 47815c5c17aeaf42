"""Measures the peak of live tensors in a real training step, to compare it with the estimate."""

import gc
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist

from rankwise.core.hardware import Hardware
from rankwise.data.batches import plan_micro_steps
from rankwise.model import weights
from rankwise.model.shape import resolve_shape
from rankwise.plan.layout import choose_layout, count_memory
from rankwise.recipe import load_config
from rankwise.train.step import Trainer

DEFAULTS = {
    "train.compile": False,
    "train.activation_checkpointing": False,
    "train.parallel": "ddp",
    "model.tie_embeddings": False,
}


def measure(settings, device="cpu"):
    """Return the estimated and the measured bytes of this rank. The caller must have joined a process group."""
    config = load_config("tiny", DEFAULTS | settings)
    return compare(config, resolve_shape(config.model, config.data.seq_len), device)


def compare(config, shape, device):
    """Do the same for any model, given its shape or what the trial has measured."""
    ranks = dist.get_world_size()
    hardware = Hardware(device, ranks, ranks, memory=2**60, bf16=True)
    layout = choose_layout(config, shape, hardware)
    estimate = count_memory(config, shape, hardware, layout).total
    micro_steps, micro_batch = plan_micro_steps(config.train.batch, ranks, layout.micro_batch)
    batch = np.random.default_rng(0).integers(shape.vocab, size=(micro_steps, micro_batch, config.data.seq_len + 1))

    gc.collect()  # an earlier trainer must not be freed during this measurement
    allocated_before = torch.cuda.memory_allocated() if device == "cuda" else 0
    trainer = Trainer(config, shape, layout, torch.device(device))
    if config.model.is_builtin:
        weights.initialise(trainer.weights(), 1)
    elif device == "cpu":
        for name, rows in trainer.weights().items():
            if name not in trainer.model.module.stored_buffers():
                rows.local.normal_(std=0.02)
    trainer.make_bf16_copies()
    trainer.step(1, batch)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        trainer.step(2, batch)
        return estimate, torch.cuda.max_memory_allocated() - allocated_before
    return estimate, _bytes_between_steps(trainer) + _peak_growth_on_cpu(trainer, batch)


def _bytes_between_steps(trainer):
    """Count the weights, their bf16 copies and the optimizer's state. Views of one storage count once."""
    tensors = [rows.local for rows in (trainer.weights() | trainer.state()).values()]
    tensors += [local.parameter for local in trainer.model.parameters.values() if local.fp32_master is not None]
    storages = [tensor.untyped_storage() for tensor in tensors]
    bytes_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return sum(bytes_by_address.values())


def _peak_growth_on_cpu(trainer, batch):
    """Take a step, and return the most bytes that it had allocated and not yet freed."""
    with torch.profiler.profile(profile_memory=True) as profile:
        trainer.step(2, batch)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events))
