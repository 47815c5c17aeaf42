"""Estimate whether a run fits on some GPUs, which settings it needs, and its time and cost."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from rankwise import api
from rankwise.cli.options import SITE_HELP, add_settings, add_trust_code, split_recipe


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "rankwise plan [RECIPE] [section.key=value ...] (--gpu NAME | --site SITE) [--ranks N] [options]"
    add_settings(parser, "then overrides; if you have no data yet, set model.vocab")
    parser.add_argument("--gpu", metavar="NAME", help="the kind of GPU, such as a100-80gb or h100, if you have no site")
    parser.add_argument("--site", help=SITE_HELP)
    parser.add_argument("--ranks", "--gpus", type=int, default=1, metavar="N", help="the number of GPUs (default: 1)")
    parser.add_argument("--time", help="each job's time limit (default: the site's max_time)")
    parser.add_argument(
        "--data-size", metavar="AMOUNT", help="the amount of data if there is no data.path: 10B (tokens) or '80M words'"
    )
    parser.add_argument("--mfu", type=float, metavar="SHARE", help="assume this model FLOPs utilisation, as in 0.35")
    parser.add_argument("--like", metavar="RUN", help="use the MFU that this run measured")
    parser.add_argument("--scaling", action="store_true", help="add a table for 1 to 256 GPUs")
    add_trust_code(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    from rankwise.recipe import parse_overrides
    from rankwise.report.plan import format_plan, format_scaling

    recipe, overrides = split_recipe(args.settings)
    plan = api.plan(
        recipe,
        parse_overrides(overrides),
        site=args.site,
        gpu=args.gpu,
        ranks=args.ranks,
        time=args.time,
        data_size=args.data_size,
        mfu=args.mfu,
        like=args.like,
        trust_code=args.trust_code,
    )
    if args.json:
        print(json.dumps(asdict(plan)))
        return
    print(format_plan(plan))
    if args.scaling:
        print(f"\n{format_scaling(plan)}")
