"""Watching a forward pass: which blocks it calls, where it reads each parameter, and whether it routes tokens."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rankwise.model.custom.structure import find_blocks
from rankwise.train.trial import places
from rankwise.train.trial.flops import count_flops
from rankwise.train.trial.places import Place

# A model that sends its tokens to experts needs one of these operations.
CHOICES = {"topk", "sort", "argmax", "argmin", "multinomial", "nonzero", "bincount", "masked_select", "_unique2"}
CHOICES |= {"_local_scalar_dense", "max.dim", "kthvalue"}


def tensors_in(values: Any) -> list[Tensor]:
    """Return the tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def list_candidates(module: nn.Module) -> list[str]:
    """Return the paths of the modules that look like blocks. A list of blocks is replaced by its members."""
    candidates = []
    for path in find_blocks(module):
        block = module.get_submodule(path)
        if isinstance(block, nn.ModuleList):
            candidates += [f"{path}.{inner}" for inner in list_candidates(block)]
        else:
            candidates.append(path)
    return candidates


class Observer(TorchDispatchMode):
    """Collects facts about any number of passes, each inside `watching`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module
        self._blocks = {path: module.get_submodule(path) for path in list_candidates(module)}
        self._block_of = {each: path for path, block in self._blocks.items() for each in block.parameters()}
        self._open_blocks: list[str] = []
        self._calls: list[dict[str, list[Any]]] = []  # for each pass and block, the shapes of its inputs
        self._faults: dict[str, str] = {}
        self.read: set[Tensor] = set()
        self.chooses = False
        self.flops = 0  # of the last pass

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch one forward pass. All passes must get batches of the same shape."""
        self._calls.append(defaultdict(list))
        self._open_blocks = []
        self.flops = 0
        with ExitStack() as hooks, self:
            for path, block in self._blocks.items():
                hooks.enter_context(block.register_forward_pre_hook(partial(self._enter, path), prepend=True))
                hooks.enter_context(block.register_forward_hook(partial(self._leave, path)))
            yield

    def sort_blocks(self) -> tuple[tuple[str, ...], str | None]:
        """Return the blocks that FSDP can gather one by one, and the reason why the first other one is left out."""
        uses = Counter(parameter for _, parameter in self._module.named_parameters(remove_duplicate=False))
        faults = {}
        for path, block in self._blocks.items():
            own_uses = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
            calls = [one_pass[path] for one_pass in self._calls]
            if any(uses[parameter] > count for parameter, count in own_uses.items()):
                faults[path] = f"{path} shares parameters with another part of the model"
            elif calls and not any(calls):
                faults[path] = f"{path} is never called as block(x)"
            elif path in self._faults:
                faults[path] = self._faults[path]
            elif not all(calls) or any(each != calls[0] for each in calls):
                faults[path] = f"{path} is not called in the same way for every batch"
        kept = tuple(path for path in self._blocks if path not in faults)
        if not self._blocks:
            return kept, "the model has no blocks in an nn.ModuleList or nn.Sequential"
        return kept, next(iter(faults.values()), None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in tensors_in((args, kwargs)):
            if isinstance(tensor, nn.Parameter):
                self._note_read(tensor)
        if func.overloadpacket.__name__ in CHOICES or func.__name__ in CHOICES or _is_masking(func, args):
            self.chooses = True
        output = func(*args, **kwargs)
        self.flops += count_flops(func, args, kwargs, output)
        return output

    def _note_read(self, parameter: Tensor) -> None:
        self.read.add(parameter)
        path = self._block_of.get(parameter)  # type: ignore[call-overload]
        if path is not None and path not in self._open_blocks and path not in self._faults:
            self._faults[path] = f"the parameters of {path} are read outside its forward{_at(places.of_caller())}"

    def _enter(self, path: str, block: nn.Module, inputs: Any) -> None:
        self._open_blocks.append(path)
        self._calls[-1][path].append([tensor.shape for tensor in tensors_in(inputs)])

    def _leave(self, path: str, block: nn.Module, inputs: Any, output: Any) -> None:
        self._open_blocks.pop()
        if not tensors_in(output) and not dataclasses.is_dataclass(output):  # FSDP would miss its backward pass
            self._faults[path] = f"{path} returns no tensor, and no tuple, list or dict with one"


def _is_masking(func: Any, args: Sequence[Any]) -> bool:
    """Tell whether this is x[mask]."""
    return func.__name__ == "index.Tensor" and any(index.dtype == torch.bool for index in tensors_in(args[1]))


def _at(place: Place | None) -> str:
    return f", at {place}" if place else ""
