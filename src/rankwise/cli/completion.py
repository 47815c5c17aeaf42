"""Print a script that makes Tab complete commands, flags, recipes and settings."""

from argparse import Action, ArgumentParser, Namespace
from typing import Any, cast


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "shell", choices=("bash", "zsh", "fish"), help='for bash, add eval "$(rankwise completion bash)" to ~/.bashrc'
    )


def run(args: Namespace) -> None:
    from argcomplete.shell_integration import shellcode

    print(shellcode(["rankwise"], shell=args.shell))


def complete(parser: ArgumentParser) -> None:
    """Give the shell's script the completions that it asks for, and exit."""
    from argcomplete import autocomplete

    autocomplete(parser, always_complete_options=False, default_completer=cast(Any, _complete_word))


def _complete_word(prefix: str, action: Action, **_: Any) -> list[str]:
    """Return the possible values of the argument that the user is typing."""
    if action.dest == "site":
        from rankwise.slurm.site import packaged_sites

        return [*packaged_sites(), *_complete_path(prefix)]
    if action.dest == "settings":
        return _complete_setting(prefix)
    return _complete_path(prefix)


def _complete_setting(prefix: str) -> list[str]:
    """Return recipes and keys, or paths if the user has already typed a key and "="."""
    if "=" in prefix:
        key, _, value = prefix.partition("=")
        return [f"{key}={path}" for path in _complete_path(value)]

    from rankwise.recipe import ARGUMENT_PREFIXES, KEYS, packaged_recipes

    keys = [f"{key}=" for key in KEYS] + list(ARGUMENT_PREFIXES)
    recipe_files = [path for path in _complete_path(prefix) if path.endswith((".toml", "/"))]
    return [*packaged_recipes(), *keys, *recipe_files]


def _complete_path(prefix: str) -> list[str]:
    from argcomplete.completers import FilesCompleter

    return FilesCompleter()(prefix)
