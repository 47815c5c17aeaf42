"""Make a job save its work and end, or take it out of the queue."""

from argparse import ArgumentParser, Namespace

from rankwise import api


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="DIR", help="the folder of a run, a sweep, a lens fit or tokenizing, local or on Slurm"
    )
    parser.add_argument("--no-wait", action="store_true", help="return without waiting for the job to save")


def run(args: Namespace) -> None:
    was_active = api.stop(args.run, wait=not args.no_wait)
    if not was_active:
        print(f"{args.run}: not running")
    elif args.no_wait:
        print(f"{args.run}: stopping")
    else:
        print(f"{args.run}: stopped")
