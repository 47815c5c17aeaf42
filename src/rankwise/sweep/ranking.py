"""Which trial of a sweep is best, and how far that can be trusted."""

import math
import statistics
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from rankwise.core import lock
from rankwise.errors import UserError
from rankwise.jobs.states import Candidate, Ranking, Reason, State, Trial
from rankwise.jobs.status import statuses_of
from rankwise.store.run import RunFolder
from rankwise.store.sweep import SEED, SweepManifest, group_of
from rankwise.verdict import CauseId


def rank(folder: Path) -> Ranking:
    sweep = SweepManifest.read(folder)
    if sweep is None:
        raise UserError(f"{folder} is not a sweep: it has no sweep.json. Give the --out folder of `rankwise sweep`.")
    is_driven = lock.is_claimed(folder)
    trials = []
    for status in statuses_of([run for name in sweep.trials if (run := RunFolder(folder / name)).is_job()]):
        if is_driven and status.reason == Reason.NEVER_STARTED and not RunFolder(status.path).hold_file.exists():
            status = replace(status, state="queued", reason="")
        trials.append(Trial(**vars(status), name=status.path.name, values=sweep.trials[status.path.name]))
    return rank_trials(trials)


def rank_trials(trials: list[Trial]) -> Ranking:
    trials = sorted(trials, key=_merit)
    groups = defaultdict(list)
    for trial in trials:
        groups[group_of(trial.values)].append(trial)
    diverged = {trial.name for trial in trials if trial.reason == CauseId.LOSS_DIVERGED}
    candidates = sorted(
        map(_candidate, groups.values()),
        key=lambda each: (each.mean is None, not diverged.isdisjoint(each.trials), each.mean or 0),
    )
    best = candidates[0].trials[0] if candidates and candidates[0].mean is not None else None
    warnings = _warnings(trials, candidates) if best else []
    return Ranking(state=_state(trials), trials=trials, candidates=candidates, best=best, warnings=warnings)


def _loss(trial: Trial) -> float | None:
    return trial.loss if trial.val_loss is None else trial.val_loss


def _merit(trial: Trial) -> tuple[bool, int, float]:
    """Losses compare only at equal steps, so the finished come first, and then those that got furthest."""
    unfinished, loss = trial.state != "finished", _loss(trial)
    return unfinished, -(trial.step or 0) * (unfinished and trial.state != "failed"), math.inf if loss is None else loss


def _candidate(trials: list[Trial]) -> Candidate:
    losses = [loss for trial in trials if trial.state == "finished" and (loss := _loss(trial)) is not None]
    return Candidate(
        values={key: value for key, value in trials[0].values.items() if key != SEED},
        trials=[trial.name for trial in trials],
        finished=len(losses),
        mean=statistics.fmean(losses) if losses else None,
        spread=statistics.stdev(losses) if len(losses) > 1 else None,
    )


def _state(trials: list[Trial]) -> State:
    """A trial that diverged or was pruned has given its answer."""
    states = {trial.state for trial in trials if trial.reason not in (CauseId.LOSS_DIVERGED, Reason.PRUNED)}
    order: tuple[State, ...] = ("running", "queued", "failed", "stopped", "finished")
    return next((state for state in order if state in states), "failed")


def _warnings(trials: list[Trial], candidates: list[Candidate]) -> list[str]:
    best, warnings = candidates[0], []
    for key, value in best.values.items():
        tried = {each.values[key] for each in candidates if type(each.values[key]) in (int, float)}
        if len(tried) > 1 and type(value) in (int, float) and value and value in (min(tried), max(tried)):
            side = "below" if value == min(tried) else "above"
            warnings.append(f"The best {key}, {value:g}, is at the edge of the grid. Add a value {side} it.")
    runner_up = candidates[1].mean if len(candidates) > 1 else None
    if runner_up is not None and best.mean is not None and best.spread and runner_up - best.mean < best.spread:
        warnings.append("The runner-up is within the spread over seeds, so their order may be chance.")
    if best.finished < len(best.trials) and _state(trials) not in ("queued", "running"):
        warnings.append(f"Only {best.finished} of the best candidate's {len(best.trials)} seeds finished.")
    if any(trial.val_loss is None for trial in trials if trial.state == "finished"):
        warnings.append("Without validation data, this ranks the last step's training loss, which is noisy.")
    if any(key.startswith("data.") for key in best.values):
        warnings.append("Losses compare only if the validation data and the tokenizer are the same.")
    return warnings
