"""Corrects the estimated speed with an MFU that the user gives (--mfu) or that an earlier run measured (--like)."""

import statistics
from dataclasses import dataclass, replace
from pathlib import Path

from rankwise.config import Config
from rankwise.core import gpus
from rankwise.core.console import log
from rankwise.errors import UserError
from rankwise.model.measured import ModelFacts, read_trial
from rankwise.model.shape import resolve_shape
from rankwise.plan.layout import Layout, parse_layout
from rankwise.plan.scenario import Scenario
from rankwise.store.history import Attempt
from rankwise.store.run import RunFolder

MIN_MFU = 0.001
RECENT_ROWS = 100  # of an earlier run's metrics


@dataclass(frozen=True)
class Calibration:
    speedup: float  # the real speed divided by the estimated speed
    source: str  # where that ratio comes from, as `Plan.mfu_source` shows it


def calibrate(scenario: Scenario, layout: Layout, mfu: float | None, like: Path | None) -> Calibration | None:
    """Return the correction that --mfu or --like gives, or None without them."""
    if mfu is not None and like is not None:
        raise UserError("--mfu and --like both set the speed. Give only one of them.")
    if mfu is not None:
        return _from_given_mfu(scenario, layout, mfu)
    if like is not None:
        return _from_earlier_run(scenario, like)
    return None


def _from_given_mfu(scenario: Scenario, layout: Layout, mfu: float) -> Calibration:
    if not MIN_MFU <= mfu <= 1:
        raise UserError(f"--mfu {mfu:g} is not a fraction of the peak. Write 35% as 0.35.")
    speedup = mfu / scenario.estimate(layout).mfu
    if speedup * scenario.machines(layout.ranks).efficiency > 1:
        raise UserError(f"--mfu {mfu:g} is more than this layout could reach even at the GPU's peak. Give a lower one.")
    return Calibration(speedup, "as given")


def _from_earlier_run(scenario: Scenario, path: Path) -> Calibration:
    """Compare the MFU that a run measured with our estimate for that same run."""
    run = RunFolder(path)
    config = run.manifest().config
    attempts = run.history().attempts
    layout = _find_last_layout(attempts)
    mfus = [row["mfu"] for row in run.metrics()[1:] if row.get("mfu")]  # the first step includes compilation
    if not mfus or layout is None:
        raise UserError(f"{path} has logged too few steps to show its speed. Let it run longer, or give --mfu.")
    measured = statistics.median(mfus[-RECENT_ROWS:])

    device = _find_last_device(attempts)
    gpu = gpus.find(device)
    if gpu is None or gpu.bf16_tflops != scenario.gpu.bf16_tflops:
        log.warning(f"{path} ran on another device ({device}), so its MFU says little about the {scenario.gpu.name}.")

    earlier = replace(scenario, config=config, shape=_read_model(run, config))
    return Calibration(measured / earlier.estimate(layout).mfu, f"from the {measured:.0%} of {path} on {device}")


def _read_model(run: RunFolder, config: Config) -> ModelFacts:
    """Return the sizes of a run's model, without running its code."""
    if config.is_stock:
        return resolve_shape(config.model, config.data.seq_len)
    trial = read_trial(run.trial_file)
    if trial is None or not trial.model.has_run:
        raise UserError(f"{run.trial_file} is missing or damaged, so the size of that model is not known. Give --mfu.")
    return trial.model


def _find_last_layout(attempts: list[Attempt]) -> Layout | None:
    for attempt in reversed(attempts):
        if attempt.start and attempt.start.layout:
            return parse_layout(attempt.start.layout)
    return None


def _find_last_device(attempts: list[Attempt]) -> str:
    for attempt in reversed(attempts):
        if attempt.ready and attempt.ready.device:
            return attempt.ready.device
    return "unknown device"
