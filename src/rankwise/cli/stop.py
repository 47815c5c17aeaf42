"""Make a job save its work and end, or take it out of the queue."""

from argparse import ArgumentParser, Namespace

from rankwise import api
from rankwise.core.files import user_path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run",
        nargs="+",
        metavar="DIR",
        help="the folder of a run, a sweep, a lens fit or tokenizing, local or on Slurm",
    )
    parser.add_argument("--no-wait", action="store_true", help="return without waiting for the job to save")


def run(args: Namespace) -> None:
    from rankwise.store.kinds import open_job

    for folder in args.run:  # a mistyped name must not leave only some of the jobs stopped
        open_job(user_path(folder))
    for folder in args.run:
        was_active = api.stop(folder, wait=not args.no_wait)
        if not was_active:
            print(f"{folder}: not running")
        elif args.no_wait:
            print(f"{folder}: stopping")
        else:
            print(f"{folder}: stopped")
