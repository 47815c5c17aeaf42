"""Tokenizing the parts of a plan. This thread reads and writes, in order, while a pool of others encodes.

A part's receipt lists its whole shards, the number of records in them and a hash of their text. To resume is to read
past those records, and the hash shows on the way that they are still the same.
"""

import hashlib
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice

from rankwise.core import files, lock
from rankwise.core.console import Progress, format_clock, log
from rankwise.data.documents import Document, Documents
from rankwise.data.readers.base import Broken
from rankwise.errors import UserError
from rankwise.jobs.task import Task
from rankwise.tokenize.engine import Disagreement, Encoded, Engine
from rankwise.tokenize.plan import TokenizePlan, WorkFolder
from rankwise.tokenize.shards import Receipt, ShardWriter, read_receipt
from rankwise.tokenize.split import SIDES, Side

BATCH_CHARS = 2**20
BATCH_RECORDS = 2**13
BATCHES_A_SAMPLE = 4  # a check costs a quarter of what its whole batch does
BATCHES_A_THREAD = 64  # then it ends, and with it its cache of words in fastokens, which would grow to 110 MB
MAX_THREADS = 16  # one reader feeds no more
MAX_WARNINGS = 20

Records = Iterator[Document | Broken]


@dataclass
class _Batch:
    texts: dict[Side, list[str]] = field(default_factory=lambda: {side: [] for side in SIDES})
    records: int = 0
    empty: int = 0
    skipped: int = 0
    digest: str = ""  # of the part's records up to this batch's last


def hash_records(records: Iterable[Document | Broken]) -> "hashlib._Hash":
    digest = hashlib.sha256()
    for record in records:
        digest.update(_mark(record))
    return digest


def _mark(record: Document | Broken) -> bytes:
    return bytes(32) if isinstance(record, Broken) else record[1]


def left_to_do(work: WorkFolder, plan: TokenizePlan, numbers: Iterable[int]) -> list[int]:
    receipts = ((number, read_receipt(work, plan, number)) for number in numbers)
    return [number for number, receipt in receipts if not (receipt.done and receipt.stamp == plan.stamp(number))]


def run_parts(work: WorkFolder, plan: TokenizePlan, engine: Engine, numbers: Sequence[int], task: Task) -> None:
    if not left_to_do(work, plan, numbers):
        return
    if not work.distrust_file.exists():
        engine.choose_fast()
    threads = min(engine.workers, MAX_THREADS)
    while todo := left_to_do(work, plan, numbers):
        total = sum(map(plan.size, numbers))
        try:
            with Progress(total) as progress:
                meter = _Meter(progress, total, total - sum(map(plan.size, todo)))
                runner = _Runner(work, plan, engine, threads, meter, task)
                for number in todo:
                    if engine.name == "fastokens" and work.distrust_file.exists():
                        raise Disagreement("was wrong in another task")
                    with lock.claim(work.part(number)):
                        runner.run(number)
        except Disagreement as error:
            work.distrust_file.touch()
            engine.fall_back(error)
            log.warning("All that fastokens has made so far is made again, since only samples of it were checked.")


class _Meter:
    def __init__(self, progress: Progress, total: int, done: int) -> None:
        self._progress, self._total, self._started = progress, total, time.monotonic()
        self.before = done  # bytes of the parts before this one
        self.free = done  # bytes that an earlier attempt tokenized

    def show(self, in_part: int) -> None:
        done = self.before + in_part
        rate = max(1, done - self.free) / (time.monotonic() - self._started)
        amount, left = f"{done / 1e6:,.0f} of {self._total / 1e6:,.0f} MB", format_clock((self._total - done) / rate)
        self._progress.update(done, f"{amount}  {rate / 1e6:,.1f} MB/s  {left} left")


