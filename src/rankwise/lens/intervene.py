"""Testing what a lens reads: steering towards a token, swapping two, removing some, and decomposing a residual."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rankwise.core import files
from rankwise.core.console import log
from rankwise.core.units import format_ranges
from rankwise.errors import UserError
from rankwise.lens import changes, page
from rankwise.lens.changes import Change
from rankwise.lens.experiment import Arm, Experiment, ExperimentPlan
from rankwise.lens.options import check_integer, split_words
from rankwise.lens.outcomes import Decomposition, Intervention, Part
from rankwise.lens.pursuit import LensVectors, SparseFit
from rankwise.lens.readout import Lens
from rankwise.lens.token_text import format_words

# The default layers, as fractions of the model's depth. Steering adds up over layers, so it takes only one.
ONE_LAYER = (0.8, 0.8)
MANY_LAYERS = (0.25, 0.9)
MAX_STRENGTH = 1000
MAX_PARTS = 100
MAX_COSINE = 0.9999  # of two vectors that can be swapped


@dataclass(frozen=True)
class Request:
    """The arguments that all interventions share."""

    lens: Lens
    prompt: list[int]
    layers: str | Sequence[int] | None
    max_tokens: int
    seed: int
    html: Path | None

    def __post_init__(self) -> None:
        check_integer("max_tokens", self.max_tokens, 0)
        check_integer("seed", self.seed, 0)
        if self.html:
            files.check_page(self.html, "--html")
            page.check_comparison(self.lens, self.prompt)

    def pick_layers(self, default: tuple[float, float]) -> list[int]:
        """Return the layers of --layers, or else the fitted layers that are in or nearest to a range of depths."""
        fitted = self.lens.pick_layers(self.layers)
        if self.layers is not None:
            return fitted
        low, high = (int(depth * (self.lens.last_layer + 1)) for depth in default)
        inside = [layer for layer in fitted if low <= layer <= high]
        return inside or [min(fitted, key=lambda layer: abs(2 * layer - low - high))]


def steer(request: Request, word: str, strength: float) -> Intervention:
    _check_strength(strength)
    lens = request.lens
    token = lens.find_token(word, "--token")
    by_layer = {}
    for layer in request.pick_layers(ONE_LAYER):
        (vector,) = _vectors(lens, [token], layer)
        by_layer[layer] = changes.steer(vector, strength)
    action = f"Steering towards {lens.token_text(token)!r}"
    return _run(request, action, [token], by_layer, strength, Intervention)


def swap(request: Request, from_word: str, to_word: str, strength: float) -> Intervention:
    _check_strength(strength)
    lens = request.lens
    tokens = [lens.find_token(from_word, "--from"), lens.find_token(to_word, "--to")]
    from_text, to_text = map(lens.token_text, tokens)
    if tokens[0] == tokens[1]:
        raise UserError(f"--from and --to are both {from_text!r}. Give two different tokens.")
    by_layer = {}
    for layer in request.pick_layers(MANY_LAYERS):
        vectors = _vectors(lens, tokens, layer)
        one, other = vectors.cpu()
        if torch.cosine_similarity(one, other, dim=0).abs() > MAX_COSINE:
            raise UserError(
                f"{from_text!r} and {to_text!r} have the same direction at layer {layer}, so they cannot be swapped. "
                "Give other tokens or other --layers."
            )
        by_layer[layer] = changes.swap(vectors, strength)
    return _run(request, f"Swapping {from_text!r} and {to_text!r}", tokens, by_layer, strength, Intervention)


def ablate(request: Request, words: str | Sequence[str], strength: float) -> Intervention:
    _check_strength(strength)
    lens = request.lens
    tokens = list(dict.fromkeys(lens.find_token(word, "--token") for word in split_words(words, "--token")))
    by_layer = {}
    for layer in request.pick_layers(MANY_LAYERS):
        by_layer[layer] = changes.ablate(_vectors(lens, tokens, layer), strength)
    action = f"Removing {format_words([lens.token_text(token) for token in tokens])}"
    return _run(request, action, tokens, by_layer, strength, Intervention)


def decompose(request: Request, k: int) -> Decomposition:
    """Fit the residual at the prompt's last position, and then run the model without the part that was fitted."""
    lens = request.lens
    most = min(MAX_PARTS, lens.decoder.width)
    if not isinstance(k, int) or not 1 <= k <= most:
        raise UserError(f"-k {k} should be a whole number from 1 to {most}.")
    layers = request.pick_layers(ONE_LAYER)
    residuals = lens.residuals(request.prompt, layers).plain[:, -1]
    if len(request.prompt) - 1 not in lens.fitted_positions:
        log.warning(f"The prompt ends at position {len(request.prompt) - 1}. {lens.explain_unfitted()}")

    random = changes.random_direction(lens.decoder.width, request.seed)
    parts = {}
    explained = {}
    control_explained = {}
    by_layer = {}
    for layer, residual in zip(layers, residuals, strict=True):
        vectors = LensVectors(lens.decoder.head[: lens.vocab], lens.matrices[layer])
        fit = vectors.fit(residual, k)
        parts[layer] = _list_parts(lens, fit, float(residual.norm()))
        explained[layer] = fit.explained
        control_explained[layer] = vectors.fit(random, k).explained
        by_layer[layer] = changes.at_end_of_prompt(changes.ablate(fit.vectors.to(residual), 1))
    found = {"parts": parts, "explained": explained, "control_explained": control_explained}
    return _run(request, "Removing the parts from the last position", [], by_layer, 1, Decomposition, **found)


