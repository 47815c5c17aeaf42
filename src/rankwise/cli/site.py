"""Write a first site file for this cluster, or check and print one."""

from argparse import ArgumentParser, Namespace

from rankwise.cli.options import SITE_HELP
from rankwise.core.files import user_path
from rankwise.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=("init", "show"), help="init writes a file; show checks and prints SITE")
    parser.add_argument("site", metavar="SITE", nargs="?", help=f"for show: {SITE_HELP}")
    parser.add_argument("--partition", metavar="P", help="for init: the partition to use (default: one with GPUs)")
    parser.add_argument("--out", metavar="FILE", help="for init: the file to write (default: site.toml)")


def run(args: Namespace) -> None:
    if args.action == "show":
        _show(args)
    else:
        _init(args)


def _show(args: Namespace) -> None:
    from rankwise.slurm.site import load_site, packaged_sites

    if not args.site or args.partition or args.out:
        raise UserError(f"`site show` takes one SITE and no options. Give a file, or {' or '.join(packaged_sites())}.")
    print(load_site(args.site).to_toml(), end="")


def _init(args: Namespace) -> None:
    from rankwise.slurm.site import load_site
    from rankwise.slurm.site_init import write_draft

    if args.site:
        raise UserError(f"`site init` takes no {args.site}. Write --out {args.site}, or --partition {args.site}.")
    out = user_path("site.toml" if args.out is None else args.out)
    write_draft(out, args.partition)
    print(f"Wrote {out} for partition {load_site(out).partition}. Check it, then give --site {out}.")
