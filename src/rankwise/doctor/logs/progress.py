"""Reading steps and losses from the lines that trainers print."""

import math
import re
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from rankwise.doctor.logs.parse import LogLine, seconds_between
from rankwise.doctor.logs.signs import Sign

# These patterns are for text in lower case.
COUNT = r"(\d{1,3}(?:,\d{3}){1,3}|\d{1,12})"
VALUE = r"""['"]?(?: is|\)|)\s*[:=]?\s*(?:tensor\(|['"])?([-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan\b|inf\b))"""
STEP = re.compile(
    r"""(?<![\w-])(?:global.)?(step|iter(?:ation)?|it|batch|update)['"]?[ :=#\[]+"""
    rf"{COUNT}(?!\d|\.\d)(?: ?(?:/|of) *{COUNT})?"
)
BAR = re.compile(r"(\d{1,12})(?:/(?:(\d{1,12})|\?)|it) \[?([\d:]{4,12})(?:[<,]| \u2022)")  # tqdm's and rich's
BRACKETS = re.compile(r"\[ *(\d{1,12})/ *(\d{1,12})\]")
EPOCH = re.compile(r"""epoch['"]?[ :=\[]+(\d{1,9})(?:\.\d+)?(?: ?/ ?(\d{1,9}))?""")
LOSS = re.compile(rf"(\b[a-z_/]{{1,24}}[ /]|)\b(?:\w{{1,24}}_)?loss(?:[_/](?:step|train|avg|total))?{VALUE}")
OTHER_LOSS = re.compile(r"val|test|\bdev|best|\bz[ _]|aux|\bkl|reg|balanc|target|router|final")
NORM = re.compile(rf"(?:grad(?:ient)?[ _-]?norm|gnorm|\bnorm){VALUE}")
NOT_FINITE = re.compile(r"\b(?:nan|non-?finite) (?:\w+ )?loss\b(?![ _]?[:=] ?(?:0|false))|\bloss (?:is not|became nan)")
TRAINING_BAR = re.compile(r"^\W*(?:\d+%|\d+it)|epoch|train|step|iter")
DATA_BAR = re.compile(r"scanning|loading|reading|\.jsonl?\b|b/s\]")
ABOUT_TESTING = re.compile(r"[\W\d]*(?:test|val|eval)(?!.*train)")
EVALUATION = re.compile("eval|valid")

MIN_SILENCE_SECONDS = 900  # a shorter silence is never a hang
UNTIMED_SILENCE_SECONDS = 7200  # the limit for a job whose steps have no timestamps


@dataclass(slots=True, frozen=True)
class ProgressLine:
    """A line that shows training in progress."""

    line: LogLine
    step: int | None
    total: int | None  # the number of steps in the loop
    epoch: int | None
    more_epochs: bool  # `total` covers only this epoch, and more epochs may follow
    epochs_left: int  # 0 if the line does not give their number
    loss: float | None
    norm: float | None  # of the gradient
    elapsed: int | None  # the seconds that a progress bar shows

    @property
    def is_certain(self) -> bool:
        """Whether the line has a step and a second figure, and so is not just a sentence with a number."""
        if self.step is None:
            return False
        return self.loss is not None or self.total is not None or self.elapsed is not None


@dataclass(slots=True, frozen=True)
class _StepCount:
    step: int | None = None
    total: int | None = None
    elapsed: int | None = None


def read_progress(line: LogLine) -> ProgressLine | None:
    """Return the figures in a line, or None if the line does not show training."""
    if line.kind not in (Sign.PLAIN, Sign.HARMLESS, Sign.BUSY):
        return None
    if line.message.startswith("wandb:"):  # W&B prints its summary whenever the process exits, even after a failure
        return None
    text = line.message.lower()
    loss = _read_loss(text)
    if line.kind is not Sign.PLAIN:  # a line about something else counts only if it gives the training loss
        text_before_loss = text.partition("loss")[0]
        if loss is None or EVALUATION.search(text_before_loss):
            return None
    count = _read_step_count(text, has_loss=loss is not None)
    if count is None:
        return None

    epoch = None
    more_epochs = False
    epochs_left = 0
    match = EPOCH.search(text)
    if match:
        epoch = int(match[1])
        epochs_left = int(match[2] or epoch) - epoch
        more_epochs = match[2] is None or epochs_left > 0
    norm = _read_norm(text)
    return ProgressLine(line, count.step, count.total, epoch, more_epochs, epochs_left, loss, norm, count.elapsed)


