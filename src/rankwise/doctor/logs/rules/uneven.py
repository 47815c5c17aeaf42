"""Finding evidence that one rank ran out of batches before the others. Several rules use this."""

import re
from collections import defaultdict
from dataclasses import dataclass

from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.parse import NOT_LETTERS, LogLine
from rankwise.doctor.logs.rules.finding import Finding, name_ranks
from rankwise.doctor.logs.rules.waits import WaitComparison, find_busy_ranks
from rankwise.doctor.logs.signs import Sign
from rankwise.verdict import CauseId

TOTAL = re.compile(
    r"(?i)(?<![\d./])(\d[\d,]{0,11}) (?:\w+ )?(?:batches|steps|iterations|iters)\b"  # 120 batches
    r"|(?:batches|\bsteps|_steps|iters|len\(\w*(?:loader|dl)\w*\)|loader[ _]len\w*)(?:[ _](?:per|this|in)[ _]epoch)?"
    r"(?: ?[=:] ?| is | )(\d[\d,]{0,11})"  # len(loader) = 120
    r"|(?:batch\w*|step|iter\w*|\|)[ :=]+\d+(?: ?/ ?| of )(?P<of_counter>\d{1,12})"  # step 7/120
)
RAN_OUT = re.compile(r"(?i)exhausted|ran out of|out of (data|batches)|no more (data|batches)|StopIteration|end of data")
LEFT_LOOP = re.compile(
    r"(?i)\b(finished|done|completed?|end(ed)? of|leaving|left)\b.{0,20}\b(epoch|train|loop)"
    r"|(\bepoch|\btrain(ing)?|loader)\b.{0,12}\b(finished|done|completed?|end(ed)?)\b"
)
VALIDATING = re.compile(r"(?i)\b(start\w*|enter\w*|running) (val|eval)")
FROZEN_VALIDATION = re.compile(r"Validation( DataLoader \d)?: +\d%")  # a bar that is still below 10%

LABEL_CHARACTERS = 12  # before a total, which say what it counts
MAX_COUNTER_RATIO = 1.25  # counters that differ more belong to different loops, such as training and validation
MIN_EPOCH_SHARE = 0.98  # from here on, a rank is near the end of its epoch
MIN_GRADIENT_RATIO = 100  # gradients are at least this much larger than a metric

# How far to look back from the end.
RECENT_BARS = 16
RECENT_LINES = 40
RECENT_STEPS = 64
RECENT_TRAINING_LINES = 80


@dataclass(frozen=True)
class _BatchTotal:
    """The number of batches that one rank says it has."""

    count: int
    rank: int | None
    line: LogLine
    is_from_counter: bool  # as in "step 7/120", which does not say what loop it counts


def find_uneven_batches(attempt: LogAttempt, waits: WaitComparison | None = None) -> Finding | None:
    """Return a finding if one rank ran out of batches. Give `waits` if ranks timed out."""
    for totals in [*_group_stated_totals(attempt), _list_bar_totals(attempt)]:
        finding = _compare_totals(totals, attempt)
        if finding:
            return finding
    if waits is None:
        return _find_rank_that_left(attempt, waiting_ranks=set())
    return _find_rank_that_left(attempt, set(waits.waiting)) or _find_split_at_epoch_end(attempt, waits)


def _group_stated_totals(attempt: LogAttempt) -> list[list[_BatchTotal]]:
    """Collect each rank's latest number of batches. Numbers that are stated in the same words form a group."""
    groups: dict[tuple[str, bool], dict[int, _BatchTotal]] = defaultdict(dict)
    for line in attempt.lines:
        if line.rank is None or line.kind not in (Sign.PLAIN, Sign.BUSY, Sign.START):
            continue
        match = TOTAL.search(line.message)
        if match is None:
            continue
        count = int((match[1] or match[2] or match[3]).replace(",", ""))
        is_from_counter = match["of_counter"] is not None
        wording = NOT_LETTERS.sub("", line.message[max(match.start() - LABEL_CHARACTERS, 0) : match.end()])
        groups[wording, is_from_counter][line.rank] = _BatchTotal(count, line.rank, line, is_from_counter)
    return [list(by_rank.values()) for by_rank in groups.values()]


def _list_bar_totals(attempt: LogAttempt) -> list[_BatchTotal]:
    """List the totals of the latest progress bars, for a job in which every rank draws a bar without its rank."""
    totals = {}
    for entry in attempt.progress[-RECENT_BARS:]:
        is_unlabelled_bar = entry.elapsed is not None and entry.line.rank is None
        if is_unlabelled_bar and entry.total and entry.epoch == attempt.progress[-1].epoch:
            totals[entry.total] = _BatchTotal(entry.total, None, entry.line, is_from_counter=True)
    return list(totals.values())


