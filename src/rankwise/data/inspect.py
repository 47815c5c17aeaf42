"""What a folder or some files of tokens hold, as the trainer would read them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rankwise.config import DataConfig
from rankwise.core import files
from rankwise.core.console import Progress
from rankwise.data.corpus import Corpus, open_corpus
from rankwise.data.folder import TokenManifest, read_manifest
from rankwise.data.inputs import expand
from rankwise.errors import UserError
from rankwise.store.tokens import MANIFEST

SAMPLE_TOKENS = 200


@dataclass(frozen=True)
class Findings:
    corpus: Corpus
    manifests: list[TokenManifest]  # empty unless every file has one; their checksums were right
    sample_ids: list[int]
    sample: str | None


def inspect(path: Path, dtype: Literal["uint16", "uint32"] | None, tokenizer: str | None) -> Findings:
    corpus = open_corpus(DataConfig.model_construct(path=str(path), dtype=dtype, tokenizer=tokenizer), key="The path ")
    matches = expand(path)
    manifests = {folder: read_manifest(folder) for folder in matches if (folder / MANIFEST).is_file()}
    for folder, manifest in manifests.items():
        _verify(folder, manifest)
    if corpus.tokenizer and corpus.max_id >= corpus.tokenizer.vocab:  # decoding would drop such ids without a word
        raise UserError(
            f"The id {corpus.max_id:,} in {corpus.max_id_place} is outside the {corpus.tokenizer.vocab:,} ids of "
            f"{corpus.tokenizer.name}. Give the --tokenizer that made these tokens, or none."
        )
    ids = corpus.train.read(0, SAMPLE_TOKENS).tolist()
    sample = corpus.tokenizer.backend.decode(ids, skip_special_tokens=False) if corpus.tokenizer else None
    return Findings(corpus, list(manifests.values()) if len(manifests) == len(matches) else [], ids, sample)


def _verify(folder: Path, manifest: TokenManifest) -> None:
    shards, damaged = manifest.train + manifest.val, []
    with Progress(len(shards)) as progress:
        for done, shard in enumerate(shards):
            progress.update(done, f"{done:,} of {len(shards):,} checksums")
            if files.sha256(folder / shard.file) != shard.sha256:
                damaged.append(shard.file)
    if damaged:
        raise UserError(
            f"{folder} is damaged: {len(damaged):,} of its {len(shards):,} shards fail their checksum "
            f"({', '.join(damaged[:10])}). Copy them again, or remove the folder and tokenize again."
        )
