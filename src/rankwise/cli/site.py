"""Write a site file for this cluster, try one with a short job, or print one."""

import json
import shlex
import textwrap
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from rankwise import api
from rankwise.cli.options import SITE_HELP
from rankwise.core import redact
from rankwise.core.console import log, printable
from rankwise.core.exit_status import FAILED, INTERRUPTED, REFUSED
from rankwise.errors import UserError

DEFAULT_FILE = "site.toml"
FLAGS_OF_ACTION = {"init": ("partition", "account", "qos", "out"), "check": ("out", "nodes", "json"), "show": ()}
STATE_WORDS = {"ok": "ok", "warning": "warning", "failed": "FAILED", "skipped": "skipped"}
LINE_WIDTH = 120


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "action",
        choices=tuple(FLAGS_OF_ACTION),
        help="init writes a file that sbatch accepts; check tries SITE with a job of two minutes; show prints SITE",
    )
    parser.add_argument("site", metavar="SITE", nargs="?", help=f"for check (default: site.toml) and show: {SITE_HELP}")
    parser.add_argument("--partition", metavar="P", help="for init: the partition to use (default: one with GPUs)")
    parser.add_argument("--account", metavar="A", help="for init: the account to charge (default: your default one)")
    parser.add_argument("--qos", metavar="Q", help="for init: the QOS to use (default: your default one)")
    parser.add_argument(
        "--out",
        metavar="PATH",
        help="for init: the file to write (default: site.toml); for check: the folder of your runs (default: this one)",
    )
    parser.add_argument("--nodes", metavar="N", type=int, help="for check: the number of nodes to try (default: 2)")
    parser.add_argument("--json", action="store_true", default=None, help="for check: print one JSON object")


def run(args: Namespace) -> int:
    for flags in FLAGS_OF_ACTION.values():
        for flag in flags:
            if getattr(args, flag) is not None and flag not in FLAGS_OF_ACTION[args.action]:
                raise UserError(f"`site {args.action}` takes no --{flag}. Leave it out.")
    if args.action == "check":
        return _check(args)
    if args.action == "show":
        _show(args)
    else:
        _init(args)
    return 0


def _show(args: Namespace) -> None:
    from rankwise.slurm.site import load_site, packaged_sites

    if not args.site:
        raise UserError(f"`site show` takes one SITE. Give a file, or {' or '.join(packaged_sites())}.")
    print(redact.without(load_site(args.site).to_toml()), end="")


def _init(args: Namespace) -> None:
    from rankwise.slurm.site import load_site

    if args.site:
        raise UserError(f"`site init` takes no {args.site}. Write --out {args.site}, or --partition {args.site}.")
    out = DEFAULT_FILE if args.out is None else args.out
    path = api.init_site(out, partition=args.partition, account=args.account, qos=args.qos)
    partition = load_site(path).partition
    where = f" for partition {partition}" if partition else ""
    print(f"Wrote {path}{where}, and tried it with `sbatch --test-only`.")
    print(f"Fill in setup, and then run `rankwise site check {shlex.quote(str(path))}`.")


def _check(args: Namespace) -> int:
    nodes = 2 if args.nodes is None else args.nodes
    try:
        checked = api.check_site(args.site or DEFAULT_FILE, out="." if args.out is None else args.out, nodes=nodes)
    except KeyboardInterrupt:
        log.info("\nThe check's job stays in the queue. Repeat the command to see its results.")
        return INTERRUPTED
    if args.json:
        print(json.dumps(asdict(checked)))
    else:
        print(_format_result(checked))
    if checked.ok:
        return 0
    return FAILED if checked.job_id else REFUSED


def _format_result(checked: api.SiteChecked) -> str:
    lines = []
    for finding in checked.findings:
        start = f"{STATE_WORDS[finding.state]:<9}{finding.check:<12}"
        summary = finding.summary
        if finding.hosts and finding.state in ("failed", "warning"):
            summary = f"On {', '.join(finding.hosts)}: {summary}"
        lines += _wrap(start, summary)
        if finding.fix:
            lines += _wrap(" " * len(start), f"Fix: {finding.fix}")
    if checked.ok:
        lines.append("The site works.")
    elif checked.log:
        lines.append(f"Fix what has failed, and run the check again. The job's log is {checked.log}.")
    else:
        lines.append("Fix what has failed, and run the check again.")
    return "\n".join(lines)


def _wrap(start: str, text: str) -> list[str]:
    wrapper = textwrap.TextWrapper(LINE_WIDTH, start, " " * len(start), break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(printable(text))
