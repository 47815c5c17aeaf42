"""Building a user's own model or a transformers model, either with its initial weights or without any."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rankwise.config import Config
from rankwise.core import user_code
from rankwise.errors import UserError


def seed_generators(shared_seed: int, torch_seed: int) -> None:
    """Seed the global generators of Python and NumPy with `shared_seed`, and those of torch with `torch_seed`."""
    random.seed(shared_seed)
    np.random.seed(shared_seed % 2**32)
    torch.manual_seed(torch_seed)


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Undo the seeding that building a model does, because the caller may be a user's own program."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def build_fresh(config: Config) -> nn.Module:
    """Build the model on the CPU, as a script would after `torch.manual_seed(train.seed)`."""
    seed_generators(config.train.seed, config.train.seed)
    model = config.model
    if model.code is None:
        from rankwise.model.custom import hf  # importing transformers takes seconds

        return hf.build_fresh(model)
    arguments = user_code.restore_none(model.args)
    with redirect_stdout(sys.stderr):  # what the code prints must not end up in a command's result, such as JSON
        built = user_code.load(model.code)(vocab=model.vocab, seq_len=config.data.seq_len, **arguments)
    if not isinstance(built, nn.Module):
        raise UserError(f"model.code={model.code} returned {type(built).__name__}. It must return a torch.nn.Module.")
    return built


def build_empty(config: Config) -> nn.Module:
    """Build the model with its parameters on the meta device, where they take no memory. Its buffers are real."""
    with _parameters_on_meta():
        return build_fresh(config)


def replace_in_place(parameter: nn.Parameter, values: torch.Tensor) -> None:
    """Give a parameter other values, on any device. It stays the same object, so tied weights stay tied."""
    if parameter.is_meta == values.is_meta:
        parameter.data = values
        return
    replacement = nn.Parameter(values, parameter.requires_grad)
    vars(replacement).update(vars(parameter))  # users mark parameters with attributes
    torch.utils.swap_tensors(parameter, replacement)


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Move each parameter to the meta device as soon as a module gets it, which is before it is initialised."""

    def move(module: nn.Module, name: str, parameter: Any) -> None:
        if parameter is not None and not parameter.is_meta:
            replace_in_place(parameter, torch.empty_like(parameter, device="meta"))

    with register_module_parameter_registration_hook(move):
        yield
