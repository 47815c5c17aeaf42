"""Strike real jobs with seeded faults, and check that nothing is lost: python -m benchmarks.faults

docs/fault-campaign.md describes the method. The exit status is 1 if a case has failed.
"""

import os
import signal
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from benchmarks.faults.gate import build_library
from benchmarks.faults.startup.sitecustomize import BUGS
from rankwise.core.processes import STOP_SIGNALS, handle_signals

SCRATCH = "FAULTS_SCRATCH"  # the temporary folder. It is set once the gate's library is loaded
OTHER_CLUSTER = ("SLURM", "SBATCH", "SRUN", "SQUEUE", "SCANCEL", "SINFO", "SCONTROL", "SACCT")


def parse_arguments() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON Lines file; the same command resumes the campaign")
    parser.add_argument("--faults", type=int, default=1000, help="stop after so many; 0 only prints the summary")
    parser.add_argument("--seeds", type=int, nargs="+", help="run exactly these cases, even if they have run before")
    parser.add_argument("--only", default="", metavar="PATTERN", help="run only the jobs whose names match")
    parser.add_argument("--workers", type=int, default=1, help="the number of cases that run at the same time")
    parser.add_argument("--fresh", action="store_true", help="start each process as usual, and not by a fork")
    parser.add_argument("--bug", choices=BUGS, help="plant a bug in rankwise, which the campaign should catch")
    parser.add_argument("--bug-seeds", type=int, nargs="+", help="plant the bug only in these cases")
    return parser.parse_args()


def run_with_gate() -> int:
    """Run this program again with the gate's library, which a process can only load at its start."""
    with tempfile.TemporaryDirectory(prefix="faults-", dir="/tmp") as scratch:  # a socket's path must be short
        variables = {name: value for name, value in os.environ.items() if not name.startswith(OTHER_CLUSTER)}
        variables |= {
            SCRATCH: scratch,
            "LD_PRELOAD": str(build_library(Path(scratch))),
            "TMPDIR": scratch,
            "XDG_STATE_HOME": scratch,
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "WANDB_MODE": "offline",
            "HF_HUB_OFFLINE": "1",
        }
        campaign = subprocess.Popen(sys.orig_argv, executable=sys.executable, env=variables, start_new_session=True)
        with handle_signals(STOP_SIGNALS, lambda _: os.killpg(campaign.pid, signal.SIGINT)):
            return campaign.wait()


if __name__ == "__main__":
    arguments = parse_arguments()
    if SCRATCH not in os.environ:
        sys.exit(run_with_gate())
    from benchmarks.faults.campaign import run_campaign

    sys.exit(run_campaign(arguments, Path(os.environ[SCRATCH])))
