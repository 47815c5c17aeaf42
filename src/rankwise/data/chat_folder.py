"""Reading a token folder that holds chats. docs/formats.md describes it.

A shard has the tokens of its chats, one after another, and then a table with the length and the number of trained
tokens of each chat. A token is 32 bits: the top bit says whether it is trained, and the others are its id.

"Trained" means that the token is a target, which the model predicts from the tokens before it. So the first token of a
chat is never trained, and every chat has at least one token that is.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise.data.folder import Shard, TokenManifest, read_manifest
from rankwise.data.stream import DTYPES, TokenFile, TokenStream
from rankwise.data.tokenizer import Tokenizer, load_tokenizer
from rankwise.errors import UserError
from rankwise.store.tokens import MANIFEST

WORD = DTYPES["uint32"]
TRAINED_BIT = 1 << 31


@dataclass(frozen=True)
class ChatFile:
    file: TokenFile
    shard: Shard

    @property
    def path(self) -> Path:
        return self.file.path

    def read_table(self) -> NDArray[np.uint32]:
        """Read a row for each chat, with its length and its number of trained tokens."""
        whole_file = replace(self.file, tokens=self.shard.tokens + 2 * self.shard.documents)
        words = TokenStream([whole_file]).read(self.shard.tokens, 2 * self.shard.documents)
        table = words.astype(WORD).reshape(-1, 2)
        if table.sum(axis=0).tolist() != [self.shard.tokens, self.shard.trained]:
            raise UserError(f"{self.path} is damaged. Copy the folder again, or remove it and tokenize again.")
        return table


class Chats:
    """The chats of some shards, which may be from several folders. They are numbered from 0."""

    def __init__(self, files: Sequence[ChatFile]) -> None:
        self.files = list(files)
        self.tokens = sum(file.shard.tokens for file in self.files)
        self.trained_tokens = sum(file.shard.trained or 0 for file in self.files)
        self._stream = TokenStream([each.file for each in self.files])

    def __len__(self) -> int:
        return sum(file.shard.documents for file in self.files)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the tables and the open files out when the chats are pickled for a rank."""
        return Chats, (self.files,)

    @property
    def lengths(self) -> NDArray[np.uint32]:
        """The number of tokens of each chat."""
        return self._table[:, 0]

    @property
    def trained_counts(self) -> NDArray[np.uint32]:
        """The number of trained tokens of each chat."""
        return self._table[:, 1]

    @property
    def fingerprint(self) -> str:
        """A hash of the ids and the masks, from the shards' checksums."""
        return hashlib.sha256(json.dumps([file.shard.sha256 for file in self.files]).encode()).hexdigest()

    def read(self, index: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Read one chat. Returns its ids, and for each of them whether it is trained."""
        words = self._stream.read(int(self._starts[index]), int(self.lengths[index]))
        return words & (TRAINED_BIT - 1), words >= TRAINED_BIT

    @cached_property
    def _table(self) -> NDArray[np.uint32]:
        return np.concatenate([np.empty((0, 2), WORD), *(file.read_table() for file in self.files)])

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        return np.cumsum(self.lengths, dtype=np.int64) - self.lengths


@dataclass(frozen=True)
class ChatFolder:
    manifest: TokenManifest  # its `chats` says what is trained, and which ids end a turn
    tokenizer: Tokenizer  # its settings hold the chat template that was used
    train: Chats
    val: Chats  # it may be empty


def is_chat_folder(path: Path) -> bool:
    """Decide whether a path is a finished token folder that holds chats."""
    return (path / MANIFEST).is_file() and read_manifest(path).chats is not None


def open_chat_folder(folder: Path) -> ChatFolder:
    """Open a token folder of chats, and check the sizes of its shards. No token is read."""
    manifest = read_manifest(folder)
    train = Chats(list(map(ChatFile, manifest.open_shards(folder, manifest.train), manifest.train)))
    val = Chats(list(map(ChatFile, manifest.open_shards(folder, manifest.val), manifest.val)))
    return ChatFolder(manifest, load_folder_tokenizer(folder, manifest), train, val)


def load_folder_tokenizer(folder: Path, manifest: TokenManifest) -> Tokenizer:
    """Load the tokenizer that is stored in a token folder, and refuse it if it did not make the tokens."""
    tokenizer = load_tokenizer(str(folder))
    if tokenizer.fingerprint != manifest.tokenizer.fingerprint:
        raise UserError(
            f"The tokenizer files in {folder} are not those of {manifest.tokenizer.name}, which made its tokens. "
            "Copy the folder again, or remove it and tokenize again."
        )
    tokenizer.name = manifest.tokenizer.name
    tokenizer.eos = manifest.tokenizer.eos
    return tokenizer
