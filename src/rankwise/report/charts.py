"""Turning curves into the shapes that the page's template draws. Positions are percentages, from the top left."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from rankwise.report import axis
from rankwise.report.axis import Axis, Formatter
from rankwise.report.series import Floats, after_start, downsample, finite
from rankwise.store.progress import GPU_HOURS

MAX_CURVE_POINTS = 500
MAX_CHART_POINTS = 3000  # over all curves of a chart
MAX_DOTS = 40  # a curve with more points is drawn without dots
TOOLTIPS = 50  # along a curve without dots
MAX_CURVES_WITH_TOOLTIPS = 2
COLOURS = 10  # style.css has the classes c0 to c9


class ProgressMeasure(NamedTuple):
    """What a chart's x axis counts."""

    label: str
    describe: Formatter  # a place on the axis, for a tooltip
    make_axis: Callable[[float], Axis]  # from 0 up to this


STEPS = ProgressMeasure("step", "step {:,.0f}".format, axis.for_steps)
MEASURES = {  # by their key in the metrics
    "step": STEPS,
    "tokens": ProgressMeasure("tokens", lambda tokens: f"{axis.format_number(tokens)} tokens", axis.for_steps),
    GPU_HOURS: ProgressMeasure("GPU hours", "{:.3g} GPU hours".format, axis.for_amount),
}


@dataclass(frozen=True)
class Curve:
    name: str
    steps: Floats  # or another measure of progress
    values: Floats
    colour: int = 0
    sets_scale: bool = True  # False lets the curve run off the chart


class Dot(NamedTuple):
    left: float
    top: float
    text: str


class Tooltip(NamedTuple):
    """A vertical strip of a chart, and the text that appears when the pointer is over it."""

    left: float
    width: float
    text: str


class Marker(NamedTuple):
    """A vertical line at the step where something happened."""

    left: float
    kind: Literal["restart", "skip", "fork"]
    text: str
    style: str = ""  # CSS classes


@dataclass(frozen=True)
class DrawnCurve:
    name: str
    style: str  # CSS classes
    points: str  # of an SVG polyline
    band: str  # an SVG polygon around the extremes; empty unless the curve was downsampled
    dots: list[Dot]


@dataclass
class Chart:
    title: str
    x: Axis
    y: Axis
    curves: list[DrawnCurve]
    caption: str = ""
    tooltips: list[Tooltip] = field(default_factory=list)
    markers: list[Marker] = field(default_factory=list)
    x_label: str = ""
    y_label: str = ""


def chart_over_steps(
    title: str,
    curves: Sequence[Curve],
    last_step: float,
    formatter: Formatter = axis.format_number,
    *,
    from_zero: bool = False,
    skip_start: bool = False,
    measure: ProgressMeasure = STEPS,
) -> Chart | None:
    """Draw curves against the step, or another measure. Return None if they have no finite value.

    With `skip_start`, the first steps do not count for the scale, so they may run off the top.
    """
    curves = [curve for curve in curves if np.isfinite(curve.values).any()]
    if not curves:
        return None
    x = measure.make_axis(last_step)
    y = axis.for_values(_values_for_scale(curves, skip_start), formatter, from_zero=from_zero)
    max_points = min(MAX_CURVE_POINTS, MAX_CHART_POINTS // len(curves))
    drawn = [draw_curve(curve, x, y, max_points, measure) for curve in curves]
    chart = Chart(title, x, y, drawn, x_label=measure.label, y_label=title)
    if measure is not STEPS:
        chart.title += f" against {measure.label}"
    if len(curves) <= MAX_CURVES_WITH_TOOLTIPS:
        chart.tooltips = _make_tooltips(curves[0], x, y, measure)
    return chart


def style_for(colour: int) -> str:
    """Return the CSS classes of a curve. When the colours run out, they are used again with dashes."""
    if colour < COLOURS:
        return f"c{colour}"
    return f"c{colour % COLOURS} dashed"


def draw_curve(
    curve: Curve, x: Axis, y: Axis, max_points: int = MAX_CURVE_POINTS, measure: ProgressMeasure = STEPS
) -> DrawnCurve:
    """Place a curve on two axes."""

    def from_top(values: Floats) -> Floats:
        return (100 - y.positions(values)).round(2)

    points = downsample(curve.steps, curve.values, max_points)
    lefts = x.positions(points.x)
    tops = from_top(points.mean)

    band = ""
    upper_edge = from_top(points.high)
    lower_edge = from_top(points.low)
    if not np.array_equal(upper_edge, lower_edge):
        band = f"{format_points(lefts, upper_edge)} {format_points(lefts[::-1], lower_edge[::-1])}"

    dots = []
    if len(lefts) <= MAX_DOTS:
        for left, top, step, value in zip(lefts, tops, points.x, points.mean, strict=True):
            if 0 <= top <= 100:
                dots.append(Dot(float(left), float(top), f"{curve.name}, {measure.describe(step)}: {y.format(value)}"))
    return DrawnCurve(curve.name, style_for(curve.colour), format_points(lefts, tops), band, dots)


def _values_for_scale(curves: list[Curve], skip_start: bool) -> Floats:
    """Return the values that the y axis must hold."""
    scaling_curves = [curve for curve in curves if curve.sets_scale] or curves
    if skip_start:
        return np.concatenate([after_start(curve.steps, curve.values) for curve in scaling_curves])
    return np.concatenate([finite(curve.values) for curve in scaling_curves])


def format_points(lefts: Floats, tops: Floats) -> str:
    """Write the points of an SVG polyline or polygon."""
    return " ".join(f"{left:g},{top:g}" for left, top in zip(lefts, tops, strict=True))


def _make_tooltips(curve: Curve, x: Axis, y: Axis, measure: ProgressMeasure) -> list[Tooltip]:
    """Divide a dense curve into strips with a tooltip each. A curve with dots needs none."""
    if len(finite(curve.values)) <= MAX_DOTS:
        return []
    points = downsample(curve.steps, curve.values, TOOLTIPS)
    middles = x.positions(points.x)
    edges = np.concatenate([[0], (middles[1:] + middles[:-1]) / 2, x.positions(curve.steps[-1:])])
    tooltips = []
    for left, width, step, mean, low, high in zip(edges[:-1], np.diff(edges), *points, strict=True):
        text = f"{curve.name}, near {measure.describe(step)}: {y.format(mean)}"
        if low != high:
            text += f" ({y.format(low)} to {y.format(high)})"
        tooltips.append(Tooltip(round(left, 2), round(width, 2), text))
    return tooltips
