"""The steps from documents to a token folder. `job.py` calls them in this order:

1. `make_plan` finds the input files, cuts them into parts and plans the validation split.
2. `check_folder` refuses an output folder that was made or started in another way.
3. `set_up` stores the plan and the tokenizer, which is all that a Slurm task needs.
4. `complete` tokenizes the parts that are left, gives the shards their final names, and writes the manifest.
"""

import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from rankwise.core import files
from rankwise.core.console import format_bytes, log, plural
from rankwise.data.checksums import refuse_damaged
from rankwise.data.documents import Document, FilePiece
from rankwise.data.folder import (
    CHAT_FORMAT,
    FORMAT,
    InputIdentity,
    TokenizerIdentity,
    TokenManifest,
    TrainOn,
    read_manifest,
)
from rankwise.data.inputs import STREAM_COPY_PREFIX, find_sources, list_names
from rankwise.data.readers.base import BrokenRecord
from rankwise.data.readers.input_file import InputFormat, check_format
from rankwise.data.rendering.template import read_chat_template
from rankwise.data.tokenizer import SAVED_FILES, Tokenizer, load_tokenizer
from rankwise.errors import UserError, fault
from rankwise.jobs.task import Task
from rankwise.store.tokens import CHAT_SUFFIX, TEXT_SUFFIX
from rankwise.tokenize import chats, doubts
from rankwise.tokenize import plan as planning
from rankwise.tokenize.changes import check_finished_folder, check_unfinished_folder, count_earlier_inputs
from rankwise.tokenize.engine import Engine
from rankwise.tokenize.parts import join_digests, run_parts
from rankwise.tokenize.plan import TokenizePlan, WorkFolder
from rankwise.tokenize.shards import Receipt, read_receipt
from rankwise.tokenize.split import SIDES, ValidationSplit, plan_split
from rankwise.verdict import CauseId

MAX_WORKERS = 1024
MAX_ID_DIGITS = 19
OUTPUT_PATTERNS = ("train-[0-9]*.npy", "val-[0-9]*.npy", "train-[0-9]*.chats", "val-[0-9]*.chats", *SAVED_FILES)
CHECKED_CHAT_BYTES = 2**28  # more would keep a login node busy for minutes


@dataclass(frozen=True)
class TokenizeRequest:
    inputs: Sequence[str]
    tokenizer: str
    out: Path
    val_fraction: float
    text_field: str
    eos: int | str | None
    workers: int | None
    skip_bad: bool
    chat_template: str | None = None
    train_on: TrainOn | None = None
    input_format: InputFormat | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.val_fraction < 1:
            raise UserError(f"--val-fraction {self.val_fraction} should be at least 0 and below 1. For 1%, write 0.01.")
        if self.workers is not None and not 1 <= self.workers <= MAX_WORKERS:
            raise UserError(f"--workers {self.workers} should be between 1 and {MAX_WORKERS}.")
        if not self.text_field:
            raise UserError("--text-field is empty. Give the name of the field that holds the text.")
        if self.train_on not in (None, *get_args(TrainOn)):
            raise UserError(f"--train-on {self.train_on} should be assistant, last or all.")
        check_format(self.input_format)


