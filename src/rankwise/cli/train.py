"""Start a training run, or resume it."""

import os
from argparse import ArgumentParser, Namespace

from rankwise import api
from rankwise.cli.options import add_from, add_settings, add_trust_code, add_watching, split_recipe, to_watching
from rankwise.cli.queueing import add_queueing, follow_run, queueing


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "rankwise train [RECIPE] [section.key=value ...] --out RUN [--ranks N] [--site SITE] [options]"
    add_settings(parser, "then overrides, as in data.path=tokens (default: the run's own settings; tiny for a new run)")
    parser.add_argument("--out", required=True, metavar="RUN", help="the run folder")
    add_from(parser, "the run")
    parser.add_argument(
        "--ranks",
        "--gpus",
        type=int,
        metavar="N",
        help="the number of processes, one per GPU (default: all local GPUs, or 1; with --site, as last time, or 1)",
    )
    add_trust_code(parser)
    add_queueing(parser)
    add_watching(parser)


def run(args: Namespace) -> int:
    from rankwise.recipe import parse_overrides
    from rankwise.train.fork_point import split_step

    recipe, settings = split_recipe(args.settings)
    overrides = parse_overrides(settings)
    from_run, from_step = split_step(args.parent)
    watching = to_watching(args)
    slurm_options = queueing(args)
    if slurm_options:
        submitted = api.submit_training(
            recipe,
            overrides,
            out=args.out,
            queueing=slurm_options,
            ranks=args.ranks,
            watching=watching,
            trust_code=args.trust_code,
            from_run=from_run,
            from_step=from_step,
        )
        return follow_run(args, submitted)

    trained = api.train(
        recipe,
        overrides,
        out=args.out,
        ranks=args.ranks,
        watching=watching,
        trust_code=args.trust_code,
        from_run=from_run,
        from_step=from_step,
    )
    if _is_first_process():
        line = f"{args.out}: {trained.state} at step {trained.step}"
        if trained.state == "stopped":
            line += "; run the same command to resume"
        print(line)
    return 0


def _is_first_process() -> bool:
    """Tell whether this process prints the result. torchrun and srun start the command several times."""
    from rankwise.slurm import env
    from rankwise.train.rank import under_torchrun

    if under_torchrun():
        return os.environ["RANK"] == "0"
    return env.number("PROCID") == 0
