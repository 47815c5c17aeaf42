"""Write a run as a Hugging Face model folder."""

from argparse import ArgumentParser, Namespace

from rankwise import api
from rankwise.cli.options import add_checkpoint


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run folder")
    parser.add_argument("--out", required=True, metavar="DIR", help="the model folder to write")
    parser.add_argument(
        "--adapter", action="store_true", help="write only the adapters of a LoRA run, for PEFT (default: merge them)"
    )
    add_checkpoint(parser)


def run(args: Namespace) -> None:
    folder = api.export(**vars(args))
    if args.adapter:
        print(f"{folder}: ready for PEFT")
    elif (folder / "config.json").exists():
        print(f"{folder}: ready for transformers")
    else:
        print(f"{folder}: your model with its code. docs/own-code.md shows how to load it")
