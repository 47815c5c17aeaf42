"""Run any command on null GPUs, and print what it launched.

python -m tests.null_gpu --card h100 --gpus 4 -- python -m rankwise train tiny data.path=tokens --out run
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.null_gpu.build import find_packages
from tests.null_gpu.machine import CARDS, NO_PYTHON, PYTHON, Machine


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.null_gpu", description=__doc__.splitlines()[0])
    parser.add_argument("--card", choices=CARDS, default="a6000")
    parser.add_argument("--gpus", type=int, choices=range(1, 9), default=1)
    parser.add_argument("--gib", type=float, help="memory of each GPU, in place of the card's own")
    parser.add_argument("command", nargs="+", help="`python` in it is the interpreter that has the CUDA build of torch")
    options = parser.parse_args()
    if not find_packages(PYTHON):
        parser.error(NO_PYTHON)
    path = f"{Path(PYTHON).parent}{os.pathsep}{os.environ['PATH']}"
    if not shutil.which(options.command[0], path=path):
        parser.error(f"There is no command {options.command[0]}.")

    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(folder), options.card, options.gpus, gib=options.gib)
        status = subprocess.call(options.command, env=os.environ | machine.env | {"PATH": path})
        counts = machine.counts()
    print(
        f"null GPU: {counts.launches} launches, {counts.collectives} collectives, {counts.sync} syncs", file=sys.stderr
    )
    return status


if __name__ == "__main__":
    sys.exit(main())
