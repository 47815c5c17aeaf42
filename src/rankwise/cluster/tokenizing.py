"""Version 0.1.0's command for a task of tokenizing: OUT WORKERS [TASKS]. Without TASKS it is the merge."""

import sys

from rankwise.jobs.old_scripts import run_old_task

if __name__ == "__main__":
    sys.exit(run_old_task(sys.argv[1], is_merge=len(sys.argv) < 4))
