"""Makes operations on a CPU keep the tensors that they would keep on a GPU, so that a login node can count them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

# Autocast runs these in fp32 on a GPU, but not on a CPU.
IN_FP32 = {"layer_norm", "group_norm", "softmax", "log_softmax", "softplus", "logsumexp", "sum", "cumsum", "norm"}
IN_FP32 |= {"pow", "__pow__", "exp", "log", "log1p", "expm1", "rsqrt", "reciprocal"}


class LikeCuda(TorchFunctionMode):
    """Replaces some operations by others whose results have the same shapes. The values do not matter."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == Tensor.is_cpu.__get__:  # type: ignore[attr-defined]
            return False
        name = getattr(func, "__name__", "")
        if name in IN_FP32 and torch.is_autocast_enabled("cpu") and kwargs.get("dtype") is None:
            args, kwargs = tree_map_only(Tensor, _widen, (args, kwargs))
        return REPLACEMENTS.get(func, func)(*args, **kwargs)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0, *rest: Any, **options: Any
) -> Tensor:
    """A GPU's fused kernels keep nothing for dropout. They take grouped keys only in bf16 and without a mask."""
    is_fp32 = query.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_grouped = query.ndim == 4 and query.shape[1] != key.shape[1]
    if is_grouped and (is_fp32 or attn_mask is not None):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, *rest, **options)
    return F.scaled_dot_product_attention(query, key, value, attn_mask, 0, *rest, **options)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """A GPU keeps one byte for each number."""
    if not training or not p:
        return input
    return torch.native_dropout(input, p, True)[0]


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    """A GPU keeps only the input, as a layer norm does, unless the weight has another dtype."""
    if weight is not None and weight.dtype != input.dtype:
        return F.rms_norm(input, normalized_shape, weight, eps)
    return F.layer_norm(input, normalized_shape, weight)


def _cross_entropy(input: Tensor, target: Tensor, *args: Any, **options: Any) -> Tensor:
    """Under autocast, a GPU takes the log-softmax in bf16, and only then converts it."""
    if input.dtype != torch.bfloat16 or input.ndim < 2 or target.is_floating_point():
        return F.cross_entropy(input, target, *args, **options)
    options.pop("label_smoothing", None)
    return F.nll_loss(F.log_softmax(input, dim=1), target, *args, **options)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: _attention,
    F.dropout: _dropout,
    F.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
    F.cross_entropy: _cross_entropy,
}
