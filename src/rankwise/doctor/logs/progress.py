"""Steps and losses, as trainers print them, and whether they went wrong."""

import math
import re
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from rankwise.doctor.logs.parse import LogLine, seconds_between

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
SCALE = re.compile(r"(?:reducing (?:loss scale )?to|setting loss scale to:?|loss[ _]scale[:=]) *(\d+\.?\d*(?:e-?\d+)?)")
TRAINING_BAR = re.compile(r"^\W*(?:\d+%|\d+it)|epoch|train|step|iter")
LEAST_SILENCE = 900


@dataclass(slots=True, frozen=True)
class ProgressLine:
    """A line that shows training going on."""

    line: LogLine
    step: int | None
    total: int | None
    epoch: int | None
    more_epochs: bool  # the total is only this epoch's
    loss: float | None
    norm: float | None
    elapsed: int | None  # on a progress bar

    @property
    def complete(self) -> bool:
        return self.step is not None and (self.loss, self.total, self.elapsed) != (None, None, None)


def read(line: LogLine) -> ProgressLine | None:
    # W&B prints its summary as the process exits, for whatever reason.
    if line.kind not in ("", "harmless", "busy") or line.message.startswith("wandb:"):
        return None
    text = line.message.lower()
    losses = (found for found in LOSS.finditer(text) if not OTHER_LOSS.search(found[0])) if "loss" in text else iter(())
    loss = float(found[2]) if (found := next(losses, None)) else None
    if loss is None and "loss" in text and NOT_FINITE.search(text) and "check" not in text:
        loss = math.nan
    if line.kind and (loss is None or re.search("eval|valid", text.partition("loss")[0])):
        return None
    step = total = elapsed = None
    if ("[" in text or "\u2022" in text) and (bar := BAR.search(text)):
        if bar[1] == "0" or (loss is None and not TRAINING_BAR.search(text[: bar.start() + 14])):
            return None
        step, total = int(bar[1]), _count(bar[2])
        elapsed = sum(int(part or 0) * 60**at for at, part in enumerate(reversed(bar[3].split(":"))))
    elif (named := STEP.search(text)) and (loss is not None or named[3] or named[1] in ("step", "iter", "iteration")):
        if (
            loss is None
            and not named[3]
            and re.search(r"[a-z]{2} $", re.sub(r"epoch|rank|info", "", text[: named.start()]))
        ):
            return None  # prose, as in "saved at step 5"
        step, total = _count(named[2]), _count(named[3])
    elif loss is None:
        return None
    elif pair := BRACKETS.search(text):
        step, total = int(pair[1]), int(pair[2])
    epoch = EPOCH.search(text)
    more_epochs = bool(epoch) and (epoch is None or not epoch[2] or int(epoch[1]) < int(epoch[2]))
    norm = float(found[1]) if "norm" in text and (found := NORM.search(text)) else None
    return ProgressLine(line, step, total, _count(epoch and epoch[1]), more_epochs, loss, norm, elapsed)


def went_back(before: ProgressLine, after: ProgressLine) -> bool:
    if before.step is None or after.step is None or (before.elapsed is None) != (after.elapsed is None):
        return False
    same_loop = (before.line.rank, before.total) == (after.line.rank, after.total)
    return same_loop and (after.epoch or 0, after.step) < (before.epoch or 0, before.step)


def at_last_step(marks: list[ProgressLine]) -> bool:
    # Of nested bars, the longest is training's.
    last = max(reversed(marks[-2000:]), key=lambda mark: mark.total or 0, default=None)
    return bool(last and last.total and (last.step or 0) >= last.total and not last.more_epochs)


def patience(marks: list[ProgressLine]) -> int:
    """The seconds of silence that are too many for this job."""
    timed = [mark.line for mark in marks if mark.line.time is not None][-200:]
    gaps = [seconds_between(*pair) or 0 for pair in pairwise(timed)]
    return max(LEAST_SILENCE, 3 * max(gaps[-3:]), 3 * int(median(gaps)), max(gaps) + 60) if gaps else 8 * LEAST_SILENCE


def divergence(marks: list[ProgressLine], lines: list[LogLine], *, ended: bool) -> list[LogLine]:
    """The lines that show a loss going wrong for good. If the job has `ended`, one last NaN is enough."""
    start = max((at + 1 for at, pair in enumerate(pairwise(marks)) if went_back(*pair)), default=0)
    losses = [(mark.loss, mark) for mark in marks[start:] if mark.loss is not None]
    norms = [(mark.norm, mark) for mark in marks[start:] if mark.norm is not None]
    # Hugging Face's Trainer prints a loss that is NaN as 0.
    broken = _trailing([not math.isfinite(x) or (x == 0 and math.isnan(mark.norm or 0)) for x, mark in losses])
    if broken and _steps(losses[-broken:]) >= (1 if ended else 2):
        return _around(losses, broken)
    broken = _trailing([not math.isfinite(x) for x, _ in norms])
    if broken and _steps(norms[-broken:]) >= (3 if broken < len(norms) else 20):  # fp16 starts by finding its scale
        return _around(norms, broken)
    finite = [(x, mark) for x, mark in losses if math.isfinite(x)]
    if high := _jumped([x for x, _ in finite]):
        return _around(finite, high)
    scales = [
        (float(found[1]), line) for line in lines if "scal" in line.message and (found := SCALE.search(line.message))
    ]
    if len(scales) > 2 and scales[-1][0] <= 1 and max(scale for scale, _ in scales) >= 4:
        return [scales[0][1], scales[-1][1]]
    return []


def _jumped(losses: list[float]) -> int:
    """How many of the last losses are far above the best that the run had held."""
    if len(losses) < 5:
        return 0
    width = min(max(len(losses) // 10, 1), 25)
    level, best = min((median(losses[at : at + width]), at) for at in range(0, len(losses) - width + 1, width))
    before = losses[max(best - 30, 0) : best + width + 1]
    noise = median(max(b - a, 0) for a, b in pairwise(before)) if len(before) > 3 else 0
    noise = max(noise, median(abs(b - a) for a, b in pairwise(before)) if len(before) > 10 else 0)
    high = _trailing([x > level + max(1, abs(level) / 2) + 3 * noise for x in losses])
    stride = max(high // 4, 1)
    recovering = all(b < 0.93 * a for a, b in pairwise(losses[::-stride][:3][::-1])) and losses[-1] < 2.5 * level
    return high if high >= max(3, min(len(losses) // 20, 20)) and not recovering else 0


def _trailing(flags: list[bool]) -> int:
    return next((count for count, flag in enumerate(reversed(flags)) if not flag), len(flags))


def _steps(series: list[tuple[float, ProgressLine]]) -> int:
    return len({mark.step or id(mark) for _, mark in series})


def _around(series: list[tuple[float, ProgressLine]], count: int) -> list[LogLine]:
    return [mark.line for _, mark in (*series[-count - 1 :][:2], series[-1])]


def _count(text: str | None) -> int | None:
    return int(text.replace(",", "")) if text else None
