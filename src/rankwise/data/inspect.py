"""Describing a token folder or token files as the trainer would read them, and verifying their checksums."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rankwise.config import DataConfig
from rankwise.core import files
from rankwise.core.console import Progress
from rankwise.data.corpus import Corpus, open_corpus
from rankwise.data.folder import TokenManifest, read_manifest
from rankwise.data.inputs import expand, list_names
from rankwise.errors import UserError
from rankwise.store.tokens import MANIFEST

SAMPLE_TOKENS = 200


@dataclass(frozen=True)
class TokenInspection:
    corpus: Corpus
    manifests: list[TokenManifest]  # empty unless every file is listed in one. Their checksums have been verified
    sample_ids: list[int]
    sample: str | None  # the decoded ids, if there is a tokenizer


def inspect(path: Path, dtype: Literal["uint16", "uint32"] | None, tokenizer: str | None) -> TokenInspection:
    """Open the tokens at a path or glob, verify those that have a manifest, and decode the first few."""
    data = DataConfig.model_construct(path=str(path), dtype=dtype, tokenizer=tokenizer)
    corpus = open_corpus(data, key="The path ", dtype_key="--dtype ")
    manifests = _verify_folders(expand(path))
    sample_ids = corpus.train.read(0, SAMPLE_TOKENS).tolist()
    if corpus.tokenizer is None:
        return TokenInspection(corpus, manifests, sample_ids, sample=None)
    if corpus.max_id >= corpus.tokenizer.vocab:  # decoding would silently drop such ids
        raise UserError(
            f"The id {corpus.max_id:,} in {corpus.max_id_place} is outside the {corpus.tokenizer.vocab:,} ids of "
            f"{corpus.tokenizer.name}. Give the --tokenizer that made these tokens, or none."
        )
    sample = corpus.tokenizer.backend.decode(sample_ids, skip_special_tokens=False)
    return TokenInspection(corpus, manifests, sample_ids, sample)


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
