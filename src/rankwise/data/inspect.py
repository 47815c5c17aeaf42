"""Describing a token folder or token files as the trainer would read them, and verifying their checksums."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np

from rankwise.config import DataConfig
from rankwise.core import files
from rankwise.core.console import Progress
from rankwise.data.chat_folder import ChatFolder, Chats, is_chat_folder, open_chat_folder
from rankwise.data.corpus import Corpus, open_corpus
from rankwise.data.folder import TokenManifest, read_manifest
from rankwise.data.inputs import expand, list_names
from rankwise.data.stream import TokenFile, TokenStream
from rankwise.data.token_sets import common_tokenizer
from rankwise.data.tokenizer import Tokenizer, load_tokenizer
from rankwise.errors import UserError
from rankwise.store.tokens import MANIFEST

SAMPLE_TOKENS = 200
PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class TokenInspection:
    corpus: Corpus
    files: list[TokenFile]
    manifests: list[TokenManifest]  # empty unless every file is listed in one. Their checksums have been verified
    sample_ids: list[int]
    sample: str | None  # the decoded ids, if there is a tokenizer


@dataclass(frozen=True)
class ChatInspection:
    folders: list[ChatFolder]  # their checksums have been verified
    sample_ids: list[int]  # of one entire chat
    sample_trained: list[bool]
    sample_stretches: list[tuple[str, bool]]  # the chat's text, cut wherever the mask changes


def inspect(path: Path, dtype: Literal["uint16", "uint32"] | None, tokenizer: str | None) -> TokenInspection:
    """Open the tokens at a path or glob, verify those that have a manifest, and decode the first few."""
    data = DataConfig.model_construct(path=str(path), dtype=dtype, tokenizer=tokenizer)
    corpus = open_corpus(data, key="The path ", dtype_key="--dtype ")
    assert isinstance(corpus.train, TokenStream)  # `inspect_chats` takes folders of chats
    token_files = list(corpus.train.files)
    if isinstance(corpus.val, TokenStream):
        token_files += corpus.val.files
    manifests = _verify_folders(expand(path))
    sample_ids = corpus.train.read(0, SAMPLE_TOKENS).tolist()
    if corpus.tokenizer is None:
        return TokenInspection(corpus, token_files, manifests, sample_ids, sample=None)
    if corpus.max_id >= corpus.tokenizer.vocab:  # decoding would silently drop such ids
        raise UserError(
            f"The id {corpus.max_id:,} in {corpus.max_id_place} is outside the {corpus.tokenizer.vocab:,} ids of "
            f"{corpus.tokenizer.name}. Give the --tokenizer that made these tokens, or none."
        )
    sample = corpus.tokenizer.backend.decode(sample_ids, skip_special_tokens=False)
    return TokenInspection(corpus, token_files, manifests, sample_ids, sample)


def inspect_chats(path: Path, dtype: str | None, tokenizer: str | None, number: int) -> ChatInspection:
    """Open the folders of chats at a path or glob, verify them, and decode one training chat, counted from 1."""
    paths = expand(path)
    for each in paths:
        if not is_chat_folder(each):
            raise UserError(f"{path} matches both chats and other tokens, such as {each}. Inspect them separately.")
    if dtype not in (None, "uint32"):
        raise UserError(f"--dtype {dtype} was given, but {path} holds uint32. Leave it out.")
    folders = [open_chat_folder(each) for each in paths]
    given = load_tokenizer(tokenizer) if tokenizer else None
    common_tokenizer([*(folder.tokenizer for folder in folders), given])  # this refuses different ones
    train = Chats([file for folder in folders for file in folder.train.files])
    if not 1 <= number <= len(train):
        raise UserError(f"--chat {number} should be from 1 to {len(train):,}, the number of training chats.")
    _verify_folders(paths)
    ids, trained = train.read(number - 1)
    sample_ids = ids.tolist()
    sample_trained = trained.tolist()
    stretches = _decode_stretches(folders[0].tokenizer, sample_ids, sample_trained)
    return ChatInspection(folders, sample_ids, sample_trained, stretches)


def holds_chats(path: Path) -> bool:
    """Decide whether a path or glob names any folder of chats."""
    return any(map(is_chat_folder, expand(path)))


def summarize_lengths(folders: Sequence[ChatFolder]) -> dict[str, int]:
    """Return the lengths in tokens that half, 90% and 99% of the chats do not exceed, and the extremes."""
    lengths = np.concatenate([chats.lengths for folder in folders for chats in (folder.train, folder.val)])
    values = np.percentile(lengths, list(PERCENTILES.values()), method="inverted_cdf")
    return dict(zip(PERCENTILES, map(int, values), strict=True))


def _decode_stretches(tokenizer: Tokenizer, ids: list[int], trained: list[bool]) -> list[tuple[str, bool]]:
    """Decode each stretch of trained or untrained tokens."""
    stretches = []
    previous: list[int] = []
    for is_trained, group in groupby(zip(ids, trained, strict=True), key=lambda token: token[1]):
        current = [token for token, _ in group]
        # Some tokenizers drop the space with which a text begins, so the stretch is decoded after the previous one.
        before, together = tokenizer.backend.decode_batch([previous, previous + current], skip_special_tokens=False)
        stretches.append((together[len(before) :], is_trained))
        previous = current
    return stretches


def _verify_folders(paths: list[Path]) -> list[TokenManifest]:
    """Verify each token folder among the paths. Returns their manifests, or [] unless every path has one."""
    manifests = []
    for path in paths:
        if (path / MANIFEST).is_file():
            manifest = read_manifest(path)
            _verify_checksums(path, manifest)
            manifests.append(manifest)
    if len(manifests) < len(paths):
        return []
    return manifests


def _verify_checksums(folder: Path, manifest: TokenManifest) -> None:
    shards = manifest.train + manifest.val
    damaged = []
    with Progress(len(shards)) as progress:
        for done, shard in enumerate(shards):
            progress.update(done, f"{done:,} of {len(shards):,} checksums")
            if files.sha256(folder / shard.file) != shard.sha256:
                damaged.append(shard.file)
    if damaged:
        raise UserError(
            f"{folder} is damaged: {len(damaged):,} of its {len(shards):,} shards fail their checksum "
            f"({list_names(damaged, 10)}). Copy them again, or remove the folder and tokenize again."
        )
