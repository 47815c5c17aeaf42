"""The arguments that several commands share. Those for Slurm are in queueing.py."""

from argparse import ArgumentParser, Namespace, _ActionsContainer
from dataclasses import fields
from pathlib import Path

from rankwise import api
from rankwise.watch.options import NODES_VARIABLE, STALL_SECONDS

SITE_HELP = "a site file, or one of the packaged sites snellius-h100 and snellius-a100"


class _Suggestions(list[str]):
    """Choices that Tab completion offers. argparse also accepts any other value, which is checked later."""

    def __contains__(self, value: object) -> bool:
        return True


def add_settings(parser: ArgumentParser, details: str) -> None:
    """Add the recipe and its overrides. `details` is the command's own part of the help text."""
    recipes = "a TOML file, or one of the recipes auto, tiny, fineweb-135m, llama3-1b, olmo2-1b, olmo2-7b and sft"
    parser.add_argument("settings", nargs="*", metavar="RECIPE, section.key=value", help=f"{recipes}; {details}")


def split_recipe(words: list[str]) -> tuple[str | None, list[str]]:
    """Split the settings into the recipe, if there is one, and the overrides."""
    if not words:
        return None, []
    first = words[0]
    is_recipe = "=" not in first or (first.endswith(".toml") and Path(first).is_file())
    if is_recipe:
        return first, words[1:]
    return None, words


def add_model(parser: ArgumentParser) -> None:
    """Add the arguments that choose a model and the device that it runs on."""
    parser.add_argument("model", metavar="MODEL", help="a run, a Hugging Face folder or a hub name")
    add_checkpoint(parser)
    parser.add_argument(
        "--device",
        choices=_Suggestions(["auto", "cpu", "cuda"]),
        metavar="DEVICE",
        help="cpu, cuda, cuda:N, or auto to use a GPU if there is one (default: auto)",
    )


def add_checkpoint(parser: ArgumentParser) -> None:
    """Add the flags that choose a run's checkpoint and its tokenizer."""
    parser.add_argument(
        "--step", type=int, metavar="N", help="use the run's checkpoint of this step (default: the newest complete one)"
    )
    parser.add_argument("--tokenizer", metavar="NAME|DIR", help="the tokenizer, if the run's token files had none")
    add_trust_code(parser)


def add_trust_code(parser: ArgumentParser) -> None:
    """Add the flag of every command that may execute a run's code."""
    parser.add_argument(
        "--trust-code", action="store_true", help="allow the Python code of a run that somebody else made to run"
    )


def add_from(parser: ArgumentParser, subject: str) -> None:
    """Add the flag that makes `subject` a branch."""
    parser.add_argument(
        "--from",
        dest="parent",
        metavar="RUN[@STEP]",
        help=f"start {subject} as a branch, with the settings, weights, optimizer state and data position that RUN "
        "had at this step (default: its newest checkpoint)",
    )


def add_dtype(container: _ActionsContainer) -> None:
    """Add the flag that gives the type of the ids in token files."""
    container.add_argument(
        "--dtype",
        choices=("uint16", "uint32"),
        help="the type of the ids in files without a header, like data.dtype (default: detect it)",
    )


def add_watching(parser: ArgumentParser) -> None:
    """Add the flags of every command that watches a job."""
    group = parser.add_argument_group("watching and profiling")
    group.add_argument(
        "--stall-after",
        type=float,
        default=STALL_SECONDS,
        metavar="SECONDS",
        help=f"end the job when ranks have waited this long for another; inf means never (default: {STALL_SECONDS:g})",
    )
    group.add_argument(
        "--memory-limit", metavar="SIZE", help="kill the job if it uses more host memory on one node, as in 64G"
    )
    group.add_argument(
        "--gpu-metrics-nodes",
        metavar="LIST",
        help=f"the Slurm node indices that collect GPU metrics, as in 0,2 (default: ${NODES_VARIABLE}, or all)",
    )
    group.add_argument("--profile", choices=["nsys", "torch"], help="write a profile of each rank to RUN/profiles")
    group.add_argument("--profile-ranks", metavar="LIST", help="the ranks to profile, as in 0,4-7 (default: all)")
    group.add_argument(
        "--profile-steps", metavar="FIRST-LAST", help="the steps to profile (default: all for nsys, 10-14 for torch)"
    )


def to_watching(args: Namespace) -> api.Watching:
    """Collect the flags of `add_watching`."""
    values = {field.name: getattr(args, field.name) for field in fields(api.Watching)}
    return api.Watching(**values)
