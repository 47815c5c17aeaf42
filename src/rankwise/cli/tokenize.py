"""Turn text or chats into a token folder."""

import shlex
from argparse import SUPPRESS, ArgumentParser, Namespace

from rankwise import api
from rankwise.cli.inspect import describe_chats, describe_losses
from rankwise.cli.queueing import add_queueing, follow_submission, name_job, queueing
from rankwise.report.tables import align_columns

API_OPTIONS = (
    "tokenizer",
    "out",
    "val_fraction",
    "text_field",
    "eos",
    "workers",
    "skip_bad",
    "chat_template",
    "train_on",
    "input_format",
)


def add_arguments(parser: ArgumentParser) -> None:
    add_queueing(parser)
    parser.argument_default = SUPPRESS  # from here on, a flag that is left out gets the default of api.tokenize
    add = parser.add_argument
    add(
        "inputs",
        nargs="*",
        default=[],
        metavar="INPUT",
        help="files (JSON Lines, JSON, Parquet, Arrow, CSV, TSV or text, also compressed), folders, globs, "
        "hf://datasets/OWNER/NAME/PATH, or - for standard input",
    )
    add("--tokenizer", required=True, metavar="NAME|DIR|bytes", help="a hub name, a folder, or the word bytes")
    add("--out", "--output_dir", required=True, metavar="DIR", help="the token folder to write")
    add("--val-fraction", type=float, metavar="F", help="the share of documents kept for validation (default: 0.01)")
    add("--text-field", metavar="K", help="the field or column with the text, as in meta.body (default: text)")
    add(
        "--format",
        dest="input_format",
        choices=("text", "jsonl", "json", "csv", "tsv", "unquoted"),
        help="how to read text files; unquoted is a table whose quotes are ordinary text (default: by their contents)",
    )
    add("--eos", "--eos_token", metavar="ID", help="the id or token after each document (default: the tokenizer's EOS)")
    add("--workers", "--num_procs", type=int, metavar="N", help="threads (default: one per core; 4 in a Slurm task)")
    add("--skip-bad", action="store_true", help="skip and count broken records instead of stopping (default: False)")
    add(
        "--chat-template",
        metavar="FILE|MODEL|plain",
        help="for chats: a Jinja file, a model to take it from, or the word plain (default: the tokenizer's own)",
    )
    add(
        "--train-on",
        choices=("assistant", "last", "all"),
        help="for chats: train every answer, only the last one, or all tokens (default: assistant)",
    )
    add(
        "--input_json",
        "--input_jsonl",
        dest="more_inputs",
        nargs="+",
        action="extend",
        default=[],
        metavar="INPUT",
        help="another way to give INPUT",
    )


def run(args: Namespace) -> int:
    inputs = [*args.inputs, *args.more_inputs]
    options = {name: value for name, value in vars(args).items() if name in API_OPTIONS}
    slurm_options = queueing(args)
    if slurm_options is None:
        return _print_counts(args.out, api.tokenize(inputs, **options))

    submitted = api.submit_tokenizing(inputs, queueing=slurm_options, **options)
    return follow_submission(
        args,
        out=args.out,
        scripts=[submitted.script],
        jobs=name_job(submitted),
        hint=f"`rankwise status {shlex.quote(args.out)}` shows the progress.",
        print_result=lambda: _print_counts(args.out, api.wait_for_tokens(args.out)),
    )


def _print_counts(out: str, counts: api.Tokenized) -> int:
    """Print what the token folder contains, and return the exit status."""
    noun = "chats" if counts.chats else "documents"
    documents = f"{noun}: {counts.train_documents:,} and {counts.val_documents:,}"
    if counts.empty_documents:
        documents += f"; {counts.empty_documents:,} empty dropped"
    if counts.skipped_records:
        documents += f"; {counts.skipped_records:,} broken skipped"
    print(f"{out}: {counts.train_tokens:,} training and {counts.val_tokens:,} validation tokens ({documents})")
    losses = describe_losses(counts)
    if losses:
        print(f"The tokenizer has lost text: {losses}.")
    if counts.chats:
        print(align_columns(list(describe_chats(counts.chats, counts.train_tokens).items())))
        print(f"`rankwise inspect {shlex.quote(out)}` shows which tokens are trained.")
    return 0
