"""A scaling ladder: runs of several values of model.size. The largest always wins, so a law is fitted instead."""

from collections.abc import Collection, Sequence

from rankwise.sweep.entrants import SeedGroup
from rankwise.sweep.fairness import Condition
from rankwise.sweep.results import Ladder


def is_ladder(groups: list[SeedGroup]) -> bool:
    """Tell whether all runs have a model.size, and not all the same."""
    sizes = {group.size for group in groups}
    return None not in sizes and len(sizes) > 1


def fit_ladder(
    winners: list[SeedGroup], unlike: Collection[Condition], predict: Sequence[int]
) -> tuple[Ladder, list[str]]:
    return Ladder(measured=[]), []
