"""Data parallelism with each weight cut over several ranks, by torch's FSDP2. HSDP has several replicas of that.

With the least memory, a block is gathered for each forward and each backward pass, and its gradient is reduce-scattered
after each pass. A layout with `keep_weights` gathers once a step, and one with `keep_gradients` reduces once a step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from rankwise.model.transformer import Transformer
from rankwise.plan.layout import Layout
from rankwise.train.parallel import LocalParameter, Mesh


class ShardedModel:
    """Takes a model on the meta device, and gives each rank memory for its own part only. The values are not set."""

    def __init__(
        self, model: Transformer, layout: Layout, device: torch.device, dtype: torch.dtype, reduce_dtype: torch.dtype
    ) -> None:
        from torch.distributed.device_mesh import init_device_mesh  # these take seconds to import
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        replicas, shards = layout.replicas, layout.shards
        if replicas == 1:
            mesh = init_device_mesh(device.type, (shards,))
            self.grid = Mesh(replicas, shards, dist.get_rank())
        else:
            mesh = init_device_mesh(device.type, (replicas, shards), mesh_dim_names=("replica", "shard"))
            self.grid = Mesh(replicas, shards, dist.get_rank(), mesh.get_group(0), mesh.get_group(1))
        # Casting a block's inputs would round the residual stream and the rotary tables.
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=reduce_dtype, cast_forward_inputs=False)
        for block in model.layers:
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=not layout.keep_weights)
        fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
        model.to_empty(device=device)
        self.module: Any = model
        self.parameters = {name: LocalParameter(parameter) for name, parameter in model.named_parameters()}
        self.gradient_divisor = layout.ranks
        self._layout = layout

    @contextmanager
    def accumulating(self, number: int, passes: int) -> Iterator[None]:
        """Tell FSDP what to exchange and what to free in the enclosed pass."""
        last = number == passes
        self.module.set_reshard_after_backward(last or not self._layout.keep_weights)
        self.module.set_requires_gradient_sync(last or not self._layout.keep_gradients)
        self.module.set_requires_all_reduce(last)  # between HSDP's replicas
        yield
