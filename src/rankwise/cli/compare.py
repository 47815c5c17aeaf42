"""Rank any runs and sweeps by their loss, with the settings that differ and the uncertainty over seeds."""

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from rankwise import api
from rankwise.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run, a sweep, or a folder of runs")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--csv", metavar="FILE", help="write all curves, with their settings, to FILE (- for standard output)"
    )
    parser.add_argument(
        "--predict", metavar="SIZES", help="for a ladder, the sizes to predict, as in 135M,1B (default: the next one)"
    )


def run(args: Namespace) -> None:
    from rankwise.report.curve_table import write_curves
    from rankwise.report.sweep import format_comparison

    prints_csv = args.csv == "-"
    if prints_csv and args.json:
        raise UserError("--json and --csv - would both print. Give --csv the name of a file.")
    sizes = args.predict.split(",") if args.predict else []
    ranking = api.compare(args.runs, csv=None if prints_csv else args.csv, predict=sizes)
    if prints_csv:
        write_curves(ranking, sys.stdout)
    elif args.json:
        print(json.dumps(asdict(ranking), default=str))
    else:
        print(format_comparison(ranking))
