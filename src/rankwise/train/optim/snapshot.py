"""Saving all that a torch optimizer holds, without pickling it, in a form that fits any number of ranks.

`state_dict` would miss a counter in an attribute or an inner optimizer, and `load_state_dict` would change the dtype of
the state. So a snapshot follows the optimizer's attributes. Each tensor is stored under its path, and all else as one
JSON text. In that text every value that is not plain is a pair of its kind and its content.
"""

import json
from collections import deque
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankwise.errors import UserError
from rankwise.model import weights
from rankwise.model.weights import Rows
from rankwise.store.checkpoints import TensorFiles
from rankwise.train.parallel import Weight

ROOT = "optimizer"
STRUCTURE = "optimizer-structure"
SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "deque": deque}


class Snapshots:
    """Takes and restores snapshots of one optimizer, which must be new. With `has_rows` it works on a rank's rows."""

    def __init__(self, optimizer: Any, weight_of: Mapping[Any, Weight], *, has_rows: bool) -> None:
        self._optimizer = optimizer
        self._weight_of = weight_of
        self._has_rows = has_rows
        # A resume builds the optimizer again, so it gets these objects again. It could not make any others.
        self._first_objects = self._write().object_paths

    def take(self) -> dict[str, Rows]:
        """Return the tensors for a checkpoint."""
        writer = self._write()
        for path in sorted(writer.object_paths - self._first_objects):
            raise UserError(
                f"{type(self._optimizer).__name__} has put an object in {path}, which a checkpoint cannot hold. "
                "Keep tensors, numbers, texts, lists and dicts there, or make the object in __init__."
            )
        text = bytearray(json.dumps(writer.structure).encode())
        return writer.tensors | {STRUCTURE: Rows(torch.frombuffer(text, dtype=torch.uint8), 0, on_every_shard=True)}

    def restore(self, source: TensorFiles) -> None:
        """Give the optimizer the state in a checkpoint."""
        (piece,) = source.pieces[STRUCTURE]
        text = torch.empty(piece.stop, dtype=torch.uint8)
        weights.load({STRUCTURE: Rows(text, 0)}, source)
        reader = _Reader(self._weight_of, has_rows=self._has_rows)
        reader.read(json.loads(text.numpy().tobytes()), self._optimizer)
        weights.load(reader.tensors, source)
        for generator, state in reader.generators:
            generator.set_state(state)

    def _write(self) -> "_Writer":
        return _Writer(self._optimizer, self._weight_of, has_rows=self._has_rows)


class _Writer:
    """Takes an optimizer apart into `structure` and `tensors`."""

    def __init__(self, optimizer: Any, weight_of: Mapping[Any, Weight], *, has_rows: bool) -> None:
        self._weight_of = weight_of
        self._has_rows = has_rows
        self._seen_objects: set[int] = set()
        self.object_paths: set[str] = set()
        self.tensors: dict[str, Rows] = {}
        self.structure = self._write(optimizer, ROOT, owner=None)

    def _write(self, value: Any, path: str, owner: Any) -> Any:
        """Describe a value. `owner` is the parameter under which it stands in a dict, as in `state[parameter]`."""
        if isinstance(value, np.generic):
            return ["numpy", [value.dtype.name, value.item()]]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor):
            return self._write_tensor(value, path, owner)
        if isinstance(value, torch.Generator):
            return ["generator", self._write_tensor(value.get_state(), path, owner=None)]
        if isinstance(value, dict):
            return ["dict", self._write_items(value, path, owner)]
        for kind, sequence_type in SEQUENCES.items():
            if isinstance(value, sequence_type):
                items = [self._write(item, f"{path}.{index}", owner) for index, item in enumerate(value)]
                return [kind, {"items": items, "limit": getattr(value, "maxlen", None)}]
        return self._write_object(value, path)

    def _write_items(self, table: dict[Any, Any], path: str, owner: Any) -> list[Any]:
        items = []
        for key, value in table.items():
            if isinstance(key, Tensor) and key in self._weight_of:
                content = self._write(value, f"{path}.{self._weight_of[key].name}", owner=key)
            else:
                content = self._write(value, f"{path}.{key}", owner)
            items.append([self._write(key, f"{path}.key", owner=None), content])
        return items

    def _write_tensor(self, tensor: Tensor, path: str, owner: Any) -> Any:
        if tensor in self._weight_of:
            return ["parameter", self._weight_of[tensor].name]
        description: dict[str, Any] = {"path": path, "dtype": str(tensor.dtype).removeprefix("torch.")}
        rows = Rows(torch.atleast_1d(tensor.detach()), 0, on_every_shard=True, may_be_infinite=True)
        if owner is not None and tensor.shape == owner.shape:
            description["shaped_like"] = self._weight_of[owner].name
            if self._has_rows:
                rows = rows._replace(start=self._weight_of[owner].start, on_every_shard=False)
        elif self._has_rows and tensor.ndim > 0:
            raise UserError(
                f"An elementwise optimizer must keep each tensor in self.state[parameter], in that parameter's shape, "
                f"but {path} is not kept like that. Move it there, or set elementwise = False."
            )
        else:
            description |= {"shape": tensor.shape, "on_host": tensor.is_cpu}
        self.tensors[path] = rows
        return ["tensor", description]

    def _write_object(self, value: Any, path: str) -> Any:
        """Describe an object by its attributes. A function, for example, has no state and is left as it is."""
        self.object_paths.add(path)
        is_code = callable(value) or isinstance(value, ModuleType)
        if is_code or not hasattr(value, "__dict__") or id(value) in self._seen_objects:
            return ["unchanged", None]
        self._seen_objects.add(id(value))
        return ["object", self._write(vars(value), path, owner=None)]


