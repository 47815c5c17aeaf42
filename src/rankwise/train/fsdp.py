"""Data parallelism with each weight split over several ranks, by torch's FSDP2. HSDP has several replicas of that.

With the least memory, a block is gathered for each forward and each backward pass, and its gradient is reduce-scattered
after each micro-step. `keep_weights` gathers it only once per step, and `keep_gradients` reduces it only once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from rankwise.model.custom.build import replace_in_place
from rankwise.model.trainable import TrainableModel
from rankwise.plan.layout import Layout
from rankwise.train.parallel import LocalParameter, Mesh, allocate_like


class ShardedModel:
    """Takes a model on the meta device, and gives each rank memory for its own part only. The values are not set."""

    def __init__(
        self, model: TrainableModel, layout: Layout, device: torch.device, dtype: torch.dtype, reduce_dtype: torch.dtype
    ) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # this takes seconds to import

        self.mesh, device_mesh = _make_meshes(layout, device)
        gathered_dtype = dtype if model.works_in_bf16() else torch.float32
        # Casting a block's inputs would round the residual stream and the rotary tables.
        policy = MixedPrecisionPolicy(param_dtype=gathered_dtype, reduce_dtype=reduce_dtype, cast_forward_inputs=False)
        _make_shardable(model)
        marks = {name: vars(parameter) for name, parameter in model.named_parameters()}  # FSDP makes new parameters
        for block in model.blocks():
            fully_shard(block, mesh=device_mesh, mp_policy=policy, reshard_after_forward=not layout.keep_weights)
        fully_shard(model, mesh=device_mesh, mp_policy=policy, reshard_after_forward=False)
        _allocate(model, device)

        self.module: Any = model
        _exchange_unused_gradients(model)
        self.parameters = {name: LocalParameter(each, marks=marks[name]) for name, each in model.named_parameters()}
        self.gradient_divisor = layout.ranks  # FSDP takes the mean over the ranks
        self._layout = layout

    @contextmanager
    def micro_step(self, number: int, count: int) -> Iterator[None]:
        """Tell FSDP what to exchange and what to free in this micro-step."""
        is_last = number == count
        self.module.set_reshard_after_backward(is_last or not self._layout.keep_weights)
        self.module.set_requires_gradient_sync(is_last or not self._layout.keep_gradients)
        self.module.set_requires_all_reduce(is_last)  # between HSDP's replicas
        yield


def _make_shardable(model: nn.Module) -> None:
    """Give each parameter the dtype in which it is kept, and give each single number a dimension, which FSDP needs."""
    for parameter in model.parameters():
        replace_in_place(parameter, torch.atleast_1d(allocate_like(parameter, parameter.device)))


def _allocate(model: nn.Module, device: torch.device) -> None:
    """Give the sharded parameters memory on the device. The buffers keep their values."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device)
    for name, values in buffers.items():
        model.get_buffer(name).copy_(values)


def _exchange_unused_gradients(model: Any) -> None:
    """Send zeros for a parameter that this rank did not use, because another rank may have used it."""
    if hasattr(model, "set_reduce_scatter_unused_params"):  # older versions of torch lack it
        model.set_reduce_scatter_unused_params(True)


def _make_meshes(layout: Layout, device: torch.device) -> tuple[Mesh, Any]:
    """Create the process groups. Return our own description of them, and torch's."""
    from torch.distributed.device_mesh import init_device_mesh

    rank = dist.get_rank()
    if layout.replicas == 1:
        return Mesh(layout.replicas, layout.shards, rank), init_device_mesh(device.type, (layout.shards,))
    device_mesh = init_device_mesh(device.type, (layout.replicas, layout.shards), mesh_dim_names=("replica", "shard"))
    mesh = Mesh(
        layout.replicas,
        layout.shards,
        rank,
        across_replicas=device_mesh.get_group("replica"),
        across_shards=device_mesh.get_group("shard"),
    )
    return mesh, device_mesh
