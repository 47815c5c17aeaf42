"""The model spread over the ranks.

The ranks form a grid of replicas by shards: DDP is one shard wide, FSDP one replica high, HSDP in between. The
optimizers and checkpoints see only that grid and each weight's local rows, so they have one code path for all three.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rankwise.model.transformer import Transformer
from rankwise.model.weights import Rows
from rankwise.train.layout import Layout


@dataclass(frozen=True)
class Grid:
    replicas: int
    shards: int
    rank: int
    across_replicas: Any = None  # process groups; None is all ranks
    across_shards: Any = None

    @property
    def replica(self) -> int:
        return self.rank // self.shards

    @property
    def shard(self) -> int:
        return self.rank % self.shards

    def rows_of(self, shard: int, rows: int) -> range:
        """As FSDP cuts them: equal parts rounded up, so the last shards may be short or empty."""
        part = -(-rows // self.shards)
        return range(min(rows, shard * part), min(rows, (shard + 1) * part))


@dataclass(frozen=True)
class Weight:
    """A parameter, as seen from one rank."""

    name: str
    parameter: nn.Parameter
    start: int

    @property
    def local(self) -> Tensor:
        return _local(self.parameter)

    @property
    def grad(self) -> Tensor:
        assert self.parameter.grad is not None
        return _local(self.parameter.grad)

    def rows(self, like: Tensor | None = None) -> Rows:
        """Its local rows, or those of optimizer state that is shaped like it."""
        return Rows(self.local if like is None else like, self.start)


def _local(tensor: Any) -> Tensor:
    with torch.no_grad():
        return tensor.to_local() if hasattr(tensor, "to_local") else tensor.detach()


class Spread:
    """Takes a model on the meta device, and gives each rank memory for its own part only. The values are not set."""

    def __init__(self, model: Transformer, layout: Layout, device: torch.device, dtype: torch.dtype) -> None:
        self.layout = layout
        self.grid = Grid(layout.replicas, layout.shards, dist.get_rank())
        self.module: Any = model
        if layout.parallel == "ddp":  # to_empty would spend a second on importing sympy
            empty = {name: torch.empty(weight.shape, device=device) for name, weight in model.named_parameters()}
            model.load_state_dict(empty, assign=True)
        else:
            self._shard(model, device, dtype)
            model.to_empty(device=device)
        self.weights = [
            Weight(name, parameter, self.grid.rows_of(self.grid.shard, len(parameter)).start)
            for name, parameter in model.named_parameters()
        ]
        self.is_ddp = layout.parallel == "ddp" and layout.ranks > 1
        if self.is_ddp:
            # Every rank draws or loads the same values itself, so there is nothing to broadcast.
            self.module = DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=False)

    def _shard(self, model: Transformer, device: torch.device, dtype: torch.dtype) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        grid = self.grid
        if grid.replicas == 1:
            mesh = init_device_mesh(device.type, (grid.shards,))
        else:
            mesh = init_device_mesh(device.type, (grid.replicas, grid.shards), mesh_dim_names=("replica", "shard"))
            self.grid = Grid(grid.replicas, grid.shards, grid.rank, mesh.get_group(0), mesh.get_group(1))
        # Casting a block's inputs would round the residual stream and the rotary tables.
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)

    @contextmanager
    def accumulating(self, more_to_come: bool) -> Iterator[None]:
        """Around a forward and backward pass: replicas exchange gradients only in a step's last one."""
        if self.is_ddp and more_to_come:
            with self.module.no_sync():
                yield
            return
        if self.layout.parallel == "hsdp":
            self.module.set_requires_all_reduce(not more_to_come)
        yield

    def clear_grads(self) -> None:
        for weight in self.weights:
            if not self.is_ddp:
                weight.parameter.grad = None
            elif weight.parameter.grad is not None:
                weight.grad.zero_()  # it is a view of DDP's bucket: dropping it would free nothing
