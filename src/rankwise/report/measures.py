"""The quantities that the heat maps show, and how each is computed from a rank's telemetry."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np

from rankwise.core.console import format_bytes
from rankwise.report.axis import Formatter, format_percent
from rankwise.report.series import Columns, Floats
from rankwise.report.telemetry import RankReadings, seconds_per_count


@dataclass(frozen=True)
class Measure:
    title: str
    compute: Callable[[Columns], Floats]
    format: Formatter
    _: KW_ONLY
    use_peaks: bool = False  # a cell shows its highest reading instead of the mean
    is_share: bool = False  # the scale goes from 0 to 100%
    low_is_bad: bool = False
    hide_if_zero: bool = False  # the map is left out if all its values are zero


def _format_seconds(value: float) -> str:
    if value >= 0.9995:  # this would be rounded to 1000 ms
        return f"{value:.3g} s"
    return f"{1000 * value:.3g} ms"


def _format_share(value: float) -> str:
    return f"{value:.0%}"


TELEMETRY_MEASURES = [
    Measure(
        "Waiting for other ranks",
        lambda values: values["waiting"],
        _format_share,
        is_share=True,
        low_is_bad=True,
        hide_if_zero=True,
    ),
    Measure(
        "Waiting for the DataLoader", lambda values: values["loading"], _format_share, is_share=True, hide_if_zero=True
    ),
    Measure(
        "Host memory, with loader workers",
        lambda values: values["memory"] + values["worker_memory"],
        format_bytes,
        use_peaks=True,
    ),
    Measure(
        "Node memory, as a share of the limit",
        lambda values: values["job_memory"] / values["memory_limit"],
        format_percent,
        use_peaks=True,
        is_share=True,
    ),
    Measure("CPU cores in use", lambda values: values["cpu"], "{:.2g}".format),
    Measure(
        "GPU utilisation", lambda values: values["gpu_utilisation"] / 100, _format_share, is_share=True, low_is_bad=True
    ),
    Measure(
        "GPU memory",
        lambda values: values["gpu_memory"] / values["gpu_memory_total"],
        _format_share,
        use_peaks=True,
        is_share=True,
    ),
    Measure("GPU power", lambda values: values["gpu_power"], "{:.0f} W".format, low_is_bad=True),
    Measure("GPU temperature", lambda values: values["gpu_temperature"], "{:.0f} °C".format, use_peaks=True),
    Measure("GPU throttled", lambda values: values["gpu_throttled"], _format_share, is_share=True, hide_if_zero=True),
    Measure(
        "Uncorrected ECC errors",
        lambda values: values["gpu_ecc_uncorrected"],
        "{:.0f}".format,
        use_peaks=True,
        hide_if_zero=True,
    ),
]


def list_measures(ranks: list[RankReadings], metrics: Columns) -> list[Measure]:
    """Return all measures, beginning with the best measure of step time that this job has."""
    if np.isfinite(metrics["tokens_per_s"] * metrics["time"]).any():
        step_time = _step_time_from_metrics(metrics)
    elif any((rank.values["batches"] > 0).any() for rank in ranks):
        step_time = _step_time_from_counter("Time per batch", "batches")
    else:
        step_time = _step_time_from_counter("Time between collectives", "collectives")
    return [step_time, *TELEMETRY_MEASURES]


def _step_time_from_metrics(metrics: Columns) -> Measure:
    """Take the step time from the speed that our own training logs."""
    has_speed = np.isfinite(metrics["tokens_per_s"] * metrics["time"])
    log_times = metrics["time"][has_speed]
    tokens_per_step = np.diff(metrics["tokens"], prepend=0) / np.diff(metrics["step"], prepend=0)
    tokens_per_step[0] = tokens_per_step[-1]  # a branch's first row also counts steps of its parent's size
    step_seconds = (tokens_per_step / metrics["tokens_per_s"])[has_speed]

    def total_seconds(values: Columns) -> Floats:
        next_logged = np.minimum(log_times.searchsorted(values["time"]), len(log_times) - 1)
        return np.where(values["time"] < log_times[0], np.nan, step_seconds[next_logged])

    return _without_waiting("Step time", total_seconds)


def _step_time_from_counter(title: str, counter: str) -> Measure:
    """Take the step time of a third-party job from how fast one of its counters rises."""
    return _without_waiting(title, lambda values: seconds_per_count(values["time"], values[counter]))


def _without_waiting(title: str, total_seconds: Callable[[Columns], Floats]) -> Measure:
    """Subtract the waiting. Ranks wait for each other at every step, so their total times are all the same."""

    def working_seconds(values: Columns) -> Floats:
        return total_seconds(values) * (1 - values["waiting"])

    return Measure(f"{title}, without waiting for others", working_seconds, _format_seconds)
