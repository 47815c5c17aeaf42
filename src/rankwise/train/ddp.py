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

from rankwise.errors import UserError
from rankwise.model.custom.build import replace_in_place
from rankwise.model.trainable import TrainableModel
from rankwise.plan.layout import Layout
from rankwise.plan.memory import BUCKET_ELEMENTS
from rankwise.train.parallel import LocalParameter, Mesh, allocate_like


class Bucket:
    """The gradients of neighbouring parameters in one tensor, for one all-reduce."""

    def __init__(self) -> None:
        self.members: list[LocalParameter] = []
        self.size = 0
        self.missing: set[LocalParameter] = set()  # the members that have not had their gradient in this micro-step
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
        if self._all_reduce is not None:
            raise UserError(
                "A parameter got a second gradient after the ranks had exchanged its first. Do not call backward() in "
                "the model or the loss, and give use_reentrant=False to torch.utils.checkpoint."
            )
        if member.summed_grad is None:
            self._store_in(torch.empty(self.size, device=grad.device))
        if is_first_micro_step and member in self.missing:
            member.grad.copy_(grad)
        else:
            member.grad.add_(grad)
        member.parameter.grad = None
        self.missing.discard(member)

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
            member.summed_grad = part.view(member.shape)


class ReplicatedModel:
    """Takes a model on the meta device and gives it memory. The values are not set."""

    gradient_divisor = 1

    def __init__(
        self, model: TrainableModel, layout: Layout, device: torch.device, dtype: torch.dtype, reduce_dtype: torch.dtype
    ) -> None:
        self.module = model
        self.mesh = Mesh(layout.replicas, shards=1, rank=dist.get_rank())
        matmul_dtype = dtype if layout.keep_weights and model.allows_bf16_copies() else torch.float32
        self.parameters = _allocate(model, device, matmul_dtype)
        self._reduce_dtype = reduce_dtype
        self._buckets = _make_buckets([local for local in self.parameters.values() if local.parameter.requires_grad])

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

        def on_gradient(bucket: Bucket, member: LocalParameter, _: Tensor | None = None) -> None:
            bucket.take_gradient(member, is_first_micro_step=number == 1)
            # Every rank must start its all-reduces in the same order, whichever bucket is full first.
            while to_reduce and not to_reduce[0].missing:
                to_reduce.pop(0).start_all_reduce(self._reduce_dtype)

        with ExitStack() as hooks:
            for bucket in self._buckets:
                bucket.missing = set(bucket.members)
                for member in bucket.members:
                    hook = partial(on_gradient, bucket, member)
                    hooks.enter_context(member.parameter.register_post_accumulate_grad_hook(hook))
            yield
        for bucket in self._buckets:
            for unused in list(bucket.missing):  # other ranks or micro-steps may have used it
                unused.parameter.grad = torch.zeros_like(unused.parameter)
                on_gradient(bucket, unused)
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


def _allocate(model: nn.Module, device: torch.device, matmul_dtype: torch.dtype) -> dict[str, LocalParameter]:
    """Give the parameters memory on the device. A linear layer's weight is in `matmul_dtype`, with an fp32 master."""
    linear_weights = {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
    parameters = {}
    for name, parameter in model.named_parameters():
        master = allocate_like(parameter, device)
        if parameter in linear_weights and matmul_dtype != torch.float32:
            replace_in_place(parameter, torch.empty_like(master, dtype=matmul_dtype))
            parameters[name] = LocalParameter(parameter, fp32_master=master)
        else:
            replace_in_place(parameter, master)
            parameters[name] = LocalParameter(parameter, marks=vars(parameter))
    model.to(device)  # this moves the buffers
    return parameters
