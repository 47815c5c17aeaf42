"""Tokenizing the parts of a plan. The calling thread reads and writes, in order, while a pool of threads encodes.

A part's receipt lists its complete shards, the number of records in them and a hash of their text. A resumed part reads
past those records without encoding them, and the hash shows whether they are still the same.
"""

import hashlib
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, TypeAlias, cast

from rankwise.core import files, lock
from rankwise.core.console import Progress, format_clock, log
from rankwise.data.documents import Document, Documents
from rankwise.data.readers.base import BrokenRecord
from rankwise.data.rendering.masks import ChatRenderer, ChatText
from rankwise.errors import UserError
from rankwise.jobs.task import Task
from rankwise.tokenize.chat_encoder import ChatEncoder
from rankwise.tokenize.chats import count_notes
from rankwise.tokenize.engine import EncodedTexts, Engine, EngineName, FastokensFailed
from rankwise.tokenize.kept import discard_damaged, list_kept_shards
from rankwise.tokenize.plan import TokenizePlan, WorkFolder, make_renderer
from rankwise.tokenize.shards import Receipt, ShardWriter, read_receipt
from rankwise.tokenize.split import SIDES, Side

MAX_BATCH_CHARS = 2**20
MAX_BATCH_RECORDS = 2**13
BATCHES_PER_CHECK = 4  # a check against the reference costs a quarter as much as encoding its batch
BATCHES_PER_THREAD = 64  # then the thread is replaced, because its word cache in fastokens would grow to 110 MB
MAX_THREADS = 16  # one reading thread cannot keep more of them busy
MAX_WARNINGS = 20
RECORDS_PER_REPORT = 100
MEGABYTE = 1e6
BROKEN_RECORD_DIGEST = bytes(32)  # it stands for such a record in a part's hash

Records = Iterator[Document | BrokenRecord]
Encode = Callable[[Sequence[Any], int | None], EncodedTexts]  # it takes texts or chats, and a seed for its check
Hash: TypeAlias = "hashlib._Hash"


@dataclass
class DocumentBatch:
    """Consecutive records, whose texts are encoded together."""

    texts: dict[Side, list[str]] = field(default_factory=lambda: {side: [] for side in SIDES})
    records: int = 0
    empty: int = 0
    skipped: int = 0
    digest: str = ""  # of the part's records up to the end of this batch


def run_parts(work: WorkFolder, plan: TokenizePlan, engine: Engine, parts: Sequence[int], task: Task) -> None:
    """Tokenize those of the parts that are unfinished, and those whose shards from an earlier attempt are damaged.

    The shards are checked last, so that an attempt which is cut short spends none of its time on them.
    """
    kept = list_kept_shards(work, plan, parts, task)
    _run_unfinished(work, plan, engine, parts, task)
    if discard_damaged(kept, task):
        _run_unfinished(work, plan, engine, parts, task)


def _run_unfinished(work: WorkFolder, plan: TokenizePlan, engine: Engine, parts: Sequence[int], task: Task) -> None:
    """Tokenize those of the parts that are unfinished. If fastokens proves wrong, redo its work with the reference."""
    unfinished = _find_unfinished(work, plan, parts)
    renderer = make_renderer(plan.wanted, engine.tokenizer)
    encode: Encode = engine.encode
    if renderer:
        engine.tokenizer.recognize_markers()
        encode = ChatEncoder(engine, renderer).encode
    if unfinished and not work.fastokens_failed_marker.exists():
        engine.try_fastokens()
    total_bytes = sum(map(plan.size, parts))
    while unfinished:
        finished_bytes = total_bytes - sum(map(plan.size, unfinished))
        try:
            with Progress(total_bytes) as progress:
                meter = _ByteMeter(progress, total_bytes, finished_bytes)
                _PartTokenizer(work, plan, engine, encode, renderer, meter, task).run(unfinished)
        except FastokensFailed as error:
            work.fastokens_failed_marker.touch()
            engine.fall_back(error)
            log.warning("Everything that fastokens has done is tokenized again, because only samples were checked.")
        unfinished = _find_unfinished(work, plan, parts)


