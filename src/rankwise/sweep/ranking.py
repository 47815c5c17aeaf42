"""Which trial of a sweep is best, and how far that can be trusted."""

import math
import statistics
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from rankwise.errors import UserError
from rankwise.jobs.states import ACTIVE, Candidate, Ranking, Reason, State, Trial
from rankwise.jobs.status import statuses_of
from rankwise.store.run import RunFolder
from rankwise.store.sweep import SEED, SweepFolder, SweepManifest, group_of
from rankwise.verdict import CauseId

STATES_BY_URGENCY: tuple[State, ...] = ("running", "queued", "failed", "stopped", "finished")


def rank(path: Path) -> Ranking:
    """Rank the trials of the sweep in this folder."""
    sweep = SweepManifest.read(path)
    if sweep is None:
        raise UserError(f"{path} is not a sweep: it has no sweep.json. Give the --out folder of `rankwise sweep`.")
    folder = SweepFolder(path)
    is_running = folder.is_running()
    trials = []
    for status in statuses_of(folder.children()):
        waits_for_turn = status.reason == Reason.NEVER_STARTED and not RunFolder(status.path).hold_file.exists()
        if is_running and waits_for_turn:
            status = replace(status, state="queued", reason="")
        trials.append(Trial(**vars(status), name=status.path.name, values=sweep.trials[status.path.name]))
    return rank_trials(trials)


def rank_trials(trials: list[Trial]) -> Ranking:
    """Sort the trials, and the candidates that they form with their other seeds."""
    trials = sorted(trials, key=_trial_order)
    groups = defaultdict(list)
    for trial in trials:
        groups[group_of(trial.values)].append(trial)
    diverged = {trial.name for trial in trials if trial.reason == CauseId.LOSS_DIVERGED}

    def candidate_order(candidate: Candidate) -> tuple[bool, bool, float]:
        has_diverged = not diverged.isdisjoint(candidate.trials)
        return candidate.mean is None, has_diverged, candidate.mean or 0

    candidates = sorted(map(_candidate, groups.values()), key=candidate_order)
    best = None
    warnings = []
    if candidates and candidates[0].mean is not None:
        best = candidates[0].trials[0]
        warnings = _edge_warnings(candidates) + _noise_warnings(trials, candidates)
    return Ranking(state=_state(trials), trials=trials, candidates=candidates, best=best, warnings=warnings)


def _loss(trial: Trial) -> float | None:
    return trial.loss if trial.val_loss is None else trial.val_loss


def _trial_order(trial: Trial) -> tuple[bool, int, float]:
    """Return a sort key. Losses compare only at equal steps, so finished trials come first, then the furthest."""
    loss = _loss(trial)
    if loss is None:
        loss = math.inf
    progress = 0 if trial.state in ("finished", "failed") else trial.step or 0
    return trial.state != "finished", -progress, loss


def _candidate(trials: list[Trial]) -> Candidate:
    finished = [_loss(trial) for trial in trials if trial.state == "finished"]
    losses = [loss for loss in finished if loss is not None]
    return Candidate(
        values={key: value for key, value in trials[0].values.items() if key != SEED},
        trials=[trial.name for trial in trials],
        finished=len(losses),
        mean=statistics.fmean(losses) if losses else None,
        spread=statistics.stdev(losses) if len(losses) > 1 else None,
    )


def _state(trials: list[Trial]) -> State:
    """Return the state of the whole sweep. A trial that diverged or was pruned has given its answer."""
    states = {trial.state for trial in trials if trial.reason not in (CauseId.LOSS_DIVERGED, Reason.PRUNED)}
    return min(states, key=STATES_BY_URGENCY.index, default="failed")


def _is_number(value: object) -> bool:
    return type(value) in (int, float)  # not a bool


def _edge_warnings(candidates: list[Candidate]) -> list[str]:
    """Warn of each number of the best candidate that is the lowest or the highest that was tried."""
    warnings = []
    for key, value in candidates[0].values.items():
        tried = {each.values[key] for each in candidates if _is_number(each.values[key])}
        if len(tried) < 2 or not _is_number(value) or value == 0:
            continue
        if value in (min(tried), max(tried)):
            side = "below" if value == min(tried) else "above"
            warnings.append(f"The best {key}, {value:g}, is at the edge of the grid. Add a value {side} it.")
    return warnings


def _noise_warnings(trials: list[Trial], candidates: list[Candidate]) -> list[str]:
    """Warn of what makes the order of the candidates uncertain."""
    best = candidates[0]
    warnings = []
    if len(candidates) > 1 and _is_within_spread(best, candidates[1]):
        warnings.append("The runner-up is within the spread over seeds, so their order may be chance.")
    if best.finished < len(best.trials) and _state(trials) not in ACTIVE:
        warnings.append(f"Only {best.finished} of the best candidate's {len(best.trials)} seeds finished.")
    if any(trial.val_loss is None for trial in trials if trial.state == "finished"):
        warnings.append("Without validation data, this ranks the last step's training loss, which is noisy.")
    if any(key.startswith("data.") for key in best.values):
        warnings.append("Losses compare only if the validation data and the tokenizer are the same.")
    return warnings


def _is_within_spread(best: Candidate, runner_up: Candidate) -> bool:
    if best.mean is None or runner_up.mean is None or not best.spread:
        return False
    return runner_up.mean - best.mean < best.spread
