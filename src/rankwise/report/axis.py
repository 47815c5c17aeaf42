"""A chart's axis: where a value lies on it, and which round values label it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rankwise.core.console import format_count
from rankwise.report.series import Floats

Formatter = Callable[[float], str]

MAX_TICKS = 6  # on a linear axis
MIN_LOG_RATIO = 8  # an axis is logarithmic if its highest value is at least this many times its lowest
MARGIN = 0.06  # at each end, as a share of the values' range
MIN_MARGIN = 0.001  # as a share of the highest value
MAX_POSITION = 1000  # in percent; browsers do not draw shapes that reach much further outside
MIN_MAGNITUDE = 1e-100  # a smaller value counts as zero, because the arithmetic of an axis would underflow
TINY = 1e-300  # stands in for zero and negative values on a logarithmic axis
TIME_UNITS = {"d": 86400, "h": 3600, "min": 60}


def format_number(value: float) -> str:
    """Write any number briefly, as in 1.2M, 0.25 or 3e-4."""
    if 1000 <= value < 1e15:
        return format_count(value)
    if abs(value) >= 1000:
        return f"{value:.3g}"
    if abs(value) >= 0.001 or value == 0:
        return f"{value:.5g}"
    return f"{value:.3g}".replace("e-0", "e-")


def format_loss(loss: float | None, decimals: int = 4) -> str:
    """Write a loss with fixed decimals, or briefly if it has diverged. None gives an empty string."""
    if loss is None:
        return ""
    if loss < 1000:
        return f"{loss:.{decimals}f}"
    return format_number(loss)


def format_percent(share: float) -> str:
    """Write 0.425 as 42.5%."""
    return f"{100 * share:.3g}%"


class Tick(NamedTuple):
    position: float
    label: str


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    format: Formatter = format_number
    log: bool = False
    tick_values: Sequence[float] = ()  # by default, round values

    def positions(self, values: ArrayLike) -> Floats:
        """Return where the values lie, in percent of the axis's length."""
        points = np.asarray(values, float)
        ends = np.array([self.low, self.high])
        if self.log:
            points = np.log(np.maximum(points, TINY))
            ends = np.log(ends)
        percent = 100 * (points - ends[0]) / (ends[1] - ends[0])
        return np.clip(percent, -MAX_POSITION, MAX_POSITION).round(2)

    def position(self, value: float) -> float:
        """Return where one value lies, in percent of the axis's length."""
        return float(self.positions(value))

    def ticks(self) -> list[Tick]:
        """Return the labels along the axis."""
        if self.tick_values:
            values = self.tick_values
        elif self.log:
            values = self._round_log_values()
        else:
            values = self._round_linear_values()
        return [Tick(self.position(value), self.format(value)) for value in values if self.low <= value <= self.high]

    def _round_linear_values(self) -> list[float]:
        step = _round_up((self.high - self.low) / MAX_TICKS)
        first = math.ceil(self.low / step)
        last = math.floor(self.high / step)
        return [step * count for count in range(first, last + 1)]

    def _round_log_values(self) -> list[float]:
        first_power = math.floor(math.log10(self.low))
        last_power = math.ceil(math.log10(self.high))
        decades = last_power - first_power
        factors = (1, 2, 5) if decades <= 3 else (1,)
        values = []
        for power in range(first_power, last_power + 1, math.ceil(decades / MAX_TICKS)):
            values += [factor * 10.0**power for factor in factors]
        return values


def for_values(
    values: Floats, formatter: Formatter = format_number, *, from_zero: bool = False, log_ratio: float = MIN_LOG_RATIO
) -> Axis:
    """Return an axis that holds these finite values, with a margin."""
    values = np.where(np.abs(values) < MIN_MAGNITUDE, 0, values)
    low = float(values.min())
    high = float(values.max())
    if from_zero:
        low = min(low, 0)
    if low > 0 and high / low >= log_ratio:
        factor = (high / low) ** MARGIN
        return Axis(low / factor, high * factor, formatter, log=True)
    margin = max(MARGIN * (high - low), MIN_MARGIN * abs(high)) or 1
    if low != 0:
        low -= margin
    return Axis(low, high + margin, formatter)


def for_steps(last_step: float) -> Axis:
    """Return an axis of steps that is long enough for its ticks to be integers."""
    return Axis(0, max(last_step, MAX_TICKS))


def for_amount(total: float) -> Axis:
    """Return an axis from 0 to an amount of any size."""
    return Axis(0, max(total, MIN_MAGNITUDE))


def for_seconds(length: float) -> Axis:
    """Return an axis from 0 to `length` seconds, labelled in a unit that suits its length."""
    labelled_length = max(length, MAX_TICKS)  # so that no tick is a fraction of a second
    unit_name, unit = _choose_time_unit(labelled_length)
    step = unit * _round_up(labelled_length / unit / MAX_TICKS)
    ticks = [step * count for count in range(MAX_TICKS + 1)]
    return Axis(0, length, lambda seconds: f"{seconds / unit:.4g} {unit_name}", tick_values=ticks)


def with_labels(axis: Axis, labels: dict[float, str], min_distance: float) -> Axis:
    """Return the axis with these labels at these ascending values. A label too close to the previous one is dropped."""
    kept: list[float] = []
    for value in labels:
        if not kept or axis.position(value) - axis.position(kept[-1]) >= min_distance:
            kept.append(value)
    return replace(axis, format=lambda value: labels[value], tick_values=kept)


def _choose_time_unit(seconds: float) -> tuple[str, int]:
    """Return the name and the length of the largest unit that fits four times into `seconds`."""
    for name, unit in TIME_UNITS.items():
        if seconds >= 4 * unit:
            return name, unit
    return "s", 1


def _round_up(value: float) -> float:
    """Round a positive value up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    for factor in (1, 2, 5):
        if factor * power >= value:
            return factor * power
    return 10 * power
