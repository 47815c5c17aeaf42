"""A corpus as a shuffled list of distinct examples. Only the start of that list is held in memory.

An example's place in the list comes from a hash of the seed and its contents. So the order depends neither on the order
of the records nor on their file format, and two fits with one seed and adjoining offsets share no example.
"""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rankwise.core.console import Progress
from rankwise.data.chat import Example, Unusable, examples_in, reasoning_key
from rankwise.data.documents import Documents, FilePiece, last_break, refuse_invalid
from rankwise.data.readers.input_file import FileKind, InputFormat, identify
from rankwise.data.records import Record, read_records
from rankwise.errors import UserError

RECORDS_TO_DETECT_KIND = 1000
RECORDS_PER_UPDATE = 10_000  # of the progress line
DIGEST_BYTES = 16


class CorpusKind(Enum):
    TEXT = auto()
    RESPONSES = auto()  # prompts with responses
    PROMPTS = auto()  # prompts alone


class DrawnExample(NamedTuple):
    priority: int  # the highest comes first in the shuffled list
    location: str  # as "file:number"
    example: Example


@dataclass(frozen=True)
class CorpusHead:
    """The first examples of the shuffled list, and facts about the whole corpus."""

    examples: list[DrawnExample]
    distinct: int  # examples
    records: int
    skipped: Counter[str]  # by reason
    fingerprint: str
    unread_reasoning: Counter[str]  # the records with reasoning in a separate field, by the name of that field


class PromptCorpus:
    def __init__(
        self, paths: Sequence[Path], corpus_format: str, passage_length: int, given_format: InputFormat | None = None
    ) -> None:
        """Open the files. A plain text file is cut into passages of at most `passage_length` characters."""
        self._paths = paths
        self._format = corpus_format
        self._passage_length = passage_length
        self._given_format = given_format
        self._text_files = {path for path in paths if identify(path, given_format=given_format).kind is FileKind.TEXT}
        self.name = paths[0].name
        if len(paths) > 1:
            self.name += f" and {len(paths) - 1} more"
        self.kind = self._detect_kind()

    def has_only_text_files(self) -> bool:
        """Check whether all records are passages of plain text files."""
        return self._text_files == set(self._paths)

    def head(self, count: int, seed: int) -> CorpusHead:
        """Read the whole corpus, and keep the first `count` examples in the order that `seed` gives."""
        seen: set[bytes] = set()
        skipped: Counter[str] = Counter()
        unread_reasoning: Counter[str] = Counter()
        heap: list[DrawnExample] = []  # of the `count` highest priorities
        records = 0
        with Progress(1) as progress:
            for path, number, record in self._records():
                records += 1
                if records % RECORDS_PER_UPDATE == 0:
                    progress.update(0, f"Reading {self.name}: {records:,} records")
                try:
                    examples = [self._adapt_to_kind(example) for example in examples_in(record, self._format)]
                except Unusable as reason:
                    skipped[str(reason)] += 1
                    continue
                if self.kind is not CorpusKind.TEXT:
                    key = reasoning_key(record)
                    if key:
                        unread_reasoning[key] += 1
                for example in examples:
                    digest = _digest(example, path, number)
                    if digest in seen:
                        skipped["duplicate"] += 1
                        continue
                    seen.add(digest)
                    priority = _priority(digest, seed)
                    if len(heap) < count:
                        heapq.heappush(heap, DrawnExample(priority, f"{path.name}:{number}", example))
                    elif priority > heap[0].priority:
                        heapq.heapreplace(heap, DrawnExample(priority, f"{path.name}:{number}", example))
        return CorpusHead(
            examples=sorted(heap, reverse=True),
            distinct=len(seen),
            records=records,
            skipped=skipped,
            fingerprint=hashlib.sha256(b"".join(sorted(seen))).hexdigest(),
            unread_reasoning=unread_reasoning,
        )

    def _records(self) -> Iterator[tuple[Path, int, Record]]:
        """Yield each record with its file and its number in that file."""
        for path in self._paths:
            numbered: Iterable[tuple[int, Record]]
            if path in self._text_files:
                numbered = enumerate(self._passages(path), 1)
            else:
                numbered = read_records(path, self._given_format)
            for number, record in numbered:
                yield path, number, record

    def _passages(self, path: Path) -> Iterator[Record]:
        whole_file = FilePiece(identify(path, given_format=self._given_format), (0, path.stat().st_size))
        for document in Documents([whole_file], "text"):
            text = document.replace("\r\n", "\n")
            start = 0
            while start < len(text):
                passage = text[start : start + self._passage_length + 1]
                if len(passage) > self._passage_length:
                    passage = passage[: last_break(passage, self._passage_length)]
                yield {"text": passage}
                start += len(passage)

    def _detect_kind(self) -> CorpusKind:
        """Decide from the first records what the corpus holds."""
        examples = self._first_examples()
        half = len(examples) / 2
        texts = [example for example in examples if example.text]
        if len(texts) > half:
            return CorpusKind.TEXT
        if self._format == "prompt-only":
            return CorpusKind.PROMPTS
        if any(example.response and not example.from_answer for example in examples):
            return CorpusKind.RESPONSES
        # An answer field counts only by majority: among labels, one that happens to be long is still a label.
        worked_answers = [example for example in examples if example.from_answer]
        if len(worked_answers) > half:
            return CorpusKind.RESPONSES
        return CorpusKind.PROMPTS

    def _first_examples(self) -> list[Example]:
        """Return an example from each of the first usable records. Raise a UserError if there is none."""
        records = [record for _, _, record in islice(self._records(), RECORDS_TO_DETECT_KIND)]
        if not records:
            raise UserError(f"{self.name} has no records. Check the path.")
        examples = []
        reasons: Counter[str] = Counter()
        for record in records:
            try:
                examples.append(examples_in(record, self._format)[0])
            except Unusable as reason:
                reasons[str(reason)] += 1
        if examples:
            return examples

        main_reason, _ = reasons.most_common()[0]
        fields = list(records[0])[:20]
        fix = "Name the field `text`, `messages`, or `prompt` and `response`"
        if self._format != "auto":
            fix += f", or leave out --corpus-format {self._format}"
        raise UserError(f"The records of {self.name} have {main_reason}; the first has the fields {fields}. {fix}.")

    def _adapt_to_kind(self, example: Example) -> Example:
        """Return the example as this corpus uses it. Raise Unusable if it is of another kind."""
        if self.kind is CorpusKind.TEXT:
            if not example.text:
                raise Unusable("a prompt among plain texts")
            return example
        if example.text:
            raise Unusable("plain text among prompts")
        if self.kind is CorpusKind.PROMPTS:
            return replace(example, response="")
        if not example.response.strip():
            raise Unusable("no response, or only a label")
        return example


def _digest(example: Example, path: Path, number: int) -> bytes:
    """Hash an example's contents. `path` and `number` are for the error if it is not valid Unicode."""
    parts = [example.text, example.response]
    if isinstance(example.prompt, str):
        parts.append(example.prompt)
    else:
        for turn in example.prompt:
            parts += [turn.role, turn.content]
    joined = "\0".join(parts)
    refuse_invalid(joined, path, number, one_line=True)
    return hashlib.sha256(joined.encode()).digest()[:DIGEST_BYTES]


def _priority(digest: bytes, seed: int) -> int:
    return int.from_bytes(hashlib.sha256(b"%d " % seed + digest).digest()[:DIGEST_BYTES])
