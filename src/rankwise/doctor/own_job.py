"""Advice for a job that rankwise has queued. The usual advice is for people who write their own sbatch script."""

import re
from dataclasses import replace
from pathlib import Path

from rankwise.errors import ignore
from rankwise.verdict import CauseId, Verdict

FIXES = {
    CauseId.TIME_LIMIT: "rankwise asks the job to save before its time limit, and queues it again. If the job saves "
    "nothing in that time, raise --time. If it is no longer queued, run the same command to resume.",
    CauseId.PREEMPTED: "rankwise queues the job again, and it resumes from its last save. If it is no longer queued, "
    "run the same command to resume.",
}
ATTEMPT_LINE = re.compile(r"^rankwise: attempt [0-9]+, job [0-9_]+ on ", re.MULTILINE)  # a stored format
LOG_HEAD_BYTES = 2**20


def fit_advice(found: Verdict) -> Verdict:
    """Replace advice about #SBATCH lines, which rankwise writes itself."""
    return replace(found, fix=FIXES.get(found.cause, found.fix))


def fit_advice_to_log(found: Verdict, log: Path) -> Verdict:
    """Call `fit_advice` if this is the log of a job that rankwise has queued."""
    with ignore(OSError), log.open("rb") as file:
        if ATTEMPT_LINE.search(file.read(LOG_HEAD_BYTES).decode(errors="replace")):
            return fit_advice(found)
    return found
