"""The command line. Each command has a module, which parses its flags, calls `rankwise.api` and prints the result.

A command's module has `add_arguments(parser)` and `run(args)`, and its docstring is the command's help text.
It sets `TAKES_COMMAND = True` if the user's own command follows after `--`.
"""

import atexit
import gc
import os
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace, _SubParsersAction
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from rankwise import __version__
from rankwise.cli import (
    compare,
    completion,
    demo,
    doctor,
    eval,
    export,
    generate,
    inspect,
    job,
    lens,
    new,
    plan,
    report,
    site,
    status,
    stop,
    submit,
    sweep,
    tokenize,
    train,
    watch,
)
from rankwise.core import redact, terminal
from rankwise.core.console import be_verbose, safe_to_show
from rankwise.core.exit_status import report_crash, run_main
from rankwise.jobs import roles

COMMANDS: dict[str, ModuleType] = {
    "demo": demo,
    "tokenize": tokenize,
    "inspect": inspect,
    "new": new,
    "plan": plan,
    "train": train,
    "sweep": sweep,
    "status": status,
    "stop": stop,
    "compare": compare,
    "report": report,
    "generate": generate,
    "eval": eval,
    "export": export,
    "lens": lens,
    "watch": watch,
    "submit": submit,
    "doctor": doctor,
    "site": site,
    "completion": completion,
}


class _Parser(ArgumentParser):
    """A parser whose errors, which quote the user's words, are safe to show."""

    def error(self, message: str) -> NoReturn:
        super().error(safe_to_show(message))


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the program's arguments, and return its exit status."""
    if argv is None:  # this process is ours, and not that of a program that calls us
        _collect_garbage_seldom()
        sys.excepthook = lambda kind, error, traceback: report_crash(error)
        argv = sys.argv[1:]
    words = list(argv)
    redact.remember(words)
    if words[:1] == [roles.COMMAND]:
        return run_main(lambda: job.main(words[1:]))

    parser, command_parsers = make_parsers()
    if "_ARGCOMPLETE" in os.environ:
        completion.complete(parser)
    if not words or words[0] not in COMMANDS:
        parser.parse_args(words or ["--help"])  # this prints the help, the version or an error, and exits
        parser.error("the command must come first")

    command = COMMANDS[words[0]]
    args = _parse_arguments(command, command_parsers[words[0]], words[1:])
    if vars(args).pop("verbose", False):
        be_verbose()
    with terminal.escaping_stdout():
        return run_main(lambda: command.run(args))


def _collect_garbage_seldom() -> None:
    """Search long-lived objects for garbage seldom, and not at the exit.

    Those searches take a third of the time to import torch and transformers and to exit, and find nothing.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)


def make_parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """Build the program's parser. Return it, and the parser of each command by name."""
    parser: ArgumentParser = _Parser(
        prog="rankwise", description="Pretrain language models without losing a run.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"rankwise {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        about = command.__doc__
        command_parser = subparsers.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.add_arguments(command_parser)
        _add_verbose(command_parser)
    return parser, subparsers.choices


def _add_verbose(parser: ArgumentParser) -> None:
    """Add --verbose to a command and to its subcommands."""
    parser.add_argument(
        "--verbose",
        action="store_true",
        default=SUPPRESS,  # otherwise a subcommand's default would undo the flag in `lens --verbose fit`
        help="show tracebacks and ignored errors, also those of child processes",
    )
    for subcommand in _subcommands(parser):
        _add_verbose(subcommand)


def _subcommands(parser: ArgumentParser) -> list[ArgumentParser]:
    """Return the parsers of a command's subcommands. argparse has no public way to list them."""
    for action in parser._actions:
        if isinstance(action, _SubParsersAction):
            return list(action.choices.values())
    return []


def _parse_arguments(command: ModuleType, parser: ArgumentParser, words: list[str]) -> Namespace:
    """Parse the words after the command's name. Exit with a usage message if they are wrong."""
    takes_command = getattr(command, "TAKES_COMMAND", False)
    user_command = []
    if takes_command and "--" in words:
        separator = words.index("--")
        user_command = words[separator + 1 :]
        words = words[:separator]

    if _subcommands(parser):
        args, unknown = parser.parse_known_args(words)
    else:
        # Settings may come before or after a flag. argparse allows that only in a parser without subcommands.
        args, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        hint = "; put the command to run after --" if takes_command else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    if takes_command:
        args.command = user_command
    return args
