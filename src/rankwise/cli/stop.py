"""Make a run save and end, or take it out of the queue."""

from argparse import ArgumentParser, Namespace

from rankwise import api


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder of a run, a sweep, a lens fit or queued tokenizing")
    parser.add_argument("--no-wait", action="store_true", help="return without waiting for the save")


def run(args: Namespace) -> None:
    was_running = api.stop(args.run, wait=not args.no_wait)
    print(f"{args.run}: {'not running' if not was_running else 'stopping' if args.no_wait else 'stopped'}")
