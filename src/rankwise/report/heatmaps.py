"""Heat maps of ranks by time. Each is one small picture, and says in words which rank stands out."""

import base64
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rankwise.core.console import format_bytes
from rankwise.report import axis
from rankwise.report.axis import Axis, Spelling, percent
from rankwise.report.series import Floats
from rankwise.report.telemetry import Readings, RunningTime, pace

# Lightness falls steadily, so the order survives grey print and colour blindness.
SHADES = [(253, 243, 208), (250, 190, 104), (232, 110, 72), (160, 44, 96), (48, 16, 72)]
LEVELS = 63  # and 0 for no reading
LEAST_SPAN = 0.25  # of the highest value, or noise would look like news
NOTABLE = 0.08  # a rank's distance from the median rank, as a part of that or, for a share, of the whole
MOST_TIPS = 512
Values = dict[str, Floats]


@dataclass(frozen=True)
class Measure:
    title: str
    of: Callable[[Values], Floats]
    spell: Spelling
    peaks: bool = False  # a cell shows its highest reading rather than the mean
    share: bool = False  # the scale is 0 to 100%
    low_is_bad: bool = False
    only_if_seen: bool = False  # left out while it is all zero


@dataclass(frozen=True)
class HeatMap:
    title: str
    picture: str  # a data URL
    x: Axis
    restarts: list[float]
    labels: list[tuple[float, str]]  # of some rows
    tips: list[str]  # one for each row, unless there are too many
    rows: int
    low: str
    high: str
    finding: str
    outlier: float | None  # the position of the row that `finding` names


def _seconds(value: float) -> str:
    return f"{value:.3g} s" if value >= 0.9995 else f"{1000 * value:.3g} ms"


def _share(value: float) -> str:
    return f"{value:.0%}"


MEASURES = [
    Measure("Waiting for other ranks", lambda v: v["waiting"], _share, share=True, low_is_bad=True, only_if_seen=True),
    Measure("Waiting for the DataLoader", lambda v: v["loading"], _share, share=True, only_if_seen=True),
    Measure("Host memory, with loader workers", lambda v: v["memory"] + v["worker_memory"], format_bytes, peaks=True),
    Measure("Its node's memory against the limit", lambda v: v["job_memory"] / v["memory_limit"], percent, True, True),
    Measure("CPU cores in use", lambda v: v["cpu"], "{:.2g}".format),
    Measure("GPU utilisation", lambda v: v["gpu_utilisation"] / 100, _share, share=True, low_is_bad=True),
    Measure("GPU memory", lambda v: v["gpu_memory"] / v["gpu_memory_total"], _share, peaks=True, share=True),
    Measure("GPU power", lambda v: v["gpu_power"], "{:.0f} W".format, low_is_bad=True),
    Measure("GPU temperature", lambda v: v["gpu_temperature"], "{:.0f} °C".format, peaks=True),
    Measure("GPU throttled", lambda v: v["gpu_slowed"], _share, share=True, only_if_seen=True),
    Measure("Uncorrected ECC errors", lambda v: v["gpu_ecc_uncorrected"], "{:.0f}".format, True, only_if_seen=True),
]


def step_time(ranks: list[Readings], metrics: Values | None) -> Measure:
    """Ranks wait for each other at every step, so only the time that a rank does not wait tells them apart."""
    timed = np.isfinite(metrics["tokens_per_s"] * metrics["time"]) if metrics else np.array([])
    if metrics and timed.any():
        times, seconds = metrics["time"][timed], (metrics["tokens"] / metrics["step"] / metrics["tokens_per_s"])[timed]

        def whole(values: Values) -> Floats:
            row = np.minimum(times.searchsorted(values["time"]), len(times) - 1)
            return np.where(values["time"] < times[0], np.nan, seconds[row])

        title = "Step time"
    else:
        counter = "batches" if any((each.values["batches"] > 0).any() for each in ranks) else "collectives"

        def whole(values: Values) -> Floats:
            return pace(values["time"], values[counter])

        title = "Time for a batch" if counter == "batches" else "Time between collectives"
    return Measure(f"{title}, without waiting for others", lambda v: whole(v) * (1 - v["waiting"]), _seconds)


