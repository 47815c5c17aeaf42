"""Documents to a token folder: plan, tokenize the parts, and give their shards their final names."""

import hashlib
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from rankwise.core import files
from rankwise.core.console import log
from rankwise.data.documents import Document, Documents, TextPiece
from rankwise.data.folder import FORMAT, TokenizerIdentity, TokenManifest, read_manifest
from rankwise.data.inputs import find_sources
from rankwise.data.readers.base import Broken, plain_name
from rankwise.data.readers.input_file import InputFile
from rankwise.data.records import is_plain
from rankwise.data.tokenizer import SAVED_FILES, Tokenizer, load_tokenizer
from rankwise.errors import UserError
from rankwise.jobs.task import Task
from rankwise.store.tokens import MANIFEST, TokenFolder
from rankwise.tokenize import plan as planning
from rankwise.tokenize.engine import Engine
from rankwise.tokenize.parts import hash_records, run_parts
from rankwise.tokenize.plan import TokenizePlan, WorkFolder
from rankwise.tokenize.shards import read_receipt
from rankwise.tokenize.split import SIDES, plan_split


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

    def __post_init__(self) -> None:
        if not 0 <= self.val_fraction < 1:
            raise UserError(f"--val-fraction {self.val_fraction} should be at least 0 and below 1. For 1%, write 0.01.")
        if self.workers is not None and not 1 <= self.workers <= 1024:
            raise UserError(f"--workers {self.workers} should be between 1 and 1024.")
        if not self.text_field:
            raise UserError("--text-field is empty. Give the name of the field that holds the text.")


def finish_renames(work: WorkFolder) -> None:
    """Complete a folder whose last attempt was killed while it moved the shards into place."""
    if work.ending_file.exists():
        _move_into_place(work)


@contextmanager
def tidy_work_folder(work: WorkFolder) -> Iterator[None]:
    """After the block, keep the work folder only if it has something to resume from. The caller holds the lock."""
    finish_renames(work)
    try:
        with explain_broken_record(work):
            yield
    finally:
        for stream in work.path.glob("stream-*"):
            stream.unlink()
        has_state = work.has_shards() or work.jobs_file.exists() or TokenFolder(work.out).stop_file.exists()
        if (work.out / MANIFEST).exists() or not has_state:
            shutil.rmtree(work.path, ignore_errors=True)


@contextmanager
def explain_broken_record(work: WorkFolder) -> Iterator[None]:
    try:
        yield
    except Broken as error:
        kept = "; the shards made so far are kept" if work.has_shards() else ""
        raise UserError(f"{error} Or add --skip-bad to leave out what is broken{kept}.") from None


def make_plan(request: TokenizeRequest, tokenizer: Tokenizer) -> TokenizePlan:
    """Writes nothing but the copy of a stream."""
    eos = _choose_eos(tokenizer, request.eos)
    sources = find_sources(request.inputs, request.out, WorkFolder(request.out).path)
    inputs = [planning.describe(source) for source in sources]
    _warn_of_plain_text(
        [source for source, each in zip(sources, inputs, strict=True) if each.bytes], request.text_field
    )
    pieces = [TextPiece(source, (0, each.bytes)) for source, each in zip(sources, inputs, strict=True)]
    records = Documents(pieces, request.text_field).hashed()
    identity = TokenizerIdentity(name=tokenizer.name, fingerprint=tokenizer.fingerprint, vocab=tokenizer.vocab, eos=eos)
    return TokenizePlan(
        wanted=TokenManifest(
            dtype="uint16" if tokenizer.vocab <= 2**16 else "uint32",
            tokenizer=identity,
            inputs=inputs,
            text_field=request.text_field,
            val_fraction=request.val_fraction,
        ),
        paths=[(str(source.path.absolute()), source.name) for source in sources],
        parts=planning.cut_into_parts(sources, inputs),
        shard_tokens=planning.SHARD_TOKENS,
        split=plan_split(_sound(records, request.skip_bad), request.val_fraction),
        skip_bad=request.skip_bad,
    )


