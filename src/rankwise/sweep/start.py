"""Checking every trial of a sweep, and then starting those that still have work to do."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise.config import Config
from rankwise.core import lock
from rankwise.core.console import log
from rankwise.core.hardware import Hardware
from rankwise.errors import UserError
from rankwise.jobs.scripts import SubmitOptions
from rankwise.jobs.states import Reason
from rankwise.jobs.status import statuses_of
from rankwise.jobs.submit import SubmitResult
from rankwise.plan.layout import LAYOUT_KEYS
from rankwise.recipe import DEFAULT_RECIPE
from rankwise.store.run import RunFolder
from rankwise.store.sweep import SweepFolder, SweepManifest, Values
from rankwise.sweep import grid as grids
from rankwise.sweep.local import find_slots, run_trials
from rankwise.sweep.queue import submit_trials
from rankwise.train import preflight
from rankwise.train.prepare import FREE_SECTIONS, Corpora, TrainRequest, ValidatedRun
from rankwise.verdict import CauseId
from rankwise.watch.options import WatchOptions


@dataclass(frozen=True)
class SweepSpec:
    out: Path
    recipe: str | Path | None
    fixed: Mapping[str, Any]
    grid: Mapping[str, Sequence[Any]]
    ranks: int
    max_parallel: int | None
    prune: bool
    options: WatchOptions


def start(asked: SweepSpec, order: SubmitOptions | None) -> list[SubmitResult]:
    """Here, this returns when the trials have ended; with an `order`, when they are queued."""
    for flag, number in (("--ranks", asked.ranks), ("--max-parallel", asked.max_parallel)):
        if number is not None and number < 1:
            raise UserError(f"{flag} {number} should be 1 or more.")
    if RunFolder(asked.out).is_job():
        raise UserError(f"{asked.out} is a run. Give a folder of its own for a sweep.")
    recipe = asked.recipe or DEFAULT_RECIPE
    trials = grids.expand(recipe, asked.fixed, asked.grid)
    with ExitStack() as stack:
        if not (order and order.dry_run):
            stack.enter_context(lock.claim(asked.out))  # the trials' drivers wait for this too
        earlier = SweepManifest.read(asked.out) or SweepManifest(prune=asked.prune)
        _add_new_keys(earlier)
        if earlier.prune and not asked.prune:
            log.info("Without --prune, no trial of this sweep is pruned from now on, and the pruned ones go on.")
        sweep = SweepManifest(earlier.base, _with_derived(earlier, asked), asked.prune)
        names = grids.enrol(sweep, trials)
        if order:
            hardware = order.site.hardware(asked.ranks)
        else:
            on_cpu = all(config.train.device == "cpu" for _, config in trials)
            hardware, slots = find_slots(asked.ranks, asked.max_parallel, on_cpu=on_cpu)
        requests = [
            TrainRequest(asked.out / name, recipe, {**asked.fixed, **values}, asked.ranks)
            for name, (values, _) in zip(names, trials, strict=True)
        ]
        due = _check_all(asked, requests, hardware)
        _check_alike(earlier, sweep, due)
        log.info(f"{len(names)} trials, {len(due) or 'none'} of them to {'queue' if order else 'run'}.")

        def set_up() -> None:
            sweep.write(asked.out)
            for checked in due:
                with lock.claim(checked.run.path):
                    checked.write()
                    checked.run.attempts_file.touch()
                    checked.run.hold_file.unlink(missing_ok=True)

        runs = [checked.run for checked in due]
        if order:
            return (
                submit_trials(SweepFolder(asked.out), due, asked.ranks, asked.max_parallel, order, set_up)
                if due
                else []
            )
        set_up()
        run_trials(SweepFolder(asked.out), runs, asked.ranks, slots, asked.options)
        return []


def _add_new_keys(sweep: SweepManifest) -> None:
    """Give a sweep that an older version stored the default of each key that has been added since."""
    if sweep.trials:
        swept = next(iter(sweep.trials.values()))
        defaults = {key: value for key, value in Config().flat().items() if key not in swept}
        sweep.base = defaults | sweep.base


def _with_derived(sweep: SweepManifest, asked: SweepSpec) -> dict[str, Values]:
    """Its trials, with the values that they worked out for themselves of keys that are swept now, such as kv_heads."""
    keys = [key for key in asked.grid if key.startswith("model.") and sweep.base.get(key, "") is None]
    trials = {}
    for name, values in sweep.trials.items():
        run = RunFolder(asked.out / name)
        settings = run.manifest().config.flat() if keys and run.is_training_run() else {}
        trials[name] = values | {key: settings.get(key) for key in keys}
    return trials


def _check_alike(earlier: SweepManifest, sweep: SweepManifest, due: list[ValidatedRun]) -> None:
    """A changed setting must reach every trial, or the ranking would show its effect as that of the swept ones."""
    if not earlier.trials.keys() - {checked.run.path.name for checked in due}:
        return
    for key, new in sweep.base.items():
        old = earlier.base.get(key, new)
        if old != new and not key.startswith(FREE_SECTIONS) and key.removeprefix("train.") not in LAYOUT_KEYS:
            raise UserError(
                f"The sweep's other trials have {key}={old}, not {new}. Go back to that, sweep both values, "
                "or give another --out."
            )


def _check_all(asked: SweepSpec, requests: list[TrainRequest], hardware: Hardware) -> list[ValidatedRun]:
    """Leaves out trials that are finished or under way, and those that would only diverge or lose again."""
    earlier = [run for request in requests if (run := RunFolder(request.out)).is_job()]
    standing = {status.path: status for status in statuses_of(earlier)}
    due: list[ValidatedRun] = []
    corpora: Corpora = {}
    for request in requests:
        status = standing.get(request.out)
        try:
            with _quietly():
                checked = preflight.check(RunFolder(request.out), request, hardware, corpora)
        except UserError as error:
            raise UserError(f"Trial {request.out.name}: {error} No trial was started.") from None
        settled = (CauseId.LOSS_DIVERGED, *[Reason.PRUNED] * asked.prune)
        if checked and not (status and (status.state in ("queued", "running") or status.reason in settled)):
            due.append(checked)
    if asked.prune and (len({each.manifest.val_data for each in due}) > 1 or any(not each.corpus.val for each in due)):
        raise UserError("--prune compares validation losses, so all trials need the same data.val. Set it.")
    if due:
        due[0].announce(f"{asked.ranks} rank{'s' * (asked.ranks > 1)} (trial {due[0].run.path.name})")
        preflight.check_room(due)
    return due


@contextmanager
def _quietly() -> Iterator[None]:
    """A notice about one trial would be printed for each."""
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(level)