def _compare_totals(totals: list[_BatchTotal], attempt: LogAttempt) -> Finding | None:
    if len({total.count for total in totals}) < 2:
        return None
    totals = sorted(totals, key=lambda total: (total.count, total.rank or 0))
    smallest = totals[0]
    largest = totals[-1]
    if smallest.is_from_counter and largest.count > MAX_COUNTER_RATIO * smallest.count:
        return None
    if not _has_reached(smallest.count, largest.count, attempt):
        return None

    only_one_has_more = len(totals) > 2 and totals[-2].count == smallest.count
    culprit = largest if only_one_has_more else smallest
    summary = (
        f"The ranks had between {smallest.count} and {largest.count} batches. "
        "Some continued to train after another one had run out."
    )
    return Finding(CauseId.UNEVEN_BATCHES, [smallest.line, largest.line], summary, rank=culprit.rank)


def _has_reached(smallest: int, largest: int, attempt: LogAttempt) -> bool:
    """Return whether training may have reached the smallest total. Before that, different totals do no harm."""
    for line in attempt.end:
        is_from_other_rank = line.rank not in (None, 0)  # rank 0 often prints for all ranks
        if is_from_other_rank and (RAN_OUT.search(line.message) or LEFT_LOOP.search(line.message)):
            return True
    steps = [entry.step for entry in attempt.progress[-RECENT_STEPS:] if entry.step is not None]
    if not steps:
        return largest < 2 * smallest or not attempt.progress
    # Not every step is logged, so training may be somewhat further than the log shows.
    previous_step = max((step for step in steps if step < steps[-1]), default=0)
    logging_interval = steps[-1] - previous_step
    return max(steps) + max(2 * logging_interval, smallest // 20) >= smallest


def _find_rank_that_left(attempt: LogAttempt, waiting_ranks: set[int]) -> Finding | None:
    """Find a rank that says that its data or its epoch has ended, while other ranks do not say so."""
    step_lines = {entry.line for entry in attempt.progress[-RECENT_TRAINING_LINES:]}
    left = _list_ranks_that_left(attempt, step_lines)
    still_training = {line.rank for line in step_lines} - {None, *left}
    timed_out = {line.rank for line in attempt.in_end(Sign.TIMEOUT, Sign.LOST_PEER)} - {None, *left}
    if not still_training and not timed_out:
        return None

    busy_ranks = {line.rank for line in find_busy_ranks(attempt).values()} - waiting_ranks
    may_speak_for_all = set(left) == {0} and not still_training  # often only rank 0 prints
    for rank, line in left.items():
        # A rank that evaluates alone has stalled, but it has not run out of batches.
        is_evaluating = rank in busy_ranks and (rank == 0 or not LEFT_LOOP.search(line.message))
        if RAN_OUT.search(line.message) or not (is_evaluating or may_speak_for_all):
            summary = f"{name_ranks(list(left))} left the training loop, while the other ranks continued and waited."
            return Finding(CauseId.UNEVEN_BATCHES, [line], summary, rank=rank)
    return None


def _list_ranks_that_left(attempt: LogAttempt, step_lines: set[LogLine]) -> dict[int, LogLine]:
    """Return the ranks that have left the training loop, each with the line in which it says so."""
    left: dict[int, LogLine] = {}
    for line in attempt.past[-RECENT_LINES:] + attempt.end:
        if line.kind not in (Sign.PLAIN, Sign.BUSY, Sign.FINISHED):
            continue
        if line.rank is not None and any(words.search(line.message) for words in (RAN_OUT, LEFT_LOOP, VALIDATING)):
            left.setdefault(line.rank, line)
        elif line in step_lines and (line.rank or 0) in left:
            left.clear()  # that rank trains again, so all ranks got through the end of that epoch
    return left


def _find_split_at_epoch_end(attempt: LogAttempt, waits: WaitComparison) -> Finding | None:
    """Find, at the end of an epoch, that some ranks still reduce gradients while others reduce something small.

    This is for a job in which only rank 0 draws a progress bar.
    """
    if not attempt.progress or not waits.odd_ranks:
        return None
    last = attempt.progress[-1]
    if last.epoch is None or not last.step or not last.total:
        return None
    odd_rank = waits.odd_ranks[0]
    largest_size = max(wait.size for wait in waits.waiting.values())
    if waits.waiting[odd_rank].size * MIN_GRADIENT_RATIO > largest_size:
        return None

    frozen_bars = [line for line in find_busy_ranks(attempt).values() if FROZEN_VALIDATION.search(line.message)]
    if 0 in waits.odd_ranks:
        is_at_epoch_end = last.step == last.total and bool(frozen_bars)
    else:
        is_at_epoch_end = MIN_EPOCH_SHARE < last.step / last.total < 1
    if not is_at_epoch_end:
        return None
    summary = f"{name_ranks(waits.odd_ranks)} had reached the end of the epoch, while the other ranks still trained."
    return Finding(CauseId.UNEVEN_BATCHES, [last.line, *frozen_bars[:1]], summary, rank=odd_rank)
