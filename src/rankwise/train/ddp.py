"""Data parallelism with the complete model on every rank (DDP).

In bf16 the matmuls read bf16 copies of their weights, so a micro-step casts no weight and no gradient. torch's own DDP
would then add up the gradients in bf16 too. This module adds them up in fp32 buckets instead, and all-reduces each
bucket while the backward pass continues. The buckets never change, so a resumed run rounds exactly as the first did.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rankwise.model.transformer import Transformer
from rankwise.plan.layout import Layout
from rankwise.plan.memory import BUCKET_ELEMENTS
from rankwise.train.parallel import LocalParameter, Mesh


class Bucket:
    """The gradients of neighbouring parameters in one tensor, for one all-reduce."""

    def __init__(self) -> None:
        self.members: list[LocalParameter] = []
        self.size = 0
        self.missing = 0  # the number of members that have not had their gradient in this micro-step
        self._flat: Tensor | None = None
        self._all_reduce: Any = None

    def add_member(self, member: LocalParameter) -> None:
        """Make room for a parameter's gradient."""
        self.members.append(member)
        self.size += member.parameter.numel()

    def take_gradient(self, member: LocalParameter, *, is_first_micro_step: bool) -> None:
        """Move the gradient of one micro-step from a member into the bucket."""
        grad = member.parameter.grad
        assert grad is not None
        if member.summed_grad is None:
            self._store_in(torch.empty(self.size, device=grad.device))
        if is_first_micro_step:
            member.grad.copy_(grad)
        else:
            member.grad.add_(grad)
        member.parameter.grad = None
        self.missing -= 1

    def start_all_reduce(self, dtype: torch.dtype) -> None:
        """Start adding up the bucket over all ranks, in the background."""
        assert self._flat is not None
        if dtype != self._flat.dtype:
            self._store_in(self._flat.to(dtype))
        self._all_reduce = dist.all_reduce(self._flat, async_op=True)

    def finish(self) -> None:
        """Wait for the all-reduce. On a GPU only the stream waits. The memory is freed with the members' gradients."""
        if self._all_reduce is not None:
            self._all_reduce.wait()
        self._all_reduce = None
        self._flat = None

    def _store_in(self, flat: Tensor) -> None:
        """Make each member's summed gradient a view of `flat`."""
        self._flat = flat
        parts = flat.split([member.parameter.numel() for member in self.members])
        for member, part in zip(self.members, parts, strict=True):
            member.summed_grad = part.view_as(member.parameter)


class ReplicatedModel:
    """Takes a model on the meta device and gives it memory. The values are not set."""

    gradient_divisor = 1

    def __init__(
        self, model: Transformer, layout: Layout, device: torch.device, dtype: torch.dtype, reduce_dtype: torch.dtype
    ) -> None:
        self.module = model
        self.mesh = Mesh(layout.replicas, shards=1, rank=dist.get_rank())
        matmul_dtype = dtype if layout.keep_weights else torch.float32
        self.parameters = _allocate(model, device, matmul_dtype)
        self._reduce_dtype = reduce_dtype
        self._buckets = _make_buckets(list(self.parameters.values()))

    @contextmanager
    def micro_step(self, number: int, count: int) -> Iterator[None]:
        """Add the gradients of this micro-step to the buckets. In a step's last one, also all-reduce them."""
        if count == 1 and self.mesh.replicas == 1:  # there is nothing to add up
            yield
            return
        is_last = number == count
        to_reduce: list[Bucket] = []
        if is_last and self.mesh.replicas > 1:
            to_reduce = list(self._buckets)

        def on_gradient(bucket: Bucket, member: LocalParameter, _: Tensor) -> None:
            bucket.take_gradient(member, is_first_micro_step=number == 1)
            # Every rank must start its all-reduces in the same order, whichever bucket is full first.
            while to_reduce and to_reduce[0].missing == 0:
                to_reduce.pop(0).start_all_reduce(self._reduce_dtype)

        with ExitStack() as hooks:
            for bucket in self._buckets:
                bucket.missing = len(bucket.members)
                for member in bucket.members:
                    hook = partial(on_gradient, bucket, member)
                    hooks.enter_context(member.parameter.register_post_accumulate_grad_hook(hook))
            yield
        assert not any(bucket.missing for bucket in self._buckets), "every parameter must get a gradient"
        if is_last:
            for bucket in self._buckets:
                bucket.finish()


def _make_buckets(parameters: list[LocalParameter]) -> list[Bucket]:
    """Group the parameters from last to first, which is the order in which the backward pass reaches them."""
    buckets = [Bucket()]
    for parameter in reversed(parameters):
        if buckets[-1].size >= BUCKET_ELEMENTS:
            buckets.append(Bucket())
        buckets[-1].add_member(parameter)
    return buckets


def _allocate(model: Transformer, device: torch.device, matmul_dtype: torch.dtype) -> dict[str, LocalParameter]:
    """Replace the meta parameters with real ones. A linear layer gets one in `matmul_dtype`, and an fp32 master."""
    parameters = {}
    for name, meta in list(model.named_parameters()):
        module = model.get_submodule(name.removesuffix(".weight"))
        master = torch.empty(meta.shape, device=device)
        if isinstance(module, nn.Linear) and matmul_dtype != torch.float32:
            module.weight = nn.Parameter(torch.empty_like(master, dtype=matmul_dtype))
            parameters[name] = LocalParameter(module.weight, fp32_master=master)
        else:
            module.weight = nn.Parameter(master)
            parameters[name] = LocalParameter(module.weight)
    return parameters
