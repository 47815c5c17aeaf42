"""Say why a job died, and what to do about it."""

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from rankwise import api
from rankwise.doctor.render import render


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="LOG|RUN|SCRIPT|JOBID",
        help="a log (- for standard input), a folder of logs, any --out folder, an sbatch script or a Slurm job id",
    )
    parser.add_argument("--json", action="store_true", help="print the verdict as one JSON object")


def run(args: Namespace) -> None:
    found = api.doctor(args.target)
    text = json.dumps(asdict(found)) if args.json else render(found)
    encoding = sys.stdout.encoding or "utf-8"  # a login node's locale may lack the blocks of a progress bar
    print(text.encode(encoding, "replace").decode(encoding))
