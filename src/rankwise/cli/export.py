"""Write a run as a Hugging Face model folder."""

from argparse import ArgumentParser, Namespace

from rankwise import api
from rankwise.cli.options import add_checkpoint


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run folder")
    parser.add_argument("--out", required=True, metavar="DIR", help="the model folder to write")
    add_checkpoint(parser)


def run(args: Namespace) -> None:
    folder = api.export(args.run, out=args.out, step=args.step, tokenizer=args.tokenizer)
    print(f"{folder}: ready for transformers")
