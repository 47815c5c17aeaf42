"""Finding where a program that had failed was run again, in a log that shows no steps or other signs of a start.

That happens when somebody submits a job several times with the same log, or when a script runs a program in a loop.
"""

import re

from rankwise.doctor.logs.kinds import DEATHS, FAULTS
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.setbacks import has_several_processes
from rankwise.verdict import CauseId

# argparse's error, or Python's about a missing file.
NAMES_PROGRAM = re.compile(r"^(?P<refused>[\w.-]+\.py): error: |can't open file '(?:[^']*/)?(?P<missing>[^'/]+)'")
ENDS_LAUNCH = re.compile(r"ChildFailedError|Terminating (StepId|job step)|exits with return code")
# One fault can give these on the other ranks, or in the script's next command.
FOLLOWING_FAULTS = frozenset({CauseId.MISSING_FILE, CauseId.RENDEZVOUS_FAILED, CauseId.NETWORK_INTERFACE})


def find_last_run(lines: list[LogLine]) -> int:
    """Return the index from which the lines are about the last run of the first program that failed."""
    failures = [(index, line) for index, line in enumerate(lines) if _is_failure(line)]
    if len(failures) < 2:
        return 0
    is_alone = not has_several_processes(lines)
    start = 0
    earlier_index, earlier = failures[0]
    for index, line in failures[1:]:
        if _program_of(line) != _program_of(earlier) or _may_follow_from(earlier, line):
            continue
        between = lines[earlier_index + 1 : index]
        if _is_new_run(earlier, line, between, is_alone=is_alone) and line.template != earlier.template:
            start = earlier_index + 1 + _count_last_words(between)
            earlier = line
        earlier_index = index
    return start


def _is_failure(line: LogLine) -> bool:
    return line.kind in FAULTS and not line.handled and _program_of(line) is not None


def _program_of(line: LogLine) -> str | None:
    match = NAMES_PROGRAM.search(line.message)
    if match:
        return match["refused"] or match["missing"]
    return line.program


def _may_follow_from(earlier: LogLine, later: LogLine) -> bool:
    return later.kind in FOLLOWING_FAULTS and later.kind is not earlier.kind


def _is_new_run(earlier: LogLine, later: LogLine, between: list[LogLine], *, is_alone: bool) -> bool:
    """Return whether the later failure comes from a new process, and not from another rank or the same chain."""
    if any(line.message.startswith(("During handling", "The above exception")) for line in between[:2]):
        return False
    if is_alone or (earlier.rank is not None and earlier.rank == later.rank):
        return True
    is_unlabelled = earlier.rank is None and later.rank is None and earlier.task == later.task
    return is_unlabelled and any(ENDS_LAUNCH.search(line.message) for line in between)


def _count_last_words(between: list[LogLine]) -> int:
    """Count the lines that still belong to the earlier run: those up to the last report of a dead process."""
    deaths = [index for index, line in enumerate(between) if line.kind in DEATHS]
    return max(deaths, default=-1) + 1
