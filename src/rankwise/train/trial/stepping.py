"""Taking a few real forward and backward passes, and finding the parameters and the state that they leave out."""

import random
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from rankwise.core.console import plural
from rankwise.errors import ignore
from rankwise.model.custom.build import seed_generators
from rankwise.model.trainable import TrainableModel
from rankwise.train.trial import places, state
from rankwise.train.trial.building import Subject
from rankwise.train.trial.calling import summarise
from rankwise.train.trial.observer import Observer, tensors_in
from rankwise.train.trial.places import Mistake
from rankwise.train.trial.without_gpu import asks_for_gpu

ROWS = 2
NUMBER = re.compile(r"\d+")
RESUME_WARNING = "So a resumed run would differ from one that never stopped."


class _FailOnInfinity(TorchDispatchMode):
    """Fails at the first infinite result. torch's anomaly mode finds only the NaN that follows later."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        is_computed = not func.is_view and "empty" not in func.__name__
        if is_computed and any(tensor.isinf().any() for tensor in tensors_in(output)):
            raise FloatingPointError
        return output


class Passes:
    """Three passes: on one batch, on another, and on the first again. Only state can make the last differ."""

    def __init__(self, subject: Subject, model: TrainableModel, observer: Observer) -> None:
        self._subject = subject
        self._model = model
        self._observer = observer
        self._trained = {name: each for name, each in subject.module.named_parameters() if each.requires_grad}
        self._with_gradient: set[Tensor] = set()
        self._changed: list[str] = []
        self._has_nan_gradient = False
        self._is_repeatable = True
        self._draws_in_python = False

    def take(self) -> None:
        """Take the passes. Refuse a loss that cannot be trained on."""
        module = self._subject.module
        with self._dropping_gradients():
            first_loss = self._take_one(seed=0)
            unstored = state.take_snapshot(module)
            buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
            self._take_one(seed=1)
            last_loss = self._take_one(seed=0)
        self._changed = state.find_changes(unstored, state.take_snapshot(module))
        if not state.find_changes(buffers, dict(module.named_buffers())):
            self._is_repeatable = bool(torch.isclose(first_loss, last_loss, rtol=1e-5, equal_nan=True))
        self._refuse_unregistered_parameters()

    def list_unused(self) -> list[str]:
        """Return the trained parameters that have got no gradient, except for experts that have got no token."""
        used = [name for name, parameter in self._trained.items() if self._is_used(parameter)]
        unused = [name for name in self._trained if name not in used]
        if self._observer.chooses or self._draws_in_python:
            used_kinds = {NUMBER.sub("N", name) for name in used}
            return [name for name in unused if NUMBER.sub("N", name) not in used_kinds]
        return unused

    def warn_of_state(self) -> list[str]:
        """Describe the state that a checkpoint would not hold."""
        found = []
        if self._changed:
            path = self._changed[0]
            problem = f"A step changes {path}, which no checkpoint holds. {RESUME_WARNING}"
            fix = "Keep it as a tensor of fixed shape, with self.register_buffer(name, tensor)."
            found.append(places.describe(self._find_owner(path), problem, fix))
        elif not self._is_repeatable:
            found.append(
                "The same batch gives another loss the second time, so the model or the loss keeps state that no "
                f"checkpoint holds, such as a global counter. {RESUME_WARNING} Keep that in a buffer of the model."
            )
        owner = state.find_extra_state(self._subject.module)
        if owner is not None:
            problem = f"No checkpoint holds what get_extra_state returns. {RESUME_WARNING}"
            found.append(places.describe(places.of_definition(owner.get_extra_state), problem, "Use a buffer."))
        return found

    def _take_one(self, seed: int) -> Tensor:
        ids = self._subject.draw_ids(ROWS, self._subject.length + 1, seed)
        seed_generators(seed, seed)
        python_state = random.getstate()
        with self._observer.watching():
            objective = self._forward(ids)
        self._draws_in_python |= random.getstate() != python_state
        if not objective.requires_grad:
            fix = "Compute them from the parameters, without .detach(), .data or torch.no_grad()."
            raise Mistake(self._subject.place, "The logits have no gradient.", fix)
        try:
            objective.backward()
        except RuntimeError as error:
            if asks_for_gpu(error):
                raise
            fix = "This happened in the backward pass. If you change a tensor in place, write x = x + y instead."
            raise Mistake(
                places.of_error(error) or self._locate_in_backward(ids, seed), summarise(error), fix
            ) from error
        if self._has_nan_gradient and self._subject.shared is None:
            fix = "Every step would be skipped. Look for sqrt(0), log(0) or a division by 0, also inside torch.where."
            raise Mistake(self._locate_in_backward(ids, seed), "A gradient is not finite on random tokens.", fix)
        return objective.detach()

    def _locate_in_backward(self, ids: Tensor, seed: int) -> places.Place | None:
        """Repeat a pass, and return the line of the forward pass whose backward pass fails or is not finite."""
        seed_generators(seed, seed)
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            ignore(RuntimeError, FloatingPointError),
            torch.autograd.set_detect_anomaly(True),  # this warns with the stack of that line
        ):
            objective = self._forward(ids)
            with _FailOnInfinity():
                objective.backward()
        stack = places.in_stack("\n".join(str(warning.message) for warning in caught))
        return places.choose(places.below_trial(reversed(stack))) or self._subject.place

    def _forward(self, ids: Tensor) -> Tensor:
        objective, _ = self._model(ids[:, :-1].contiguous(), ids[:, 1:])
        return objective

    @contextmanager
    def _dropping_gradients(self) -> Iterator[None]:
        """Note which parameters get a gradient, and free it at once. A large stand-in is not given one."""

        def drop(parameter: Tensor) -> None:
            if parameter.grad is not None:
                self._with_gradient.add(parameter)
                self._has_nan_gradient |= not parameter.grad.isfinite().all()
            parameter.grad = None

        with ExitStack() as stack:
            smallest = min(self._trained.values(), key=Tensor.numel)  # something must have a gradient
            for parameter in self._trained.values():
                if self._subject.is_stand_in(parameter) and parameter is not smallest:
                    parameter.requires_grad_(False)
                    stack.callback(parameter.requires_grad_, True)
                else:
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(drop))
            yield

    def _is_used(self, parameter: Tensor) -> bool:
        if self._subject.is_stand_in(parameter):
            return parameter in self._observer.read
        return parameter in self._with_gradient

    def _refuse_unregistered_parameters(self) -> None:
        for path, value in state.list_attributes(self._subject.module).items():
            if isinstance(value, nn.Parameter) and value.grad is not None:
                problem = f"The parameter {path} is in a plain list or dict, so it would not be trained or saved."
                fix = "Use nn.ModuleList, nn.ModuleDict or nn.ParameterList."
                raise Mistake(self._subject.origins.get(value) or self._subject.place, problem, fix)

    def _find_owner(self, path: str) -> places.Place | None:
        """Return the `forward` of the module that has an attribute."""
        owners = [module for prefix, module in self._subject.module.named_modules() if path.startswith(f"{prefix}.")]
        return places.of_definition(owners[-1]) if owners else self._subject.place


def report_unused(subject: Subject, names: list[str], *, is_certain: bool) -> list[str]:
    """Refuse a user's own model that has unused parameters. For any other model, return a warning."""
    if not names:
        return []
    problem = f"The loss does not depend on the parameter {names[0]}"
    if len(names) > 1:
        problem += f", nor on {plural(len(names) - 1, 'other')}"
    place = subject.origins.get(subject.module.get_parameter(names[0])) or subject.place
    if not subject.config.model.code:
        return [f"{problem}. Such a parameter takes memory, and only weight decay changes it."]
    fix = "Use it in forward, remove it, or freeze it with .requires_grad_(False)."
    if is_certain:
        raise Mistake(place, f"{problem}.", fix)
    return [places.describe(place, f"{problem}, at least on {subject.length} tokens.", fix)]
