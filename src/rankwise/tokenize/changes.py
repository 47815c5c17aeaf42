"""Refusing to reuse a folder whose tokens were made from other input, or with other settings."""

from collections import Counter
from pathlib import Path

from rankwise.data.folder import TokenManifest, read_manifest
from rankwise.data.local_files import FileCounts
from rankwise.data.selection import MAX_LISTED, list_names
from rankwise.data.tokenizer import Tokenizer, load_tokenizer
from rankwise.errors import UserError
from rankwise.tokenize.parts import hash_records, join_digests
from rankwise.tokenize.plan import TokenizePlan, WorkFolder, make_renderer

CHANGED_TEXT = "other input: its text has changed"
WAY_OUT = "Go back to that, give another --out, or remove that folder."


def count_earlier_inputs(work: WorkFolder) -> FileCounts:
    """Count the input files that the folder was made or started with. A new folder has none."""
    inputs = []
    if work.job.is_finished():
        inputs = read_manifest(work.out).inputs
    elif work.has_shards():
        inputs = work.plan().wanted.inputs
    return Counter((each.name, each.bytes) for each in inputs)


def check_finished_folder(out: Path, found: TokenManifest, plan: TokenizePlan, tokenizer: Tokenizer) -> None:
    """Refuse a finished folder that does not hold the tokens that the plan would make."""
    difference = _compare_tokenizers(out, found, tokenizer) or _compare_settings(found, plan.wanted)
    if difference is None:
        difference = _compare_sizes(found, plan.wanted)
    # Files with the same sizes but other names or times may be copies.
    if difference is None and found.inputs != plan.wanted.inputs and _hash_text(plan, tokenizer) != found.text_sha256:
        difference = CHANGED_TEXT
    if difference:
        raise UserError(f"{out} already holds tokens made with {difference}. {WAY_OUT}")


def check_unfinished_folder(work: WorkFolder, plan: TokenizePlan, tokenizer: Tokenizer) -> None:
    """Refuse to resume work that was started in another way. Each part compares its own text when it resumes."""
    started = work.plan()
    difference = _compare_tokenizers(work.path, started.wanted, tokenizer)
    if difference is None:
        difference = _compare_settings(started.wanted, plan.wanted)
    if difference is None and not work.bad_input_marker.exists():
        difference = _compare_sizes(started.wanted, plan.wanted)
        if difference is None and started.split != plan.split:
            difference = CHANGED_TEXT
    if difference:
        raise UserError(f"{work.out} was started with {difference}. {WAY_OUT}")


def _compare_tokenizers(folder: Path, found: TokenManifest, tokenizer: Tokenizer) -> str | None:
    """Describe the tokenizer saved in `folder` if it is another one.

    The fingerprint is not enough, because two tokenizers with one vocabulary may split or normalise differently.
    """
    file = folder.absolute() / "tokenizer.json"
    if file.read_bytes() == tokenizer.definition.encode():
        return None
    if load_tokenizer(str(file)).definition == tokenizer.definition:  # another version of the library wrote the file
        return None
    return f"another tokenizer, {found.tokenizer.name}"


def _compare_settings(found: TokenManifest, wanted: TokenManifest) -> str | None:
    """Describe the first setting that differs."""
    if found.format != wanted.format:
        return "chats, not plain text" if found.chats else "plain text, not chats"
    if found.chats and wanted.chats:
        if found.chats.train_on != wanted.chats.train_on:
            return f"--train-on {found.chats.train_on}, not {wanted.chats.train_on}"
        if found.chats.template_sha256 != wanted.chats.template_sha256:
            return "another chat template"
    settings = [
        ("--eos", found.tokenizer.eos, wanted.tokenizer.eos),
        ("--text-field", found.text_field, wanted.text_field),
        ("--format", found.input_format or "auto", wanted.input_format or "auto"),
        ("--val-fraction", found.val_fraction, wanted.val_fraction),
    ]
    for flag, old, new in settings:
        if old != new:
            return f"{flag} {old}, not {new}"
    return None


def _compare_sizes(found: TokenManifest, wanted: TokenManifest) -> str | None:
    """Describe the first difference in the number or the sizes of the input files."""
    if len(found.inputs) != len(wanted.inputs):
        difference = f"other input: {len(found.inputs):,} files, not {len(wanted.inputs):,}"
        missing = Counter(each.name for each in found.inputs) - Counter(each.name for each in wanted.inputs)
        if missing:
            difference += f" (this command does not read {list_names(list(missing), MAX_LISTED)})"
        return difference
    for old, new in zip(found.inputs, wanted.inputs, strict=True):
        if old.bytes != new.bytes:
            return f"other input: {old.name} of {old.bytes:,} bytes, not {new.name} of {new.bytes:,}"
    return None


def _hash_text(plan: TokenizePlan, tokenizer: Tokenizer) -> str:
    """Read all of the input, and return what its manifest's `text_sha256` would be."""
    renderer = make_renderer(plan.wanted, tokenizer)
    digests = []
    for part in range(len(plan.parts)):
        records = plan.documents(part, renderer).hashed()
        digests.append(hash_records(records).hexdigest())
    return join_digests(digests)
