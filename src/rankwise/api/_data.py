"""Text to tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rankwise.api._settings import Queueing, Submitted, read_queueing, to_submitted
from rankwise.core.files import user_path as _path

if TYPE_CHECKING:
    from rankwise.data.folder import TokenManifest


@dataclass(frozen=True, kw_only=True)
class Tokenized:
    train_tokens: int
    train_documents: int
    val_tokens: int
    val_documents: int
    empty_documents: int
    skipped_records: int


@dataclass(frozen=True, kw_only=True)
class Inspected:
    train_tokens: int
    val_tokens: int
    counts: Tokenized | None  # only a folder from `tokenize` knows its documents
    files: int
    verified: bool  # False where there are no checksums; a wrong one raises
    dtype: str
    tokenizer: str | None
    vocab: int | None
    eos: int | None
    sample_ids: list[int]
    sample: str | None


def tokenize(
    inputs: str | Path | Sequence[str | Path],
    *,
    tokenizer: str | Path,
    out: str | Path,
    val_fraction: float = 0.01,
    text_field: str = "text",
    eos: int | str | None = None,
    workers: int | None = None,
    skip_bad: bool = False,
) -> Tokenized:
    """Make or finish a token folder.

    An input is a file, a folder, a glob, "hf://datasets/..." or "-". `tokenizer` is a hub name, a folder or "bytes".
    """
    from rankwise.tokenize.job import tokenize
    from rankwise.tokenize.pipeline import TokenizeRequest

    request = TokenizeRequest(
        _names(inputs), str(tokenizer), _path(out), val_fraction, text_field, eos, workers, skip_bad
    )
    return _counts(tokenize(request))


def submit_tokenizing(
    inputs: str | Path | Sequence[str | Path],
    *,
    tokenizer: str | Path,
    out: str | Path,
    queueing: Queueing,
    val_fraction: float = 0.01,
    text_field: str = "text",
    eos: int | str | None = None,
    workers: int | None = None,
    skip_bad: bool = False,
) -> Submitted:
    """As `tokenize`, but queued on Slurm as an array of CPU tasks and a merge. The job id is the merge's."""
    from rankwise.tokenize.job import submit_tokenizing
    from rankwise.tokenize.pipeline import TokenizeRequest

    request = TokenizeRequest(
        _names(inputs), str(tokenizer), _path(out), val_fraction, text_field, eos, workers, skip_bad
    )
    return to_submitted(submit_tokenizing(request, read_queueing(queueing)))


def wait_for_tokens(out: str | Path) -> Tokenized:
    """Until the jobs of `submit_tokenizing` have ended."""
    from rankwise.tokenize.job import wait

    return _counts(wait(_path(out)))


def inspect(
    path: str | Path, *, dtype: Literal["uint16", "uint32"] | None = None, tokenizer: str | Path | None = None
) -> Inspected:
    """What a token folder or a glob of them holds, with checksums verified. It describes other tools' files too."""
    from rankwise.data.inspect import inspect

    found = inspect(_path(path), dtype, str(tokenizer) if tokenizer else None)
    corpus, known = found.corpus, found.corpus.tokenizer
    files = corpus.train.files + (corpus.val.files if corpus.val else [])
    return Inspected(
        train_tokens=len(corpus.train),
        val_tokens=len(corpus.val or ()),
        counts=_counts(*found.manifests) if found.manifests else None,
        files=len(files),
        verified=bool(found.manifests),
        dtype=", ".join(sorted({file.dtype.name for file in files})),
        tokenizer=known.name if known else None,
        vocab=corpus.vocab,
        eos=known.eos if known else None,
        sample_ids=found.sample_ids,
        sample=found.sample,
    )


def _names(inputs: str | Path | Sequence[str | Path]) -> list[str]:
    return [str(each) for each in ([inputs] if isinstance(inputs, str | Path) else inputs)]


def _counts(*folders: "TokenManifest") -> Tokenized:
    train, val = [shard for each in folders for shard in each.train], [shard for each in folders for shard in each.val]
    return Tokenized(
        train_tokens=sum(shard.tokens for shard in train),
        train_documents=sum(shard.documents for shard in train),
        val_tokens=sum(shard.tokens for shard in val),
        val_documents=sum(shard.documents for shard in val),
        empty_documents=sum(each.empty_documents for each in folders),
        skipped_records=sum(each.skipped_records for each in folders),
    )
