"""Writing the shards of one part.

A shard counts only when the part's receipt lists it, which happens after it is safely on the disk. So shards can be
written in place, and a kill at any moment loses only the open ones.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from rankwise.core import files
from rankwise.data.chat_folder import TRAINED_BIT
from rankwise.data.folder import Shard, TokenManifest
from rankwise.data.stream import DTYPES, TokenFile
from rankwise.errors import UserError, ignore
from rankwise.tokenize.engine import EngineName
from rankwise.tokenize.plan import RECEIPT, TokenizePlan, WorkFolder
from rankwise.tokenize.split import SIDES, Side

CHECKSUM = "sha256"  # the key under which a stored receipt has the hash of its other keys


class Receipt(BaseModel):
    """How far a part has got. The field names are a stored format."""

    stamp: str = ""  # see `TokenizePlan.stamp`
    records: int = 0  # how many have been read, including the empty and the skipped ones
    digest: str = hashlib.sha256().hexdigest()  # of those records
    empty: int = 0
    skipped: int = 0
    engines: list[str] = []
    shards: dict[Side, list[Shard]] = {"train": [], "val": []}
    done: bool = False
    notes: dict[str, int] | None = None  # only for chats: see `count_notes`
    losses: dict[str, int] | None = None  # see `LossCheck`


def read_receipt(work: WorkFolder, plan: TokenizePlan, part: int) -> Receipt:
    """Read a part's receipt. Returns a blank one if there is none, or if it or its shards cannot be trusted."""
    with ignore(FileNotFoundError, UserError, ValidationError):
        content = files.read_json(work.part_folder(part) / RECEIPT)
        checksum = content.pop(CHECKSUM, None)  # earlier versions wrote none
        if checksum not in (None, _hash_receipt(content)):
            return Receipt()
        receipt = Receipt.model_validate(content)
        open_saved_shards(work, plan, part, receipt)  # this checks their sizes
        has_wrong_ids = EngineName.FASTOKENS in receipt.engines and work.fastokens_failed_marker.exists()
        if not has_wrong_ids:
            return receipt
    return Receipt()


def open_saved_shards(work: WorkFolder, plan: TokenizePlan, part: int, receipt: Receipt) -> list[TokenFile]:
    """Return the files that a part's receipt lists."""
    return plan.wanted.open_shards(work.part_folder(part), receipt.shards["train"] + receipt.shards["val"])


def _hash_receipt(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class _OpenShard:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tokens = 0
        self.documents = 0
        self.max_id = 0
        self.trained: int | None = None
        self.table = bytearray()  # a shard of chats ends with it
        self._file = path.open("wb")
        self._hash = hashlib.sha256()

    def write(self, content: bytes) -> None:
        """Append ids to the file, and to its checksum."""
        self._hash.update(content)
        with files.naming(self.path):
            self._file.write(content)
            if hasattr(os, "posix_fadvise"):  # start the transfer to the disk now, so that `finish` need not wait
                start = self._file.tell() - len(content)
                os.posix_fadvise(self._file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)

    def finish(self) -> Shard:
        """Force the file to the disk and close it. Returns its entry for the receipt."""
        if self.table:
            self.write(bytes(self.table))
        with files.naming(self.path), self._file:
            self._file.flush()
            os.fsync(self._file.fileno())
        return Shard(
            file=self.path.name,
            tokens=self.tokens,
            documents=self.documents,
            max_id=self.max_id,
            sha256=self._hash.hexdigest(),
            trained=self.trained,
        )

    def discard(self) -> None:
        """Close and remove the file."""
        with ignore(OSError):
            self._file.close()
        self.path.unlink(missing_ok=True)


class ShardWriter:
    """Writes a training shard and a validation shard, which end together. Leaving the block discards unsaved ones."""

    def __init__(self, folder: Path, manifest: TokenManifest, receipt: Receipt) -> None:
        self._folder = folder
        self._receipt = receipt
        self._dtype = DTYPES[manifest.dtype]
        self._eos = manifest.tokenizer.eos
        self._holds_chats = manifest.chats is not None
        self._open_shards: dict[Side, _OpenShard] = {}
        if receipt.records == 0:  # an earlier receipt must not list files that are about to be overwritten
            (folder / RECEIPT).unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for shard in self._open_shards.values():
            shard.discard()

    @property
    def unsaved_tokens(self) -> int:
        return sum(shard.tokens for shard in self._open_shards.values())

    def add(self, side: Side, ids: NDArray[np.unsignedinteger], bounds: Sequence[int]) -> None:
        """Write documents or chats. Number i is ids[bounds[i] : bounds[i + 1]]."""
        if len(bounds) < 2:
            return
        if self._holds_chats:
            self._add_chats(side, ids, bounds)
        else:
            self._add_documents(side, ids, bounds)

    def _add_chats(self, side: Side, ids: NDArray[np.unsignedinteger], bounds: Sequence[int]) -> None:
        """Write chats whose trained ids have TRAINED_BIT set, and keep their rows for the shard's table."""
        words = ids[bounds[0] : bounds[-1]].astype(self._dtype, copy=False)
        starts = np.array(bounds[:-1]) - bounds[0]
        trained_counts = np.add.reduceat(words >= TRAINED_BIT, starts, dtype=np.int64)

        shard = self._open_shard(side)
        shard.tokens += len(words)
        shard.documents += len(starts)
        shard.trained = (shard.trained or 0) + int(trained_counts.sum())
        shard.max_id = max(shard.max_id, int((words & (TRAINED_BIT - 1)).max()))
        shard.table += np.column_stack([np.diff(bounds), trained_counts]).astype(self._dtype).tobytes()
        shard.write(words.tobytes())

    def _add_documents(self, side: Side, ids: NDArray[np.unsignedinteger], bounds: Sequence[int]) -> None:
        """Write documents, each followed by EOS."""
        documents = len(bounds) - 1
        first = bounds[0]
        stored_ids = ids[first : bounds[-1]].astype(self._dtype, copy=False)
        view = stored_ids.data
        pieces = [view[start - first : stop - first] for start, stop in pairwise(bounds)]
        eos = np.array(self._eos, self._dtype).tobytes()
        content = eos.join([*pieces, b""])

        shard = self._open_shard(side)
        shard.tokens += len(stored_ids) + documents
        shard.documents += documents
        shard.max_id = max(shard.max_id, self._eos, int(stored_ids.max(initial=0)))
        shard.write(content)

    def save(self) -> None:
        """Finish the open shards, and store the receipt with them."""
        for side in SIDES:
            if side in self._open_shards:
                self._receipt.shards[side].append(self._open_shards[side].finish())
                del self._open_shards[side]
        content = self._receipt.model_dump(exclude_none=True)
        files.write_json(self._folder / RECEIPT, content | {CHECKSUM: _hash_receipt(content)})

    def _open_shard(self, side: Side) -> _OpenShard:
        if side not in self._open_shards:
            number = len(self._receipt.shards[side])
            self._open_shards[side] = _OpenShard(self._folder / f"{side}-{number}.tokens")
        return self._open_shards[side]
