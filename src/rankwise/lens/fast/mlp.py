"""A gated MLP's backward pass, with its skip connection, for many cotangents at once.

Let g and u be the outputs of the gate and the up projection, f the activation, a = u f'(g) and c = f(g). A position's
Jacobian is

    K = W_down A,    A = diag(a) W_gate + diag(c) W_up

`MlpMethod` lists three ways to multiply the cotangents by it.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto

import torch
from torch import Tensor

from rankwise.lens.fast.families import BlockParts, NormPlace
from rankwise.lens.fast.forward import BlockTrace
from rankwise.lens.fast.projection import Basis, Projection


class MlpMethod(Enum):
    """The comments give the multiply-adds for each position, in units of the width."""

    ROWS = auto()  # the ordinary backward pass: 3 x hidden x rows
    INNER = auto()  # form A, and multiply by W_down and by A: 2 x hidden x rows
    MATRICES = auto()  # form K, and multiply by it: (hidden + rows) x width


class MlpBackward:
    """Takes cotangents [row, position, width] in the basis `above`, and leaves them in the basis `below`."""

    def __init__(self, block: BlockParts, trace: BlockTrace, start: int, above: Basis, below: Basis) -> None:
        mlp = block.mlp
        self.dtype = mlp.down_proj.weight.dtype
        order = slice(None) if above.order is None else above.order  # of the hidden units
        activation, derivative = _with_derivative(mlp.act_fn, trace.gate[start:, order])
        self.slopes = torch.stack([trace.up[start:, order] * derivative, activation], 2)  # a and c

        # The two rows of each hidden unit follow each other.
        gate_and_up = torch.stack([mlp.gate_proj.weight[order], mlp.up_proj.weight[order]], 1).flatten(0, 1)
        norm_before = trace.norm(NormPlace.BEFORE_MLP, start)
        norm_after = trace.norm(NormPlace.AFTER_MLP, start)
        self.down = Projection.into_branch(mlp.down_proj.weight[:, order], norm_after, above, self.dtype)
        self.gate_and_up = Projection.out_of_branch(gate_and_up, norm_before, below, self.dtype)
        self.slopes *= trace.branch_scale(NormPlace.BEFORE_MLP, start)[:, None]
        self.slopes *= trace.branch_scale(NormPlace.AFTER_MLP, start)[:, None]
        self.unit_columns = above.unit_columns  # this many leading columns of `down` are unit vectors

        # Without a change of basis, the skip connection stays out of the products, and so is never rounded to bf16.
        self.skip: Tensor | None = None
        if above.order is not None or below.order is not None:
            identity = torch.eye(gate_and_up.shape[1], device=gate_and_up.device)
            self.skip = above.adapt(below.enter(identity)).contiguous()

    def backward(self, cotangents: Tensor, method: MlpMethod, positions_at_once: int) -> Iterator[float]:
        """Take the cotangents through the MLP, in place. Yield the fraction that is done."""
        assert method is MlpMethod.MATRICES or self.skip is None
        length = cotangents.shape[1]
        norm_terms = self._norm_terms() if method is MlpMethod.MATRICES else []
        for first in range(0, length, positions_at_once):
            positions = slice(first, first + positions_at_once)
            if method is MlpMethod.MATRICES:
                self._by_matrices(cotangents[:, positions], positions, norm_terms)
            elif method is MlpMethod.INNER:
                self._by_inner(cotangents[:, positions], positions)
            else:
                self._by_rows(cotangents[:, positions], positions)
            yield first / length

    def _by_rows(self, cotangents: Tensor, positions: slice) -> None:
        d_hidden = self.down(cotangents, positions)
        d_gate_and_up = d_hidden[..., None] * self.slopes[positions].to(self.dtype)
        self.gate_and_up.add_to(cotangents, d_gate_and_up.flatten(2), positions)

    def _by_inner(self, cotangents: Tensor, positions: slice) -> None:
        d_hidden = self.down(cotangents, positions).transpose(0, 1)
        by_position = cotangents.transpose(0, 1)
        by_position += d_hidden @ self._form_inner(positions).transpose(0, 1)
        norm = self.gate_and_up.norm
        if norm:
            along_probe = d_hidden @ self._inner_probe(positions)[:, :, None].to(self.dtype)
            by_position.addcmul_(along_probe.float(), norm.direction[positions, None], value=-1)

    def _by_matrices(self, cotangents: Tensor, positions: slice, norm_terms: list[tuple[Tensor, Tensor]]) -> None:
        units = self.unit_columns
        (left, right), *other_terms = norm_terms
        if self.skip is None:
            matrices = left[:, positions, None] * right[positions]  # [width, position, width]
        else:
            matrices = torch.addcmul(self.skip[:, None], left[:, positions, None], right[positions])
        for left, right in other_terms:
            matrices.addcmul_(left[:, positions, None], right[positions])
        inner = self._form_inner(positions)
        matrices.view(len(matrices), -1).addmm_(self.down.matrix[:, units:], inner[units:].flatten(1))
        matrices[:units] += inner[:units]  # the unit columns need no multiplication
        del inner

        by_position = cotangents.transpose(0, 1)
        if self.skip is None:
            by_position += by_position.to(self.dtype) @ matrices.transpose(0, 1)
        else:
            by_position[:] = by_position @ matrices.transpose(0, 1)

    def _form_inner(self, positions: slice) -> Tensor:
        """Return each position's A, as [hidden, position, width]."""
        slopes = self.slopes[positions].transpose(0, 1).to(self.dtype)
        return slopes @ self.gate_and_up.matrix.unflatten(0, (-1, 2))

    def _inner_probe(self, positions: slice) -> Tensor:
        """Return the probe of the norm before the MLP as the hidden units see it, as [position, hidden]."""
        assert self.gate_and_up.norm
        slopes = self.slopes[positions]
        return (slopes * self.gate_and_up.norm.probe[positions].view_as(slopes)).sum(2)

    def _norm_terms(self) -> list[tuple[Tensor, Tensor]]:
        """Return a pair for each norm, which adds left right' to a position's K.

        `left` is [width, position] and `right` is [position, width].
        """
        before = self.gate_and_up.norm
        after = self.down.norm
        terms = []
        if after:
            right = (self.slopes * after.direction[:, :, None]).flatten(1) @ self.gate_and_up.matrix.float()
            terms.append((after.probe, right))
        if before:
            probe = self._inner_probe(slice(None))
            left = probe @ self.down.matrix.T.float()
            if after:
                left -= after.probe * (after.direction * probe).sum(1, keepdim=True)
            terms.append((left, before.direction))
        return [(-left.T.contiguous().to(self.dtype), right.to(self.dtype)) for left, right in terms]


def _with_derivative(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """Return an elementwise function's values and derivatives."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        values = function(x)
        (derivatives,) = torch.autograd.grad(values.sum(), x)
    return values.detach(), derivatives
