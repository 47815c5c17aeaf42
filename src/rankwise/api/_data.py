"""The public functions that turn text into tokens, and that inspect tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rankwise.api._settings import Queueing, Submitted, as_list, optional_name, read_queueing, to_submitted
from rankwise.core.files import user_path

if TYPE_CHECKING:
    from rankwise.data.folder import TokenManifest


@dataclass(frozen=True, kw_only=True)
class Tokenized:
    """The counts of a token folder."""

    train_tokens: int
    train_documents: int
    val_tokens: int
    val_documents: int
    empty_documents: int
    skipped_records: int


@dataclass(frozen=True, kw_only=True)
class Inspected:
    """What `inspect` found in a token folder or in token files."""

    train_tokens: int
    val_tokens: int
    counts: Tokenized | None  # None unless `tokenize` made the folder
    files: int
    verified: bool  # False if there are no checksums; a wrong checksum raises UserError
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
    """Write a token folder, or resume writing it.

    An input is a file, a folder, a glob, "hf://datasets/..." or "-". `tokenizer` is a hub name, a folder or "bytes".
    """
    from rankwise.tokenize.job import tokenize
    from rankwise.tokenize.pipeline import TokenizeRequest

    names = [str(path) for path in as_list(inputs)]
    request = TokenizeRequest(names, str(tokenizer), user_path(out), val_fraction, text_field, eos, workers, skip_bad)
    return _add_up([tokenize(request)])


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
    """Queue the work of `tokenize` on Slurm, as an array of CPU tasks and a merge job. The id is the merge job's."""
    from rankwise.tokenize.job import submit_tokenizing
    from rankwise.tokenize.pipeline import TokenizeRequest

    names = [str(path) for path in as_list(inputs)]
    request = TokenizeRequest(names, str(tokenizer), user_path(out), val_fraction, text_field, eos, workers, skip_bad)
    return to_submitted(submit_tokenizing(request, read_queueing(queueing)))


def wait_for_tokens(out: str | Path) -> Tokenized:
    """Wait until the jobs of `submit_tokenizing` have ended, and return the folder's counts."""
    from rankwise.tokenize.job import wait

    return _add_up([wait(user_path(out))])


def inspect(
    path: str | Path, *, dtype: Literal["uint16", "uint32"] | None = None, tokenizer: str | Path | None = None
) -> Inspected:
    """Describe a token folder, a glob of folders or another tool's token files, and verify any checksums."""
    from rankwise.data.inspect import inspect

    found = inspect(user_path(path), dtype, optional_name(tokenizer))
    corpus = found.corpus
    files = list(corpus.train.files)
    val_tokens = 0
    if corpus.val:
        files += corpus.val.files
        val_tokens = len(corpus.val)
    tokenizer_name = None
    eos = None
    if corpus.tokenizer:
        tokenizer_name = corpus.tokenizer.name
        eos = corpus.tokenizer.eos
    return Inspected(
        train_tokens=len(corpus.train),
        val_tokens=val_tokens,
        counts=_add_up(found.manifests) if found.manifests else None,
        files=len(files),
        verified=bool(found.manifests),
        dtype=", ".join(sorted({file.dtype.name for file in files})),
        tokenizer=tokenizer_name,
        vocab=corpus.vocab,
        eos=eos,
        sample_ids=found.sample_ids,
        sample=found.sample,
    )


def _add_up(manifests: Sequence["TokenManifest"]) -> Tokenized:
    """Add up the counts of some token folders."""
    train = [shard for manifest in manifests for shard in manifest.train]
    val = [shard for manifest in manifests for shard in manifest.val]
    return Tokenized(
        train_tokens=sum(shard.tokens for shard in train),
        train_documents=sum(shard.documents for shard in train),
        val_tokens=sum(shard.tokens for shard in val),
        val_documents=sum(shard.documents for shard in val),
        empty_documents=sum(manifest.empty_documents for manifest in manifests),
        skipped_records=sum(manifest.skipped_records for manifest in manifests),
    )
