"""Continue a prompt."""

import re
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace

from rankwise import api

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: ArgumentParser) -> None:
    parser.argument_default = SUPPRESS  # the defaults are the function's
    add_model(parser)
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="the text to continue")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="stop after this many (default: 100)")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 takes the likeliest token (default: 0.8)")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample among the K likeliest, 0 for all (default: 50)")
    parser.add_argument("--seed", type=int, metavar="N", help="another seed gives another sample (default: 0)")


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run, a Hugging Face folder or a hub name")
    parser.add_argument("--step", type=int, metavar="N", help="of a run's checkpoint (default: the newest whole one)")
    parser.add_argument("--tokenizer", metavar="NAME|DIR", help="for a run on bare token files")
    about = "cpu, cuda, or auto for a GPU if there is one (default: auto)"
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), metavar="KIND", help=about)


def run(args: Namespace) -> None:
    show(args.prompt + api.generate(**vars(args)))


def show(text: str) -> None:
    """A young model emits any byte, and a terminal would obey some of them."""
    if sys.stdout.isatty():
        text = CONTROL_CHARACTERS.sub("\ufffd", text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))
