"""Finding the token files behind a path: a token folder, a nanoGPT folder, a folder of shards, a file or a glob."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from rankwise.core.files import user_path
from rankwise.data import nanogpt
from rankwise.data.chat_folder import ChatFile, load_folder_tokenizer, open_chat_folder
from rankwise.data.folder import read_manifest
from rankwise.data.inputs import expand
from rankwise.data.rawfiles import TOKEN_SUFFIXES, open_token_files
from rankwise.data.stream import TokenFile
from rankwise.data.tokenizer import Tokenizer
from rankwise.errors import UserError
from rankwise.store.tokens import MANIFEST, UNFINISHED

VALIDATION_NAME = re.compile(r"(?<![a-z])(val|valid|validation)(?![a-z])", re.IGNORECASE)
TEST_NAME = re.compile(r"(?<![a-z])test(?![a-z])", re.IGNORECASE)


@dataclass
class TokenSet:
    """Token files, with what their folders say about them. The tokens themselves have not been read."""

    train: list[TokenFile]
    val: list[TokenFile] = field(default_factory=list)
    tokenizer: Tokenizer | None = None
    vocab: int | None = None
    max_id: int = 0  # according to the manifests
    train_chats: list[ChatFile] = field(default_factory=list)
    val_chats: list[ChatFile] = field(default_factory=list)


@dataclass(frozen=True)
class TokenSetOpener:
    """Opens the paths of one setting."""

    dtype: str | None  # the user's choice for files without a header
    path_key: str  # stands before the path in messages, as "data.path=" does
    dtype_key: str  # stands before the dtype in messages

    def open(self, patterns: str | list[str]) -> TokenSet:
        """Open everything that the paths or globs match, as one set."""
        if isinstance(patterns, str):
            patterns = [patterns]
        paths = [path for pattern in patterns for path in self._expand(pattern)]
        folders = [path for path in paths if path.is_dir()]
        if not folders:
            return self._open_files(paths)
        if len(folders) < len(paths):
            raise UserError(
                f"{self.path_key}{patterns} has the folder {folders[0]} among files. "
                "Give only folders or only token files, or mix them with data.weights."
            )
        return join_sets([self._open_folder(folder) for folder in folders])

    def _expand(self, pattern: str) -> list[Path]:
        """Return a pattern's matches. A Megatron pair, named by either file or by its stem, gives its .bin."""
        matches = expand(user_path(pattern).absolute())
        if not matches:
            index = user_path(f"{pattern}.idx")
            if not index.exists():
                raise UserError(f"{self.path_key}{pattern} matches no file or folder. Check the path.")
            matches = [index.absolute()]
        paths = [path.with_suffix(".bin") if path.suffix == ".idx" else path for path in matches]
        return list(dict.fromkeys(paths))

    def _open_files(self, paths: list[Path]) -> TokenSet:
        """Open token files. Those that are named like validation data are used for validation, unless all are."""
        train = []
        val = []
        for file in open_token_files(paths, self.dtype, dtype_key=self.dtype_key):
            if VALIDATION_NAME.search(file.path.stem):
                val.append(file)
            else:
                train.append(file)
        if not train:
            return TokenSet(train=val)
        return TokenSet(train, val)

    def _open_folder(self, folder: Path) -> TokenSet:
        if (folder / MANIFEST).exists():
            return self._open_token_folder(folder)
        if (folder / UNFINISHED).exists():
            raise UserError(f"{folder} is half written. Run the same `rankwise tokenize` command again to finish it.")
        if (folder / "train.bin").exists() and not (folder / "train.idx").exists():
            return self._open_nanogpt_folder(folder)
        return self._open_shard_folder(folder)

    def _open_token_folder(self, folder: Path) -> TokenSet:
        manifest = read_manifest(folder)
        if self.dtype not in (None, manifest.dtype):
            raise UserError(
                f"{self.dtype_key}{self.dtype} was given, but {folder} holds {manifest.dtype}. Leave it out."
            )
        max_id = max((shard.max_id for shard in manifest.train + manifest.val), default=0)
        if manifest.chats:
            chats = open_chat_folder(folder)
            return TokenSet([], [], chats.tokenizer, chats.tokenizer.vocab, max_id, chats.train.files, chats.val.files)
        tokenizer = load_folder_tokenizer(folder, manifest)
        return TokenSet(
            train=manifest.open_shards(folder, manifest.train),
            val=manifest.open_shards(folder, manifest.val),
            tokenizer=tokenizer,
            vocab=tokenizer.vocab,
            max_id=max_id,
        )

    def _open_nanogpt_folder(self, folder: Path) -> TokenSet:
        vocab, tokenizer = nanogpt.read_meta(folder)
        paths = [folder / "train.bin"]
        if (folder / "val.bin").exists():
            paths.append(folder / "val.bin")
        train, *val = open_token_files(paths, self.dtype, default_dtype="uint16", dtype_key=self.dtype_key)
        return TokenSet([train], val, tokenizer, vocab)

    def _open_shard_folder(self, folder: Path) -> TokenSet:
        paths = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in TOKEN_SUFFIXES)
        if not paths:
            raise UserError(
                f"{self.path_key}{folder} holds no manifest.json, train.bin or token files (.npy, .bin). "
                "Text must go through `rankwise tokenize` first."
            )
        for path in paths:
            if TEST_NAME.search(path.stem):
                raise UserError(f"{folder} holds {path.name}, which may be test data. Name the files to use.")
        return self._open_files(paths)


def join_sets(sets: list[TokenSet]) -> TokenSet:
    """Join sets into one. Its vocabulary is known only if all of theirs are."""
    vocabs = [each.vocab for each in sets if each.vocab]
    chats_first = sorted(sets, key=lambda each: not each.train_chats)  # their tokenizer has the chat template
    return TokenSet(
        train=[file for each in sets for file in each.train],
        val=[file for each in sets for file in each.val],
        tokenizer=common_tokenizer([each.tokenizer for each in chats_first]),
        vocab=max(vocabs) if len(vocabs) == len(sets) else None,
        max_id=max(each.max_id for each in sets),
        train_chats=[file for each in sets for file in each.train_chats],
        val_chats=[file for each in sets for file in each.val_chats],
    )


def common_tokenizer(candidates: list[Tokenizer | None]) -> Tokenizer | None:
    """Return the first tokenizer, if there is one, and refuse any other whose ids differ."""
    tokenizers = [tokenizer for tokenizer in candidates if tokenizer]
    if not tokenizers:
        return None
    first, *others = tokenizers
    for other in others:
        if other.fingerprint != first.fingerprint:
            raise UserError(
                f"The data was made with the tokenizer {first.name}, but {other.name} was given too (through "
                "data.path, data.val or data.tokenizer), and its ids differ. Use one tokenizer throughout."
            )
    return first
