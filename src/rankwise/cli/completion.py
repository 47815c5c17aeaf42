"""Print a script that makes Tab complete commands, flags, recipes and settings."""

from argparse import ArgumentParser, Namespace
from typing import Any, cast


def add_arguments(parser: ArgumentParser) -> None:
    example = 'as in eval "$(rankwise completion bash)", in ~/.bashrc'
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help=example)


def run(args: Namespace) -> None:
    from argcomplete.shell_integration import shellcode

    print(shellcode(["rankwise"], shell=args.shell))


def complete(parser: ArgumentParser) -> None:
    """Answers that script, and exits."""
    from argcomplete import autocomplete

    autocomplete(parser, always_complete_options=False, default_completer=cast(Any, _complete_word))


def _complete_word(prefix: str, action: Any, **_: Any) -> list[str]:
    from argcomplete.completers import FilesCompleter

    paths, (key, sign, value) = FilesCompleter(), prefix.partition("=")
    if action.dest == "site":
        from rankwise.slurm.site import packaged_sites

        return [*packaged_sites(), *paths(prefix)]
    if action.dest != "settings":
        return paths(prefix)
    if sign:
        return [f"{key}={path}" for path in paths(value)]
    from rankwise.recipe import KEYS, packaged_recipes

    return [*packaged_recipes(), *(f"{key}=" for key in KEYS), *(path for path in paths(prefix) if _is_recipe(path))]


def _is_recipe(path: str) -> bool:
    return path.endswith((".toml", "/"))
