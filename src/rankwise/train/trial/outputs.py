"""Checking what the model and the loss return."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from rankwise.model.custom.wrapper import logits_of
from rankwise.model.user_loss import ModelWithUserLoss
from rankwise.train.metrics import ROW_KEYS
from rankwise.train.trial import places
from rankwise.train.trial.building import Subject
from rankwise.train.trial.places import Mistake

LOGITS_ADVICE = "Return the logits alone, first in a tuple, or in the attribute `logits`."


def call_model(subject: Subject, ids: Tensor, **options: Any) -> Any:
    """Call the model as the trainer does."""
    if subject.config.model.hf_config:
        return subject.module(input_ids=ids, use_cache=False, **options)
    return subject.module(ids)


def compute_logits(subject: Subject, ids: Tensor, **options: Any) -> Tensor:
    """Return the model's logits. Refuse any other result."""
    output = call_model(subject, ids, **options)
    logits = logits_of(output) if not _is_empty(output) else output
    assert subject.config.model.vocab is not None
    found = _find_problem_with_logits(logits, *ids.shape, vocab=subject.config.model.vocab)
    if found:
        raise Mistake(places.of_return(subject.module, lambda: call_model(subject, ids, **options)), *found)
    return logits


def check_user_loss(model: ModelWithUserLoss, function: Callable[..., Any], ids: Tensor, *, may_overflow: bool) -> Any:
    """Refuse a result of train.loss that the trainer cannot use. Return the names of its figures."""

    def call() -> Mapping[str, Any]:
        return model.call_function(ids[:, :-1], ids[:, 1:])

    result = call()
    found = _find_problem_with_loss(result, may_overflow=may_overflow) or _find_problem_with_figures(result)
    if found:
        raise Mistake(places.of_return(function, call), *found)
    return tuple(name for name in result if name != "loss")


def locate_nan(subject: Subject, ids: Tensor) -> places.Place | None:
    """Return the line at which the model first computes a NaN."""
    with _NanFinder() as finder:
        call_model(subject, ids)
    return finder.place or subject.place


@torch.no_grad()
def has_plain_head(subject: Subject, ids: Tensor) -> bool:
    """Tell whether a transformers model returns the very tensor that its head makes of its last hidden state."""
    head = subject.module.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    seen: dict[str, Any] = {}

    def note_features(module: nn.Module, inputs: Any, output: Any) -> None:
        features = getattr(output, "last_hidden_state", None)
        if features is not None:
            seen["features"] = features, features._version

    def note_logits(module: nn.Module, inputs: Any, output: Tensor) -> None:
        seen["head"] = inputs[0], inputs[0]._version, output, output._version

    with subject.module.base_model.register_forward_hook(note_features), head.register_forward_hook(note_logits):
        output = call_model(subject, ids)
    if len(seen) < 2 or getattr(output, "aux_loss", None) is not None:
        return False
    features, features_version = seen["features"]
    read, read_version, logits, logits_version = seen["head"]
    is_unchanged = read_version == features_version and logits._version == logits_version  # also in place
    return read.is_set_to(features) and output.logits.is_set_to(logits) and is_unchanged


class _NanFinder(TorchDispatchMode):
    place: places.Place | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        is_computed = isinstance(output, Tensor) and "empty" not in func.__name__
        if self.place is None and is_computed and output.isnan().any():
            self.place = places.of_caller()
        return output


def _is_empty(output: Any) -> bool:
    return isinstance(output, tuple | list) and not output


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {list(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _find_problem_with_logits(logits: Any, rows: int, length: int, *, vocab: int) -> tuple[str, str] | None:
    """Return the problem and its fix. A vocabulary that is padded beyond model.vocab is no problem."""
    if not isinstance(logits, Tensor) or not logits.is_floating_point() or logits.ndim == 0:
        return f"The model returns {_describe(logits)} in place of its logits.", LOGITS_ADVICE
    if logits.ndim == 3 and logits.shape[:2] == (rows, length) and logits.shape[2] >= vocab:
        return None
    problem = (
        f"For ids of shape {[rows, length]}, the logits have the shape {list(logits.shape)}. "
        f"They must be [batch, position, vocab], which is {[rows, length, vocab]}."
    )
    if logits.shape[:-1] in ((rows, 1), (rows,)):
        return problem, (
            "Return the logits of all positions, also when forward gets no targets. "
            "In nanoGPT, change `x[:, [-1], :]` to `x`."
        )
    if logits.shape[:-1] == (rows, length):
        return problem, "Give the last layer as many outputs as the argument `vocab` says."
    return problem, "Do not flatten, squeeze, transpose or shift them."


def _find_problem_with_loss(result: Mapping[str, Any], *, may_overflow: bool) -> tuple[str, str] | None:
    if "loss" not in result:
        return f"The loss returns a dict with the keys {list(result)}.", 'The value to minimise needs the key "loss".'
    loss = result["loss"]
    no_gradient = "Compute it from the model's output, without .item(), .detach(), argmax or torch.no_grad()."
    if isinstance(loss, numbers.Real):
        return "The loss is a Python number, which has no gradient.", no_gradient
    if not isinstance(loss, Tensor):
        return f"The loss returns {_describe(loss)}.", 'Return a tensor with one number, or a dict with it as "loss".'
    if loss.numel() != 1:
        return f"The loss is {_describe(loss)}, but it must be one number.", "Return its mean over the tokens."
    if not loss.requires_grad:
        return "The loss has no gradient.", no_gradient
    if not may_overflow and not loss.isfinite():
        return f"The loss is {loss.item()} on random tokens.", "Look for log(0), a division by 0, or a mean of nothing."
    return None


def _find_problem_with_figures(result: Mapping[str, Any]) -> tuple[str, str] | None:
    for name, value in result.items():
        if not isinstance(name, str):
            return f"The loss returns a dict with the key {name!r}.", "Give each number a text as its name."
        if name in ROW_KEYS and name != "loss":
            return f"The loss returns {name!r}, but metrics.jsonl already has that key.", "Choose another name."
        is_number = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)
        if not is_number:
            return f"The loss returns {_describe(value)} as {name!r}.", "Only single numbers can be logged."
    return None