def went_back(before: ProgressLine, after: ProgressLine) -> bool:
    """Return whether the same loop shows an earlier step than it did before."""
    if before.step is None or after.step is None:
        return False
    only_one_is_a_bar = (before.elapsed is None) != (after.elapsed is None)
    if only_one_is_a_bar or before.line.rank != after.line.rank or before.total != after.total:
        return False
    return (after.epoch or 0, after.step) < (before.epoch or 0, before.step)


def is_at_last_step(progress: list[ProgressLine]) -> bool:
    """Return whether training has reached the last step of its last epoch."""
    if not progress:
        return False
    # If progress bars are nested, the longest one is that of training.
    last = max(reversed(progress[-2000:]), key=lambda entry: entry.total or 0)
    if not last.total or last.more_epochs:
        return False
    return (last.step or 0) >= last.total


def max_normal_silence(progress: list[ProgressLine]) -> int:
    """Return how many seconds this job can be silent without being hung, judging by the gaps between its steps."""
    timed_lines = [entry.line for entry in progress if entry.line.time is not None]
    gaps = [seconds_between(earlier, later) or 0 for earlier, later in pairwise(timed_lines[-200:])]
    if not gaps:
        return UNTIMED_SILENCE_SECONDS
    recent_gap = max(gaps[-3:])
    usual_gap = int(median(gaps))
    return max(MIN_SILENCE_SECONDS, 3 * recent_gap, 3 * usual_gap, max(gaps) + 60)


def _read_loss(text: str) -> float | None:
    """Return the training loss in a line. Other losses, such as that of validation, do not count."""
    if "loss" not in text or ABOUT_TESTING.match(text):
        return None
    for match in LOSS.finditer(text):
        if not OTHER_LOSS.search(match[0]):
            return float(match[2])
    if NOT_FINITE.search(text) and "check" not in text:
        return math.nan
    return None


def _read_norm(text: str) -> float | None:
    if "norm" not in text:
        return None
    match = NORM.search(text)
    return float(match[1]) if match else None


def _read_step_count(text: str, *, has_loss: bool) -> _StepCount | None:
    """Return the step in a line, or None if the line does not show training. A line with a loss needs no step."""
    if "[" in text or "\u2022" in text:
        bar = BAR.search(text)
        if bar:
            return _read_bar(bar, has_loss=has_loss)

    match = STEP.search(text)
    if match:
        word, step, total = match.groups()
        if has_loss or total or _is_bare_step(word, text[: match.start()]):
            return _StepCount(_parse_count(step), _parse_count(total))
    if not has_loss:
        return None
    match = BRACKETS.search(text)
    if match:
        return _StepCount(int(match[1]), int(match[2]))
    return _StepCount()


def _is_bare_step(word: str, text_before: str) -> bool:
    """Return whether a number with no loss and no total is a logged step, unlike that in "saved at step 5"."""
    if word not in ("step", "iter", "iteration"):
        return False
    without_labels = re.sub(r"epoch|rank|info", "", text_before)
    return not re.search(r"[a-z]{2} $", without_labels)


def _read_bar(bar: re.Match[str], *, has_loss: bool) -> _StepCount | None:
    step, total, clock = bar.groups()
    if step == "0":
        return None
    start_of_bar = bar.string[: bar.start() + 14]  # with room for the count itself, as in "120it"
    if not has_loss and (not TRAINING_BAR.search(start_of_bar) or DATA_BAR.search(bar.string)):
        return None
    elapsed = 0
    for part in clock.split(":"):
        elapsed = 60 * elapsed + int(part or 0)
    return _StepCount(int(step), _parse_count(total), elapsed)


def _parse_count(text: str | None) -> int | None:
    if not text:
        return None
    return int(text.replace(",", ""))
