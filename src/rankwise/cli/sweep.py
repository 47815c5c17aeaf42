"""Train once for each combination of some settings, locally or as a Slurm job array."""

import shlex
from argparse import ArgumentParser, Namespace

from rankwise import api
from rankwise.cli.options import add_from, add_settings, add_trust_code, add_watching, split_recipe, to_watching
from rankwise.cli.queueing import add_queueing, follow_submission, queueing
from rankwise.core.exit_status import FAILED


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "rankwise sweep [RECIPE] section.key=a,b,c ... --out DIR [--ranks N] [--site SITE] [options]"
    add_settings(parser, "then overrides; an override with commas is swept, as in optim.lr=1e-3,2e-3")
    parser.add_argument(
        "--out",
        required=True,
        metavar="DIR",
        help="the folder for the trials; to add to a sweep there, give only the new values",
    )
    add_from(parser, "each trial")
    parser.add_argument("--ranks", "--gpus", type=int, default=1, metavar="N", help="ranks per trial (default: 1)")
    parser.add_argument(
        "--max-parallel", type=int, metavar="N", help="trials to run at once (default: all that fit; 1 on a CPU)"
    )
    parser.add_argument("--prune", action="store_true", help="stop trials early that are clearly worse than the others")
    add_trust_code(parser)
    add_queueing(parser)
    add_watching(parser)


def run(args: Namespace) -> int:
    from rankwise.sweep.grid import parse_grid
    from rankwise.train.fork_point import split_step

    recipe, settings = split_recipe(args.settings)
    overrides, grid = parse_grid(settings)
    from_run, from_step = split_step(args.parent)
    arrays = api.sweep(
        recipe,
        overrides,
        grid=grid,
        out=args.out,
        ranks=args.ranks,
        max_parallel=args.max_parallel,
        prune=args.prune,
        queueing=queueing(args),
        watching=to_watching(args),
        trust_code=args.trust_code,
        from_run=from_run,
        from_step=from_step,
    )
    if args.site is None:
        return _print_ranking(args)

    job_ids = ", ".join(array.job_id for array in arrays if array.job_id)
    return follow_submission(
        args,
        out=args.out,
        scripts=[array.script for array in arrays],
        jobs=f"job array {job_ids}" if job_ids else None,
        hint=f"`rankwise status {shlex.quote(args.out)}` ranks the trials.",
        print_result=lambda: _print_ranking(args),
    )


def _print_ranking(args: Namespace) -> int:
    """Print the ranking of the trials, and return the exit status."""
    from rankwise.report.sweep import format_ranking

    ranking = api.ranking(args.out, wait=args.wait)
    print(format_ranking(ranking))
    return FAILED if ranking.state == "failed" else 0
