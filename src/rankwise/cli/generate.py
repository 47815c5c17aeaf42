"""Continue a prompt with a model, or chat with it."""

import re
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rankwise import api
from rankwise.cli.options import add_model
from rankwise.core.console import log
from rankwise.core.terminal import raw_stdout
from rankwise.errors import UserError, ignore

if TYPE_CHECKING:
    from rankwise.model.chat import Chat

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
INPUT_PROMPT = "> "


def add_arguments(parser: ArgumentParser) -> None:
    parser.argument_default = SUPPRESS  # a flag that is left out gets the default of api.generate or api.chat
    add_model(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="the text to continue, or with --chat the message to answer")
    parser.add_argument(
        "--chat", action="store_true", help="use the chat template; without --prompt, read messages from the terminal"
    )
    parser.add_argument("--system", metavar="TEXT", help="the system message of a chat")
    parser.add_argument(
        "--max-tokens", type=int, metavar="N", help="stop after this many tokens (default: 100); with --chat, 500"
    )
    parser.add_argument(
        "--temperature", type=float, metavar="T", help="0 always picks the most likely token (default: 0.8)"
    )
    parser.add_argument(
        "--top-k", type=int, metavar="K", help="sample among the K most likely tokens; 0 means all (default: 50)"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="another seed gives another sample (default: 0)")


def run(args: Namespace) -> None:
    options = vars(args)
    prompt = options.pop("prompt", None)
    if options.pop("chat", False):
        chat = api.chat(**options)
        messages = _read_messages() if prompt is None else [prompt]
        for message in messages:
            _print_answer(chat, message)
        return
    if "system" in options:
        raise UserError("--system does nothing without --chat. Add --chat, or leave it out.")
    if prompt is None:
        raise UserError("There is no text to continue. Give --prompt TEXT, or --chat for a conversation.")
    print_safely(prompt + api.generate(prompt=prompt, **options))


def print_safely(text: str, end: str = "\n") -> None:
    """Print a model's text. A barely trained model writes any byte, so control characters are kept from a terminal."""
    if sys.stdout.isatty():
        text = CONTROL_CHARACTERS.sub("\ufffd", text)
    print(text, end=end, file=raw_stdout(), flush=True)


def _print_answer(chat: "Chat", message: str) -> None:
    chat.ask(message, on_text=lambda piece: print_safely(piece, end=""))
    print(flush=True)
    if chat.was_cut:
        log.info("The answer reached --max-tokens before the model had ended it.")


def _read_messages() -> Iterator[str]:
    """Yield each line of the input that is not empty."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with ignore(ImportError):
            import readline  # noqa: F401 (it gives `input` the arrow keys)
        log.info("Type a message and press Enter. Ctrl-D ends the chat.")
    while True:
        try:
            line = input(INPUT_PROMPT if is_terminal else "")
        except EOFError:
            if is_terminal:
                print()
            return
        except UnicodeDecodeError:
            raise UserError("The input is not valid UTF-8. Check the terminal's encoding.") from None
        if line.strip():
            yield line.strip()
