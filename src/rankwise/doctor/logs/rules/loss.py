"""The rule for a loss that has diverged. No line needs to say so: the rule reads the logged numbers."""

import math
import re
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.progress import ProgressLine, is_at_last_step, went_back
from rankwise.doctor.logs.rules.fault_line import find_fault_line
from rankwise.doctor.logs.rules.finding import Finding
from rankwise.doctor.logs.signs import Sign
from rankwise.verdict import CauseId

LOSS_SCALE = re.compile(
    r"(?:reducing (?:loss scale )?to|setting loss scale to:?|loss[ _]scale[:=]) *(\d+\.?\d*(?:e-?\d+)?)"
)
MIN_BAD_NORMS = 3
MIN_BAD_NORMS_FROM_START = 20  # fp16 overflows in its first steps, until it has found its loss scale
MIN_LOSSES_FOR_JUMP = 5
MAX_LABEL_LETTERS = 5
MAX_MEDIAN_WINDOW = 25
NOISE_WINDOW = 30
RECOVERY_RATIO = 0.93  # a loss that keeps falling below this share of its earlier value is recovering


@dataclass(frozen=True)
class _LoggedValue:
    value: float
    source: ProgressLine


def diverged_loss(attempt: LogAttempt) -> Finding | None:
    """Find a loss that diverged and did not recover. An exception after that is only its effect."""
    evidence = _find_divergence(attempt)
    if not evidence:
        return None
    fault = find_fault_line(attempt)
    if fault is None:
        return Finding(CauseId.LOSS_DIVERGED, evidence)
    if fault.kind in (CauseId.USER_EXCEPTION, CauseId.MISSING_FILE, CauseId.LOSS_DIVERGED):
        return Finding(CauseId.LOSS_DIVERGED, [*evidence, fault])
    return None


def _find_divergence(attempt: LogAttempt) -> list[LogLine]:
    """Return the lines that show the divergence, or [] if there is none."""
    progress = _since_last_rollback(attempt.progress)
    losses = [_LoggedValue(entry.loss, entry) for entry in progress if entry.loss is not None]
    norms = [_LoggedValue(entry.norm, entry) for entry in progress if entry.norm is not None]
    has_ended = bool(attempt.in_end(Sign.FINISHED, CauseId.USER_EXCEPTION)) or is_at_last_step(attempt.progress)
    return (
        _find_nan_losses(losses, has_ended=has_ended)
        or _find_nan_norms(norms)
        or _find_jump(losses)
        or _find_collapsed_scale(attempt.lines)
    )


def _since_last_rollback(progress: list[ProgressLine]) -> list[ProgressLine]:
    start = 0
    for index in range(1, len(progress)):
        if went_back(progress[index - 1], progress[index]) or _starts_new_training(
            progress[index - 1], progress[index]
        ):
            start = index
    return progress[start:]


def _starts_new_training(before: ProgressLine, after: ProgressLine) -> bool:
    """Return whether the epochs start again, as they do for the next fold, seed or model."""
    if before.epoch is None or after.epoch is None:
        return False
    return after.epoch <= 1 < before.epoch


def _find_nan_losses(losses: list[_LoggedValue], *, has_ended: bool) -> list[LogLine]:
    """Find last losses that are not finite. One is enough if the job has ended, because it cannot recover then."""
    count = _count_trailing([_is_nan_loss(loss) for loss in losses])
    min_steps = 1 if has_ended else 2
    if count and _count_steps(losses[-count:]) >= min_steps:
        return _evidence_of_last(losses, count)
    return []


def _is_nan_loss(loss: _LoggedValue) -> bool:
    if loss.value == 0:  # Hugging Face's Trainer prints a NaN loss as 0
        return math.isnan(loss.source.norm or 0)
    return not math.isfinite(loss.value)


