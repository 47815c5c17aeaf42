"""Writing a part's shards. One counts only once its part's receipt lists it, which is after it is on the disk."""

import hashlib
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from rankwise.core import files
from rankwise.data.folder import Shard, TokenManifest
from rankwise.data.stream import DTYPES
from rankwise.errors import UserError, ignore
from rankwise.tokenize.plan import TokenizePlan, WorkFolder
from rankwise.tokenize.split import SIDES, Side

RECEIPT = "receipt.json"


class Receipt(BaseModel):
    stamp: str = ""
    records: int = 0
    digest: str = hashlib.sha256().hexdigest()
    empty: int = 0
    skipped: int = 0
    engines: list[str] = []
    shards: dict[Side, list[Shard]] = {"train": [], "val": []}
    done: bool = False


def read_receipt(work: WorkFolder, plan: TokenizePlan, number: int) -> Receipt:
    """A blank one if there is none, or if its shards cannot be relied on."""
    with ignore(FileNotFoundError, UserError):
        receipt = Receipt.model_validate(files.read_json(work.part(number) / RECEIPT))
        plan.wanted.files(work.part(number), receipt.shards["train"] + receipt.shards["val"])
        if "fastokens" not in receipt.engines or not work.distrust_file.exists():
            return receipt
    return Receipt()


class _OpenShard:
    """Written in place, since it counts only once it is synced and a receipt names it."""

    def __init__(self, path: Path) -> None:
        self.path, self.file, self.hash = path, path.open("wb"), hashlib.sha256()
        self.tokens = self.documents = self.max_id = 0


class ShardWriter:
    """A training shard and a validation shard, which end together."""

    def __init__(self, folder: Path, wanted: TokenManifest, receipt: Receipt) -> None:
        self._folder, self._receipt = folder, receipt
        self._dtype, self._eos = DTYPES[wanted.dtype], wanted.tokenizer.eos
        self._open: dict[Side, _OpenShard] = {}
        if not receipt.records:  # an earlier receipt must not vouch for files that are about to be written over
            (folder / RECEIPT).unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for shard in self._open.values():
            with ignore(OSError):
                shard.file.close()
            shard.path.unlink(missing_ok=True)

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self._open.values())

    def add(self, side: Side, ids: NDArray[np.unsignedinteger], bounds: Sequence[int]) -> None:
        """The documents between each two `bounds`, each followed by EOS."""
        if len(bounds) < 2:
            return
        if side not in self._open:
            self._open[side] = _OpenShard(self._folder / f"{side}-{len(self._receipt.shards[side])}.tokens")
        shard, first = self._open[side], bounds[0]
        narrow = ids[first : bounds[-1]].astype(self._dtype)
        view, eos = narrow.data, np.array(self._eos, self._dtype).tobytes()
        content = eos.join([*(view[start - first : stop - first] for start, stop in pairwise(bounds)), b""])
        shard.tokens += len(content) // self._dtype.itemsize
        shard.documents += len(bounds) - 1
        shard.max_id = max(shard.max_id, self._eos, int(narrow.max(initial=0)))
        shard.hash.update(content)
        with files.naming(shard.path):
            shard.file.write(content)
            if hasattr(os, "posix_fadvise"):  # starts it on its way to the disk, so that `seal` need not wait
                os.posix_fadvise(shard.file.fileno(), shard.file.tell() - len(content), 0, os.POSIX_FADV_DONTNEED)

    def seal(self) -> None:
        """End the open shards, and store the receipt as it now stands."""
        for side in SIDES:
            if shard := self._open.get(side):
                with files.naming(shard.path), shard.file:
                    shard.file.flush()
                    os.fsync(shard.file.fileno())
                counts = {"tokens": shard.tokens, "documents": shard.documents, "max_id": shard.max_id}
                self._receipt.shards[side].append(Shard(file=shard.path.name, sha256=shard.hash.hexdigest(), **counts))
                del self._open[side]
        files.write_json(self._folder / RECEIPT, self._receipt.model_dump())
