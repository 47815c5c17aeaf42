"""How a process of ours ends: the command line, and each that it starts in a job."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress

from rankwise.console import show_notices, signed
from rankwise.errors import JobFailed, UserError
from rankwise.files import explain


def reporting(work: Callable[[], int | None]) -> int:
    """The exit status of the work, with a message in place of a traceback for the failures that are foreseen."""
    show_notices()
    try:
        return work() or 0
    except UserError as error:
        return _fail(str(error), 2)
    except JobFailed as error:
        return _fail(str(error), 1)
    except BrokenPipeError:  # as after `| head`. Python would complain again when it flushes stdout on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except OSError as error:
        return _fail(f"{explain(error)}. Check the path, its permissions and the free space.", 2)
    except KeyboardInterrupt:
        return _fail("Interrupted. The same command goes on from what was saved.", 130)


def _fail(message: str, code: int) -> int:
    with suppress(OSError):
        print(signed(message), file=sys.stderr)
    return code
