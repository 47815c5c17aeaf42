"""Queue your own PyTorch program on Slurm, and watch it for hangs and failures."""

from argparse import ArgumentParser, Namespace

from rankwise import api
from rankwise.cli.options import add_watching, to_watching
from rankwise.cli.queueing import add_queueing, follow_run

TAKES_COMMAND = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "rankwise submit --out RUN --site SITE [--ranks N] [options] -- COMMAND..."
    parser.add_argument("--out", required=True, metavar="RUN", help="the folder for the script, logs and telemetry")
    parser.add_argument(
        "--ranks", "--gpus", type=int, metavar="N", help="the number of GPUs (default: the launcher's own count, or 1)"
    )
    parser.add_argument(
        "--tasks",
        choices=["per-node", "per-gpu"],
        help="how often to start COMMAND (default: per-node if it starts its own ranks, as torchrun does)",
    )
    parser.add_argument(
        "--attempts",
        type=int,
        default=3,
        metavar="N",
        help="run COMMAND at most this often, across time limits and bad nodes (default: 3)",
    )
    parser.add_argument(
        "--no-check", action="store_true", help="do not look for missing files, programs, modules and packages first"
    )
    add_queueing(parser, required=True)
    add_watching(parser)


def run(args: Namespace) -> int:
    submitted = api.submit(
        args.command,
        out=args.out,
        queueing=api.Queueing(args.site, time=args.time, dry_run=args.dry_run),
        ranks=args.ranks,
        tasks=args.tasks,
        attempts=args.attempts,
        watching=to_watching(args),
        check=not args.no_check,
    )
    return follow_run(args, submitted)
