"""Heat maps of ranks against time. Each is one small picture, with a sentence that names a rank that stands out."""

import base64
import struct
import zlib
from dataclasses import dataclass

import numpy as np

from rankwise.report import axis
from rankwise.report.axis import Axis, Tick
from rankwise.report.measures import Measure, list_measures
from rankwise.report.series import Columns, Floats
from rankwise.report.telemetry import RankReadings, TimeGrid

# Each shade is darker than the one before, so the order is also visible in grey print and with colour blindness.
SHADES = [(253, 243, 208), (250, 190, 104), (232, 110, 72), (160, 44, 96), (48, 16, 72)]
LEVELS = 63  # level 0 means that there is no reading
MIN_SCALE_SPAN = 0.25  # as a share of the highest value; on a narrower scale, noise would look important
OUTLIER_DISTANCE = 0.08  # from the median rank: a share of the median, or of 100% if the measure is a share
MAX_TOOLTIPS = 512
MAX_ROW_LABELS = 8
TARGET_HEIGHT_PIXELS = 256
MAX_ROW_PIXELS = 20


@dataclass(frozen=True)
class HeatMap:
    """What the template needs for one map. Positions are percentages, from the top left."""

    title: str
    picture: str  # a data URL
    height: int  # in pixels
    rows: int
    x: Axis
    restarts: list[float]
    row_labels: list[Tick]
    tooltips: list[str]  # one for each row, or none if there are too many rows
    low: str  # the ends of the colour scale
    high: str
    finding: str
    outlier: float | None  # the position of the row that `finding` names


def make_heat_maps(ranks: list[RankReadings], time_grid: TimeGrid, metrics: Columns) -> list[HeatMap]:
    """Make a heat map for each measure that has readings."""
    with np.errstate(all="ignore"):
        measures = list_measures(ranks, metrics)
        rows = [_resample_rank(rank, measures, time_grid) for rank in ranks]
    grids = np.stack(rows, axis=1)  # [measure, rank, column]

    heat_maps = []
    for measure, grid in zip(measures, grids, strict=True):
        is_shown = (grid > 0).any() if measure.hide_if_zero else np.isfinite(grid).any()
        if is_shown:
            heat_maps.append(_make_heat_map(measure, grid, ranks, time_grid))
    return heat_maps


def _resample_rank(rank: RankReadings, measures: list[Measure], time_grid: TimeGrid) -> Floats:
    """Return one rank's row of each heat map, as [measure, column]."""
    values = np.stack([measure.compute(rank.values) for measure in measures])
    values[~np.isfinite(values)] = np.nan
    peaks = time_grid.resample(rank.values["time"], values, use_peaks=True)
    means = time_grid.resample(rank.values["time"], values, use_peaks=False)
    use_peaks = np.array([[measure.use_peaks] for measure in measures])
    return np.where(use_peaks, peaks, means)


def _make_heat_map(measure: Measure, grid: Floats, ranks: list[RankReadings], time_grid: TimeGrid) -> HeatMap:
    """Make the map of one measure from its `grid` [rank, column]."""
    by_rank = _summarise_rows(measure, grid)
    low, high = _choose_scale(measure, grid, by_rank)
    levels = 1 + np.clip((grid - low) / (high - low), 0, 1) * (LEVELS - 1)
    high_label = measure.format(high)
    if np.nanmax(grid) > high:
        high_label += " or more"

    row_middles = ((np.arange(len(ranks)) + 0.5) * 100 / len(ranks)).round(2).tolist()
    outlier = _find_outlier(measure, by_rank)
    return HeatMap(
        title=measure.title,
        picture=_encode_png(np.nan_to_num(levels).round()),
        height=len(ranks) * _row_pixels(len(ranks)),
        rows=len(ranks),
        x=axis.for_seconds(time_grid.length),
        restarts=(100 * time_grid.offsets[1:] / time_grid.length).round(2).tolist(),
        row_labels=_label_rows(ranks, row_middles),
        tooltips=_make_tooltips(measure, ranks, by_rank),
        low=measure.format(low),
        high=high_label,
        finding=_describe_finding(measure, ranks, by_rank, outlier),
        outlier=None if outlier is None else row_middles[outlier],
    )


def _summarise_rows(measure: Measure, grid: Floats) -> Floats:
    """Return each rank's peak or mean, or NaN for a rank without readings."""
    readings = np.ma.masked_invalid(grid)
    if measure.use_peaks:
        return readings.max(axis=1).filled(np.nan)
    return readings.mean(axis=1).filled(np.nan)


