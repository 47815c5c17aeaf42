"""Which setting is best, in a sweep or among any runs, and by how much."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rankwise.errors import UserError
from rankwise.jobs.states import Reason, State, Status
from rankwise.store.sweep import SEED, SweepFolder, SweepManifest
from rankwise.sweep import doubts
from rankwise.sweep.entrants import Entrant, SeedGroup, enter_runs, enter_trials
from rankwise.sweep.fairness import DECISIVE, Condition, find_unlike, list_conditions
from rankwise.sweep.intervals import margin_of_mean
from rankwise.sweep.ladder import fit_ladder, is_ladder
from rankwise.sweep.results import Candidate, Ranking, Trial
from rankwise.sweep.values import FORK, format_values
from rankwise.verdict import CauseId

STATES_BY_URGENCY: tuple[State, ...] = ("running", "queued", "failed", "stopped", "finished")


def rank(path: Path, predict: Sequence[int] = ()) -> Ranking:
    """Rank the trials of the sweep in this folder. `predict` has the sizes that a ladder is to predict."""
    sweep = SweepManifest.read(path)
    if sweep is None:
        raise UserError(f"{path} is not a sweep: it has no sweep.json. Give the --out folder of `rankwise sweep`.")
    return _rank_entrants(enter_trials(SweepFolder(path), sweep), sweep.swept_keys(), predict)


def rank_runs(runs: list[Status], predict: Sequence[int] = ()) -> Ranking:
    """Rank any runs."""
    return _rank_entrants(enter_runs(runs), [], predict)


def _rank_entrants(entrants: list[Entrant], swept_keys: list[str], predict: Sequence[int]) -> Ranking:
    entrants = sorted(entrants, key=_order_entrant)
    trials = [each.trial for each in entrants]
    groups = _group_seeds(entrants)
    ranked = [group for group in groups if group.losses and not group.first.is_set_apart]
    has_sizes = is_ladder(groups)
    # The sizes of a ladder do not compete, so each has its own best candidate.
    contests = defaultdict(list)
    for group in ranked:
        contests[group.size if has_sizes else None].append(group)
    if predict and not has_sizes:
        raise UserError("--predict needs runs of several sizes, as from `rankwise sweep auto model.size=1M,2M,4M`.")
    unlike = _find_unlike(list(contests.values()))
    is_comparable = DECISIVE.isdisjoint(unlike)

    candidates = []
    for group in groups:
        candidate = _make_candidate(group, is_named_by_values=SEED in swept_keys)
        contest = contests.get(group.size if has_sizes else None)
        if is_comparable and contest and group is not contest[0] and not candidate.is_set_apart:
            candidate = _add_difference(candidate, group, contest[0])
        candidates.append(candidate)

    best = None
    ladder = None
    warnings = [*unlike.values(), *doubts.warn_of_runs(groups)]
    if has_sizes:
        ladder, ladder_warnings = fit_ladder(list(contests.values()), unlike, predict)
        warnings += ladder_warnings
    elif ranked and is_comparable:
        best = ranked[0].first.trial.name
        warnings += doubts.warn_of_edges(candidates, swept_keys)
        warnings += doubts.warn_of_noise(ranked, candidates[: len(ranked)])
    return Ranking(
        state=_state(trials),
        trials=trials,
        candidates=candidates,
        best=best,
        warnings=warnings,
        unlike=[condition.value for condition in unlike],
        ladder=ladder,
    )


def _order_entrant(entrant: Entrant) -> tuple[bool, bool, int, float]:
    """Return a sort key. Losses compare only at equal steps, so finished trials come first, then the furthest."""
    trial = entrant.trial
    loss = trial.loss if trial.val_loss is None else trial.val_loss
    if loss is None:
        loss = math.inf
    progress = 0 if trial.state in ("finished", "failed") else trial.step or 0
    return trial.state != "finished", entrant.is_set_apart, -progress, loss


def _group_seeds(entrants: list[Entrant]) -> list[SeedGroup]:
    """Group the runs that differ only in their seed, and put the best group first."""
    members = defaultdict(list)
    for each in entrants:
        members[_identify(each), repr(list_conditions(each)), each.is_set_apart].append(each)
    # A seed that has diverged is not made longer with its sweep, and still counts against its settings.
    diverged = {_identify(each, "train.steps") for each in entrants if each.trial.reason == CauseId.LOSS_DIVERGED}

    def order(group: SeedGroup) -> tuple[bool, bool, bool, float]:
        has_diverged = _identify(group.first, "train.steps") in diverged
        return group.mean is None, group.first.is_set_apart, has_diverged, group.mean or 0

    return sorted(map(SeedGroup, members.values()), key=order)


def _identify(entrant: Entrant, *ignored_keys: str) -> str:
    return repr([value for key, value in entrant.identities.items() if key not in (SEED, *ignored_keys)])


def _find_unlike(contests: list[list[SeedGroup]]) -> dict[Condition, str]:
    """Find what differs among the ranked runs. The length has to be the same only within each contest."""
    unlike = find_unlike([group.first for contest in contests for group in contest])
    unlike.pop(Condition.LENGTH, None)
    for contest in contests:
        unlike = find_unlike([group.first for group in contest]) | unlike
    return {condition: unlike[condition] for condition in Condition if condition in unlike}


def _make_candidate(group: SeedGroup, *, is_named_by_values: bool) -> Candidate:
    trials = [each.trial for each in group.entrants]
    values = {key: value for key, value in trials[0].values.items() if key != SEED}
    if values.get(FORK):  # each seed may have a trunk of its own
        values[FORK] = " and ".join(sorted({trial.values[FORK] for trial in trials}))
    name = trials[0].name
    if is_named_by_values or len(trials) > 1:
        name = format_values(values) or name
    losses = list(group.losses.values())
    return Candidate(
        name=name,
        values=values,
        trials=[trial.name for trial in trials],
        finished=len(losses),
        mean=group.mean,
        spread=statistics.stdev(losses) if len(losses) > 1 else None,
        is_set_apart=group.first.is_set_apart,
    )


def _add_difference(candidate: Candidate, group: SeedGroup, best: SeedGroup) -> Candidate:
    """Compare a candidate with the best seed by seed, which removes the luck that two runs of one seed share."""
    differences = [loss - best.losses[seed] for seed, loss in group.losses.items() if seed in best.losses]
    if not differences:
        return candidate
    mean = statistics.fmean(differences)
    interval = None
    if len(differences) > 1:
        margin = margin_of_mean(differences)
        interval = (mean - margin, mean + margin)
    return replace(candidate, pairs=len(differences), difference=mean, interval=interval)


def _state(trials: list[Trial]) -> State:
    """Return the state of the whole sweep. A trial that diverged or was pruned has given its answer."""
    states = {trial.state for trial in trials if trial.reason not in (CauseId.LOSS_DIVERGED, Reason.PRUNED)}
    return min(states, key=STATES_BY_URGENCY.index, default="failed")
