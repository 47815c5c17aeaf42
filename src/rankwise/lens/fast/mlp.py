"""A gated MLP's backward pass, with its skip connection, for many cotangents at once.

Let g and u be the outputs of the gate and the up projection, a = u silu'(g) and c = silu(g). A position's Jacobian is

    K = W_down (diag(a) W_gate + diag(c) W_up)

Forming K takes hidden x width² multiply-adds, and applying it takes width² for each row. The ordinary pass takes
3 x hidden x width for each row. So for all rows, K costs about half as much.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rankwise.lens.fast.forward import BlockTrace, NormPlace
from rankwise.lens.fast.projection import Basis, Projection


class MlpBackward:
    """Takes cotangents in the basis `above`, and leaves them in the basis `below`."""

    def __init__(self, mlp: Any, trace: BlockTrace, start: int, above: Basis, below: Basis, dtype: torch.dtype) -> None:
        order = slice(None) if above.order is None else above.order  # of the hidden units
        gate = trace.gate[start:, order]
        up = trace.up[start:, order]
        sigmoid = gate.sigmoid()
        self.slopes = torch.stack([up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid], 1)  # a and c

        gate_and_up = torch.cat([mlp.gate_proj.weight[order], mlp.up_proj.weight[order]])
        norm_before = trace.norm(NormPlace.BEFORE_MLP, start)
        norm_after = trace.norm(NormPlace.AFTER_MLP, start)
        self.down = Projection.into_branch(mlp.down_proj.weight[:, order], norm_after, above, dtype)
        self.gate_and_up = Projection.out_of_branch(gate_and_up, norm_before, below, dtype)
        self.unit_columns = above.unit_columns  # this many leading columns of `down` are unit vectors

        # Without a change of basis, the skip connection stays out of the products, and so is never rounded to bf16.
        self.skip: Tensor | None = None
        if above.order is not None or below.order is not None:
            identity = torch.eye(gate_and_up.shape[1], device=gate_and_up.device)
            self.skip = above.adapt(below.enter(identity))

    def backward_by_matrices(self, cotangents: Tensor, positions_at_once: int) -> Iterator[float]:
        """Form each position's K and apply it to [position, row, width], in place. Yield the fraction that is done."""
        dtype = self.down.matrix.dtype
        units = self.unit_columns
        down = self.down.matrix[:, units:]
        gate, up = self.gate_and_up.matrix.chunk(2)
        scale, left, right = self._norm_terms()
        slopes = (self.slopes * scale[:, None]).to(dtype)[..., None]
        left = (-scale * left).to(dtype)[:, :, None]
        right = right.to(dtype)[:, None]
        for first in range(0, len(cotangents), positions_at_once):
            chunk = slice(first, first + positions_at_once)
            inner = (gate * slopes[chunk, 0]).addcmul_(up, slopes[chunk, 1])  # [position, hidden, width]
            if self.skip is None:
                matrices = left[chunk] * right[chunk]
            else:
                matrices = self.skip.addcmul(left[chunk], right[chunk])
            matrices.baddbmm_(down.expand(len(inner), -1, -1), inner[:, units:])
            matrices[:, :units] += inner[:, :units]  # the unit columns need no multiplication
            if self.skip is None:
                cotangents[chunk] += cotangents[chunk].to(dtype) @ matrices
            else:
                cotangents[chunk] = cotangents[chunk] @ matrices
            yield first / len(cotangents)

    def backward_by_rows(self, cotangents: Tensor, positions_at_once: int) -> Iterator[float]:
        """Do the ordinary pass in the standard basis, which is cheaper for few rows. Yield the fraction done."""
        assert self.skip is None
        for first in range(0, len(cotangents), positions_at_once):
            chunk = slice(first, first + positions_at_once)
            d_hidden = self.down(cotangents[chunk], chunk)
            slopes = self.slopes[chunk, None].to(d_hidden.dtype)
            d_input = self.gate_and_up((d_hidden[:, :, None] * slopes).flatten(2), chunk)
            cotangents[chunk] += d_input
            yield first / len(cotangents)

    def _norm_terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return (scale, left, right). The branch's one norm turns a position's K into scale (K - left right')."""
        norm = self.gate_and_up.norm
        if norm:
            left = (self.slopes * norm.probe.view_as(self.slopes)).sum(1) @ self.down.matrix.T.float()
            return norm.scale, left, norm.direction
        norm = self.down.norm
        assert norm
        right = (self.slopes * norm.direction[:, None]).flatten(1) @ self.gate_and_up.matrix.float()
        return norm.scale, norm.probe, right