def make_plan(request: TokenizeRequest, tokenizer: Tokenizer) -> TokenizePlan:
    """Plan the job. Nothing is written to the output folder, except for the copy of a stream."""
    if request.eos is not None:
        tokenizer.eos = _choose_eos(tokenizer, request.eos)
    if request.chat_template is not None:
        tokenizer.settings["chat_template"] = read_chat_template(request.chat_template)
    work = WorkFolder(request.out)
    sources = find_sources(request.inputs, request.out, work.path, request.input_format, count_earlier_inputs(work))
    inputs = [planning.input_identity(source.path, source.name) for source in sources]
    sizes = [each.bytes for each in inputs]
    pieces = [FilePiece(source.quietly(), (0, size)) for source, size in zip(sources, sizes, strict=True)]
    manifest = _plan_manifest(request, tokenizer, pieces, inputs)

    records = planning.open_documents(pieces, request.text_field, planning.make_renderer(manifest, tokenizer)).hashed()
    split = plan_split(_without_broken(records, request.skip_bad), request.val_fraction)
    if manifest.chats and split.single:
        log.warning("There is only one chat, so none is kept for validation.")
        split = ValidationSplit(0)
    return TokenizePlan(
        format=manifest.format,
        wanted=manifest,
        paths=[(str(source.path.absolute()), source.name) for source in sources],
        parts=planning.cut_into_parts(sources, sizes),
        shard_tokens=planning.SHARD_TOKENS,
        split=split,
        skip_bad=request.skip_bad,
    )


def _plan_manifest(
    request: TokenizeRequest, tokenizer: Tokenizer, pieces: Sequence[FilePiece], inputs: list[InputIdentity]
) -> TokenManifest:
    """Return the manifest, as far as it is known beforehand. This decides between plain text and chats."""
    settings = None
    has_chat_options = request.chat_template is not None or request.train_on is not None
    if chats.holds_chats(pieces, request.text_field, has_chat_options=has_chat_options):
        settings = chats.plan_chats(tokenizer, request.train_on or "assistant")
        if tokenizer.eos is None:
            tokenizer.eos = settings.end_of_turn[0]
    else:
        doubts.warn_of_formats([piece.source for piece in pieces if piece.size > 0], request.text_field)
        doubts.warn_of_one_message(pieces, request.text_field)
        chats.warn_of_markers_in_text(pieces, request.text_field, tokenizer)

    eos = _choose_eos(tokenizer, None)
    return TokenManifest(
        format=CHAT_FORMAT if settings else FORMAT,
        dtype="uint32" if settings or tokenizer.vocab > 2**16 else "uint16",
        tokenizer=TokenizerIdentity(
            name=tokenizer.name, fingerprint=tokenizer.fingerprint, vocab=tokenizer.vocab, eos=eos
        ),
        inputs=inputs,
        text_field=request.text_field,
        input_format=request.input_format,
        val_fraction=request.val_fraction,
        chats=settings,
    )


def check_chats(plan: TokenizePlan, tokenizer: Tokenizer) -> None:
    """Read the first CHECKED_CHAT_BYTES of chats, so that a bad one is refused before the job waits in a queue."""
    renderer = planning.make_renderer(plan.wanted, tokenizer)
    if renderer is None or plan.skip_bad:
        return
    log.info("Checking the chats.")
    checked_bytes = 0
    for part in range(len(plan.parts)):
        documents = plan.documents(part, renderer)
        for _ in documents:  # this raises at a broken record
            if checked_bytes + documents.bytes_read > CHECKED_CHAT_BYTES:
                log.info(f"The first {format_bytes(CHECKED_CHAT_BYTES)} are good. The job checks the rest.")
                return
        checked_bytes += documents.total_bytes


def check_folder(work: WorkFolder, plan: TokenizePlan, tokenizer: Tokenizer) -> TokenManifest | None:
    """Refuse an output folder that was made or started in another way. Returns its manifest if it is finished."""
    out = work.out
    if work.job.is_finished():
        manifest = read_manifest(out)
        check_finished_folder(out, manifest, plan, tokenizer)
        refuse_damaged(manifest.open_shards(out, manifest.train + manifest.val))
        log.info(f"{out} already holds these tokens.")
        return manifest
    in_the_way = [path for pattern in OUTPUT_PATTERNS for path in out.glob(pattern)]
    if in_the_way and work.has_shards():
        raise UserError(
            f"Tokenizing was putting its shards into {out}, but their list in {work.renames_file} is lost. "
            "Restore that file, or give another --out to tokenize again."
        )
    if in_the_way:
        raise UserError(f"{out} is not a token folder, but it holds {in_the_way[0].name}. Give another --out.")
    if work.has_shards():
        check_unfinished_folder(work, plan, tokenizer)
    return None


