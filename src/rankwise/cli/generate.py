"""Continue a prompt with a model."""

import re
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace

from rankwise import api
from rankwise.cli.options import add_model

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def add_arguments(parser: ArgumentParser) -> None:
    parser.argument_default = SUPPRESS  # a flag that is left out gets the default of api.generate
    add_model(parser)
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="the text to continue")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="stop after this many tokens (default: 100)")
    parser.add_argument(
        "--temperature", type=float, metavar="T", help="0 always picks the most likely token (default: 0.8)"
    )
    parser.add_argument(
        "--top-k", type=int, metavar="K", help="sample among the K most likely tokens; 0 means all (default: 50)"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="another seed gives another sample (default: 0)")


def run(args: Namespace) -> None:
    print_safely(args.prompt + api.generate(**vars(args)))


def print_safely(text: str) -> None:
    """Print a model's text. A barely trained model writes any byte, so control characters are kept from a terminal."""
    if sys.stdout.isatty():
        text = CONTROL_CHARACTERS.sub("\ufffd", text)
    print(text)
