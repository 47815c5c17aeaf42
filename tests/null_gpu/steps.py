"""Take training steps on the null GPU, and report what one of them asks of it.

By hand: python -m tests.null_gpu --card h100 -- .venv-cuda/bin/python -m tests.null_gpu.steps llama3-1b 4 [KEY=VALUE]
"""

import gc
import json
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from rankwise.core import device as devices
from rankwise.core.hardware import Hardware
from rankwise.data.batches import plan_micro_steps
from rankwise.model.shape import resolve_shape
from rankwise.plan.auto import derive
from rankwise.plan.launches import count_launches
from rankwise.plan.layout import choose_layout, count_memory
from rankwise.recipe import load_config, parse_overrides
from rankwise.train.garbage import GarbageCollector
from rankwise.train.step import Trainer
from tests.null_gpu.child import play_rank_zero
from tests.null_gpu.counters import counting

NODE_GPUS = 4


class AttentionKernels(TorchDispatchMode):
    """Collects the names of the fused attention operators that run. The slow fallback has none."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, _, args=(), keywords=None):
        if "attention" in operation.__name__ and "backward" not in operation.__name__:
            self.names.add(operation.__name__.split("_")[4])  # _scaled_dot_product_NAME_attention
        return operation(*args, **keywords or {})


def measure_step(recipe, ranks, settings):
    """Measure the second step of rank 0. The first one compiles."""
    devices.tune_allocators()
    device = devices.claim("cuda", 0)
    config = derive(load_config(recipe, settings), 32768, None).config
    shape = resolve_shape(config.model, config.data.seq_len, 32768)
    hardware = Hardware("cuda", ranks, min(ranks, NODE_GPUS), devices.gpu_memory(), devices.gpu_has_bf16())
    layout = choose_layout(config, shape, hardware)
    passes, size = plan_micro_steps(config.train.batch, ranks, layout.micro_batch)
    batch = np.zeros((passes, size, config.data.seq_len + 1), np.int64)

    play_rank_zero(ranks)
    gc.collect()  # an earlier trainer must not be freed during this measurement
    before = torch.cuda.memory_allocated()
    trainer = Trainer(config, shape, layout, device)
    trainer.make_bf16_copies()
    trainer.step(1, batch)
    with GarbageCollector() as garbage:  # as in the loop, where nothing is collected during a step
        garbage.after(1)
        between_steps = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        start = time.process_time()
        with counting() as counts:
            trainer.step(2, batch)
        host_seconds = time.process_time() - start
        garbage.after(2)
        leaked_bytes = torch.cuda.memory_allocated() - between_steps
    found = {
        "host_seconds": host_seconds,
        "leaked_bytes": leaked_bytes,
        "layout": vars(layout),
        "compiled": trainer.compiled,
        "launches": counts.launches,
        "planned_launches": count_launches(config, shape, layout),
        "syncs": counts.sync,
        "collectives": {f"{kind} of {size}": calls for (kind, size), calls in counts.calls.items()},
        "ring_bytes": counts.ring_bytes,
        "peak_gib": (torch.cuda.max_memory_allocated() - before) / 2**30,
        "planned_gib": count_memory(config, shape, hardware, layout).total / 2**30,
    }
    if not trainer.compiled and layout.parallel == "ddp":
        with AttentionKernels() as kernels:
            trainer.step(3, batch)
        found["attention"] = sorted(kernels.names)
    dist.destroy_process_group()
    return found


def measure_steps(cases):
    """Measure several in one process, which saves importing torch for each."""
    return [measure_step(*case) for case in cases]


if __name__ == "__main__":
    print(json.dumps(measure_step(sys.argv[1], int(sys.argv[2]), parse_overrides(sys.argv[3:])), indent=2))
