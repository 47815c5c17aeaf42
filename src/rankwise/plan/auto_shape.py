"""Chooses a shape of the built-in decoder with about `model.size` parameters, the embedding and head included."""

import math
from typing import Any

from rankwise.config import ModelConfig
from rankwise.core.console import format_count
from rankwise.errors import UserError, ignore
from rankwise.model.shape import Shape, resolve_shape

WIDTHS = (*range(32, 128, 16), *range(128, 384, 32), *range(384, 1024, 64), *range(1024, 16_385, 128))
MAX_LAYERS = 128
DEPTH_LEEWAY = 1.5  # the depth may differ by this factor from the usual one for the width
# The MLP takes up what the width and the depth leave over, within these multiples of the width.
MIN_HIDDEN_RATIO = 2
USUAL_HIDDEN_RATIO = 8 / 3
MAX_HIDDEN_RATIO = 4
MAX_EMBEDDING_SHARE = 2 / 3  # if the embedding and the head would take more of the size, they become one matrix
MAX_EXCESS = 1.25  # a size is refused if the smallest shape is more than this many times as large


def choose_shape(model: ModelConfig, vocab: int) -> Shape:
    """Return the shape that is nearest to model.size. The keys that `model` sets stay as they are."""
    assert model.size is not None
    given = {key: getattr(model, key) for key in model.model_fields_set}
    shape = _find_nearest(given, model.size, vocab)
    if 2 * shape.head_parameters > MAX_EMBEDDING_SHARE * model.size:
        shape = _find_nearest({"tie_embeddings": True} | given, model.size, vocab)
    is_free = given.keys().isdisjoint(("width", "layers", "hidden"))
    if is_free and shape.parameters > MAX_EXCESS * model.size:
        raise UserError(
            f"model.size={format_count(model.size)} is too small: with a vocabulary of {vocab:,}, the smallest model "
            f"has {format_count(shape.parameters)} parameters. Raise model.size, or tokenize with a smaller "
            "vocabulary, such as --tokenizer bytes."
        )
    return shape


def _find_nearest(given: dict[str, Any], size: int, vocab: int) -> Shape:
    """Choose the width, then the depth and then the MLP, each to close the gap that is left to the size."""
    if "width" in given:
        shape = _build(given, vocab)
        fewest, most = 1, MAX_LAYERS
    else:
        shape = _find_width(given, size, vocab)
        fewest, most = math.ceil(shape.layers / DEPTH_LEEWAY), math.floor(shape.layers * DEPTH_LEEWAY)
    if "layers" not in given:
        layers = shape.layers + round(shape.layers * (size - shape.parameters) / shape.block_parameters)
        shape = _build(given | {"width": shape.width, "layers": min(max(layers, fewest), most)}, vocab)
    if "hidden" in given or given.keys() >= {"width", "layers"}:
        return shape
    missing_rows = (size - shape.parameters) / (3 * shape.width * shape.layers)
    ratio = (shape.hidden + missing_rows) / shape.width
    hidden = _round_hidden(shape.width, min(max(ratio, MIN_HIDDEN_RATIO), MAX_HIDDEN_RATIO))
    return _build(given | {"width": shape.width, "layers": shape.layers, "hidden": hidden}, vocab)


def _find_width(given: dict[str, Any], size: int, vocab: int) -> Shape:
    """Return the nearest shape of the usual proportions, among the widths that suit the given keys."""
    shapes = []
    for width in WIDTHS:
        with ignore(UserError):
            shapes.append(_build(given | {"width": width}, vocab))
        if shapes and shapes[-1].parameters > size:
            break
    if not shapes:  # this suits any number of heads, or else it names the keys that contradict each other
        return _build(given | {"width": 64 * given.get("heads", 1)}, vocab)
    return min(shapes, key=lambda shape: abs(math.log(shape.parameters / size)))


def _build(keys: dict[str, Any], vocab: int) -> Shape:
    """Return the shape with these keys, and with the usual proportions for all others."""
    width = keys["width"]
    group = keys.get("kv_heads") or 1
    heads = width // (keys.get("head_dim") or _usual_head_dim(width))
    usual = {
        "layers": round(4 * (width / 128) ** 0.6),  # 12 at a width of 768 as in GPT-2, and 32 at 4096 as in Llama
        "heads": max(1, heads // group) * group,
        "hidden": _round_hidden(width, USUAL_HIDDEN_RATIO),
    }
    return resolve_shape(ModelConfig.model_construct(**usual | keys), 1, vocab)


def _usual_head_dim(width: int) -> int:
    """Return a power of two that divides the width. Narrow models get small heads, so that they have several."""
    if width >= 1024:
        return math.gcd(width, 128)
    if width >= 256:
        return math.gcd(width, 64)
    return math.gcd(width, 32)


def _round_hidden(width: int, ratio: float) -> int:
    """Round to a size that suits a GPU's tiles, in steps that are small beside the width."""
    multiple = 64 if width >= 256 else 16
    return max(1, round(width * ratio / multiple)) * multiple