def hash_records(records: Iterable[Document | BrokenRecord]) -> Hash:
    """Hash the records' texts, as a receipt does."""
    running_hash = hashlib.sha256()
    for record in records:
        if isinstance(record, BrokenRecord):
            running_hash.update(BROKEN_RECORD_DIGEST)
        else:
            _, digest = record
            running_hash.update(digest)
    return running_hash


def join_digests(digests: Iterable[str]) -> str:
    """Combine the parts' hashes into the manifest's `text_sha256`."""
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _find_unfinished(work: WorkFolder, plan: TokenizePlan, parts: Iterable[int]) -> list[int]:
    """Return the parts that are not done, or whose files may have changed since."""
    unfinished = []
    for part in parts:
        receipt = read_receipt(work, plan, part)
        if not receipt.done or receipt.stamp != plan.stamp(part):
            unfinished.append(part)
    return unfinished


class _ByteMeter:
    """Shows how much of the input is done, the speed, and the time left."""

    def __init__(self, progress: Progress, total_bytes: int, finished_bytes: int) -> None:
        self.finished_bytes = finished_bytes  # in the parts before the current one
        self.resumed_bytes = finished_bytes  # an earlier attempt tokenized these, so they do not count for the speed
        self._progress = progress
        self._total_bytes = total_bytes
        self._started = time.monotonic()

    def show(self, done: int) -> None:
        """Show that `done` bytes are done in all."""
        speed = max(1, done - self.resumed_bytes) / (time.monotonic() - self._started)
        amount = f"{done / MEGABYTE:,.0f} of {self._total_bytes / MEGABYTE:,.0f} MB"
        time_left = format_clock((self._total_bytes - done) / speed)
        self._progress.update(done, f"{amount}  {speed / MEGABYTE:,.1f} MB/s  {time_left} left")


