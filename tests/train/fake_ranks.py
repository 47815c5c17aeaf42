"""One rank's step of llama3-1b among 256, on tensors that have shapes and no values: fake_ranks.py RANK PARALLEL."""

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
from rankwise.data.batches import plan_passes
from rankwise.model.shape import resolve_shape
from rankwise.plan.layout import choose_layout
from rankwise.recipe import load_config
from rankwise.train.step import Trainer


class Collectives(TorchDispatchMode):
    seen = Counter()  # noqa: RUF012

    def __torch_dispatch__(self, operation, _, args=(), keywords=None):
        if operation.namespace == "c10d":
            self.seen[operation.__name__.split(".")[0].strip("_")] += 1
        return operation(*args, **keywords or {})


config = load_config("llama3-1b", {"data.path": "none", "train.compile": False, "train.parallel": sys.argv[2]})
shape = resolve_shape(config.model, config.data.seq_len)
layout = choose_layout(config, shape, Hardware("cuda", 256, 4, 94 * 10**9))
dist.init_process_group("fake", store=FakeStore(), rank=int(sys.argv[1]), world_size=256)
# A mesh reads its own ranks out of a tensor, so that one must be real.
device_mesh.init_device_mesh = unset_fake_temporarily()(device_mesh.init_device_mesh)
with FakeTensorMode(allow_non_fake_inputs=True):
    trainer = Trainer(config, shape, layout, torch.device("cpu"))
    trainer.warm_up()
    passes, size = plan_passes(config.train.batch, layout.ranks, layout.micro_batch)
    with Collectives():
        result = trainer.step(1, np.zeros((passes, size, config.data.seq_len + 1), np.int64))
held = sum(rows.local.numel() for rows in trainer.weights().values())
print(json.dumps({"share": held / shape.parameters, "result": list(result.shape), "collectives": Collectives.seen}))
