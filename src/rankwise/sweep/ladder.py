"""A scaling ladder: runs of several values of model.size. They get a fitted law, and no winner."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from rankwise.config import Config
from rankwise.core.console import format_count
from rankwise.errors import UserError, ignore
from rankwise.model.shape import resolve_shape
from rankwise.store.run_manifest import RunManifest
from rankwise.sweep.chosen import derive_settings, find_chosen
from rankwise.sweep.entrants import SeedGroup
from rankwise.sweep.fairness import DECISIVE, Condition
from rankwise.sweep.results import Ladder, LadderPoint
from rankwise.sweep.scaling_law import LAW_NUMBERS, ScalingLaw, fit_law
from rankwise.sweep.values import SIZE

MAX_LENGTH_RATIO = 1.25  # between two sizes' tokens per parameter


def is_ladder(groups: list[SeedGroup]) -> bool:
    """Tell whether all runs have a model.size, and not all the same."""
    sizes = {group.size for group in groups}
    return None not in sizes and len(sizes) > 1


def fit_ladder(
    contests: list[list[SeedGroup]], unlike: Collection[Condition], predict: Sequence[int]
) -> tuple[Ladder, list[str]]:
    """Fit the law to the first candidate of each size. Return it, and the warnings that belong to it."""
    winners = sorted((contest[0] for contest in contests), key=lambda group: group.size or 0)
    ladder = Ladder(measured=[_measure(group) for group in winners])
    if not DECISIVE.isdisjoint(unlike):
        return ladder, []
    if len(winners) < LAW_NUMBERS:
        return ladder, [f"A law needs {LAW_NUMBERS} finished sizes or more, and this ladder has {len(winners)}."]
    pairs = zip(ladder.measured, winners, strict=True)
    runs = [(point.compute, loss) for point, group in pairs for loss in group.losses.values()]
    law = fit_law(*zip(*runs, strict=True))
    if law is None:
        return ladder, ["The loss does not fall as the compute grows, so no law fits. Check the data and the rates."]

    predicted = _predict_sizes(law, ladder, _manifest(winners[-1]).config, predict)
    scale = law.scale * law.unit**law.exponent
    ladder = replace(ladder, predicted=predicted, floor=law.floor, scale=scale, exponent=law.exponent)
    warnings = [_describe_limits(len(winners), len(runs)), *_warn_of_lengths(ladder), *_warn_of_distance(ladder)]
    if any(len(contest) > 1 for contest in contests):
        warnings.append("The law is fitted to the best candidate of each size.")
    return ladder, warnings


def _manifest(group: SeedGroup) -> RunManifest:
    manifest = group.first.facts.manifest
    assert manifest is not None  # it has a size
    return manifest


def _count_flops(config: Config, tokens: int) -> float:
    seq_len = config.data.seq_len
    return float(resolve_shape(config.model, seq_len).flops_per_token(seq_len) * tokens)


def _measure(group: SeedGroup) -> LadderPoint:
    assert group.size is not None and group.mean is not None
    manifest = _manifest(group)
    tokens = manifest.tokens_at(manifest.config.steps)
    return LadderPoint(size=group.size, tokens=tokens, compute=_count_flops(manifest.config, tokens), loss=group.mean)


def _predict_sizes(law: ScalingLaw, ladder: Ladder, largest: Config, sizes: Sequence[int]) -> list[LadderPoint]:
    """Predict the sizes that the user has asked for, or else the ladder's next step."""
    if sizes:
        return [_predict(law, largest, size) for size in sorted(set(sizes))]
    *_, second, first = (point.size for point in ladder.measured)
    with ignore(UserError):  # there is no such model
        return [_predict(law, largest, int(float(f"{first * first / second:.2g}")))]
    return []


def _predict(law: ScalingLaw, largest: Config, size: int) -> LadderPoint:
    """Predict a run that differs from the largest one only in model.size, and in what follows from that."""
    config = derive_settings(find_chosen(largest) | {SIZE: size})
    tokens = config.steps * config.tokens_per_step
    compute = _count_flops(config, tokens)
    loss, low, high = law.predict(compute)
    return LadderPoint(size=size, tokens=tokens, compute=compute, loss=loss, interval=(low, high))


def _describe_limits(sizes: int, runs: int) -> str:
    if runs == LAW_NUMBERS:
        return (
            "The law has three numbers, so three runs cannot test it. The interval is a rough one, from how far they "
            "are from a straight line. Add a size to test the law, and seeds to measure the noise."
        )
    if sizes == LAW_NUMBERS:
        return (
            "The law has three numbers, so three sizes cannot test it. The interval covers the noise over seeds, "
            "and holds only if the law does. Add a size to test the law."
        )
    return "The interval holds only if larger runs follow the same law, and have enough new data."


def _warn_of_lengths(ladder: Ladder) -> list[str]:
    ratios = [point.tokens / point.size for point in ladder.measured]
    if max(ratios) <= MAX_LENGTH_RATIO * min(ratios):
        return []
    return [
        f"The sizes trained on {min(ratios):.3g} to {max(ratios):.3g} tokens per parameter, because their length was "
        "given or the data ran short. The law suits runs that grow in both, so trust its prediction less."
    ]


def _warn_of_distance(ladder: Ladder) -> list[str]:
    """Warn of a prediction that is further from the ladder than the ladder is long, on a logarithmic axis."""
    computes = [point.compute for point in ladder.measured]
    reach = max(computes) ** 2 / min(computes)
    return [
        f"{format_count(point.size)} takes {point.compute / max(computes):,.0f} times the compute of the largest run. "
        "That is further than this ladder can see, so its loss is only a guess."
        for point in ladder.predicted
        if point.compute > reach
    ]
