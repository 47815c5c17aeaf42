"""Turning the end of a command into a message and an exit status."""

import os
import sys
from collections.abc import Callable

from rankwise.core.console import log, safe_to_show, show_notices, signed
from rankwise.core.files import explain
from rankwise.errors import JobFailed, JobStopped, UserError, ignore

FAILED = 1
REFUSED = 2
INTERRUPTED = 130
PIPE_CLOSED = 141


def run_main(work: Callable[[], int | None]) -> int:
    """Do the work and return its exit status. A failure that we expect gives a message in place of a traceback."""
    show_notices()
    try:
        return work() or 0
    except UserError as error:
        return _report(str(error), REFUSED)
    except JobStopped as error:
        return _report(str(error), 0 if error.requested else FAILED)
    except JobFailed as error:
        return _report(str(error), FAILED)
    except BrokenPipeError:  # as after `| head`. Python would complain again when it flushes stdout at its exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return PIPE_CLOSED
    except OSError as error:
        return _report(f"{explain(error)}. Check the path, its permissions and the free space.", REFUSED)
    except KeyboardInterrupt:
        return _report("Interrupted. Run the same command to resume from what was saved.", INTERRUPTED)


def _report(message: str, status: int) -> int:
    log.debug("The command ends with this exception.", exc_info=True)
    with ignore(OSError):
        print(signed(safe_to_show(message)), file=sys.stderr)
    return status
