"""The failures that are reported as a message rather than as a traceback."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from types import TracebackType

from rankwise.verdict import CauseId, Verdict


class UserError(Exception):
    """Something that the user can fix. The message gives the cause, the value and the way out. Exit status 2."""

    def __init__(self, *args: object, cause: CauseId | None = None) -> None:
        super().__init__(*args)
        self.cause = cause  # what `doctor` calls it, if it ends a job that has started


class JobFailed(Exception):
    """Work that had started could not continue. Exit status 1."""

    def __init__(self, message: str, verdict: Verdict | None = None) -> None:
        super().__init__(message)
        self.verdict = verdict


class JobStopped(JobFailed):
    """A job that has no result yet was stopped, and has saved its work."""

    def __init__(self, message: str, verdict: Verdict | None = None, *, requested: bool = False) -> None:
        super().__init__(message, verdict)
        self.requested = requested  # by `rankwise stop`, which gives exit status 0


class ignore(suppress):
    """Ignore these exceptions, as `contextlib.suppress` does, but show them under --verbose."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        is_ignored = super().__exit__(kind, error, traceback)
        if is_ignored:
            logging.getLogger("rankwise").debug("Ignored %s: %s", type(error).__name__, error, stacklevel=2)
        return is_ignored


def fault(cause: CauseId, summary: str, fix: str, *, rank: int | None = None) -> JobFailed:
    """Build the exception for a failure whose cause the code knows, with its verdict."""
    return JobFailed(f"{summary} {fix}".strip(), Verdict(cause, summary, fix, rank))


def first_line(error: BaseException) -> str:
    """Return the first line of a library's message, to quote it in one of ours."""
    return str(error).strip().partition("\n")[0]


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known word, or all of them when none is near."""
    known = list(known)
    nearest = get_close_matches(word, known, n=1, cutoff=0.7)
    if nearest:
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(known)}."
