"""Write one HTML page about a run, a sweep or several runs. The page works offline, and you can mail it."""

from argparse import ArgumentParser, Namespace

from rankwise import api


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run, a watched job, a sweep, or a folder of runs")
    parser.add_argument(
        "--out", metavar="FILE", help="the page to write (default: RUN/report.html, or ./report.html for several)"
    )


def run(args: Namespace) -> None:
    print(api.report(args.runs, out=args.out))
