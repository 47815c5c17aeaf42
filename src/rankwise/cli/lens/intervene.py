"""`lens steer`, `swap`, `ablate` and `decompose`."""

import json
import math
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from rankwise.api import lens
from rankwise.cli.generate import print_safely
from rankwise.cli.lens.cells import CELL_WIDTH, LABEL_WIDTH, escape, format_cell
from rankwise.cli.lens.options import add_lens_arguments, add_prompt_arguments, join_layers, load_lens, read_prompt
from rankwise.core.console import log

ONE_LAYER = "the one at 0.8 of the depth"
MANY_LAYERS = "those from 0.25 to 0.9 of the depth"
RUNS = ("before", "after", "control")
TOKENS_SHOWN = 5
PERCENT_WIDTH = 8


def add_steer_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--token", required=True, metavar="WORD", help="the word to steer towards, or id:N")
    _add_strength(parser, lens.DEFAULT_STRENGTH, "in units of the residual's typical norm; below 0 steers away")
    _add_shared_arguments(parser, ONE_LAYER)


def steer(args: Namespace) -> None:
    """Add a token's lens vector to a layer, and show how the model's text changes."""
    result = lens.steer(load_lens(args), read_prompt(args), args.token, strength=args.strength, **_shared(args))
    _print_result(result, args)


def add_swap_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--from", dest="from_token", required=True, metavar="WORD", help="the word to replace, or id:N")
    parser.add_argument("--to", dest="to_token", required=True, metavar="WORD", help="the word to put in its place")
    _add_strength(parser, 1, "1 is a full swap, and 2 goes twice as far")
    _add_shared_arguments(parser, MANY_LAYERS)


def swap(args: Namespace) -> None:
    """Exchange two tokens in the layers, and show how the model's text changes."""
    words = (args.from_token, args.to_token)
    result = lens.swap(load_lens(args), read_prompt(args), *words, strength=args.strength, **_shared(args))
    _print_result(result, args)


def add_ablate_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--token", required=True, metavar="WORD,...", help="the words to remove, or id:N")
    _add_strength(parser, 1, "the fraction to remove")
    _add_shared_arguments(parser, MANY_LAYERS)


def ablate(args: Namespace) -> None:
    """Remove tokens from the layers, and show how the model's text changes."""
    result = lens.ablate(load_lens(args), read_prompt(args), args.token, strength=args.strength, **_shared(args))
    _print_result(result, args)


def add_decompose_arguments(parser: ArgumentParser) -> None:
    default = lens.DEFAULT_PARTS
    parser.add_argument("-k", "--k", type=int, default=default, help=f"the most tokens to use (default: {default})")
    _add_shared_arguments(parser, ONE_LAYER)


def decompose(args: Namespace) -> None:
    """Write a layer's output at the end of a prompt as a sum of a few tokens' lens vectors."""
    result = lens.decompose(load_lens(args), read_prompt(args), k=args.k, **_shared(args))
    if not args.json:
        for layer in result.layers:
            print_safely(_format_parts(result, layer), end="\n\n")
    _print_result(result, args)


def _add_strength(parser: ArgumentParser, default: float, meaning: str) -> None:
    parser.add_argument("--strength", type=float, metavar="A", default=default, help=f"{meaning} (default: {default})")


def _add_shared_arguments(parser: ArgumentParser, default_layers: str) -> None:
    add_prompt_arguments(parser)
    add_lens_arguments(parser, default_layers)
    parser.add_argument(
        "--max-tokens",
        type=int,
        metavar="N",
        default=lens.DEFAULT_MAX_TOKENS,
        help=f"the most tokens to write after the prompt (default: {lens.DEFAULT_MAX_TOKENS})",
    )
    parser.add_argument("--seed", type=int, metavar="N", default=0, help="the seed of the random control (default: 0)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _shared(args: Namespace) -> dict[str, Any]:
    return {"layers": join_layers(args), "max_tokens": args.max_tokens, "seed": args.seed, "html": args.html}


def _print_result(result: lens.Intervention, args: Namespace) -> None:
    if args.json:
        content = asdict(result)
        for name in RUNS:
            del content[name]["logits"]
        print(json.dumps(content))
    else:
        print_safely(_format_intervention(result))
    if args.html:
        log.info(f"Wrote {args.html}.")


def _format_intervention(result: lens.Intervention) -> str:
    runs = [result.before, result.after, result.control]
    lines = [f"{result.description}.", "The control is a change of the same size in a random direction.", ""]
    for name, run in zip(RUNS, runs, strict=True):
        lines.append(f"{name:{LABEL_WIDTH}}{escape(run.text).strip()}")

    lines += ["", _format_row("next", [name.ljust(CELL_WIDTH + PERCENT_WIDTH) for name in RUNS])]
    for rank, tokens in enumerate(zip(*(run.top[:TOKENS_SHOWN] for run in runs), strict=True), 1):
        lines.append(_format_row(str(rank), [_format_token(token) for token in tokens]))
    for tokens in zip(*(run.named for run in runs), strict=True):
        lines.append(_format_row("your word", [_format_token(token) for token in tokens]))
    return "\n".join(lines)


def _format_row(label: str, cells: list[str]) -> str:
    return f"{label:{LABEL_WIDTH}}{'   '.join(cells)}".rstrip()


def _format_token(token: lens.NextToken) -> str:
    return format_cell(token.token) + format_percent(math.exp(token.logprob)).rjust(PERCENT_WIDTH)


def format_percent(probability: float) -> str:
    """Write a probability as a percentage, with an exponent only if plain digits would not fit the column."""
    if probability >= 1e-4:
        return f"{probability:.2%}"
    if probability >= 1e-6:
        return f"{probability:.4%}"
    return f"{100 * probability:.0e}%"


def _format_parts(result: lens.Decomposition, layer: int) -> str:
    lines = [
        f"At layer {layer}, these parts explain {result.explained[layer]:.1%} of the residual's squared norm. "
        f"The same search explains {result.control_explained[layer]:.1%} of a random vector.",
        f"{'token':{CELL_WIDTH}}{'id':>8}{'weight':>10}{'size':>8}",
    ]
    for part in result.parts[layer]:
        lines.append(f"{format_cell(part.token)}{part.id:8}{part.weight:10.3g}{part.size:8.3f}")
    return "\n".join(lines)
