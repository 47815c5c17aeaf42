"""Makes a task fail once, just after its first save. tests/jobs/faults.py says how."""

import os
import signal
import sys
import time
from pathlib import Path

if "work" in sys.orig_argv and "PLANTED_FAULTS" in os.environ:
    from rankwise.jobs.task import Task

    real_saved = Task.saved

    def saved(task, units=0):
        real_saved(task, units)
        planted = Path(os.environ["PLANTED_FAULTS"], task.folder.name)
        if not planted.exists():
            return
        fault = planted.read_text()
        planted.unlink()
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "raise":
            raise ZeroDivisionError("planted")
        while True:
            time.sleep(0.1)
            if fault == "dawdle":
                task.report(units)

    Task.saved = saved
