"""One cause from a job's logs."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rankwise.doctor import render, sbatch
from rankwise.doctor.causes import verdict
from rankwise.doctor.logs import parse
from rankwise.doctor.logs.attempt import SIGNED, LogAttempt, last_attempt, merge
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.patterns import SIGNALS, SYMPTOMS
from rankwise.doctor.logs.read import BUDGET, clean, read_lines, utf8_blocks
from rankwise.doctor.logs.rules import choose
from rankwise.verdict import CauseId, Verdict

LEAST_BUDGET = 2**15
# A directive that sbatch did not read shows as one of these.
FROM_DEFAULTS = {
    CauseId.UNKNOWN,
    CauseId.TIME_LIMIT,
    CauseId.HOST_OOM,
    CauseId.USER_EXCEPTION,
    CauseId.TASK_COUNT_MISMATCH,
}


@dataclass(frozen=True)
class LogFile:
    """A log from byte `start` on. `rank` and `host` are given if only that one writes to it."""

    path: Path
    start: int = 0
    rank: int | None = None
    host: str | None = None


def diagnose_logs(sources: Iterable[LogFile], slurm_says: Verdict | None = None) -> Verdict:
    """`sources` are of one job. Slurm's word on how it ended counts as their last line."""
    sources = list(sources)
    stories, written = [], 0.0
    for source in sources:
        with source.path.open("rb") as file:
            if source.start:
                file.seek(source.start)
            texts = read_lines(utf8_blocks(file, str(source.path)), max(BUDGET // len(sources), LEAST_BUDGET))
            stories.append(_story(texts, source.rank, source.host))
        written = max(written, source.path.stat().st_mtime)
    story = merge(stories) if stories else LogAttempt()
    story.idle_seconds = time.time() - written
    if slurm_says:
        kind = {CauseId.HEALTHY: "finished", CauseId.UNKNOWN: "killed" if slurm_says.suspects else "exit"}.get(
            slurm_says.cause
        )
        story.end += [
            LogLine(text, text, kind or slurm_says.cause, host=slurm_says.host) for text in slurm_says.evidence
        ]
    return _decide(story)


def diagnose_blocks(blocks: Iterator[bytes]) -> Verdict:
    """For a log that is not a file."""
    return _decide(_story(read_lines(blocks), None, None))


def diagnose_text(text: str, rank: int | None = None) -> Verdict:
    """For one exception that is known to have ended a rank, with or without its traceback."""
    story = _story(clean(text).split("\n"), rank, None)
    story = LogAttempt([], story.lines)
    for line in story.end:
        line.handled = False
    found = choose(story)
    if found.cause in (CauseId.UNKNOWN, CauseId.HEALTHY) and not any(
        line.kind in SYMPTOMS | SIGNALS for line in story.end
    ):
        return verdict(CauseId.USER_EXCEPTION, rank=rank, evidence=[line.text for line in story.end[-1:]])
    return (
        replace(found, rank=rank)
        if found.cause not in (CauseId.UNKNOWN, CauseId.DUPLICATE_GPU) and rank is not None
        else found
    )


def _story(texts: Iterable[str], rank: int | None, host: str | None) -> LogAttempt:
    last = ""

    def watched() -> Iterable[str]:
        nonlocal last
        for last in texts:  # noqa: UP028, as the last one is wanted
            yield last

    story = last_attempt(list(parse.parse(watched(), rank, host)))
    story.cut_short = bool(last.strip())
    return story


def _decide(story: LogAttempt) -> Verdict:
    found = choose(story)
    told = _supervisors_word(story)
    if told and (told.cause != CauseId.UNKNOWN or found.cause not in (CauseId.HOST_OOM, CauseId.NODE_FAILURE)):
        return told
    if found.cause in FROM_DEFAULTS and (fault := sbatch.check_echo([line.message for line in story.lines[:300]])):
        return replace(fault, evidence=fault.evidence + found.evidence[-1:])
    return found


def _supervisors_word(story: LogAttempt) -> Verdict | None:
    """It saw the ranks themselves, which a log cannot show."""
    if not (heads := story.ending("verdict")):
        return None
    own = [line for line in story.end[story.end.index(heads[-1]) :] if line.task == heads[-1].task]
    return render.parse([line.message.removeprefix(SIGNED)[1:] for line in own if line.message.startswith(SIGNED)])
