"""Turn text into a token folder."""

from argparse import SUPPRESS, ArgumentParser, Namespace

from rankwise import api
from rankwise.cli.queueing import add_queueing, queueing
from rankwise.core.console import log

OPTIONS = ("tokenizer", "out", "val_fraction", "text_field", "eos", "workers", "skip_bad")


def add_arguments(parser: ArgumentParser) -> None:
    add_queueing(parser)
    parser.argument_default = SUPPRESS  # the defaults are the function's
    add = parser.add_argument
    add(
        "inputs",
        nargs="*",
        default=[],
        metavar="INPUT",
        help="files (JSON Lines, JSON, Parquet, Arrow, CSV, TSV, text; also .gz or .zst), folders, globs, "
        "hf://datasets/OWNER/NAME/PATH, or - for standard input",
    )
    add("--tokenizer", required=True, metavar="NAME|DIR|bytes", help="a hub name, a folder, or bytes")
    add("--out", "--output_dir", required=True, metavar="DIR", help="the token folder to write")
    add("--val-fraction", type=float, metavar="F", help="share of documents held out (default: 0.01)")
    add("--text-field", metavar="K", help="the field or column with the text, as in meta.body (default: text)")
    add("--eos", "--eos_token", metavar="ID", help="the id or token after each document (default: the tokenizer's)")
    add("--workers", "--num_procs", type=int, metavar="N", help="threads (default: one a core; 4 in a Slurm task)")
    add("--skip-bad", action="store_true", help="skip and count broken records, instead of stopping (default: False)")
    add("--input_json", "--input_jsonl", dest="more", nargs="+", action="extend", metavar="INPUT", help="as INPUT")


def run(args: Namespace) -> int:
    inputs = [*args.inputs, *getattr(args, "more", [])]
    options = {name: value for name, value in vars(args).items() if name in OPTIONS}
    if (where := queueing(args)) is None:
        return _report(args.out, api.tokenize(inputs, **options))
    sent = api.submit_tokenizing(inputs, queueing=where, **options)
    if args.dry_run:
        print(sent.script, end="")
        return 0
    if sent.job_id:
        print(f"{args.out}: queued as job {sent.job_id}", flush=True)
        if not args.wait:
            log.info("`rankwise status` shows where it stands.")
            return 0
    try:
        return _report(args.out, api.wait_for_tokens(args.out))
    except KeyboardInterrupt:
        log.info("\nThe jobs go on. `rankwise stop` ends them.")
        return 130


def _report(out: str, made: api.Tokenized) -> int:
    dropped = f"; {made.empty_documents:,} empty dropped" if made.empty_documents else ""
    skipped = f"; {made.skipped_records:,} broken skipped" if made.skipped_records else ""
    print(
        f"{out}: {made.train_tokens:,} training and {made.val_tokens:,} validation tokens "
        f"(documents: {made.train_documents:,} and {made.val_documents:,}{dropped}{skipped})"
    )
    return 0
