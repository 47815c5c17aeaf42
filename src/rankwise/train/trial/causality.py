"""Finding out whether a position's logits depend on tokens that it must not see.

The model gets two sequences that differ only in some tokens, and the logits of the other positions must agree.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from rankwise.errors import ignore
from rankwise.model.custom.build import seed_generators
from rankwise.train.trial import places
from rankwise.train.trial.building import Subject
from rankwise.train.trial.observer import tensors_in
from rankwise.train.trial.outputs import compute_logits
from rankwise.train.trial.places import Mistake, Place

# Rounding moves logits by about a millionth of what another token does. A leak moves them by a hundredth or more.
TOLERANCE = 1e-3
OPT_OUT = "sees_later_tokens"


def check_causal(subject: Subject, *, routes_tokens: bool) -> list[str]:
    """Refuse a model that can see later tokens. Return warnings. This changes the weights."""
    if getattr(subject.module, OPT_OUT, False) or subject.length < 2:
        return []
    if subject.shared is None:
        _shake(subject.module)
    ids = subject.draw_ids(1, subject.length, seed=2)
    warnings = []
    for is_training in (False, True):
        _set_mode(subject.module, is_training=is_training)
        with torch.no_grad():
            logits = _seeded_logits(subject, ids)
            if not logits.isfinite().any():
                return ["rankwise could not check that the model is causal: with random weights, its logits are NaN."]
            cut = _find_leak(subject, ids, logits)
        if cut is not None:
            warnings = _report_leak(subject, ids, cut, routes_tokens=routes_tokens)
            break
    subject.module.train()
    return warnings


@torch.no_grad()
def separates_chats(subject: Subject) -> bool:
    """Tell whether a transformers model computes a sequence as if it were alone, when position_ids restart at it."""
    length = max(2, subject.length)
    cut = length // 2
    ids = subject.draw_ids(1, length, seed=3)
    positions = torch.cat([torch.arange(cut), torch.arange(length - cut)])[None].to(subject.device)
    subject.module.eval()
    is_separate = False
    with ignore(Exception):  # it may take no position_ids
        alone = compute_logits(subject, ids[:, cut:])
        packed = compute_logits(subject, ids, position_ids=positions)
        is_separate = _distance(packed[:, cut:], alone) < TOLERANCE * _distance(packed[:, :1], alone[:, :1])
    subject.module.train()
    return is_separate


@torch.no_grad()
def _shake(model: nn.Module) -> None:
    """Add noise to the weights. A head or a branch that starts at zero would hide a leak until it is trained."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        noise = torch.randn_like(parameter)
        if parameter.ndim < 2:
            parameter.add_(0.1 + 0.1 * noise.abs())  # a positive number stays positive
        else:
            parameter.add_(noise, alpha=0.5 / max(1, *parameter.shape[1:]) ** 0.5)


def _set_mode(model: nn.Module, *, is_training: bool) -> None:
    model.train(is_training)
    for module in model.modules():
        if isinstance(module, nn.Dropout):  # inside an expert, its mask depends on how many tokens that expert gets
            module.eval()


def _seeded_logits(subject: Subject, ids: Tensor) -> Tensor:
    seed_generators(0, 0)
    return compute_logits(subject, ids)


def _change_from(subject: Subject, ids: Tensor, cut: int) -> Tensor:
    """Return the sequence with other tokens from position `cut` on."""
    others = subject.draw_ids(1, subject.length, seed=4)
    others = torch.where(others == ids, (ids - 1).abs(), others)
    return torch.cat([ids[:, :cut], others[:, cut:]], dim=1)


def _distance(one: Tensor, other: Tensor) -> float:
    """Return the largest difference. Logits of -inf, as for a padded vocabulary, do not count."""
    return float((one.float() - other.float()).nan_to_num(0, 0, 0).abs().max())


