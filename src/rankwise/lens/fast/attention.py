"""Attention's backward pass for many cotangents at once, between scored positions only.

Unscored positions lie before the scored ones, so nothing that flows to them comes back. They matter only as keys that
a scored query attends to, and that part is folded into one matrix for each query and head:

    dq_t = do_t M_t,    M_t = s [ sum_j P_tj v_j k_j' - o_t (sum_j P_tj k_j)' ]

Here P holds the attention weights, o is attention's output and s is the scale of the scores.
Keys and values get the usual backward pass, in tiles that skip what the causal mask or a sliding window hides.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rankwise.lens.fast.families import BlockParts, NormPlace
from rankwise.lens.fast.forward import BlockTrace, Rotary, is_hidden

KEYS_AT_ONCE = 512  # while forming M, which takes head_dim² numbers for each key


class AttentionTile(NamedTuple):
    """The size of the piece of the score matrix that is handled at once."""

    keys: int
    queries: int  # positions times the heads in a group


class AttentionBackward:
    """Tables are laid out [kv head, (position, head of its group), ...], so that a group shares each product.

    The tables also hold the factors of the norms before and after attention.
    """

    def __init__(self, block: BlockParts, trace: BlockTrace, rotary: Rotary, start: int) -> None:
        dtype = block.attention.o_proj.weight.dtype
        scale = block.attention.scaling
        length, self.kv_heads, self.head_dim = trace.keys.shape
        scored = length - start
        self.group = trace.queries.shape[1] // self.kv_heads
        self.window = block.window or length
        rotary = rotary[start:]
        queries = self._group_by_kv_head(trace.queries[start:]) * scale
        attended = self._group_by_kv_head(trace.attended[start:])
        positions = torch.arange(length, device=queries.device)
        hidden = is_hidden(positions[start:].repeat_interleave(self.group), positions, block.window)
        input_scale = trace.branch_scale(NormPlace.BEFORE_ATTENTION, start)
        output_scale = trace.branch_scale(NormPlace.AFTER_ATTENTION, start)
        query_scale = (scale * input_scale * output_scale).repeat_interleave(self.group, 0)[:, :, None]
        output_scale = output_scale.repeat_interleave(self.group, 0)

        self.query_maps = queries.new_empty((*queries.shape, self.head_dim), dtype=dtype)  # M
        self.weights = queries.new_empty((*queries.shape[:2], scored), dtype=dtype)  # P, between scored positions
        for head in range(self.kv_heads):
            keys = trace.keys[:, head]
            values = trace.values[:, head]
            weights = (queries[head] @ keys.T).masked_fill_(hidden, -torch.inf).softmax(-1)
            maps = -attended[head, :, :, None] * (weights @ keys)[:, None]
            for first_key in range(0, length, KEYS_AT_ONCE):
                chunk = slice(first_key, first_key + KEYS_AT_ONCE)
                attending = slice(max(0, first_key - start) * self.group, None)  # the queries that see this chunk
                outer_products = values[chunk, :, None] * keys[chunk, None]
                maps[attending].flatten(1).addmm_(weights[attending, chunk], outer_products.flatten(1))
            unrotated = rotary.rotate(maps.view(scored, -1, self.head_dim), direction=-1)
            self.query_maps[head] = unrotated.view_as(maps).mul_(query_scale)
            self.weights[head] = weights[:, start:] * output_scale * input_scale.T
        self.rotary = Rotary(rotary.cos.to(dtype), rotary.sin.to(dtype))
        self.queries = queries.to(dtype)
        self.attended = attended.to(dtype)
        self.values = trace.values[start:].transpose(0, 1).to(dtype).contiguous()

    def backward(self, cotangent: Tensor, tile: AttentionTile) -> Tensor:
        """Map [row, position, attention's output] to [row, position, (queries, keys, values)] before the rotation."""
        rows, length, _ = cotangent.shape
        kv_heads = self.kv_heads
        group = self.group
        size = self.head_dim
        result = cotangent.new_empty(rows, length, kv_heads * (group + 2), size)
        d_queries, d_keys, d_values = result.permute(1, 2, 0, 3).split([kv_heads * group, kv_heads, kv_heads], 1)
        by_head = cotangent.view(rows, length, -1, size).permute(1, 2, 0, 3)  # [position, head, row, head_dim]
        for head in range(kv_heads):
            heads = slice(head * group, (head + 1) * group)
            d_output = by_head[:, heads].reshape(-1, rows, size).contiguous()
            d_queries[:, heads] = (d_output @ self.query_maps[head]).view(length, group, rows, size)
            self._fill_keys_and_values(head, d_output, d_keys[:, head], d_values[:, head], tile)
        return result.flatten(2)

    def _fill_keys_and_values(
        self, head: int, d_output: Tensor, d_keys: Tensor, d_values: Tensor, tile: AttentionTile
    ) -> None:
        """Fill `d_keys` and `d_values` [position, row, head_dim] from `d_output` [(position, head), row, head_dim]."""
        length, rows, size = d_keys.shape
        baseline = (self.attended[head, :, None] @ d_output.mT).mT  # softmax takes this off each score's cotangent
        for first_key in range(0, length, tile.keys):
            keys = slice(first_key, first_key + tile.keys)
            # Other queries cannot see these keys.
            attending = slice(first_key * self.group, min(length, keys.stop + self.window - 1) * self.group)
            weights = self.weights[head, :, keys]
            d_values[keys] = (weights[attending].T @ d_output[attending].flatten(1)).view(-1, rows, size)

            total = d_output.new_zeros(size, rows * weights.shape[1])
            for first_query in range(attending.start, attending.stop, tile.queries):
                queries = slice(first_query, min(first_query + tile.queries, attending.stop))
                d_scores = d_output[queries] @ self.values[head, keys].T
                d_scores.sub_(baseline[queries]).mul_(weights[queries, None])
                total.addmm_(self.queries[head, queries].T, d_scores.flatten(1))
            total = total.T.contiguous().view(rows, -1, size).transpose(0, 1)
            d_keys[keys] = self.rotary[keys].rotate(total, direction=-1)

    def _group_by_kv_head(self, x: Tensor) -> Tensor:
        """Rearrange [position, head, head_dim] as [kv head, (position, head of its group), head_dim]."""
        return x.unflatten(1, (self.kv_heads, self.group)).transpose(0, 1).flatten(1, 2)
