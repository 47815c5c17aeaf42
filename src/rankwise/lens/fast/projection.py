"""A linear layer and the RMSNorm beside it as one map on cotangents, and the basis that cotangents are kept in."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rankwise.lens.fast.forward import NormTrace

# How much a basis may amplify rounding errors, on average over directions. The result suffers the square of this.
MAX_AMPLIFICATION = 4


@dataclass(frozen=True)
class Basis:
    """Cotangents g are kept as g S, where most columns of S are columns of the MLP's down projection.

    Those columns then become unit vectors, which take no work to multiply by. Every other weight absorbs S or its
    inverse. The last ninth of S is orthogonal to the rest. Taking that part from the projection too would make S so
    nearly singular that fp32 would lose two digits. `Basis()` is the standard basis.
    """

    unit_columns: int = 0  # how many of the projection's columns are in S
    order: Tensor | None = None  # of the hidden units, beginning with those columns
    matrix: Tensor | None = None  # S
    inverse: Tensor | None = None

    @classmethod
    def from_down_projection(cls, down: Tensor) -> Self:
        """Build a basis from columns of `down` [width, hidden], or return the standard one if they are too alike."""
        width, hidden = down.shape
        unit_columns = min(hidden, width - width // 9)
        order = _pivot_order(down)
        chosen = down[:, order[:unit_columns]]
        orthogonal_rest = torch.linalg.qr(chosen, "complete").Q[:, unit_columns:]
        matrix = torch.cat([chosen, orthogonal_rest], 1)
        inverse, is_singular = torch.linalg.inv_ex(matrix.double())
        amplification = (matrix.norm(dim=0) * inverse.norm(dim=1)).square().mean().sqrt()
        if not is_singular and amplification < MAX_AMPLIFICATION:
            return cls(unit_columns, torch.tensor(order, device=down.device), matrix, inverse.float())
        return cls()

    def enter(self, rows: Tensor) -> Tensor:
        """Convert rows from the standard basis to this one."""
        if self.matrix is None:
            return rows
        return rows @ self.matrix

    def leave(self, rows: Tensor) -> Tensor:
        """Convert rows from this basis to the standard one."""
        if self.inverse is None:
            return rows
        return rows @ self.inverse

    def adapt(self, matrix: Tensor) -> Tensor:
        """Return the matrix that does to cotangents in this basis what `matrix` does to standard ones."""
        if self.inverse is None:
            return matrix
        return self.inverse @ matrix


@dataclass(frozen=True)
class NormTerms:
    """What a norm adds to a Projection. Both vary by position."""

    probe: Tensor  # [position, input size]
    direction: Tensor  # [position, output size]


@dataclass(frozen=True)
class Projection:
    """The map g -> g matrix - (g . probe) direction, or g -> g matrix if there is no norm.

    The norm also scales each position. The caller puts that factor into a small table, which saves a pass over g.
    """

    matrix: Tensor
    norm: NormTerms | None = None

    @classmethod
    def into_branch(cls, weight: Tensor, norm: NormTrace | None, basis: Basis, dtype: torch.dtype) -> Self:
        """Build the map back through a branch's closing norm, if any, and its last layer `weight` [width, inner]."""
        if norm is None:
            return cls(basis.adapt(weight).to(dtype))
        unit = norm.unit[:, 0]
        weight = weight.float()
        probe = basis.adapt((unit * norm.weight).T).T
        direction = unit @ weight / len(weight)
        matrix = basis.adapt(norm.weight[:, None] * weight)
        return cls(matrix.to(dtype), NormTerms(probe, direction))

    @classmethod
    def out_of_branch(cls, weight: Tensor, norm: NormTrace | None, basis: Basis, dtype: torch.dtype) -> Self:
        """Build the map back through a branch's first layers `weight` [inner, width], and its opening norm, if any."""
        if norm is None:
            return cls(basis.enter(weight).to(dtype))
        unit = norm.unit[:, 0]
        weight = weight * norm.weight
        probe = unit @ weight.T
        direction = basis.enter(unit) / unit.shape[1]
        return cls(basis.enter(weight).to(dtype), NormTerms(probe, direction))

    def __call__(self, cotangent: Tensor, positions: slice = slice(None)) -> Tensor:
        """Apply the map to [row, position, size]. `positions` says which of the scored positions these are."""
        cotangent = cotangent.to(self.matrix.dtype).contiguous()
        result = cotangent @ self.matrix
        self._take_off_norm_term(result, cotangent, positions)
        return result

    def add_to(self, total: Tensor, cotangent: Tensor, positions: slice = slice(None)) -> None:
        """Apply the map to a contiguous cotangent, and add the result to `total`."""
        if total.dtype == cotangent.dtype and total.is_contiguous():
            total.flatten(0, 1).addmm_(cotangent.flatten(0, 1), self.matrix)
        else:
            total += cotangent @ self.matrix
        self._take_off_norm_term(total, cotangent, positions)

    def _take_off_norm_term(self, result: Tensor, cotangent: Tensor, positions: slice) -> None:
        if self.norm:
            probe = self.norm.probe[positions, None].to(cotangent.dtype)
            along_probe = (probe @ cotangent.permute(1, 2, 0)).permute(2, 0, 1)  # [row, position, 1]
            result.addcmul_(along_probe.to(result.dtype), self.norm.direction[positions].to(result.dtype), value=-1)


def _pivot_order(matrix: Tensor) -> list[int]:
    """Order the columns as LU pivoting picks them, so that the first ones are far from linearly dependent."""
    order = list(range(matrix.shape[1]))
    for index, pivot in enumerate(torch.linalg.lu_factor_ex(matrix.T).pivots.tolist()):
        other = pivot - 1  # LAPACK counts from 1
        order[index], order[other] = order[other], order[index]
    return order
