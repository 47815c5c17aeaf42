"""The plan of a tokenizing job, and the folder that holds its work until the last shard is complete.

The input is cut into parts by file sizes alone, and each part makes its own shards. So the shards are the same
whichever task does which part, and however often the tasks are interrupted.
"""

import hashlib
import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, ValidationError

from rankwise.core import files
from rankwise.data.chat_documents import ChatDocuments
from rankwise.data.documents import Documents, FilePiece
from rankwise.data.folder import CHAT_FORMAT, FORMAT, InputIdentity, TokenManifest
from rankwise.data.readers.input_file import InputFile, identify
from rankwise.data.records import is_splittable
from rankwise.data.rendering.masks import ChatRenderer
from rankwise.data.rendering.style import ChatStyle
from rankwise.data.tokenizer import Tokenizer
from rankwise.errors import UserError, ignore
from rankwise.store.tokens import TokenFolder
from rankwise.tokenize.split import ValidationSplit

PART_BYTES = 2**28
SHARD_TOKENS = 2**27  # a shard ends with its part, or with the batch that reaches this size
RECEIPT = "receipt.json"

Part = list[tuple[int, int, int]]  # for each piece: the input's index, and the start and stop in its bytes


class TokenizePlan(BaseModel):
    """It is stored as plan.json, so the field names are a stored format."""

    format: int = FORMAT
    wanted: TokenManifest  # the manifest, as far as it is known beforehand
    paths: list[tuple[str, str]]  # each input's path, and its name in messages
    parts: list[Part]
    shard_tokens: int
    split: ValidationSplit
    skip_bad: bool

    def documents(self, part: int, renderer: ChatRenderer | None) -> Documents:
        """Return the documents of a part. `renderer` is from `make_renderer`."""
        self.check_inputs(part)
        pieces = []
        for index, start, stop in self.parts[part]:
            path, name = self.paths[index]
            pieces.append(FilePiece(identify(Path(path), name, self.wanted.input_format), (start, stop)))
        return open_documents(pieces, self.wanted.text_field, renderer)

    def size(self, part: int) -> int:
        """Return the bytes of input in a part."""
        return sum(stop - start for _, start, stop in self.parts[part])

    def stamp(self, part: int) -> str:
        """Hash the names, sizes and times of a part's files. While that is unchanged, the text is assumed to be too."""
        pieces = [[self.wanted.inputs[index].model_dump(), start, stop] for index, start, stop in self.parts[part]]
        return hashlib.sha256(json.dumps(pieces).encode()).hexdigest()

    def check_inputs(self, part: int) -> None:
        """Refuse a part whose files have changed since the plan was made."""
        for index, _, _ in self.parts[part]:
            path, name = self.paths[index]
            if input_identity(Path(path), name) != self.wanted.inputs[index]:
                raise UserError(f"{name} changed while it was being tokenized. Wait until it is final, then try again.")


class WorkFolder:
    """The files of unfinished tokenizing. Those that every job has, such as the stop file, are in `job`."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.job = TokenFolder(out)
        self.path = self.job.work
        self.plan_file = self.path / "plan.json"
        # It holds the manifest and each file's final name. Once it exists, only the renames are left to do.
        self.renames_file = self.path / "ending.json"
        # A problem in the input has stopped the job, so the user is allowed to change the input.
        self.bad_input_marker = self.path / "broken-record"
        # fastokens has given wrong ids, so none of its shards may be used.
        self.fastokens_failed_marker = self.path / "fastokens-disagreed"

    def part_folder(self, part: int) -> Path:
        """Return the folder that holds a part's shards and its receipt."""
        return self.path / f"part-{part:05}"

    def has_shards(self) -> bool:
        """Decide whether an earlier attempt has saved anything."""
        return self.renames_file.exists() or any(self.path.glob(f"part-*/{RECEIPT}"))

    def plan(self) -> TokenizePlan:
        """Read the stored plan."""
        with ignore(FileNotFoundError, ValidationError):
            return TokenizePlan.model_validate(files.read_manifest(self.plan_file, CHAT_FORMAT))
        raise UserError(f"{self.plan_file} is lost or damaged. Remove {self.path}, and tokenize again.")


def make_renderer(manifest: TokenManifest, tokenizer: Tokenizer) -> ChatRenderer | None:
    """Build what writes the chats of a folder. Returns None for plain text."""
    if manifest.chats is None:
        return None
    now = datetime.fromisoformat(manifest.chats.date) if manifest.chats.date else datetime.now()
    return ChatRenderer(ChatStyle(tokenizer, now), manifest.chats.train_on)


def open_documents(pieces: Sequence[FilePiece], text_field: str, renderer: ChatRenderer | None) -> Documents:
    """Return the texts of some pieces, or with a `renderer` their chats."""
    if renderer is None:
        return Documents(pieces, text_field)
    return ChatDocuments(pieces, text_field, renderer)


def input_identity(path: Path, name: str) -> InputIdentity:
    """Return what the manifest records about an input file."""
    stat = path.stat()
    return InputIdentity(name=Path(name).name, bytes=stat.st_size, modified_ns=stat.st_mtime_ns)


def cut_into_parts(sources: Sequence[InputFile], sizes: Sequence[int]) -> list[Part]:
    """Join small files into parts of up to PART_BYTES, and cut large files if their format allows it."""
    parts: list[Part] = []
    room = 0  # in the last part
    for index, (source, size) in enumerate(zip(sources, sizes, strict=True)):
        piece_bytes = PART_BYTES if is_splittable(source) else max(1, size)
        for start in range(0, size, piece_bytes):
            stop = min(size, start + piece_bytes)
            if stop - start > room:
                parts.append([])
                room = PART_BYTES
            parts[-1].append((index, start, stop))
            room -= stop - start
    return parts