def _choose_scale(measure: Measure, grid: Floats, by_rank: Floats) -> tuple[float, float]:
    """Return the ends of the colour scale.

    One slow start must not take up the whole scale, so the extreme cells are left out. But one slow rank among 256
    must lie within the scale, so every rank's summary is included.
    """
    if measure.is_share:
        return 0.0, 1.0
    low, high = np.percentile(grid[np.isfinite(grid)], [2, 98])
    high = max(high, np.nanmax(by_rank)) or 1
    low = min(low, np.nanmin(by_rank), (1 - MIN_SCALE_SPAN) * high)
    return float(low), float(high)


def _worst_row(measure: Measure, by_rank: Floats) -> int:
    if measure.low_is_bad:
        return int(np.nanargmin(by_rank))
    return int(np.nanargmax(by_rank))


def _find_outlier(measure: Measure, by_rank: Floats) -> int | None:
    """Return the row of the worst rank, if it differs clearly from the median rank."""
    row = _worst_row(measure, by_rank)
    median = float(np.nanmedian(by_rank))
    min_distance = OUTLIER_DISTANCE if measure.is_share else OUTLIER_DISTANCE * median
    prints_differently = measure.format(by_rank[row]) != measure.format(median)
    if prints_differently and abs(by_rank[row] - median) > min_distance:
        return row
    return None


def _describe_finding(measure: Measure, ranks: list[RankReadings], by_rank: Floats, outlier: int | None) -> str:
    worst = measure.format(by_rank[_worst_row(measure, by_rank)])
    median = measure.format(float(np.nanmedian(by_rank)))
    if outlier is not None:
        side = "Lowest" if measure.low_is_bad else "Highest"
        return f"{side} {_summary_name(measure)}: {_rank_name(ranks[outlier])}, {worst}. Median rank: {median}."
    if measure.use_peaks:
        return f"Peak: {worst}."
    return f"Mean: {median}."


def _make_tooltips(measure: Measure, ranks: list[RankReadings], by_rank: Floats) -> list[str]:
    if len(ranks) > MAX_TOOLTIPS:
        return []
    tooltips = []
    for rank, value in zip(ranks, by_rank, strict=True):
        text = _rank_name(rank)
        if np.isfinite(value):
            text += f": {_summary_name(measure)} {measure.format(value)}"
        tooltips.append(text)
    return tooltips


def _label_rows(ranks: list[RankReadings], row_middles: list[float]) -> list[Tick]:
    """Label every row, or every second, fourth, eighth... row."""
    stride = 1
    while len(ranks) > stride * MAX_ROW_LABELS:
        stride *= 2
    return [Tick(row_middles[row], str(ranks[row].rank)) for row in range(0, len(ranks), stride)]


def _row_pixels(rows: int) -> int:
    """Return the height of one row."""
    if rows > TARGET_HEIGHT_PIXELS:
        return 1
    return min(max(TARGET_HEIGHT_PIXELS // rows, 2), MAX_ROW_PIXELS)


def _rank_name(rank: RankReadings) -> str:
    return f"rank {rank.rank} on {rank.host}"


def _summary_name(measure: Measure) -> str:
    return "peak" if measure.use_peaks else "mean"


def _encode_png(levels: Floats) -> str:
    """Return a data URL of a PNG with one pixel for each cell. Its palette has a transparent colour for level 0."""
    positions = np.linspace(0, len(SHADES) - 1, LEVELS)
    channels = [np.interp(positions, range(len(SHADES)), channel) for channel in zip(*SHADES, strict=True)]
    palette = np.stack(channels, axis=1).astype(np.uint8)
    height, width = levels.shape
    scanlines = np.pad(levels.astype(np.uint8), ((0, 0), (1, 0)))  # each line begins with 0, for "no filter"
    parts = [
        b"\x89PNG\r\n\x1a\n",
        _png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0)),  # 8 bits, with a palette
        _png_chunk(b"PLTE", bytes(3) + palette.tobytes()),
        _png_chunk(b"tRNS", b"\0"),
        _png_chunk(b"IDAT", zlib.compress(scanlines.tobytes())),
        _png_chunk(b"IEND", b""),
    ]
    return "data:image/png;base64," + base64.b64encode(b"".join(parts)).decode()


def _png_chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
