"""Show what a token folder contains, and verify its checksums."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from rankwise import api
from rankwise.cli.options import add_dtype
from rankwise.core.console import plural
from rankwise.core.terminal import raw_stdout
from rankwise.report.tables import align_columns

MAX_SAMPLE_IDS = 40
MAX_STRETCH_CHARS = 600
GREEN = "\x1b[32m{}\x1b[0m"
TRAINED_PARTS = {"assistant": "every answer", "last": "the last answer", "all": "all tokens"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", help="a token folder, or anything else that data.path accepts")
    add_dtype(parser)
    parser.add_argument("--tokenizer", metavar="NAME|DIR", help="the tokenizer to decode with, if the files have none")
    parser.add_argument("--chat", type=int, metavar="N", help="in a folder of chats, the one to show (default: 1)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    data = api.inspect(args.path, dtype=args.dtype, tokenizer=args.tokenizer, chat=args.chat)
    if args.json:
        print(json.dumps(asdict(data), indent=2))
        return
    print(align_columns(list(_describe(data).items())))
    if data.sample_stretches:
        print(f"\nChat {args.chat or 1}:")
        for stretch in data.sample_stretches:
            print(_describe_stretch(stretch), file=raw_stdout())


def describe_chats(chats: api.ChatCounts, train_tokens: int) -> dict[str, str]:
    """Return the lines about the trained tokens and the lengths of chats, by their label."""
    share = chats.train_trained_tokens / train_tokens
    part = TRAINED_PARTS.get(chats.train_on, chats.train_on)
    lengths = "{min:,} to {max:,} tokens; 50% have up to {p50:,}, 90% up to {p90:,}, and 99% up to {p99:,}"
    return {
        "trained": f"{chats.train_trained_tokens:,} of the training tokens, or {share:.0%} ({part})",
        "lengths": lengths.format(**chats.lengths),
    }


def _describe_stretch(stretch: api.Stretch) -> str:
    """Write a line that says whether a text is trained. The middle of a long text is left out."""
    shown = repr(stretch.text)
    if len(stretch.text) > MAX_STRETCH_CHARS:
        half = MAX_STRETCH_CHARS // 2
        shown = f"{stretch.text[:half]!r} ... {stretch.text[-half:]!r}"
    if not stretch.trained:
        return f"  context  {shown}"
    line = f"  TRAINED  {shown}"
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return GREEN.format(line) if has_colour else line


def _describe(data: api.Inspected) -> dict[str, str]:
    """Return the lines of the output, by their label."""
    lines = {"train": f"{data.train_tokens:,} tokens", "val": f"{data.val_tokens:,} tokens"}
    if data.counts:
        lines |= _describe_counts(data.counts)
        losses = describe_losses(data.counts)
        if losses:
            lines["lost text"] = losses
    lines["dtype"] = data.dtype
    lines["tokenizer"] = _describe_tokenizer(data)
    if data.verified:
        lines["files"] = f"{data.files:,}, all checksums verified"
    else:
        lines["files"] = f"{data.files:,}, which have no checksums"
    if data.sample_stretches:
        return lines
    if data.sample is None:
        lines["sample"] = repr(data.sample_ids[:MAX_SAMPLE_IDS])
    else:
        lines["sample"] = repr(data.sample)  # repr escapes control characters, which a terminal would act on
    return lines


def _describe_counts(counts: api.Tokenized) -> dict[str, str]:
    chats = counts.chats
    noun = "chat" if chats else "document"
    lines = {
        "train": f"{counts.train_tokens:,} tokens in {plural(counts.train_documents, noun)}",
        "val": f"{counts.val_tokens:,} tokens in {plural(counts.val_documents, noun)}",
    }
    broken = f"{counts.skipped_records:,} broken records"
    if chats is None:
        return lines | {"left out": f"{counts.empty_documents:,} empty documents, {broken}"}
    lines |= describe_chats(chats, counts.train_tokens)
    by_template = [f"{kind} in {plural(count, 'chat')}" for kind, count in chats.left_out.items()]
    lines["left out"] = ", ".join([broken, *by_template])
    if chats.typed_markers:
        lines["markers"] = f"typed as ordinary text in {plural(chats.typed_markers, 'chat')}"
    lines["end of turn"] = "id " + " or ".join(map(str, chats.end_of_turn))
    return lines


def describe_losses(counts: api.Tokenized) -> str:
    """Say how much text the tokenizer had no tokens for. It is empty if there was none."""
    parts = []
    if counts.dropped_characters:
        parts.append(f"{plural(counts.dropped_characters, 'character')} dropped")
    if counts.unknown_tokens:
        parts.append(plural(counts.unknown_tokens, "unknown token"))
    return " and ".join(parts)


def _describe_tokenizer(data: api.Inspected) -> str:
    parts = [data.tokenizer or "unknown (give --tokenizer to decode)"]
    if data.vocab:
        parts.append(f"{data.vocab:,} ids")
    if data.eos is not None:
        parts.append(f"EOS {data.eos}")
    text = ", ".join(parts)
    return text if text.isprintable() else ascii(text)
