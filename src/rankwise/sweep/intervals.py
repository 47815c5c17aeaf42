"""Confidence intervals from Student's t distribution. scipy is not used, since it is large and slow to import."""

import math
import statistics
from collections.abc import Sequence
from functools import cache

CONFIDENCE = 0.95
BISECTIONS = 60


def margin_of_mean(values: Sequence[float]) -> float:
    """Return half the width of the confidence interval for the mean of two or more values."""
    return t_quantile(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))


@cache
def t_quantile(degrees: int) -> float:
    """Return the t for which the range from -t to t has the probability CONFIDENCE."""
    low = 0.0
    high = math.pi / 2
    for _ in range(BISECTIONS):
        angle = (low + high) / 2
        if _central_probability(angle, degrees) < CONFIDENCE:
            low = angle
        else:
            high = angle
    return math.sqrt(degrees) * math.tan(angle)


def _central_probability(angle: float, degrees: int) -> float:
    """Return the probability of the range from -t to t, where t is sqrt(degrees) * tan(angle).

    For whole degrees of freedom, this is a finite sum over every second power of the angle's cosine.
    """
    cosine = math.cos(angle)
    first_power = degrees % 2
    term = cosine**first_power
    total = 0.0
    for power in range(first_power, degrees - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    if first_power == 0:
        return math.sin(angle) * total
    return 2 / math.pi * (angle + math.sin(angle) * total)
