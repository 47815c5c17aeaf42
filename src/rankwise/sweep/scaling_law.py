"""Fitting loss = floor + scale * compute ** -exponent by least squares, and predicting a larger run with it.

The law has three numbers, so it can pass through three runs exactly, and they then say nothing about its error. For
three runs, the interval therefore comes from their scatter around the best straight line on logarithmic axes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.sweep.intervals import t_quantile

Vector = NDArray[np.float64]

LAW_NUMBERS = 3  # the floor, the scale and the exponent
EXPONENT_RANGE = (1e-3, 2.0)
SEARCH_POINTS = 40
SEARCH_ROUNDS = 6  # each narrows the range of the exponent 20 times


class PredictedLoss(NamedTuple):
    """The loss that one further run should get, and its prediction interval."""

    loss: float
    low: float
    high: float


@dataclass(frozen=True)
class ScalingLaw:
    floor: float
    scale: float  # the loss above the floor at `unit`
    exponent: float
    unit: float  # the smallest compute of the runs
    computes: Vector  # of the runs, as multiples of `unit`
    losses: Vector

    def predict(self, compute: float) -> PredictedLoss:
        """Predict the final loss of a run with this compute."""
        target = np.array([compute / self.unit])
        loss = float(self._losses_at(target)[0])
        if len(self.losses) == LAW_NUMBERS:
            factor = math.exp(self._margin_from_line(target))
            return PredictedLoss(loss, loss / factor, loss * factor)
        residuals = self.losses - self._losses_at(self.computes)
        margin = _prediction_margin(self._gradients(self.computes), residuals, self._gradients(target)[0])
        return PredictedLoss(loss, max(0, loss - margin), loss + margin)

    def _losses_at(self, computes: Vector) -> Vector:
        return self.floor + self.scale * computes**-self.exponent

    def _gradients(self, computes: Vector) -> Vector:
        """Return how the loss at each compute changes with each of the law's numbers, up to constant factors."""
        powers = computes**-self.exponent
        return np.column_stack([np.ones_like(powers), powers, powers * np.log(computes)])

    def _margin_from_line(self, target: Vector) -> float:
        """Return the margin for the logarithm of the loss."""
        design = np.vander(np.log(self.computes), 2)
        log_losses = np.log(self.losses)
        line, *_ = np.linalg.lstsq(design, log_losses, rcond=None)
        return _prediction_margin(design, log_losses - design @ line, np.vander(np.log(target), 2)[0])


def fit_law(computes: Sequence[float], losses: Sequence[float]) -> ScalingLaw | None:
    """Fit the law to runs, with one positive compute and loss for each. Several seeds may share a compute.

    Return None if there are fewer than three different computes, or if the loss does not fall with the compute.
    """
    if len(set(computes)) < LAW_NUMBERS:
        return None
    unit = min(computes)
    x = np.array(computes, float) / unit
    y = np.array(losses, float)
    if np.cov(np.log(x), y)[0, 1] >= 0:
        return None

    low, high = EXPONENT_RANGE
    for _ in range(SEARCH_ROUNDS):
        exponents = np.geomspace(low, high, SEARCH_POINTS)
        best = int(np.argmin([_fit_at(exponent, x, y).error for exponent in exponents]))
        low = exponents[max(best - 1, 0)]
        high = exponents[min(best + 1, SEARCH_POINTS - 1)]
    exponent = float(exponents[best])
    fit = _fit_at(exponent, x, y)
    return ScalingLaw(fit.floor, fit.scale, exponent, unit, x, y)


class _LinearFit(NamedTuple):
    floor: float
    scale: float
    error: float


def _fit_at(exponent: float, computes: Vector, losses: Vector) -> _LinearFit:
    """Find the best floor and scale for one exponent. A loss cannot be negative, so neither can the floor."""
    powers = computes**-exponent
    scale, floor = np.polyfit(powers, losses, 1)
    if floor < 0:
        floor = 0
        scale = powers @ losses / (powers @ powers)
    return _LinearFit(float(floor), float(scale), float(np.sum((floor + scale * powers - losses) ** 2)))


def _prediction_margin(design: Vector, residuals: Vector, target: Vector) -> float:
    """Return half the width of a regression's prediction interval. `design` has a row for each run."""
    runs, numbers = design.shape
    degrees = runs - numbers
    variance = residuals @ residuals / degrees
    weights = target @ np.linalg.pinv(design)  # of each run's loss in the prediction
    return t_quantile(degrees) * math.sqrt(variance * (1 + weights @ weights))
