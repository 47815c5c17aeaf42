"""A chart's axis: where a value lies on it, and which round values label it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rankwise.core.console import format_count
from rankwise.report.series import Floats

Spelling = Callable[[float], str]
TICKS = 6  # at most, on a linear axis
LOG_RATIO = 8  # of the highest value to the lowest, from which an axis may be logarithmic


def number(value: float) -> str:
    if abs(value) >= 1000:
        return format_count(value) if 0 < value < 1e15 else f"{value:.3g}"
    return f"{value:.5g}" if abs(value) >= 0.001 or not value else f"{value:.3g}".replace("e-0", "e-")


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    spell: Spelling = number
    log: bool = False
    marked: Sequence[float] = ()  # the values to label, if not round ones

    def place(self, values: ArrayLike) -> Floats:
        """In percent of its length. What lies far outside is brought nearer, since browsers drop huge shapes."""
        at, ends = np.asarray(values, float), np.array([self.low, self.high])
        if self.log:
            at, ends = np.log(np.maximum(at, 1e-300)), np.log(ends)
        return np.clip(100 * (at - ends[0]) / (ends[1] - ends[0]), -1000, 1000).round(2)

    def ticks(self) -> list[tuple[float, str]]:
        values = [value for value in self.marked or self._round_values() if self.low <= value <= self.high]
        return [(float(self.place(value)), self.spell(value)) for value in values]

    def _round_values(self) -> list[float]:
        if not self.log:
            step = round_step((self.high - self.low) / TICKS)
            return [step * count for count in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        first, last = math.floor(math.log10(self.low)), math.ceil(math.log10(self.high))
        powers = range(first, last + 1, math.ceil((last - first) / TICKS))
        return [factor * 10.0**power for power in powers for factor in ((1, 2, 5) if last - first <= 3 else (1,))]


def round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def around(values: Floats, spell: Spelling = number, *, from_zero: bool = False, log_ratio: float = LOG_RATIO) -> Axis:
    """An axis that holds these finite values, with a margin."""
    low, high = min(float(values.min()), 0 if from_zero else math.inf), float(values.max())
    if low > 0 and high / low >= log_ratio:
        factor = (high / low) ** 0.06
        return Axis(low / factor, high * factor, spell, log=True)
    margin = max(0.06 * (high - low), 0.001 * abs(high)) or 1
    return Axis(low - margin * (low != 0), high + margin, spell)


def of_steps(last: float) -> Axis:
    return Axis(0, max(last, TICKS))


def of_seconds(length: float) -> Axis:
    length = max(length, TICKS)
    units = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
    name, unit = next((name, unit) for name, unit in units if length >= 4 * unit)
    step = unit * round_step(length / unit / TICKS)
    return Axis(0, length, lambda at: f"{at / unit:.4g} {name}", marked=[step * count for count in range(TICKS + 1)])
