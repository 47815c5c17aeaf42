"""A corpus as a shuffled list of distinct examples, of which only the head is held in memory.

An example's place is a hash of the seed and its contents. So the order does not depend on that of the records, nor on
their file format, and two fits with one seed and adjoining offsets share nothing.
"""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Literal

from rankwise.core.console import Progress
from rankwise.data.chat import Example, Unusable, examples_in, reasoning_key
from rankwise.data.documents import Documents, last_break, refuse_invalid
from rankwise.data.records import Record, kind_of, read_records
from rankwise.errors import UserError

Kind = Literal["text", "response", "prompt"]
SAMPLE = 1000  # records that decide what kind of corpus it is


@dataclass(frozen=True)
class Head:
    examples: list[tuple[str, Example]]  # each after where it stands, as "file:number"
    distinct: int
    records: int
    skipped: Counter[str]  # by reason
    fingerprint: str
    unread: Counter[str]  # records with reasoning in a field of its own, by that field


class PromptCorpus:
    def __init__(self, paths: Sequence[Path], shape: str, passage: int) -> None:
        """A plain text file is cut into passages of at most `passage` characters."""
        self.paths, self.shape, self.passage = paths, shape, passage
        self.name = paths[0].name + (f" and {len(paths) - 1} more" if paths[1:] else "")
        self.file_kinds = [kind_of(path) for path in paths]
        self.kind = self._find_kind()

    def head(self, count: int, seed: int) -> Head:
        seen: set[bytes] = set()
        skipped: Counter[str] = Counter()
        unread: Counter[str] = Counter()
        best: list[tuple[int, str, Example]] = []  # a heap of the `count` highest hashes
        records = 0
        with Progress(1) as progress:
            for records, (path, number, record) in enumerate(self._records(), 1):
                if records % 10_000 == 0:
                    progress.update(0, f"Reading {self.name}: {records:,} records")
                try:
                    examples = [self._as_kind(example) for example in examples_in(record, self.shape)]
                except Unusable as reason:
                    skipped[str(reason)] += 1
                    continue
                if self.kind != "text" and (key := reasoning_key(record)):
                    unread[key] += 1
                for example in examples:
                    if (digest := _digest(example, path, number)) in seen:
                        skipped["duplicate"] += 1
                        continue
                    seen.add(digest)
                    place = int.from_bytes(hashlib.sha256(b"%d " % seed + digest).digest()[:16])
                    push = heapq.heappush if len(best) < count else heapq.heappushpop
                    push(best, (place, f"{path.name}:{number}", example))
        head = [(where, example) for _, where, example in sorted(best, reverse=True)]
        return Head(head, len(seen), records, skipped, hashlib.sha256(b"".join(sorted(seen))).hexdigest(), unread)

    def _records(self) -> Iterator[tuple[Path, int, Record]]:
        for path, kind in zip(self.paths, self.file_kinds, strict=True):
            for number, record in enumerate(self._passages(path), 1) if kind == "text" else read_records(path):
                yield path, number, record

    def _passages(self, path: Path) -> Iterator[Record]:
        for document in Documents([path], "text"):
            document, first = document.replace("\r\n", "\n"), 0
            while rest := document[first : first + self.passage + 1]:
                cut = len(rest) if len(rest) <= self.passage else last_break(rest, self.passage)
                yield {"text": rest[:cut]}
                first += cut

    def _find_kind(self) -> Kind:
        sample = [record for _, _, record in islice(self._records(), SAMPLE)]
        if not sample:
            raise UserError(f"{self.name} has no records. Check the path.")
        found, reasons = [], Counter[str]()
        for record in sample:
            try:
                found.append(examples_in(record, self.shape)[0])
            except Unusable as reason:
                reasons[str(reason)] += 1
        if not found:
            raise UserError(
                f"The records of {self.name} have {reasons.most_common()[0][0]}; the first has the fields "
                f"{list(sample[0])[:20]}. Name the field `text`, `messages`, or `prompt` and `response`"
                f"{'' if self.shape == 'auto' else f', or leave out --corpus-format {self.shape}'}."
            )
        if 2 * sum(bool(example.text) for example in found) > len(found):
            return "text"
        # Among labels, one that happens to be wordy is still a label.
        answered = 2 * sum(example.from_answer for example in found) > len(found)
        responded = any(example.response and not example.from_answer for example in found)
        return "response" if (answered or responded) and self.shape != "prompt-only" else "prompt"

    def _as_kind(self, example: Example) -> Example:
        if bool(example.text) != (self.kind == "text"):
            raise Unusable("plain text among prompts" if example.text else "a prompt among plain texts")
        if self.kind == "response" and not example.response.strip():
            raise Unusable("no response, or only a label")
        return replace(example, response="") if self.kind == "prompt" else example


def _digest(example: Example, path: Path, number: int) -> bytes:
    turns = [example.prompt] if isinstance(example.prompt, str) else [part for turn in example.prompt for part in turn]
    joined = "\0".join([example.text, example.response, *turns])
    refuse_invalid(joined, path, number, one_line=True)
    return hashlib.sha256(joined.encode()).digest()[:16]
