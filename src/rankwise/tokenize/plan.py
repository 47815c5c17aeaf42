"""A tokenizing job's plan, and the folder that holds its work until the last shard is whole.

The input is cut into parts by its sizes alone. Each part makes shards of its own, so whoever does which part, and
however often they are interrupted, the shards come out the same.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from rankwise.core import files
from rankwise.data.documents import Documents, TextPiece
from rankwise.data.folder import FORMAT, Input, TokenManifest
from rankwise.data.readers.input_file import InputFile, identify
from rankwise.data.records import can_enter
from rankwise.errors import UserError
from rankwise.store.tokens import UNFINISHED, TokenFolder
from rankwise.tokenize.split import Split

PART_BYTES = 2**28
SHARD_TOKENS = 2**27  # a shard ends with its part, or with the batch that reaches this

Part = list[tuple[int, int, int]]  # an input's number, and a span of its bytes


class TokenizePlan(BaseModel):
    format: int = FORMAT
    wanted: TokenManifest  # the manifest, as far as it is known beforehand
    paths: list[tuple[str, str]]  # of each input, with its name in messages
    parts: list[Part]
    shard_tokens: int
    split: Split
    skip_bad: bool

    def documents(self, number: int) -> Documents:
        self.check_inputs(number)
        named = [(self.paths[index], (start, stop)) for index, start, stop in self.parts[number]]
        pieces = [TextPiece(identify(Path(path), name), span) for (path, name), span in named]
        return Documents(pieces, self.wanted.text_field)

    def size(self, number: int) -> int:
        return sum(stop - start for _, start, stop in self.parts[number])

    def stamp(self, number: int) -> str:
        """While this stays the same, a part's text is taken to be the same without reading it."""
        pieces = [[self.wanted.inputs[index].model_dump(), *span] for index, *span in self.parts[number]]
        return hashlib.sha256(json.dumps(pieces).encode()).hexdigest()

    def check_inputs(self, number: int) -> None:
        for index, _, _ in self.parts[number]:
            path, name = self.paths[index]
            if describe(InputFile(Path(path), name)) != self.wanted.inputs[index]:
                raise UserError(f"{name} changed while it was being tokenized. Let it settle, then try again.")


@dataclass(frozen=True)
class WorkFolder:
    out: Path

    @property
    def path(self) -> Path:
        return self.out / UNFINISHED

    @property
    def plan_file(self) -> Path:
        return self.path / "plan.json"

    @property
    def ending_file(self) -> Path:
        """The manifest, and where each file is to go. Once this is there, only renames are left."""
        return self.path / "ending.json"

    @property
    def jobs_file(self) -> Path:
        return TokenFolder(self.out).jobs_file

    @property
    def mending_file(self) -> Path:
        """A broken record has stopped the job, so its input may change."""
        return self.path / "broken-record"

    @property
    def distrust_file(self) -> Path:
        """fastokens has been wrong, so nothing that it made counts."""
        return self.path / "fastokens-disagreed"

    def part(self, number: int) -> Path:
        return self.path / f"part-{number:05}"

    def has_shards(self) -> bool:
        return self.ending_file.exists() or any(self.path.glob("part-*/receipt.json"))

    def plan(self) -> TokenizePlan:
        content = files.read_manifest(self.plan_file, FORMAT)
        return TokenizePlan.model_validate(content)


def describe(source: InputFile) -> Input:
    stat = source.path.stat()
    return Input(name=Path(source.name).name, bytes=stat.st_size, modified_ns=stat.st_mtime_ns)


def cut_into_parts(sources: Sequence[InputFile], inputs: Sequence[Input]) -> list[Part]:
    """Small files are joined, and large ones are cut if they can be entered in the middle."""
    parts: list[Part] = []
    room = 0
    for index, (source, size) in enumerate(zip(sources, (each.bytes for each in inputs), strict=True)):
        step = PART_BYTES if can_enter(source) else max(1, size)
        for start in range(0, size, step):
            stop = min(size, start + step)
            if stop - start > room:
                parts.append([])
                room = PART_BYTES
            parts[-1].append((index, start, stop))
            room -= stop - start
    return parts
