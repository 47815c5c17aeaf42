"""Run your own PyTorch program, and explain why if it hangs or fails."""

from argparse import ArgumentParser, Namespace

from rankwise import api
from rankwise.cli.options import add_watching, to_watching

TAKES_COMMAND = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "rankwise watch --out RUN [options] -- COMMAND..."
    parser.add_argument("--out", required=True, metavar="RUN", help="the folder for telemetry, logs and the verdict")
    add_watching(parser)


def run(args: Namespace) -> int:
    watched = api.watch(args.command, out=args.out, watching=to_watching(args))
    return watched.status
