"""Write a short working model, optimizer or loss for you to edit."""

import shlex
from argparse import ArgumentParser, Namespace

from rankwise import api


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "kind",
        choices=("model", "optimizer", "loss"),
        help="the built-in decoder, AdamW or the cross-entropy, each in plain PyTorch",
    )
    parser.add_argument("file", metavar="FILE.py", help="the file to write, which must not exist yet")


def run(args: Namespace) -> None:
    ((key, spec),) = api.new(args.kind, args.file).items()
    command = ["rankwise", "train", "tiny", "data.path=tokens", f"{key}={spec}", "--out", f"runs/my-{args.kind}"]
    print(f"Wrote {args.file}. Edit it, and try it with your token folder in data.path:")
    print(f"  {shlex.join(command)}")