def check_folder(work: WorkFolder, plan: TokenizePlan, tokenizer: Tokenizer) -> TokenManifest | None:
    """Refuses a folder that was made or begun in another way. Returns the manifest of one that is finished."""
    out = work.out
    if (out / MANIFEST).exists():
        found, refusal = read_manifest(out), f"{out} already holds tokens made with"
        _refuse_changes(refusal, found, out, plan.wanted, tokenizer)
        _refuse_other_sizes(refusal, found, plan.wanted)
        if found.inputs != plan.wanted.inputs:  # a copy, perhaps
            digests = (hash_records(plan.documents(number).hashed()).hexdigest() for number in range(len(plan.parts)))
            if _joined(digests) != found.text_sha256:
                raise _other(refusal, "other input: its text has changed")
        found.files(out, found.train + found.val)
        log.info(f"{out} already holds these tokens.")
        return found
    if taken := [path for name in ("train-[0-9]*.npy", "val-[0-9]*.npy", *SAVED_FILES) for path in out.glob(name)]:
        raise UserError(f"{out} is not a token folder, yet holds {taken[0].name}. Give another --out.")
    if work.has_shards():
        begun, refusal = work.plan(), f"{out} was begun with"
        _refuse_changes(refusal, begun.wanted, work.path, plan.wanted, tokenizer)
        if not work.mending_file.exists():
            _refuse_other_sizes(refusal, begun.wanted, plan.wanted)
            if begun.split != plan.split:
                raise _other(refusal, "other input: its text has changed")
    return None


def set_up(work: WorkFolder, plan: TokenizePlan, tokenizer: Tokenizer) -> None:
    work.path.mkdir(exist_ok=True)
    if work.has_shards() and work.plan().split != plan.split:  # mending has moved a document to the other side
        for part in work.path.glob("part-*"):
            shutil.rmtree(part)
    if work.has_shards():
        kept = [read_receipt(work, plan, number).shards["train"] for number in range(len(plan.parts))]
        log.info(f"Resuming after {sum(shard.tokens for shards in kept for shard in shards):,} training tokens.")
    tokenizer.eos = plan.wanted.tokenizer.eos
    tokenizer.save(work.path)
    files.write_json(work.plan_file, plan.model_dump())


def saved_engine(work: WorkFolder, plan: TokenizePlan, workers: int) -> Engine:
    """For the processes of a Slurm job, whose nodes may be offline."""
    return Engine(replace(load_tokenizer(str(work.path.absolute())), name=plan.wanted.tokenizer.name), workers)


def complete(work: WorkFolder, plan: TokenizePlan, engine: Engine, task: Task) -> TokenManifest:
    """Do whatever parts are left, and make the folder whole."""
    numbers = range(len(plan.parts))
    run_parts(work, plan, engine, numbers, task)
    receipts = [read_receipt(work, plan, number) for number in numbers]
    manifest = plan.wanted.model_copy(deep=True)
    manifest.text_sha256 = _joined(receipt.digest for receipt in receipts)
    manifest.engines = sorted({engine for receipt in receipts for engine in receipt.engines})
    manifest.empty_documents = sum(receipt.empty for receipt in receipts)
    manifest.skipped_records = sum(receipt.skipped for receipt in receipts)
    moves = {name: name for name in SAVED_FILES}
    for side, shards in zip(SIDES, (manifest.train, manifest.val), strict=True):
        for number, receipt in enumerate(receipts):
            for shard in receipt.shards[side]:
                name = moves[f"{work.part(number).name}/{shard.file}"] = f"{side}-{len(shards):05}.npy"
                shards.append(shard.model_copy(update={"file": name}))
    if not manifest.train:
        shutil.rmtree(work.path)
        names = ", ".join(name for _, name in plan.paths[:5])
        skipped = f" apart from {manifest.skipped_records:,} broken records" * bool(manifest.skipped_records)
        raise UserError(f"There is no text in {names}{skipped}. Check the input and --text-field.")
    files.write_json(work.ending_file, {"format": FORMAT, "moves": moves, "manifest": manifest.model_dump()})
    _move_into_place(work)
    _warn_of_uneven_split(manifest)
    return manifest


