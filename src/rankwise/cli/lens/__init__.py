"""Fit a Jacobian lens, read a model's layers through it, and intervene in them."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass

from rankwise.cli.lens import fit, intervene, read


@dataclass(frozen=True)
class LensCommand:
    add_arguments: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], int | None]  # its docstring is the command's help


ACTIONS = {
    "fit": LensCommand(fit.add_fit_arguments, fit.fit),
    "merge": LensCommand(fit.add_merge_arguments, fit.merge),
    "show": LensCommand(read.add_show_arguments, read.show),
    "eval": LensCommand(read.add_eval_arguments, read.evaluate),
    "steer": LensCommand(intervene.add_steer_arguments, intervene.steer),
    "swap": LensCommand(intervene.add_swap_arguments, intervene.swap),
    "ablate": LensCommand(intervene.add_ablate_arguments, intervene.ablate),
    "decompose": LensCommand(intervene.add_decompose_arguments, intervene.decompose),
}


def add_arguments(parser: ArgumentParser) -> None:
    """Add the subcommands of `rankwise lens`."""
    subparsers = parser.add_subparsers(dest="action", required=True)
    for name, command in ACTIONS.items():
        summary = command.run.__doc__
        command.add_arguments(subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False))


def run(args: Namespace) -> int | None:
    """Run the chosen subcommand."""
    return ACTIONS[args.action].run(args)
