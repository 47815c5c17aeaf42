"""Turning the end of a command into a message and an exit status."""

import errno
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from rankwise.core.console import VERBOSE, format_traceback, log, safe_to_show, show_notices, signed
from rankwise.core.files import explain
from rankwise.errors import JobFailed, JobStopped, UserError, first_line, ignore

FAILED = 1
REFUSED = 2
INTERRUPTED = 130
PIPE_CLOSED = 141
# The machine has failed, whereas any other error of a file says that the user's path is wrong.
MACHINE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE, errno.ENOMEM, errno.EMFILE)
PACKAGE = Path(__file__).parent.parent

_has_begun = threading.Event()


def note_work_began() -> None:
    """Say that the command has started or queued a job. From now on, an error is a failure and not a refusal."""
    _has_begun.set()


def run_main(work: Callable[[], int | None]) -> int:
    """Do the work and return its exit status. A failure that we expect gives a message in place of a traceback."""
    show_notices()
    _has_begun.clear()
    try:
        return work() or 0
    except UserError as error:
        return _report(str(error), FAILED if _has_begun.is_set() else REFUSED)
    except JobStopped as error:
        return _report(str(error), 0 if error.requested else FAILED)
    except JobFailed as error:
        return _report(str(error), FAILED)
    except BrokenPipeError:  # as after `| head`. Python would complain again when it flushes stdout at its exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return PIPE_CLOSED
    except OSError as error:
        has_failed = _has_begun.is_set() or error.errno in MACHINE_ERRNOS
        message = f"{explain(error)}. Check the path, its permissions and the free space."
        return _report(message, FAILED if has_failed else REFUSED)
    except UnicodeEncodeError as error:
        if error.encoding == "utf-8":  # the locale is not the cause
            raise
        message = f"The locale's encoding, {error.encoding}, cannot write {error.object!a:.200}. Export PYTHONUTF8=1."
        return _report(message, FAILED if _has_begun.is_set() else REFUSED)
    except KeyboardInterrupt:
        return _report("Interrupted. Run the same command to resume from what was saved.", INTERRUPTED)


def report_crash(error: BaseException) -> None:
    """Print an exception that nothing has caught. Python then exits with status 1.

    The traceback is left out if it would show only our own code, before any work. A damaged file is the usual reason.
    """
    frames = traceback.extract_tb(error.__traceback__)
    is_ours = bool(frames) and Path(frames[-1].filename).is_relative_to(PACKAGE)
    if _has_begun.is_set() or not is_ours or os.environ.get(VERBOSE):
        print(format_traceback(error), file=sys.stderr)
        return
    place = f"{Path(frames[-1].filename).relative_to(PACKAGE)}:{frames[-1].lineno}"
    _report(
        f"The command met an unexpected {type(error).__name__} at {place} ({first_line(error):.200}). "
        "If one of its files was edited or damaged, restore that file. Otherwise this is a bug: "
        "add --verbose, and report what that prints.",
        FAILED,
    )


def _report(message: str, status: int) -> int:
    log.debug("The command ends with this exception.", exc_info=True)
    with ignore(OSError):
        print(signed(safe_to_show(message)), file=sys.stderr)
    return status