def set_up(work: WorkFolder, plan: TokenizePlan, tokenizer: Tokenizer) -> None:
    """Store the plan and the tokenizer in the work folder."""
    work.path.mkdir(exist_ok=True)
    if work.has_shards() and work.plan().split != plan.split:  # fixing the input has moved a document to the other side
        for part_folder in work.path.glob("part-*"):
            shutil.rmtree(part_folder)
    if work.has_shards():
        plan.wanted.chats = work.plan().wanted.chats  # a template that writes the date keeps that of the first start
        tokens = 0
        for receipt in _read_receipts(work, plan):
            tokens += sum(shard.tokens for shard in receipt.shards["train"])
        log.info(f"Resuming after {tokens:,} training tokens.")
    tokenizer.eos = plan.wanted.tokenizer.eos
    tokenizer.save(work.path)
    files.write_json(work.plan_file, plan.model_dump(exclude_none=True))


def saved_engine(work: WorkFolder, plan: TokenizePlan, workers: int) -> Engine:
    """Build an engine from the tokenizer that `set_up` stored, because a Slurm job's nodes may be offline."""
    tokenizer = load_tokenizer(str(work.path.absolute()))
    return Engine(replace(tokenizer, name=plan.wanted.tokenizer.name, eos=plan.wanted.tokenizer.eos), workers)


def complete(work: WorkFolder, plan: TokenizePlan, engine: Engine, task: Task) -> TokenManifest:
    """Tokenize the parts that are left, and finish the folder."""
    run_parts(work, plan, engine, range(len(plan.parts)), task)
    manifest, moves = _merge_receipts(work, plan)
    if not manifest.train:
        for part in range(len(plan.parts)):  # nothing is worth keeping, and the next start may have other input
            shutil.rmtree(work.part_folder(part), ignore_errors=True)
        where = list_names([name for _, name in plan.paths], 5)
        if manifest.skipped_records:
            where += f" apart from {plural(manifest.skipped_records, 'broken record')}"
        if manifest.chats:
            raise UserError(f"There is no chat in {where}. Check the input.")
        raise UserError(f"There is no text in {where}. Check the input and --text-field.")
    stored = manifest.model_dump(exclude_none=True)
    files.write_json(work.renames_file, {"format": FORMAT, "moves": moves, "manifest": stored})
    finish_renames(work)
    if manifest.chats:
        chats.warn_of_notes(manifest.chats)
    else:
        _warn_of_uneven_split(manifest)
    return manifest


def finish_renames(work: WorkFolder) -> None:
    """Move the shards into place and write the manifest, if only that is left. After a kill, this can be repeated."""
    if not work.renames_file.exists():
        return
    renames = files.read_manifest(work.renames_file, FORMAT)
    for old, new in renames["moves"].items():
        if (work.path / old).exists():
            (work.path / old).replace(work.out / new)
    files.sync(work.out)  # each file was synced when it was written, so only the names are left
    files.write_json(work.job.manifest_file, renames["manifest"])
    shutil.rmtree(work.path, ignore_errors=True)


@contextmanager
def tidy_work_folder(work: WorkFolder) -> Iterator[None]:
    """Remove the work folder after the block, unless it has something to resume from. The caller holds the lock."""
    finish_renames(work)
    try:
        with explain_broken_record(work):
            yield
    finally:
        for stream_copy in work.path.glob(f"{STREAM_COPY_PREFIX}*"):
            stream_copy.unlink()
        has_state = work.has_shards() or work.job.jobs_file.exists() or work.job.stop_file.exists()
        if work.job.is_finished() or not has_state:
            shutil.rmtree(work.path, ignore_errors=True)


