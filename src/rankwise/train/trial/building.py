"""Building the model for a trial. A small one gets its own initial weights, and a large one gets stand-ins."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode

from rankwise.config import Config
from rankwise.errors import ignore
from rankwise.model import lora, weights
from rankwise.model.custom import build
from rankwise.model.custom.restore import check_initial
from rankwise.model.custom.structure import find_blocks
from rankwise.model.shape import resolve_shape
from rankwise.model.transformer import Transformer
from rankwise.train.trial import places
from rankwise.train.trial.calling import explaining
from rankwise.train.trial.places import Mistake, Place
from rankwise.train.trial.state import list_attributes

MAX_REAL_PARAMETERS = 200_000_000
MAX_OWN_VALUES = 2**16  # a stand-in of up to this size has its own memory, and gets a gradient
MIN_RANDOM_VALUES = 2**24
STAND_IN_STD = 0.02
READ_ROWS = 64  # of a stand-in matrix, in a matmul


@dataclass
class Subject:
    """The model under trial: the user's own, a transformers model or the built-in decoder."""

    config: Config
    module: Any
    builds_empty: bool
    device: torch.device
    origins: dict[Tensor, Place | None] = field(default_factory=dict)  # the line that has made each parameter
    shared: Tensor | None = None  # the memory of all large stand-ins, or None if the weights are real
    length: int = 0  # of the sequences that it is tried on

    @property
    def place(self) -> Place | None:
        """The line that defines the model's `forward`."""
        return places.of_definition(self.module)

    def is_stand_in(self, tensor: Tensor) -> bool:
        """Tell whether a tensor lies in the shared memory."""
        return self.shared is not None and tensor.untyped_storage() is self.shared.untyped_storage()

    def saving_time(self) -> AbstractContextManager[Any]:
        """Return a context in which a large model computes in seconds."""
        return nullcontext() if self.shared is None else _SparseStandIns(self)

    def draw_ids(self, rows: int, length: int, seed: int) -> Tensor:
        """Return random tokens. Only the first rows of a stand-in embedding are not zero, so it gets low ids."""
        vocab = self.config.model.vocab
        assert vocab is not None
        if self.shared is not None:
            vocab = min(vocab, 1000)
        return torch.from_numpy(np.random.default_rng(seed).integers(vocab, size=(rows, length))).to(self.device)


def build_subject(config: Config, device: torch.device) -> Subject:
    """Build the model, and refuse parameters that cannot be trained."""
    origins: dict[Tensor, Place | None] = {}

    def note_origin(module: nn.Module, name: str, parameter: Tensor) -> None:
        if config.model.code and parameter not in origins:
            origins[parameter] = places.of_caller()

    with explaining("built the model"), register_module_parameter_registration_hook(note_origin):
        empty = _build_empty(config)
        is_large = empty is not None and count(empty.parameters()) > MAX_REAL_PARAMETERS
        module = empty if is_large else _build_real(config)
        builds_empty = empty is not None and (is_large or config.model.is_builtin or _are_alike(empty, module))
        subject = Subject(config, module, builds_empty, device, origins)
        _check_parameters(subject)
        if not config.model.is_builtin:
            check_initial(config, subject.module)
        if is_large:
            subject.shared = _give_stand_ins(subject.module, device)
        for parameter in subject.module.parameters():
            parameter.data = parameter.data.to(device, torch.float32)  # as in the trainer
        if config.lora.rank:
            lora.add_adapters(subject.module, config.lora)
        subject.module.to(device).train()
    return subject


def count(parameters: Iterator[nn.Parameter] | list[nn.Parameter]) -> int:
    """Add up the sizes of some parameters."""
    return sum(parameter.numel() for parameter in parameters)


def _build_empty(config: Config) -> nn.Module | None:
    """Build the model without memory for its weights. Return None if its code does not allow that."""
    if config.model.is_builtin:
        with torch.device("meta"):
            return Transformer(resolve_shape(config.model, config.data.seq_len))
    with ignore(Exception):  # if the model has a mistake, the real build shows it
        module = build.build_empty(config)
        if not any(tensor.is_meta for tensor in _list_other_tensors(module).values()):
            return module
    return None