def heat_maps(ranks: list[Readings], clock: RunningTime, metrics: Values | None) -> list[HeatMap]:
    with np.errstate(all="ignore"):
        measures = [step_time(ranks, metrics), *MEASURES]
        peaks, rows = np.array([[measure.peaks] for measure in measures]), []
        for each in ranks:
            values = np.stack([measure.of(each.values) for measure in measures])
            values[~np.isfinite(values)] = np.nan
            highest, mean = (clock.cells(each.values["time"], values, peaks=flag) for flag in (True, False))
            rows.append(np.where(peaks, highest, mean))
    return [
        _heat_map(measure, grid, ranks, clock)
        for measure, grid in zip(measures, np.stack(rows, axis=1), strict=True)
        if (grid > 0 if measure.only_if_seen else np.isfinite(grid)).any()
    ]


def _heat_map(measure: Measure, grid: Floats, ranks: list[Readings], clock: RunningTime) -> HeatMap:
    known = np.ma.masked_invalid(grid)
    typical = (known.max(axis=1) if measure.peaks else known.mean(axis=1)).filled(np.nan)
    low, high = (0.0, 1.0) if measure.share else _range(known.compressed(), typical)
    levels = 1 + np.clip((grid - low) / (high - low), 0, 1) * (LEVELS - 1)
    names = [f"rank {each.rank} on {each.host}" for each in ranks]
    word = "peak" if measure.peaks else "mean"
    odd = int(np.nanargmin(typical) if measure.low_is_bad else np.nanargmax(typical))
    usual = float(np.nanmedian(typical))
    extreme, median = measure.spell(typical[odd]), measure.spell(usual)
    finding = f"{word.capitalize()}: {extreme if measure.peaks else median}."
    if stands_out := extreme != median and abs(typical[odd] - usual) > NOTABLE * (1 if measure.share else usual):
        side = "Lowest" if measure.low_is_bad else "Highest"
        finding = f"{side} {word}: {names[odd]}, {extreme}. The median rank's: {median}."
    x, middles = axis.of_seconds(clock.length), (np.arange(len(ranks)) + 0.5) * 100 / len(ranks)
    stride = 2 ** max(0, (len(ranks) - 1).bit_length() - 3)
    return HeatMap(
        title=measure.title,
        picture=_picture(np.nan_to_num(levels).round()),
        x=Axis(0, clock.length, x.spell, marked=x.marked),
        restarts=(100 * clock.offsets[1:] / clock.length).round(2).tolist(),
        labels=[(round(middles[row], 2), str(ranks[row].rank)) for row in range(0, len(ranks), stride)],
        tips=[
            f"{name}: {word} {measure.spell(value)}" if np.isfinite(value) else name
            for name, value in zip(names, typical, strict=True)
            if len(ranks) <= MOST_TIPS
        ],
        rows=len(ranks),
        low=measure.spell(low),
        high=measure.spell(high) + " or more" * bool(np.nanmax(grid) > high),
        finding=finding,
        outlier=round(middles[odd], 2) if stands_out else None,
    )


def _range(cells: Floats, typical: Floats) -> tuple[float, float]:
    """One slow start must not take the whole scale, but one slow rank of 256 must lie within it."""
    low, high = np.percentile(cells, [2, 98])
    low, high = min(low, np.nanmin(typical)), max(high, np.nanmax(typical)) or 1
    return float(min(low, (1 - LEAST_SPAN) * high)), float(high)


def _picture(levels: Floats) -> str:
    """A PNG with a palette, whose first colour is transparent."""

    def chunk(kind: bytes, content: bytes) -> bytes:
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    at = np.linspace(0, len(SHADES) - 1, LEVELS)
    palette = np.stack([np.interp(at, range(len(SHADES)), channel) for channel in zip(*SHADES, strict=True)], axis=1)
    rows = np.pad(levels.astype(np.uint8), ((0, 0), (1, 0)))  # each begins with its filter, none
    chunks = [
        chunk(b"IHDR", struct.pack(">IIBBBBB", levels.shape[1], levels.shape[0], 8, 3, 0, 0, 0)),
        chunk(b"PLTE", bytes(3) + palette.astype(np.uint8).tobytes()),
        chunk(b"tRNS", b"\0"),
        chunk(b"IDAT", zlib.compress(rows.tobytes())),
        chunk(b"IEND", b""),
    ]
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(chunks)).decode()
