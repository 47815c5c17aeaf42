"""Takes one step of llama3-1b as one of 256 ranks, on tensors that have shapes but no values.

Usage: python fake_ranks.py RANK PARALLEL. It prints what the rank held and which collectives it called, as JSON.
"""

import json
import sys
from collections import Counter

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed import device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from rankwise.core.hardware import Hardware
from rankwise.data.batches import plan_micro_steps
from rankwise.model.shape import resolve_shape
from rankwise.plan.layout import choose_layout
from rankwise.recipe import load_config
from rankwise.train.step import Trainer

RANKS = 256


class CollectiveCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d":
            name = operation.__name__.split(".")[0].strip("_")
            self.counts[name] += 1
        return operation(*args, **(kwargs or {}))


def main(rank, parallel):
    config = load_config("llama3-1b", {"data.path": "none", "train.compile": False, "train.parallel": parallel})
    shape = resolve_shape(config.model, config.data.seq_len)
    layout = choose_layout(config, shape, Hardware("cuda", RANKS, node_ranks=4, memory=94 * 10**9))
    micro_steps, micro_batch = plan_micro_steps(config.train.batch, layout.ranks, layout.micro_batch)
    batch = np.zeros((micro_steps, micro_batch, config.data.seq_len + 1), np.int64)

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
    # A mesh reads its own ranks from a tensor, so that tensor must be real.
    device_mesh.init_device_mesh = unset_fake_temporarily()(device_mesh.init_device_mesh)
    with FakeTensorMode(allow_non_fake_inputs=True):
        trainer = Trainer(config, shape, layout, torch.device("cpu"))
        trainer.make_bf16_copies()
        with CollectiveCounter() as collectives:
            result = trainer.step(1, batch)

    held = sum(rows.local.numel() for rows in trainer.weights().values())
    report = {"share": held / shape.parameters, "result": list(result.shape), "collectives": collectives.counts}
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