def _build_real(config: Config) -> nn.Module:
    if not config.model.is_builtin:
        return build.build_fresh(config)
    decoder = Transformer(resolve_shape(config.model, config.data.seq_len))
    rows = {name: weights.Rows(weight, 0) for name, weight in decoder.weights().items()}
    weights.initialise(rows, config.train.seed, config.init, config.model.arch)
    return decoder


def _list_other_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the buffers and the tensors in plain attributes, by their paths."""
    parameters = set(module.parameters())
    found = dict(module.named_buffers()) | list_attributes(module)
    return {path: value for path, value in found.items() if isinstance(value, Tensor) and value not in parameters}


def _are_alike(empty: nn.Module, real: Any) -> bool:
    """Tell whether an empty model equals a real one, once it has got all that a checkpoint holds."""

    def list_shapes(module: nn.Module) -> list[Any]:
        tensors = [*module.named_parameters(), *_list_other_tensors(module).items()]
        return [(name, tensor.shape, tensor.requires_grad) for name, tensor in tensors]

    if list_shapes(empty) != list_shapes(real):
        return False
    stored = real.state_dict().keys()
    tensors = _list_other_tensors(real)
    unstored = [(tensor, tensors[path]) for path, tensor in _list_other_tensors(empty).items() if path not in stored]
    return all(torch.equal(one, other) for one, other in unstored)


def _check_parameters(subject: Subject) -> None:
    constructor = places.of_definition(type(subject.module))
    for name, parameter in subject.module.named_parameters():
        place = subject.origins.get(parameter) or constructor
        if nn.parameter.is_lazy(parameter):
            raise Mistake(place, f"The parameter {name} has no shape yet.", "Use a layer that is not lazy.")
        if not parameter.is_floating_point():
            problem = f"The parameter {name} is {parameter.dtype}, but parameters must be real floating-point numbers."
            if parameter.is_complex():
                raise Mistake(place, problem, "Keep torch.view_as_real of it, and convert that back in forward.")
            raise Mistake(place, problem, "If it is not trained, keep it with self.register_buffer(...).")
    is_trainable = any(parameter.requires_grad for parameter in subject.module.parameters())
    if not is_trainable and not subject.config.lora.rank:
        fix = "Keep layers in attributes or in an nn.ModuleList, not in a plain list, and do not freeze all of them."
        raise Mistake(constructor, "The model has no parameter to train.", fix)


def _give_stand_ins(module: nn.Module, device: torch.device) -> Tensor:
    """Give an empty model random weights. All the large ones are views of one tensor, which is returned.

    Most of a large embedding is left as zeros that nobody has written, for which the system needs no memory.
    """
    shared = torch.from_numpy(np.zeros(max(each.numel() for each in module.parameters()), np.float32))
    in_blocks = [each.numel() for path in find_blocks(module) for each in module.get_submodule(path).parameters()]
    shared[: max([MIN_RANDOM_VALUES, *in_blocks])].normal_(std=STAND_IN_STD)
    shared = shared.to(device)
    for parameter in module.parameters():
        values = shared[: parameter.numel()].view(parameter.shape)
        if parameter.ndim < 2:
            values = values + 1  # it may be the gain of a norm
        elif parameter.numel() <= MAX_OWN_VALUES:
            values = torch.randn_like(values) * STAND_IN_STD
        build.replace_in_place(parameter, values)
    return shared


class _SparseStandIns(TorchDispatchMode):
    """Multiplies by a stand-in matrix as if all but a few of its rows were zero. Any weights will do for the checks."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self._subject = subject

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and self._subject.is_stand_in(args[-1]):
            *bias, inputs, matrix = args
            stride = max(1, len(matrix) // READ_ROWS)
            args = (*bias, inputs[:, ::stride] * stride**0.5, matrix[::stride])
        return func(*args, **kwargs or {})
