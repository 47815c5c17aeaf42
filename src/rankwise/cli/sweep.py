"""Train once for each combination of some settings, here or as a Slurm job array."""

from argparse import ArgumentParser, Namespace

from rankwise import api
from rankwise.cli.queueing import add_queueing, queueing
from rankwise.cli.settings import add_settings, split_recipe
from rankwise.cli.watch import add_watching, watching
from rankwise.core.console import log


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "rankwise sweep [RECIPE] section.key=a,b,c ... --out DIR [--ranks N] [--site SITE] [options]"
    add_settings(parser, "then overrides, of which those with commas are swept, as in optim.lr=1e-3,2e-3")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the trials")
    parser.add_argument("--ranks", "--gpus", type=int, default=1, metavar="N", help="for each trial (default: 1)")
    parser.add_argument(
        "--max-parallel", type=int, metavar="N", help="trials at a time (default: all that fit; on a CPU, 1)"
    )
    parser.add_argument("--prune", action="store_true", help="stop clear losers early")
    add_queueing(parser)
    add_watching(parser)


def run(args: Namespace) -> int:
    from rankwise.report.sweep import ranking_text
    from rankwise.sweep.grid import parse_grid

    recipe, words = split_recipe(args.settings)
    (overrides, grid), queued = parse_grid(words), queueing(args)
    options = {"ranks": args.ranks, "max_parallel": args.max_parallel, "prune": args.prune, "watching": watching(args)}
    sent = api.sweep(recipe, overrides, grid=grid, out=args.out, queueing=queued, **options)
    if args.dry_run:
        print(*(each.script for each in sent), sep="\n", end="")
        return 0
    if sent:
        print(f"{args.out}: queued as job array {', '.join(str(each.job_id) for each in sent)}", flush=True)
        if not args.wait:
            log.info(f"`rankwise status {args.out}` ranks the trials.")
            return 0
    try:
        ranking = api.ranking(args.out, wait=args.wait)
    except KeyboardInterrupt:
        log.info("\nThe trials go on. `rankwise stop` ends them.")
        return 130
    print(ranking_text(ranking))
    return int(ranking.state == "failed")
