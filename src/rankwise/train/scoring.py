"""Version 0.1.0's command for a scoring job, which its stored sbatch scripts run: RUN."""

import sys
from pathlib import Path

from rankwise.core.exit_status import run_main
from rankwise.store.run import RunFolder
from rankwise.train.local_scoring import score_rest

if __name__ == "__main__":
    sys.exit(run_main(lambda: 0 if score_rest(RunFolder(Path(sys.argv[1]))) else 1))
