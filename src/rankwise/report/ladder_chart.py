"""The chart of a scaling ladder: the final loss against compute, the fitted law, and what it predicts."""

import numpy as np

from rankwise.core.console import format_count
from rankwise.report import axis
from rankwise.report.axis import Axis
from rankwise.report.charts import Chart, Curve, Dot, DrawnCurve, draw_curve, format_points, style_for
from rankwise.sweep.results import Ladder, LadderPoint

LINE_POINTS = 50


def chart_ladder(ladder: Ladder | None) -> Chart | None:
    """Draw a ladder. Return None if there is none, or if fewer than two of its sizes have finished."""
    if ladder is None or len(ladder.measured) < 2:
        return None
    points = [*ladder.measured, *ladder.predicted]
    computes = np.array([point.compute for point in points])
    x = axis.for_values(computes, lambda flops: f"{flops:.2g}".replace("e+", "e"), log_ratio=1.5)
    y = axis.for_values(np.array([loss for point in points for loss in _span(point)]))

    line = ""
    if ladder.floor is not None and ladder.scale is not None and ladder.exponent is not None:
        along = np.geomspace(computes.min(), computes.max(), LINE_POINTS)
        line = draw_curve(Curve("", along, ladder.floor + ladder.scale * along**-ladder.exponent), x, y).points
    curves = [DrawnCurve("measured, and the fitted law", style_for(0), line, "", _make_dots(ladder.measured, x, y))]
    if ladder.predicted:
        curves.append(_draw_predictions(ladder, x, y))
    return Chart("Final loss against compute", x, y, curves, x_label="compute in FLOPs", y_label="Final loss")


def _span(point: LadderPoint) -> tuple[float, float]:
    return point.interval or (point.loss, point.loss)


def _make_dots(points: list[LadderPoint], x: Axis, y: Axis) -> list[Dot]:
    dots = []
    for point in points:
        text = f"{format_count(point.size)}: {point.loss:.4f}"
        dots.append(Dot(x.position(point.compute), 100 - y.position(point.loss), text))
    return dots


def _draw_predictions(ladder: Ladder, x: Axis, y: Axis) -> DrawnCurve:
    """Draw the predicted sizes, in a band that widens from the largest measured one to their intervals."""
    points = sorted([ladder.measured[-1], *ladder.predicted], key=lambda point: point.compute)
    lefts = x.positions([point.compute for point in points])
    lows, highs = (100 - y.positions([_span(point) for point in points])).T
    band = f"{format_points(lefts, highs)} {format_points(lefts[::-1], lows[::-1])}"
    return DrawnCurve("predicted, with its 95% interval", style_for(1), "", band, _make_dots(ladder.predicted, x, y))