class _Reader:
    """Puts a structure into an optimizer. The tensors that it lists still have to be filled."""

    def __init__(self, weight_of: Mapping[Any, Weight], *, has_rows: bool) -> None:
        self._weight_of = weight_of
        self._has_rows = has_rows
        self._parameters = {weight.name: parameter for parameter, weight in weight_of.items()}
        self._device = next(iter(weight_of)).device
        self.tensors: dict[str, Rows] = {}
        self.generators: list[tuple[torch.Generator, Tensor]] = []

    def read(self, stored: Any, present: Any = None) -> Any:
        """Return a stored value. It is put into the `present` one if possible, since others may refer to that."""
        if not isinstance(stored, list):
            return stored
        kind, content = stored
        match kind:
            case "numpy":
                return np.dtype(content[0]).type(content[1])
            case "parameter":
                return self._parameters[content]
            case "tensor":
                return self._read_tensor(content, present)
            case "generator":
                generator = present or torch.Generator(self._device)
                self.generators.append((generator, self.read(content)))
                return generator
            case "dict":
                return self._read_dict(content, present if isinstance(present, dict) else {})
            case "object":
                self.read(content, vars(present))
                return present
            case "unchanged":
                return present
        return self._read_sequence(kind, content, present)

    def _read_dict(self, items: list[Any], table: dict[Any, Any]) -> dict[Any, Any]:
        for stored_key, stored_value in items:
            key = self.read(stored_key)
            table[key] = self.read(stored_value, table.get(key))
        return table

    def _read_sequence(self, kind: str, content: dict[str, Any], present: Any) -> Any:
        present_items = dict(enumerate(present)) if isinstance(present, SEQUENCES[kind]) else {}
        items = [self.read(stored, present_items.get(index)) for index, stored in enumerate(content["items"])]
        if kind == "tuple":
            return tuple(items)
        if kind == "deque":
            return deque(items, content["limit"])
        if isinstance(present, list):
            present[:] = items
            return present
        return items

    def _read_tensor(self, description: dict[str, Any], present: Any) -> Tensor:
        start = 0
        if "shaped_like" in description:
            parameter = self._parameters[description["shaped_like"]]
            shape = parameter.shape
            device = self._device
            if self._has_rows:
                start = self._weight_of[parameter].start
        else:
            shape = torch.Size(description["shape"])
            device = "cpu" if description["on_host"] else self._device
        dtype = getattr(torch, description["dtype"])
        tensor = present
        if not isinstance(present, Tensor) or (present.shape, present.dtype) != (shape, dtype):
            tensor = torch.empty(shape, dtype=dtype, device=device)
        self.tensors[description["path"]] = Rows(torch.atleast_1d(tensor.detach()), start)
        return tensor