def _run(
    request: Request,
    action: str,
    named_tokens: list[int],
    by_layer: dict[int, Change],
    strength: float,
    result_class: type[Intervention],
    **more_fields: Any,
) -> Any:
    """Continue the prompt before the changes, after them and with the control, and write the page if it is wanted."""
    lens = request.lens
    plan = ExperimentPlan(request.prompt, by_layer, named_tokens, request.seed)
    experiment = Experiment(lens, plan)
    try:
        runs = {arm: experiment.continuation(arm, request.max_tokens) for arm in Arm}
    except torch.OutOfMemoryError:
        raise UserError(
            f"Three copies of a prompt of {len(request.prompt):,} tokens do not fit on {lens.decoder.device}. "
            "Shorten the prompt, or lower --max-tokens."
        ) from None
    noun = "layer" if len(by_layer) == 1 else "layers"
    description = f"{action} at {noun} {format_ranges(by_layer)}, with strength {strength:g}"
    result = result_class(
        description=description,
        layers=list(by_layer),
        before=runs[Arm.BEFORE],
        after=runs[Arm.AFTER],
        control=runs[Arm.CONTROL],
        **more_fields,
    )

    texts = {arm: run.text for arm, run in runs.items()}
    make_page = partial(page.compare, plan=plan, description=description, texts=texts)
    if request.html:
        page.write(request.html, make_page(lens))
    if page.can_compare(lens, request.prompt):
        result.offer_page(lens, make_page)
    return result


def _vectors(lens: Lens, tokens: list[int], layer: int) -> Tensor:
    """Return the tokens' lens vectors, and refuse one that has no direction."""
    vectors = lens.vectors(tokens, layer)
    for token, vector in zip(tokens, vectors, strict=True):
        if not vector.any():
            raise UserError(f"The lens vector of {lens.token_text(token)!r} is 0 at layer {layer}. Give another word.")
    return vectors


def _list_parts(lens: Lens, fit: SparseFit, residual_norm: float) -> list[Part]:
    """Return the tokens of a fit, starting with the largest."""
    parts = []
    for token, weight, vector in zip(fit.tokens, fit.weights.tolist(), fit.vectors, strict=True):
        size = weight * float(vector.norm()) / residual_norm
        parts.append(Part(token=lens.token_text(token), id=token, weight=weight, size=size))
    return sorted(parts, key=lambda part: -part.size)


def _check_strength(strength: float) -> None:
    if not isinstance(strength, int | float) or math.isnan(strength) or abs(strength) > MAX_STRENGTH:
        raise UserError(
            f"--strength {strength} should be a number from -{MAX_STRENGTH} to {MAX_STRENGTH}, such as 0.2."
        )
