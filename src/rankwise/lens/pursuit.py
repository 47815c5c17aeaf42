"""Writing a vector as a sum of a few lens vectors, with weights that are not negative.

This is orthogonal matching pursuit. Each step takes the lens vector that points most along what is still unexplained,
and then fits all weights again. The vectors of all tokens could take gigabytes, so they are never stored.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

TOKENS_AT_ONCE = 8192
MIN_CORRELATION = 1e-6  # relative to the target's norm. Below this, a vector would only fit rounding errors
MIN_SLOPE = 1e-10  # the same for the fit of the weights, which is in fp64
STEPS_PER_VECTOR = 3  # Lawson and Hanson's limit, against a cycle that rounding could cause


@dataclass(frozen=True)
class SparseFit:
    """The tokens whose weight is positive. The tensors are in fp64 and on the CPU."""

    tokens: list[int]
    weights: Tensor  # [token]
    vectors: Tensor  # [token, width]
    explained: float  # the fraction of the target's squared norm


class LensVectors:
    """The lens vectors of all tokens at one layer: the rows of `head @ jacobian`."""

    def __init__(self, head: Tensor, jacobian: Tensor) -> None:
        self._head = head
        self._jacobian = jacobian
        self._parts = head.split(TOKENS_AT_ONCE)
        self._norms = torch.cat([(part.float() @ jacobian).norm(dim=1) for part in self._parts]).cpu()

    def fit(self, target: Tensor, count: int) -> SparseFit:
        """Fit `target` [width] with at most `count` of the vectors."""
        target = target.cpu().double()
        tokens: list[int] = []
        vectors = target.new_zeros(0, len(target))
        weights = target.new_zeros(0)
        for _ in range(count):
            correlations = self._correlate(target - weights @ vectors)
            correlations[tokens] = 0
            token = int(correlations.argmax())
            if correlations[token] <= MIN_CORRELATION * target.norm():
                break
            tokens.append(token)
            vector = self._head[token].float() @ self._jacobian
            vectors = torch.cat([vectors, vector.cpu().double()[None]])
            weights = nonnegative_least_squares(vectors, target)

        used = weights.nonzero()[:, 0].tolist()
        explained = 0.0
        if used:
            explained = float((weights @ vectors).square().sum() / target.square().sum())
        return SparseFit([tokens[index] for index in used], weights[used], vectors[used], explained)

    def _correlate(self, rest: Tensor) -> Tensor:
        """Return the length of `rest` along each vector. It is 0 for a vector without a direction."""
        mapped = self._jacobian @ rest.to(self._jacobian)
        products = torch.cat([part.float() @ mapped for part in self._parts]).cpu()
        return torch.where(self._norms > 0, products / self._norms, 0)


def nonnegative_least_squares(vectors: Tensor, target: Tensor) -> Tensor:
    """Return the weights >= 0 that bring `weights @ vectors` closest to the target, by Lawson and Hanson's method."""
    norms = vectors.norm(dim=1)
    units = vectors / norms[:, None]
    weights = target.new_zeros(len(units))
    for _ in range(STEPS_PER_VECTOR * len(units)):
        is_free = weights > 0
        slopes = (units @ (target - weights @ units)).masked_fill(is_free, 0)
        if slopes.max() <= MIN_SLOPE * target.norm():
            break
        is_free[slopes.argmax()] = True
        weights = _move_to_best_weights(units, target, weights, is_free)
    return weights / norms


def _move_to_best_weights(units: Tensor, target: Tensor, weights: Tensor, is_free: Tensor) -> Tensor:
    """Move the free weights towards their least-squares fit. A weight that reaches 0 on the way stays there."""
    while True:
        best = torch.zeros_like(weights)
        best[is_free] = torch.linalg.lstsq(units[is_free].T, target[:, None], driver="gelsd").solution[:, 0]
        if (best >= 0).all():
            return best
        fractions = torch.where(best < 0, weights / (weights - best), torch.inf)
        weights = weights + fractions.min() * (best - weights)
        is_free[fractions.argmin()] = False