@dataclass
class _PartTokenizer:
    work: WorkFolder
    plan: TokenizePlan
    engine: Engine
    encode: Encode
    renderer: ChatRenderer | None
    meter: _ByteMeter
    task: Task
    skipped_records: int = 0

    def run(self, parts: list[int]) -> None:
        """Tokenize the parts one after another."""
        for part in parts:
            if self.engine.name is EngineName.FASTOKENS and self.work.fastokens_failed_marker.exists():
                raise FastokensFailed("gave wrong ids in another task")
            with lock.claim(self.work.part_folder(part)):
                self._tokenize_part(part)

    def _tokenize_part(self, part: int) -> None:
        documents = self.plan.documents(part, self.renderer)
        receipt, records, running_hash = self._resume(part, documents)
        receipt.stamp = self.plan.stamp(part)
        self.meter.resumed_bytes += documents.bytes_read
        batches = self._make_batches(self._stop_at_bad_input(records), running_hash)
        results = self._encode_in_threads(batches)

        with closing(results), ShardWriter(self.work.part_folder(part), self.plan.wanted, receipt) as writer:
            for batch, encoded in results:
                self._write_batch(batch, encoded, writer, receipt)
                if writer.unsaved_tokens >= self.plan.shard_tokens:
                    writer.save()
                    self.task.saved()
                done = self.meter.finished_bytes + documents.bytes_read
                self.meter.show(done)
                self.task.report(done / MEGABYTE)
            self.plan.check_inputs(part)
            receipt.done = True
            writer.save()
        self.task.saved()
        self.meter.finished_bytes += documents.total_bytes

    def _resume(self, part: int, documents: Documents) -> tuple[Receipt, Records, Hash]:
        """Read past what the part has saved. Returns its receipt, the remaining records, and the hash so far."""
        receipt = read_receipt(self.work, self.plan, part)
        records = documents.hashed()
        # If the part is done, its files have a new name or time, so all of its text is compared.
        saved = records if receipt.done else islice(records, receipt.records)
        running_hash = hash_records(self._report_while_reading(saved, documents))
        if running_hash.hexdigest() == receipt.digest:
            return receipt, records, running_hash
        if self.work.bad_input_marker.exists():  # the user has fixed the input, so the part starts again
            return Receipt(), documents.hashed(), hashlib.sha256()

        changed = documents.pieces[0].source.name
        if len(documents.pieces) > 1:
            changed += " or a file after it"
        raise UserError(
            f"{self.work.out} was started with other input: the text of {changed} has changed. "
            "Restore it, give another --out, or remove that folder."
        )

    def _report_while_reading(self, records: Records, documents: Documents) -> Records:
        """Pass the records on, and show the supervisor that a long read is not a hang."""
        for count, record in enumerate(records):
            if count % RECORDS_PER_REPORT == 0:
                self.task.report((self.meter.finished_bytes + documents.bytes_read) / MEGABYTE)
            yield record

    def _stop_at_bad_input(self, records: Records) -> Records:
        """Pass the records on. If one stops the job, leave the marker that allows the user to change the input."""
        try:
            for record in records:
                if isinstance(record, BrokenRecord) and not self.plan.skip_bad:
                    raise record
                yield record
        except UserError as error:
            files.write_atomic(self.work.bad_input_marker, ascii(str(error)))
            raise

    def _make_batches(self, records: Records, running_hash: Hash) -> Iterator[DocumentBatch]:
        """Group the records into batches, and add each record to the hash as `hash_records` does."""
        max_chars = min(MAX_BATCH_CHARS, self.plan.shard_tokens)
        batch = DocumentBatch()
        chars = 0
        for record in records:
            batch.records += 1
            if isinstance(record, BrokenRecord):
                running_hash.update(BROKEN_RECORD_DIGEST)
                batch.skipped += 1
                self._warn_of_skipped(record)
            else:
                text, digest = record
                running_hash.update(digest)
                chars += len(text)
                if text:
                    for side, piece in self.plan.split.label(record):
                        batch.texts[side].append(piece)
                else:
                    batch.empty += 1
            if chars >= max_chars or batch.records >= MAX_BATCH_RECORDS:
                batch.digest = running_hash.hexdigest()
                yield batch
                batch = DocumentBatch()
                chars = 0
        if batch.records:
            batch.digest = running_hash.hexdigest()
            yield batch

    def _warn_of_skipped(self, record: BrokenRecord) -> None:
        self.skipped_records += 1
        if self.skipped_records <= MAX_WARNINGS:
            log.warning(f"Skipped: {record}")
        if self.skipped_records == MAX_WARNINGS:
            log.warning("Any further broken records are only counted.")

    def _encode_in_threads(
        self, batches: Iterator[DocumentBatch]
    ) -> Generator[tuple[DocumentBatch, EncodedTexts], None, None]:
        """Yield each batch with its ids, in order. The threads are replaced from time to time, to free memory."""
        threads = min(self.engine.workers, MAX_THREADS)
        for first in batches:
            group = chain([first], islice(batches, BATCHES_PER_THREAD * threads))
            with ThreadPoolExecutor(threads) as pool:
                pending: deque[tuple[DocumentBatch, Future[EncodedTexts]]] = deque()
                for number, batch in enumerate(group):
                    pending.append((batch, pool.submit(self._encode_batch, batch, number)))
                    if len(pending) > threads + 1:  # read just far enough ahead to keep every thread busy
                        oldest, future = pending.popleft()
                        yield oldest, future.result()
                for batch, future in pending:
                    yield batch, future.result()

    def _encode_batch(self, batch: DocumentBatch, number: int) -> EncodedTexts:
        """Encode the training texts and then the validation texts."""
        check_seed = None
        if number % BATCHES_PER_CHECK == 0:
            check_seed = int(batch.digest[:12], 16)
        return self.encode(batch.texts["train"] + batch.texts["val"], check_seed)

    def _write_batch(self, batch: DocumentBatch, encoded: EncodedTexts, writer: ShardWriter, receipt: Receipt) -> None:
        """Add a batch to the open shards, and count it in the receipt."""
        train_documents = len(batch.texts["train"])
        writer.add("train", encoded.ids, encoded.bounds[: train_documents + 1])
        writer.add("val", encoded.ids, encoded.bounds[train_documents:])
        if self.renderer:
            notes = count_notes(cast(list[ChatText], batch.texts["train"] + batch.texts["val"]))
            notes.update(receipt.notes or {})
            receipt.notes = dict(notes)
        if encoded.losses:
            receipt.losses = dict(Counter(receipt.losses) + encoded.losses)
        receipt.records += batch.records
        receipt.empty += batch.empty
        receipt.skipped += batch.skipped
        receipt.digest = batch.digest
        receipt.engines = sorted({*receipt.engines, self.engine.name.value})
