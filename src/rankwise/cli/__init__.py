"""The command line: a module for each command, which parses, calls `rankwise.api` and prints."""

import argparse
import os
import sys
from collections.abc import Sequence

from rankwise import __version__
from rankwise.cli import (
    completion,
    demo,
    doctor,
    eval,
    export,
    generate,
    inspect,
    job,
    lens,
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
from rankwise.core.exit_status import run_main
from rankwise.jobs import roles

COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        demo,
        tokenize,
        inspect,
        plan,
        train,
        sweep,
        status,
        stop,
        report,
        generate,
        eval,
        export,
        lens,
        watch,
        submit,
        doctor,
        site,
        completion,
    )
}


def make_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The program's, and each command's."""
    parser = argparse.ArgumentParser(
        prog="rankwise", description="Pretrain language models without losing a run.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"rankwise {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        about = command.__doc__
        command.add_arguments(subparsers.add_parser(name, help=about, description=about, allow_abbrev=False))
    return parser, subparsers.choices


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == [roles.COMMAND]:
        return run_main(lambda: job.main(words[1:]))
    parser, commands = make_parsers()
    if "_ARGCOMPLETE" in os.environ:
        completion.complete(parser)
    if not words or words[0] not in COMMANDS:
        parser.parse_args(words or ["--help"])
        parser.error("the command comes first")
    # Settings may stand on either side of a flag, which argparse allows only in a parser without subcommands.
    name, *words = words
    takes_command = getattr(COMMANDS[name], "TAKES_COMMAND", False)
    cut = words.index("--") if takes_command and "--" in words else len(words)
    own = commands[name]
    parse = own.parse_known_args if hasattr(COMMANDS[name], "ACTIONS") else own.parse_known_intermixed_args
    args, unknown = parse(words[:cut])
    if unknown:
        hint = "; the command to run goes after --" if takes_command else ""
        own.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    if takes_command:
        args.command = words[cut + 1 :]

    return run_main(lambda: COMMANDS[name].run(args))
