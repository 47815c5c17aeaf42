"""The arguments that several of the lens's commands share."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from rankwise.api import lens
from rankwise.cli.options import add_trust_code

if TYPE_CHECKING:
    from rankwise.lens.readout import Lens


def add_model_arguments(parser: ArgumentParser, default_layers: str = "all") -> None:
    parser.add_argument("--model", required=True, help="a run, a Hugging Face folder or a hub name")
    parser.add_argument(
        "--layers", nargs="+", metavar="L", help=f"the layers to use, as in 0,4,8-12 (default: {default_layers})"
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument(
        "--dtype", choices=["fp32", "bf16"], help="the model's precision (default: bf16 on a GPU with it, else fp32)"
    )
    parser.add_argument("--tokenizer", metavar="NAME|DIR", help="the tokenizer for a model that has none")
    add_trust_code(parser)


def add_lens_arguments(parser: ArgumentParser, default_layers: str = "all") -> None:
    parser.add_argument("lens", metavar="LENS", help="a fit's folder, a lens, a checkpoint or a hub name")
    add_model_arguments(parser, default_layers)
    parser.add_argument("--any-model", action="store_true", help="allow other weights than the lens was fitted on")


def add_prompt_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="the text to give the model")
    parser.add_argument("--chat", action="store_true", help="put the text in the chat template, as a user's turn")
    parser.add_argument("--html", metavar="FILE", help="also write a page that needs no network")


def read_prompt(args: Namespace) -> lens.Prompt:
    if args.chat:
        return [{"role": "user", "content": args.prompt}]
    return args.prompt


def load_lens(args: Namespace) -> "Lens":
    return lens.load(
        args.lens,
        args.model,
        device=args.device,
        dtype=args.dtype,
        tokenizer=args.tokenizer,
        any_model=args.any_model,
        trust_code=args.trust_code,
    )


def join_layers(args: Namespace) -> str | None:
    """Return the words of --layers as one text."""
    if args.layers is None:
        return None
    return ",".join(args.layers)
