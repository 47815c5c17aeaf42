"""Show what a token folder contains, and verify its checksums."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from rankwise import api
from rankwise.cli.options import add_dtype
from rankwise.core.console import plural
from rankwise.report.tables import align_columns

MAX_SAMPLE_IDS = 40


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", help="a token folder, or anything else that data.path accepts")
    add_dtype(parser)
    parser.add_argument("--tokenizer", metavar="NAME|DIR", help="the tokenizer to decode with, if the files have none")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    data = api.inspect(args.path, dtype=args.dtype, tokenizer=args.tokenizer)
    if args.json:
        print(json.dumps(asdict(data), indent=2))
    else:
        print(align_columns(list(_describe(data).items())))


def _describe(data: api.Inspected) -> dict[str, str]:
    """Return the lines of the output, by their label."""
    lines = {"train": f"{data.train_tokens:,} tokens", "val": f"{data.val_tokens:,} tokens"}
    counts = data.counts
    if counts:
        lines["train"] += f" in {plural(counts.train_documents, 'document')}"
        lines["val"] += f" in {plural(counts.val_documents, 'document')}"
        lines["left out"] = f"{counts.empty_documents:,} empty documents, {counts.skipped_records:,} broken records"
    lines["dtype"] = data.dtype
    lines["tokenizer"] = _describe_tokenizer(data)
    if data.verified:
        lines["files"] = f"{data.files:,}, all checksums verified"
    else:
        lines["files"] = f"{data.files:,}, which have no checksums"
    if data.sample is None:
        lines["sample"] = repr(data.sample_ids[:MAX_SAMPLE_IDS])
    else:
        lines["sample"] = repr(data.sample)  # repr escapes control characters, which a terminal would act on
    return lines


def _describe_tokenizer(data: api.Inspected) -> str:
    parts = [data.tokenizer or "unknown (give --tokenizer to decode)"]
    if data.vocab:
        parts.append(f"{data.vocab:,} ids")
    if data.eos is not None:
        parts.append(f"EOS {data.eos}")
    text = ", ".join(parts)
    return text if text.isprintable() else ascii(text)