@dataclass
class _Runner:
    work: WorkFolder
    plan: TokenizePlan
    engine: Engine
    threads: int
    meter: _Meter
    task: Task
    warnings: int = 0

    def run(self, number: int) -> None:
        documents = self.plan.documents(number)
        receipt, records, digest = self._resume(number, documents)
        self.meter.free += documents.bytes_read
        receipt.stamp = self.plan.stamp(number)
        results = self._encoded(self._batches(self._mendable(records), digest))
        with closing(results), ShardWriter(self.work.part(number), self.plan.wanted, receipt) as writer:
            for batch, encoded in results:
                cut = len(batch.texts["train"])
                writer.add("train", encoded.ids, encoded.bounds[: cut + 1])
                writer.add("val", encoded.ids, encoded.bounds[cut:])
                receipt.records += batch.records
                receipt.empty += batch.empty
                receipt.skipped += batch.skipped
                receipt.digest = batch.digest
                receipt.engines = sorted({*receipt.engines, self.engine.name})
                if writer.tokens >= self.plan.shard_tokens:
                    writer.seal()
                    self.task.saved()
                self.meter.show(documents.bytes_read)
                self.task.report((self.meter.before + documents.bytes_read) / 1e6)
            self.plan.check_inputs(number)
            receipt.done = True
            writer.seal()
        self.task.saved()
        self.meter.before += documents.total_bytes

    def _resume(self, number: int, documents: Documents) -> tuple[Receipt, Records, "hashlib._Hash"]:
        receipt, records = read_receipt(self.work, self.plan, number), documents.hashed()
        digest = hash_records(records if receipt.done else islice(records, receipt.records))
        if digest.hexdigest() == receipt.digest:
            return receipt, records, digest
        if self.work.mending_file.exists():
            return Receipt(), documents.hashed(), hashlib.sha256()
        first, *more = (piece.source.name for piece in documents.pieces)
        raise UserError(
            f"{self.work.out} was begun with other input: the text of {first}{' or a file after it' * bool(more)} "
            "has changed. Put it back, give another --out, or remove that folder."
        )

    def _batches(self, records: Records, digest: "hashlib._Hash") -> Iterator[_Batch]:
        batch, chars, limit = _Batch(), 0, min(BATCH_CHARS, self.plan.shard_tokens)
        for record in records:
            batch.records += 1
            digest.update(_mark(record))
            if isinstance(record, Broken):
                self._skip(record)
                batch.skipped += 1
            elif record[0]:
                chars += len(record[0])
                for side, text in self.plan.split.label(record):
                    batch.texts[side].append(text)
            else:
                batch.empty += 1
            if chars >= limit or batch.records >= BATCH_RECORDS:
                batch.digest = digest.hexdigest()
                yield batch
                batch, chars = _Batch(), 0
        if batch.records:
            batch.digest = digest.hexdigest()
            yield batch

    def _mendable(self, records: Records) -> Records:
        """Whatever in the input stops the job, the user must be free to change it."""
        try:
            for record in records:
                if isinstance(record, Broken) and not self.plan.skip_bad:
                    raise record
                yield record
        except UserError as error:
            files.write_atomic(self.work.mending_file, ascii(str(error)))
            raise

    def _skip(self, record: Broken) -> None:
        self.warnings += 1
        if self.warnings <= MAX_WARNINGS:
            log.warning(f"Skipped: {record}" + "\nAny more are only counted." * (self.warnings == MAX_WARNINGS))

    def _encoded(self, batches: Iterator[_Batch]) -> Generator[tuple[_Batch, Encoded], None, None]:
        for first in batches:
            with ThreadPoolExecutor(self.threads) as pool:
                busy: deque[tuple[_Batch, Future[Encoded]]] = deque()
                for count, batch in enumerate(chain([first], islice(batches, BATCHES_A_THREAD * self.threads))):
                    texts = batch.texts["train"] + batch.texts["val"]
                    sample = None if count % BATCHES_A_SAMPLE else int(batch.digest[:12], 16)
                    busy.append((batch, pool.submit(self.engine.encode, texts, sample)))
                    if len(busy) > self.threads + 1:
                        oldest, future = busy.popleft()
                        yield oldest, future.result()
                for batch, future in busy:
                    yield batch, future.result()
