"""Explain why a job failed, and how to fix it."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from rankwise import api
from rankwise.doctor.render import render


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="LOG|DIR|SCRIPT|JOBID",
        help="a log (- for standard input); a folder of logs; the folder of a run, a sweep, a lens fit or tokenizing; "
        "an sbatch script; or a Slurm job id",
    )
    parser.add_argument("--json", action="store_true", help="print the verdict as one JSON object")


def run(args: Namespace) -> None:
    verdict = api.doctor(args.target)
    if args.json:
        print(json.dumps(asdict(verdict)))
    else:
        print(render(verdict))
