"""Recording when each tensor is made and freed. Time is counted in operations."""

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from rankwise.train.trial.flops import count_flops
from rankwise.train.trial.observer import tensors_in

MAX_OPERATIONS = 60_000  # about half a minute
MAX_REAL_VALUES = 2**20
FOREVER = 2**40


class TooManyOperations(Exception):
    """Counting would take too long."""


@dataclass(eq=False)
class TracedMemory:
    """The memory of one tensor and its views."""

    size: int
    shape: torch.Size
    dtype: torch.dtype
    birth: int
    death: int = FOREVER
    cast_of: Tensor | None = None  # the parameter of which it is a copy
    # The results of matmuls from which elementwise work has made it. A compiled block keeps those in its place.
    sources: frozenset["TracedMemory"] = field(default_factory=frozenset)


class Tracer(TorchDispatchMode):
    """Traces code whose parameters are fake tensors, which have a shape but no values.

    Small tensors that do not come from parameters, such as ids and positions, stay real. So code can decide by them.
    """

    def __init__(self, fake_mode: FakeTensorMode) -> None:
        super().__init__()
        self._fake_mode = fake_mode
        self._living: weakref.WeakKeyDictionary[Any, TracedMemory] = weakref.WeakKeyDictionary()
        self.allocations: list[TracedMemory] = []
        self.time = 0
        self.flops = 0
        self.matmuls = 0
        self.is_backward = False

    def find(self, values: Any) -> list[TracedMemory]:
        """Return the allocations that hold the tensors in `values`."""
        storages = [tensor.untyped_storage() for tensor in tensors_in(values)]
        return [self._living[storage] for storage in storages if storage in self._living]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func.namespace == "prim":
            return func(*args, **kwargs)
        if self.time > MAX_OPERATIONS:
            raise TooManyOperations(f"a pass has more than {MAX_OPERATIONS:,} operations")
        inputs = tensors_in((args, kwargs))
        _check_lookup(func, args)
        if _is_large(inputs, args):
            with self._fake_mode:
                output = func(*args, **kwargs)
        else:
            output = func(*args, **kwargs)

        flops = count_flops(func, args, kwargs, output)
        self.flops += flops
        if flops:
            self.matmuls += 1
        if func is not torch.ops.aten._unsafe_view.default:
            self._record(func, inputs, output, is_elementwise=not flops and not _is_random(func))
            self.time += 1
        return output

    def _record(self, func: Any, inputs: list[Tensor], output: Any, *, is_elementwise: bool) -> None:
        input_storages = [tensor.untyped_storage() for tensor in inputs]
        for tensor in tensors_in(output):
            storage = tensor.untyped_storage()
            if storage in self._living or any(storage is each for each in input_storages):
                continue
            allocation = TracedMemory(storage.nbytes(), tensor.shape, tensor.dtype, birth=self.time)
            if self.is_backward and func is torch.ops.aten.add.Tensor:
                allocation.birth += 1  # for real tensors, autograd adds up gradients in place
            if func is torch.ops.aten._to_copy.default and isinstance(inputs[0], nn.Parameter):
                allocation.cast_of = inputs[0]
            if not is_elementwise:
                allocation.sources = frozenset([allocation])
            elif not self.is_backward:
                allocation.sources = frozenset().union(*(each.sources for each in self.find(inputs)))
            self._living[storage] = allocation
            self.allocations.append(allocation)
            weakref.finalize(storage, self._note_death, allocation).atexit = False

    def _note_death(self, allocation: TracedMemory) -> None:
        allocation.death = max(self.time, allocation.birth)


def _is_random(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags


def _is_large(inputs: list[Tensor], args: Any) -> bool:
    """Tell whether an operation would fill much real memory, as for a mask of all pairs of positions."""
    if any(isinstance(tensor, FakeTensor) for tensor in inputs):
        return False
    sizes = [tensor.numel() for tensor in inputs]
    sizes += [math.prod(arg) for arg in args if isinstance(arg, list) and all(isinstance(n, int) for n in arg)]
    return max(sizes, default=0) > MAX_REAL_VALUES


def _check_lookup(func: Any, args: Any) -> None:
    """Fail as a real embedding would, if it has too few rows for the positions."""
    if func is torch.ops.aten.embedding.default:
        table, indices = args[:2]
        if not isinstance(indices, FakeTensor) and indices.numel() and indices.max() >= len(table):
            raise IndexError("index out of range in self")
