"""Finding what a model keeps outside its parameters and stored buffers. A checkpoint does not hold that."""

from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

MAX_DEPTH = 3  # of lists and dicts inside an attribute
MAX_ITEMS = 1000  # of each of them
TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


def list_attributes(model: nn.Module) -> dict[str, Any]:
    """Return the numbers and tensors in the plain attributes of all modules, by their paths."""
    registered = set(model.modules())
    found: dict[str, Any] = {}
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if name not in TORCH_ATTRIBUTES:
                found.update(_take_apart(f"{prefix}.{name}".lstrip("."), value, registered, MAX_DEPTH))
    return found


def take_snapshot(model: nn.Module) -> dict[str, Any]:
    """Copy the values that a checkpoint would not hold."""
    stored = model.state_dict().keys()
    values = {path: buffer for path, buffer in model.named_buffers() if path not in stored} | list_attributes(model)
    return {path: _copy(value) for path, value in values.items() if not isinstance(value, nn.Parameter)}


def find_changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Return the paths at which two snapshots differ."""
    return [path for path in before | after if not _is_equal(before.get(path), after.get(path))]


def find_extra_state(model: nn.Module) -> nn.Module | None:
    """Return a module that defines `get_extra_state`."""
    for module in model.modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            return module
    return None


def _take_apart(path: str, value: Any, registered: set[nn.Module], depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, bool | int | float | str | Tensor):
        yield path, value
    elif isinstance(value, np.ndarray | np.generic):
        yield path, value.tobytes()
    elif isinstance(value, torch.Generator):
        yield path, value.get_state()
    elif isinstance(value, nn.Module):
        if value not in registered:
            yield from value.named_parameters(prefix=path)
    elif depth:
        for suffix, item in _list_items(value)[-MAX_ITEMS:]:
            yield from _take_apart(path + suffix, item, registered, depth - 1)


def _list_items(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType):
        return [(f".{name}", item) for name, item in vars(value).items() if not name.startswith("__")]
    return []


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _is_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        is_comparable = one.shape == other.shape and one.dtype == other.dtype
        return is_comparable and torch.allclose(one, other, rtol=1e-5, atol=0, equal_nan=True)
    return type(one) is type(other) and repr(one) == repr(other)