def _find_leak(subject: Subject, ids: Tensor, logits: Tensor) -> int | None:
    """Return a position whose token changes earlier logits, or None. An odd one lies inside a model's chunks."""
    for cut in sorted({min(subject.length // 2 | 1, subject.length - 1), subject.length - 1}):
        changed = _seeded_logits(subject, _change_from(subject, ids, cut))
        leak = _distance(logits[:, :cut], changed[:, :cut])
        if leak > TOLERANCE * _distance(logits[:, cut:], changed[:, cut:]):
            drift = _distance(logits, _seeded_logits(subject, ids))  # of a model that changes with each call
            if leak > 10 * drift:
                return cut
    return None


def _report_leak(subject: Subject, ids: Tensor, cut: int, *, routes_tokens: bool) -> list[str]:
    generator_state = torch.manual_seed(0).get_state()
    place = _locate_leak(subject, ids, cut) or subject.place
    is_random = not torch.equal(torch.get_rng_state(), generator_state)
    if routes_tokens and _flows_only_forward(subject, ids, cut):
        if is_random:  # the random numbers have gone to other tokens
            return []
        problem = "Later tokens change how earlier tokens are routed, as when an expert is full."
        return [places.describe(place, problem, "So the loss may look a little better than it is.")]

    problem = f"The model can see later tokens: changing token {cut} and those after it changes earlier logits."
    if subject.config.model.hf_config:
        raise Mistake(None, problem, "Choose a causal model. Some configs need model.args.is_decoder=true.")
    fix = (
        "It would learn to copy the answer. Give attention is_causal=True or a causal mask, and do not average or "
        f"normalise over positions. If you want this, set self.{OPT_OUT} = True in the model."
    )
    raise Mistake(place, problem, fix)


def _flows_only_forward(subject: Subject, ids: Tensor, cut: int) -> bool:
    """Tell whether the earlier logits have no gradient to the later tokens. Then only choices can depend on those."""
    with _embeddings_as_leaves(subject.module, ids) as leaves:
        earlier = _seeded_logits(subject, ids)[:, :cut]
    if not leaves:
        return False
    earlier.nan_to_num(0, 0, 0).square().sum().backward()
    subject.module.zero_grad()
    grads = [leaf.grad.abs() for leaf in leaves if leaf.grad is not None]
    return all(grad[:, cut:].max() <= TOLERANCE * grad[:, :cut].max() for grad in grads)


@contextmanager
def _embeddings_as_leaves(model: nn.Module, ids: Tensor) -> Iterator[list[Tensor]]:
    leaves = []

    def replace(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if output.shape[:-1] != ids.shape:
            return output
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(replace))
        yield leaves


@torch.no_grad()
def _locate_leak(subject: Subject, ids: Tensor, cut: int) -> Place | None:
    """Return the line of the first operation whose result differs at the earlier positions."""
    recordings = []
    for sequence in (ids, _change_from(subject, ids, cut)):
        with _Recorder(subject.length, cut) as recorder:
            _seeded_logits(subject, sequence)
        recordings.append(recorder.results)
    for (place, one), (_, other) in zip(*recordings, strict=False):
        if one.shape != other.shape or _distance(one, other) > 1e-5 * _distance(one, torch.zeros_like(one)):
            return place
    return None


class _Recorder(TorchDispatchMode):
    """Keeps the earlier positions of each operation's result. Any dimension as long as the sequence counts as it."""

    def __init__(self, length: int, cut: int) -> None:
        super().__init__()
        self._length = length
        self._cut = cut
        self.results: list[tuple[Place | None, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if func.is_view or "empty" in func.__name__:
            return output
        for tensor in tensors_in(output)[:1]:
            if self._length in tensor.shape and tensor.numel() and not tensor.is_complex():
                earlier = tuple(slice(self._cut if size == self._length else None) for size in tensor.shape)
                self.results.append((places.of_caller(), tensor[earlier].clone()))
        return output