def _move_into_place(work: WorkFolder) -> None:
    ending = files.read_manifest(work.ending_file, FORMAT)
    for old, new in ending["moves"].items():  # each was synced when it was written, so one sync of the folder does
        if (work.path / old).exists():
            (work.path / old).replace(work.out / new)
    files.sync(work.out)
    files.write_json(work.out / MANIFEST, ending["manifest"])
    shutil.rmtree(work.path, ignore_errors=True)


def _choose_eos(tokenizer: Tokenizer, asked: int | str | None) -> int:
    if isinstance(asked, str):
        is_id = asked.removeprefix("-").isdecimal() and len(asked) < 20
        if (eos := int(asked) if is_id else tokenizer.ids.get(asked)) is None:
            raise UserError(f"--eos {asked!r} is neither an id nor a token of {tokenizer.name}. Give its id.")
    elif (eos := tokenizer.eos if asked is None else asked) is None:
        raise UserError(f"The tokenizer {tokenizer.name} names no end-of-text token. Give its id with --eos.")
    if not 0 <= eos < tokenizer.vocab:
        raise UserError(f"The EOS id {eos} is not in {tokenizer.name}. Give an --eos from 0 to {tokenizer.vocab - 1}.")
    return eos


def _sound(records: Iterable[Document | Broken], skip_bad: bool) -> Iterator[Document]:
    for record in records:
        if not isinstance(record, Broken):
            yield record
        elif not skip_bad:
            raise record


def _joined(digests: Iterable[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _other(refusal: str, difference: str) -> UserError:
    return UserError(f"{refusal} {difference}. Go back to that, give another --out, or remove that folder.")


def _refuse_changes(
    refusal: str, found: TokenManifest, saved: Path, wanted: TokenManifest, tokenizer: Tokenizer
) -> None:
    # Two tokenizers with one vocabulary may still split or normalise differently.
    file = saved.absolute() / "tokenizer.json"
    is_same = file.read_bytes() == tokenizer.definition.encode()  # unless another library version wrote it
    if not is_same and load_tokenizer(str(file)).definition != tokenizer.definition:
        raise _other(refusal, f"another tokenizer, {found.tokenizer.name}")
    for flag, old, new in (
        ("--eos", found.tokenizer.eos, wanted.tokenizer.eos),
        ("--text-field", found.text_field, wanted.text_field),
        ("--val-fraction", found.val_fraction, wanted.val_fraction),
    ):
        if old != new:
            raise _other(refusal, f"{flag} {old}, not {new}")


def _refuse_other_sizes(refusal: str, found: TokenManifest, wanted: TokenManifest) -> None:
    if len(found.inputs) != len(wanted.inputs):
        raise _other(refusal, f"other input: {len(found.inputs):,} files, not {len(wanted.inputs):,}")
    for old, new in zip(found.inputs, wanted.inputs, strict=True):
        if old.bytes != new.bytes:
            raise _other(refusal, f"other input: {old.name} of {old.bytes:,} bytes, not {new.name} of {new.bytes:,}")


def _warn_of_plain_text(sources: Sequence[InputFile], field: str) -> None:
    """Where records are expected, it is most often a script, a log, or a table without that field."""
    expects_records = plain_name(field) != "text" or any(source.kind != "text" for source in sources)
    if expects_records and (plain := [source.name for source in sources if is_plain(source, field)]):
        more = f" and {len(plain) - 3:,} more" if plain[3:] else ""
        log.warning(f"Taken whole as plain text, with no field {field!r}: {', '.join(plain[:3])}{more}.")


def _warn_of_uneven_split(manifest: TokenManifest) -> None:
    share = sum(shard.tokens for shard in manifest.val) / sum(shard.tokens for shard in manifest.train + manifest.val)
    if share > 2 * manifest.val_fraction + 0.05:
        log.warning(
            f"Whole documents are held out, and these are few, so validation has {share:.0%} of the tokens. "
            "To hold out less, join the texts into one file or cut them into more documents."
        )
