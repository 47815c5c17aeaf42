"""The rule for a program that ended without saying so, as most programs do.

Python prints a traceback when it fails, and Slurm writes a line when it ends a job. So a log without either, whose last
lines give results, has probably reached its end.
"""

import re
from collections import Counter

from rankwise.doctor.causes import CAUSES
from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.progress import is_at_last_step
from rankwise.doctor.logs.rules.finding import Finding
from rankwise.doctor.logs.rules.finish import MIN_FINISHED_SHARE, describe_false_alarms
from rankwise.doctor.logs.setbacks import has_several_processes, shows_work
from rankwise.doctor.logs.signs import Sign
from rankwise.doctor.logs.suspicious import is_warning, looks_like_error, raises_doubt
from rankwise.verdict import CauseId

CLOSING_WORDS = re.compile(
    r"(?i)\b(finished|completed?|done|success(ful(ly)?)?|saved|wrote|written|stored|exported|final|results?"
    r"|(?<!-)end(ed)?(?!-)|took|ran for|(total|elapsed|execution|run) ?time|elapsed|early stop\w*)\b"
    r"|^real\s+\d+m|100%\|"
)
SCORE = re.compile(
    r"(?i)\b(acc|accuracy|f1|auc|bleu|rouge\w*|perplexity|ppl|precision|score|wer|iou|mse|mae)\b.{0,20}\d"
)
# What a program finishes before its real work.
PREPARATION = re.compile(
    r"(?i)load|scann|init|prolog|prepar|tokeni[sz]|compil|sanity|warm|config|cach|set ?up|preprocess|build|built|start"
    r"|\b(will|to) be\b|[kMG]i?B/s"
)
ANNOUNCEMENT = re.compile(r"(?i)(\.\.\.|\u2026)$|(^|[:\]-] )\W*[a-z]+ing\b(?!.*(done|complete|finish|\d))")
LEAVES_EARLY = re.compile(r"(?i)early.?stop|\bfinal\b|\bstop(ping|ped|s)? (the )?(training|early)|\bconverged\b")
# A file of results, as in "Saving the metrics to out/a.json". If the write had failed, an error would follow.
RESULT_FILE = re.compile(
    r"(?i)(result|metric|predict|output|plot|figure|score|\d bytes).{0,200}"
    r"\.(csv|tsv|jsonl?|xlsx|png|pdf|svg|html|ipynb|np[yz])\b"
)
READS = re.compile(r"(?i)\b(read(ing)?|from|open(ing)?|processing|using|found)\b|=\S+\.[a-z]|^\W*[\w ]+: \S+$")
LAST_LINES = 3  # of each log
MIN_QUIET_SECONDS = 3600  # until then, a job that logs its steps is taken for running


def ended_without_error(attempt: LogAttempt) -> Finding | None:
    """Call a job healthy if it shows no error, and its last lines look like the end of a program."""
    if any(looks_like_error(line) for line in attempt.end):
        return None
    epilogue = attempt.in_end(Sign.EPILOGUE)[:1]
    if attempt.progress and not epilogue and attempt.idle_seconds <= MIN_QUIET_SECONDS:
        return None
    endings = _list_endings(attempt)
    last_lines = [line for ending in endings for line in ending]
    if any(raises_doubt(line) for line in last_lines) or _stopped_midway(attempt, last_lines):
        return None

    closing = _find_closing_lines(endings, attempt)
    has_worked = bool(attempt.progress) or shows_work(attempt.lines)
    if not closing and not (epilogue and has_worked):
        return None
    summary = "No error found. The job does not say that it succeeded, but its last lines look like its end."
    fix = f"There is probably nothing to fix. {CAUSES[CauseId.UNKNOWN].fix}"
    return Finding(CauseId.HEALTHY, closing + epilogue, summary, fix, symptoms=describe_false_alarms(attempt))


def _list_endings(attempt: LogAttempt) -> list[list[LogLine]]:
    """Return the last lines that the program wrote to each log, without warnings and the reports that follow."""
    by_source: dict[int, list[LogLine]] = {}
    ended_sources = set()
    for line in attempt.lines:
        if line.kind is Sign.EPILOGUE and not line.message.startswith("wandb"):
            ended_sources.add(line.source)
        if line.source not in ended_sources:
            by_source.setdefault(line.source, []).append(line)
    endings = []
    for lines in by_source.values():
        own_lines = [line for line in lines[-100:] if _is_from_program(line)]
        endings.append(own_lines[-LAST_LINES:])
    return [ending for ending in endings if ending]


def _is_from_program(line: LogLine) -> bool:
    if line.kind in (Sign.HARMLESS, Sign.ADVICE) or not line.template:
        return False
    return not is_warning(line)


def _stopped_midway(attempt: LogAttempt, last_lines: list[LogLine]) -> bool:
    """Return whether the steps show that training had more to do."""
    if not attempt.progress or is_at_last_step(attempt.progress):
        return False
    if any(LEAVES_EARLY.search(line.message) for line in last_lines):
        return False
    last = attempt.progress[-1]
    if last.total and (last.step or 0) < MIN_FINISHED_SHARE * last.total:
        return True
    return last.epochs_left > 1 or has_several_processes(attempt.lines)  # one rank may end while the others hang


def _find_closing_lines(endings: list[list[LogLine]], attempt: LogAttempt) -> list[LogLine]:
    """Return the last lines that report an end or a result. A line that training printed repeatedly does neither."""
    in_past = Counter(line.template for line in attempt.past)
    step_sources = {entry.line.source for entry in attempt.progress[-1:]}
    has_finished_loop = is_at_last_step(attempt.progress)
    closing = []
    for ending in endings:
        is_in_order = has_finished_loop or not step_sources or ending[-1].source in step_sources
        if not is_in_order:
            continue
        if _names_result_file(ending[-1], attempt):
            closing.append(ending[-1])
        elif not ANNOUNCEMENT.search(ending[-1].message):
            for line in ending:
                is_new = has_finished_loop or in_past[line.template] == 0
                if is_new and _reports_end(line):
                    closing.append(line)
    return closing[-1:]


def _names_result_file(line: LogLine, attempt: LogAttempt) -> bool:
    """Return whether the line names a file of results, after some work and for the first time."""
    if not RESULT_FILE.search(line.message) or READS.search(line.message) or PREPARATION.search(_words_of(line)):
        return False
    template = line.template
    return shows_work(attempt.lines) and sum(other.template == template for other in attempt.lines) == 1


def _reports_end(line: LogLine) -> bool:
    words = _words_of(line)
    if PREPARATION.search(words):
        return False
    return bool(CLOSING_WORDS.search(words) or SCORE.search(words))


def _words_of(line: LogLine) -> str:
    """Return the message without its paths, which can hold any word."""
    return re.sub(r"\S*/\S*[a-z]{3}\S*", "", line.message)