@contextmanager
def explain_broken_record(work: WorkFolder) -> Iterator[None]:
    """Add the advice about --skip-bad to the message of a broken record that ends the block.

    A lack of memory gets a message too. It says nothing about the input, so it is never skipped.
    """
    try:
        yield
    except BrokenRecord as error:
        message = f"{error} Or add --skip-bad to skip broken records."
        if work.has_shards():
            message += " The shards made so far are kept."
        raise UserError(message) from None
    except MemoryError:
        fix = "Give fewer --workers, or run the command where it may use more memory, as with --site."
        raise fault(CauseId.HOST_OOM, "Tokenizing ran out of memory. The shards made so far are kept.", fix) from None


def _choose_eos(tokenizer: Tokenizer, given: int | str | None) -> int:
    """Return the id that follows each document. `given` is the value of --eos: an id, a token, or nothing."""
    if given is None:
        if tokenizer.eos is None:
            raise UserError(f"The tokenizer {tokenizer.name} names no end-of-text token. Give its id with --eos.")
        eos = tokenizer.eos
    elif isinstance(given, int) or _is_integer(given):
        eos = int(given)
    elif given in tokenizer.ids:
        eos = tokenizer.ids[given]
    else:
        raise UserError(f"--eos {given!r} is neither an id nor a token of {tokenizer.name}. Give its id.")
    if not 0 <= eos < tokenizer.vocab:
        raise UserError(f"The EOS id {eos} is not in {tokenizer.name}. Give an --eos from 0 to {tokenizer.vocab - 1}.")
    return eos


def _is_integer(text: str) -> bool:
    return text.removeprefix("-").isdecimal() and len(text) <= MAX_ID_DIGITS


def _without_broken(records: Iterable[Document | BrokenRecord], skip_bad: bool) -> Iterator[Document]:
    for record in records:
        if not isinstance(record, BrokenRecord):
            yield record
        elif not skip_bad:
            raise record


def _read_receipts(work: WorkFolder, plan: TokenizePlan) -> list[Receipt]:
    return [read_receipt(work, plan, part) for part in range(len(plan.parts))]


def _merge_receipts(work: WorkFolder, plan: TokenizePlan) -> tuple[TokenManifest, dict[str, str]]:
    """Build the final manifest. Also returns the final name of each file in the work folder."""
    receipts = _read_receipts(work, plan)
    manifest = plan.wanted.model_copy(deep=True)
    manifest.text_sha256 = join_digests(receipt.digest for receipt in receipts)
    manifest.engines = sorted({engine for receipt in receipts for engine in receipt.engines})
    manifest.empty_documents = sum(receipt.empty for receipt in receipts)
    manifest.skipped_records = sum(receipt.skipped for receipt in receipts)
    losses = sum((Counter(receipt.losses) for receipt in receipts), Counter[str]())
    manifest.losses = dict(sorted(losses.items())) or None
    if manifest.chats:
        chats.store_notes(manifest.chats, [receipt.notes for receipt in receipts])

    suffix = CHAT_SUFFIX if manifest.chats else TEXT_SUFFIX
    moves = {name: name for name in SAVED_FILES}
    for side, final_shards in zip(SIDES, (manifest.train, manifest.val), strict=True):
        for part, receipt in enumerate(receipts):
            for shard in receipt.shards[side]:
                final_name = f"{side}-{len(final_shards):05}{suffix}"
                moves[f"{work.part_folder(part).name}/{shard.file}"] = final_name
                final_shards.append(shard.model_copy(update={"file": final_name}))
    return manifest, moves


def _warn_of_uneven_split(manifest: TokenManifest) -> None:
    train_tokens = sum(shard.tokens for shard in manifest.train)
    val_tokens = sum(shard.tokens for shard in manifest.val)
    share = val_tokens / (train_tokens + val_tokens)
    if share > 2 * manifest.val_fraction + 0.05:
        log.warning(
            f"Validation has {share:.0%} of the tokens, because there are few documents and each is held out entirely. "
            "To hold out less, join the texts into one file or cut them into more documents."
        )
