"""The measured peak of live tensors in a real training step, beside the estimate. One process plays one rank."""

import gc
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist

from rankwise.core.hardware import Hardware
from rankwise.data.batches import plan_passes
from rankwise.model import weights
from rankwise.model.shape import resolve_shape
from rankwise.plan.layout import choose_layout, count_memory
from rankwise.recipe import load_config
from rankwise.train.step import Trainer


def measure(settings, device="cpu"):
    """Bytes, estimated and measured, as a rank of the process group that the caller has joined."""
    ranks = dist.get_world_size()
    fixed = {"train.compile": False, "train.activation_checkpointing": False, "train.parallel": "ddp"}
    config = load_config("tiny", fixed | {"model.tie_embeddings": False} | settings)
    shape = resolve_shape(config.model, config.data.seq_len)
    hardware = Hardware(device, ranks, ranks, 2**60, bf16=True)
    layout = choose_layout(config, shape, hardware)
    passes, size = plan_passes(config.train.batch, ranks, layout.micro_batch)
    batch = np.random.default_rng(0).integers(shape.vocab, size=(passes, size, config.data.seq_len + 1))

    gc.collect()  # an earlier trainer must not be freed during this measurement
    before = torch.cuda.memory_allocated() if device == "cuda" else 0
    trainer = Trainer(config, shape, layout, torch.device(device))
    weights.initialise(trainer.weights(), 1)
    trainer.warm_up()
    trainer.step(1, batch)
    estimate = count_memory(config, shape, hardware, layout).total
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        trainer.step(2, batch)
        return estimate, torch.cuda.max_memory_allocated() - before

    staying = [rows.local for rows in trainer.state().values()]
    staying += [local.parameter for local in trainer.model.parameters.values() if local.fp32_master is not None]
    held = sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in staying}.values())
    with torch.profiler.profile(profile_memory=True) as profile:
        trainer.step(2, batch)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    return estimate, held + peak
