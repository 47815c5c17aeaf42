"""Curves, as the shapes that the page's template draws. Positions are percentages, from the top left."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rankwise.report import axis
from rankwise.report.axis import Axis, Spelling
from rankwise.report.series import Floats, settled, thin

POINTS, CHART_POINTS = 500, 3000  # at most, for one curve and for all of a chart's
MOST_DOTS = 40  # a curve of more points has none
TIPS = 50
COLOURS = 10


@dataclass(frozen=True)
class Curve:
    name: str
    steps: Floats
    values: Floats
    colour: int = 0
    sets_scale: bool = True


@dataclass(frozen=True)
class Line:
    name: str
    style: str
    points: str
    band: str  # the outline of the extremes, where points were thinned
    dots: list[tuple[float, float, str]]


@dataclass
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: list[Line]
    note: str = ""
    tips: list[tuple[float, float, str]] = field(default_factory=list)  # left edge, width, text
    marks: list[tuple[float, str, str]] = field(default_factory=list)  # position, kind, text


def over_steps(
    title: str,
    curves: Sequence[Curve],
    last_step: float,
    spell: Spelling = axis.number,
    *,
    from_zero: bool = False,
    skip_start: bool = False,
) -> Chart | None:
    """None if there is nothing to draw. With `skip_start`, the first steps may run off the top."""
    curves = [curve for curve in curves if np.isfinite(curve.values).any()]
    if not curves:
        return None
    scaling = [curve for curve in curves if curve.sets_scale] or curves
    values = np.concatenate([settled(each.steps, each.values) if skip_start else each.values for each in scaling])
    x, y = axis.of_steps(last_step), axis.around(values[np.isfinite(values)], spell, from_zero=from_zero)
    lines = [line(curve, x, y, min(POINTS, CHART_POINTS // len(curves))) for curve in curves]
    return Chart(title, x, y, lines, tips=_tips(curves[0], x, y) if len(curves) <= 2 else [])


def style(colour: int) -> str:
    """As classes of the page. When the colours run out they come again, dashed."""
    return f"c{colour % COLOURS}" + " dashed" * (colour >= COLOURS)


def line(curve: Curve, x: Axis, y: Axis, most: int = POINTS) -> Line:
    thinned = thin(curve.steps, curve.values, most)
    across = x.place(thinned.x)
    mean, low, high = ((100 - y.place(values)).round(2) for values in thinned[1:])
    band = "" if np.array_equal(low, high) else f"{_points(across, high)} {_points(across[::-1], low[::-1])}"
    dots = [
        (float(left), float(top), f"{curve.name}, step {step:,.0f}: {y.spell(value)}")
        for left, top, step, value in zip(across, mean, thinned.x, thinned.mean, strict=True)
        if len(across) <= MOST_DOTS and 0 <= top <= 100
    ]
    return Line(curve.name, style(curve.colour), _points(across, mean), band, dots)


def _points(across: Floats, down: Floats) -> str:
    return " ".join(f"{left:g},{top:g}" for left, top in zip(across, down, strict=True))


def _tips(curve: Curve, x: Axis, y: Axis) -> list[tuple[float, float, str]]:
    """What the pointer finds on a dense curve, stretch by stretch."""
    if np.isfinite(curve.values).sum() <= MOST_DOTS:
        return []
    thinned = thin(curve.steps, curve.values, TIPS)
    middles = x.place(thinned.x)
    edges = np.concatenate([[0], (middles[1:] + middles[:-1]) / 2, x.place(curve.steps[-1:])])
    return [
        (
            round(left, 2),
            round(width, 2),
            f"{curve.name}, near step {step:,.0f}: {y.spell(mean)}"
            + f" ({y.spell(low)} to {y.spell(high)})" * bool(low != high),
        )
        for left, width, step, mean, low, high in zip(edges[:-1], np.diff(edges), *thinned, strict=True)
    ]