def _find_nan_norms(norms: list[_LoggedValue]) -> list[LogLine]:
    count = _count_trailing([not math.isfinite(norm.value) for norm in norms])
    min_steps = MIN_BAD_NORMS if count < len(norms) else MIN_BAD_NORMS_FROM_START
    if count and _count_steps(norms[-count:]) >= min_steps:
        return _evidence_of_last(norms, count)
    return []


def _find_jump(losses: list[_LoggedValue]) -> list[LogLine]:
    """Find last losses that stay far above the best level of the run."""
    finite = [loss for loss in losses if math.isfinite(loss.value)]
    labels = [_label_of(loss) for loss in finite]
    finite = [loss for loss, label in zip(finite, labels, strict=True) if label == labels[-1]]
    values = [loss.value for loss in finite]
    if len(values) < MIN_LOSSES_FOR_JUMP:
        return []

    # The best level is the lowest median of a window, so that one lucky batch does not set it.
    window = _clamp(len(values) // 10, 1, MAX_MEDIAN_WINDOW)
    window_starts = range(0, len(values) - window + 1, window)
    best_level, best_start = min((median(values[start : start + window]), start) for start in window_starts)
    noise = _estimate_noise(values[max(best_start - NOISE_WINDOW, 0) : best_start + window + 1])
    threshold = best_level + max(1, abs(best_level) / 2) + 3 * noise

    count = _count_trailing([value > threshold for value in values])
    min_count = _clamp(len(values) // 20, 3, 20)
    if count < min_count or _is_recovering(values, count, best_level):
        return []
    return _evidence_of_last(finite, count)


def _label_of(loss: _LoggedValue) -> str:
    """Return the letters before a loss. Losses with different labels may belong to different models or phases."""
    return loss.source.line.template.lower().partition("loss")[0][:MAX_LABEL_LETTERS]


def _estimate_noise(values: list[float]) -> float:
    """Return the usual change between two losses. In a short series only rises count, as a fall may be learning."""
    changes = [later - earlier for earlier, later in pairwise(values)]
    if len(values) > 10:
        return median(abs(change) for change in changes)
    if len(values) > 3:
        return median(max(change, 0) for change in changes)
    return 0


def _is_recovering(values: list[float], high_count: int, best_level: float) -> bool:
    """Return whether the loss fell steadily in the second half of its high values, and is near its best again."""
    stride = max(high_count // 4, 1)
    newest_first = values[::-stride][:3]
    is_falling = all(later < RECOVERY_RATIO * earlier for later, earlier in pairwise(newest_first))
    return is_falling and values[-1] < 2.5 * best_level


def _find_collapsed_scale(lines: list[LogLine]) -> list[LogLine]:
    """Find an fp16 loss scale that has fallen to its minimum of 1."""
    scales = []
    scale_lines = []
    for line in lines:
        if "scal" not in line.message:
            continue
        match = LOSS_SCALE.search(line.message)
        if match:
            scales.append(float(match[1]))
            scale_lines.append(line)
    if len(scales) > 2 and scales[-1] <= 1 and max(scales) >= 4:
        return [scale_lines[0], scale_lines[-1]]
    return []


def _clamp(number: int, lowest: int, highest: int) -> int:
    return min(max(number, lowest), highest)


def _count_trailing(flags: list[bool]) -> int:
    """Count the true values at the end of the list."""
    count = 0
    for flag in reversed(flags):
        if not flag:
            break
        count += 1
    return count


def _count_steps(series: list[_LoggedValue]) -> int:
    """Count the different steps in a series, since several ranks may log each. A line without a step counts as one."""
    return len({logged.source.step or logged.source.line for logged in series})


def _evidence_of_last(series: list[_LoggedValue], bad_count: int) -> list[LogLine]:
    """Return the lines of the last good value, the first bad value and the last bad value."""
    start = max(len(series) - bad_count - 1, 0)
    return [logged.source.line for logged in [*series[start : start + 2], series[-1]]]
