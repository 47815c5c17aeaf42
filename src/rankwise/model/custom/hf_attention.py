"""Making a transformers model use `packed_attention`.

transformers lets a program register two functions under one name. The first makes the mask of each kind of layer, and
the second gets that mask and attends. For packed chats our "mask" is no tensor, but says where the chats start and how
far the layer sees. For anything else, both functions do what transformers' default does.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rankwise.model.attention import repeat_heads
from rankwise.model.packed_attention import packed_attention
from rankwise.model.packed_kernels import window_mask
from rankwise.model.packing import ChatBounds, Packing, current_packing

NAME = "rankwise_packed_sdpa"


class PackedMask(NamedTuple):
    bounds: ChatBounds
    window: int | None


def prepare_for_packing(model: Any, packing: Packing) -> dict[str, Tensor]:
    """Switch to our attention if the model allows that, and return the further arguments for its forward pass.

    A model with another kind of attention builds a mask of its own from the positions.
    """
    if _can_switch(model):
        model.set_attn_implementation(NAME)
    arguments = {"position_ids": packing.positions}
    if model.config._attn_implementation == NAME:
        # Without a mask, transformers would look for chats in the positions, and wait for the GPU to do so.
        arguments["attention_mask"] = torch.ones_like(packing.positions, dtype=torch.bool)
    return arguments


def _can_switch(model: Any) -> bool:
    if model.config._attn_implementation != "sdpa" or not model.is_backend_compatible():
        return False
    return not getattr(model.config.get_text_config(), "attention_chunk_size", None)  # chunks are not a window


def _make_mask(**arguments: Any) -> PackedMask | Tensor | None:
    packing = current_packing()
    if packing is None:
        return sdpa_mask(**arguments)
    return PackedMask(packing.bounds, window=arguments.get("local_size"))


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Take tensors of [batch, head, position, head_dim], and return [batch, position, head, head_dim]."""
    if not isinstance(attention_mask, PackedMask):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = options.get("scaling")
    if options.get("dropout"):
        return _attend_with_dropout(query, key, value, attention_mask, scale, options["dropout"]), None
    output = packed_attention(query, key, value, attention_mask.bounds, scale=scale, window=attention_mask.window)
    return output.transpose(1, 2).contiguous(), None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_with_dropout(q: Tensor, k: Tensor, v: Tensor, mask: PackedMask, scale: float | None, rate: float) -> Tensor:
    """Attend within one chat after another, because `packed_attention` draws no random numbers."""
    rows, heads, row_length, _ = q.shape
    lengths = [end - start for start, end in pairwise(mask.bounds.on_host.unique().tolist())]
    joined = [repeat_heads(part, heads).transpose(0, 1).flatten(1, 2)[None] for part in (q, k, v)]
    outputs = []
    for chat_q, chat_k, chat_v in zip(*(part.split(lengths, dim=2) for part in joined), strict=True):
        hidden = window_mask(chat_q.shape[2], mask.window or row_length, q)
        output = F.scaled_dot_product_attention(chat_q, chat_k, chat_v, hidden, rate, hidden is None, scale=scale)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs).unflatten(0, (rows, row_length))


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _make_mask)
