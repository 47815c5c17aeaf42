"""Data parallelism with the whole model on every rank.

In bf16 the matmuls read bf16 copies of their weights, so a pass casts no weight and no gradient. torch's own DDP would
then add up the gradients in bf16 too. Here they are added up in fp32 buckets instead, and each bucket is all-reduced
while the backward pass goes on. The buckets never change, so a resumed run rounds exactly as the first one did.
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
        self.missing = 0  # how many members have not had their gradient in this pass
        self._flat: Tensor | None = None
        self._work: Any = None

    def add(self, member: LocalParameter, *, first_pass: bool) -> None:
        """Move the gradient of one pass from a member into the bucket."""
        grad = member.parameter.grad
        assert grad is not None
        if member.summed_grad is None:
            self._use(torch.empty(self.size, device=grad.device))
        if first_pass:
            member.grad.copy_(grad)
        else:
            member.grad.add_(grad)
        member.parameter.grad = None
        self.missing -= 1

    def start_all_reduce(self, dtype: torch.dtype) -> None:
        assert self._flat is not None
        if dtype != self._flat.dtype:
            self._use(self._flat.to(dtype))
        self._work = dist.all_reduce(self._flat, async_op=True)

    def finish(self) -> None:
        """Wait for the all-reduce. On a GPU only the stream waits. The memory is freed with the members' gradients."""
        if self._work is not None:
            self._work.wait()
        self._flat = self._work = None

    def _use(self, flat: Tensor) -> None:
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
        self.grid = Mesh(layout.replicas, 1, dist.get_rank())
        self.parameters = _allocate(model, device, dtype if layout.keep_weights else torch.float32)
        self._reduce_dtype = reduce_dtype
        self._buckets = [Bucket()]
        for member in reversed(self.parameters.values()):  # the order in which their gradients come
            if self._buckets[-1].size >= BUCKET_ELEMENTS:
                self._buckets.append(Bucket())
            self._buckets[-1].members.append(member)
            self._buckets[-1].size += member.parameter.numel()

    @contextmanager
    def accumulating(self, number: int, passes: int) -> Iterator[None]:
        """Add the gradients of the enclosed pass to the buckets. A step's last pass also all-reduces them."""
        if passes == 1 and self.grid.replicas == 1:  # there is nothing to add up
            yield
            return
        to_reduce = list(self._buckets) if number == passes and self.grid.replicas > 1 else []

        def on_gradient(bucket: Bucket, member: LocalParameter, _: Tensor) -> None:
            bucket.add(member, first_pass=number == 1)
            while to_reduce and to_reduce[0].missing == 0:  # in the same order on every rank
                to_reduce.pop(0).start_all_reduce(self._reduce_dtype)

        with ExitStack() as hooks:
            for bucket in self._buckets:
                bucket.missing = len(bucket.members)
                for member in bucket.members:
                    hook = partial(on_gradient, bucket, member)
                    hooks.enter_context(member.parameter.register_post_accumulate_grad_hook(hook))
            yield
        assert not any(bucket.missing for bucket in self._buckets), "every parameter must get a gradient"
        if number == passes:
            for bucket in self._buckets:
                bucket.finish()


def _allocate(model: Transformer, device: torch.device, matmul_dtype: torch.dtype) -> dict[str, LocalParameter]:
    """Replace the meta parameters, with those of linear layers in `matmul_dtype` beside an fp32 master."""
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
