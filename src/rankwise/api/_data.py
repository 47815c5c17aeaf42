"""The public functions that turn text into tokens, and that inspect tokens."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rankwise.api._settings import Queueing, Submitted, as_list, optional_name, read_queueing, to_submitted
from rankwise.core.files import user_path
from rankwise.errors import UserError

if TYPE_CHECKING:
    from rankwise.data.chat_folder import ChatFolder
    from rankwise.data.folder import TokenManifest
    from rankwise.data.inspect import ChatInspection


@dataclass(frozen=True, kw_only=True)
class ChatCounts:
    """What a token folder of chats has beside its other counts."""

    train_on: str
    train_trained_tokens: int
    val_trained_tokens: int
    lengths: dict[str, int]  # of the chats in tokens: "min", "p50", "p90", "p99" and "max"
    end_of_turn: list[int]
    left_out: dict[str, int]  # for each kind of text that the template does not write, the number of chats
    typed_markers: int  # the number of chats that have a marker as ordinary text


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """Tokens that follow each other in a chat, and that are all trained or all untrained."""

    text: str
    trained: bool


@dataclass(frozen=True, kw_only=True)
class Tokenized:
    """The counts of a token folder."""

    train_tokens: int
    train_documents: int
    val_tokens: int
    val_documents: int
    empty_documents: int
    skipped_records: int
    unknown_tokens: int = 0  # which the tokenizer wrote for text that is not in its vocabulary
    dropped_characters: int = 0  # by a tokenizer that has no unknown token
    chats: ChatCounts | None = None  # None for plain text. Otherwise a document is a chat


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
    sample_trained: list[bool] | None = None  # for chats: whether each of `sample_ids` is trained
    sample_stretches: list[Stretch] | None = None  # for chats: `sample`, cut wherever that changes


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
    chat_template: str | Path | None = None,
    train_on: Literal["assistant", "last", "all"] | None = None,
    input_format: Literal["text", "jsonl", "json", "csv", "tsv", "unquoted"] | None = None,
) -> Tokenized:
    """Write a token folder, or resume writing it.

    An input is a file, a folder, a glob, "hf://datasets/..." or "-". `tokenizer` is a hub name, a folder or "bytes".
    Records that are chats are read as chats. If they also have a text, that takes `train_on` or `chat_template`.
    """
    from rankwise.tokenize.job import tokenize
    from rankwise.tokenize.pipeline import TokenizeRequest

    names = [str(path) for path in as_list(inputs)]
    settings = (val_fraction, text_field, eos, workers, skip_bad, optional_name(chat_template), train_on)
    request = TokenizeRequest(names, str(tokenizer), user_path(out), *settings, input_format)
    return _count_folder(request.out, tokenize(request))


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
    chat_template: str | Path | None = None,
    train_on: Literal["assistant", "last", "all"] | None = None,
    input_format: Literal["text", "jsonl", "json", "csv", "tsv", "unquoted"] | None = None,
) -> Submitted:
    """Queue the work of `tokenize` on Slurm, as an array of CPU tasks and a merge job. The id is the merge job's."""
    from rankwise.tokenize.job import submit_tokenizing
    from rankwise.tokenize.pipeline import TokenizeRequest

    names = [str(path) for path in as_list(inputs)]
    settings = (val_fraction, text_field, eos, workers, skip_bad, optional_name(chat_template), train_on)
    request = TokenizeRequest(names, str(tokenizer), user_path(out), *settings, input_format)
    return to_submitted(submit_tokenizing(request, read_queueing(queueing)))


def wait_for_tokens(out: str | Path) -> Tokenized:
    """Wait until the jobs of `submit_tokenizing` have ended, and return the folder's counts."""
    from rankwise.tokenize.job import wait

    return _count_folder(user_path(out), wait(user_path(out)))


def inspect(
    path: str | Path,
    *,
    dtype: Literal["uint16", "uint32"] | None = None,
    tokenizer: str | Path | None = None,
    chat: int | None = None,
) -> Inspected:
    """Describe a token folder, a glob of folders or another tool's token files, and verify any checksums.

    In a folder of chats, the sample is the training chat with the number `chat`, or else the first one.
    """
    from rankwise.data.inspect import holds_chats, inspect, inspect_chats

    if holds_chats(user_path(path)):
        number = 1 if chat is None else chat
        return _describe_chats(inspect_chats(user_path(path), dtype, optional_name(tokenizer), number))
    if chat is not None:
        raise UserError(f"--chat {chat} was given, but {path} is not a token folder of chats. Leave it out.")
    found = inspect(user_path(path), dtype, optional_name(tokenizer))
    corpus = found.corpus
    val_tokens = 0
    if corpus.val:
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
        files=len(found.files),
        verified=bool(found.manifests),
        dtype=", ".join(sorted({file.dtype.name for file in found.files})),
        tokenizer=tokenizer_name,
        vocab=corpus.vocab,
        eos=eos,
        sample_ids=found.sample_ids,
        sample=found.sample,
    )


def _describe_chats(found: "ChatInspection") -> Inspected:
    counts = _count_chats(found.folders)
    tokenizer = found.folders[0].tokenizer
    return Inspected(
        train_tokens=counts.train_tokens,
        val_tokens=counts.val_tokens,
        counts=counts,
        files=sum(len(folder.train.files) + len(folder.val.files) for folder in found.folders),
        verified=True,
        dtype="uint32",
        tokenizer=tokenizer.name,
        vocab=tokenizer.vocab,
        eos=tokenizer.eos,
        sample_ids=found.sample_ids,
        sample="".join(text for text, _ in found.sample_stretches),
        sample_trained=found.sample_trained,
        sample_stretches=[Stretch(text=text, trained=trained) for text, trained in found.sample_stretches],
    )


def _count_folder(folder: Path, manifest: "TokenManifest") -> Tokenized:
    from rankwise.data.chat_folder import open_chat_folder

    if manifest.chats:
        return _count_chats([open_chat_folder(folder)])
    return _add_up([manifest])


def _count_chats(folders: Sequence["ChatFolder"]) -> Tokenized:
    """Add up the counts of some token folders of chats."""
    from rankwise.data.inspect import summarize_lengths

    manifests = [folder.manifest for folder in folders]
    settings = [manifest.chats for manifest in manifests if manifest.chats]
    chats = ChatCounts(
        train_on=", ".join(sorted({each.train_on for each in settings})),
        train_trained_tokens=sum(folder.train.trained_tokens for folder in folders),
        val_trained_tokens=sum(folder.val.trained_tokens for folder in folders),
        lengths=summarize_lengths(folders),
        end_of_turn=sorted({token for each in settings for token in each.end_of_turn}),
        left_out=dict(sum((Counter(each.left_out) for each in settings), Counter[str]())),
        typed_markers=sum(each.typed_markers for each in settings),
    )
    return replace(_add_up(manifests), chats=chats)


def _add_up(manifests: Sequence["TokenManifest"]) -> Tokenized:
    """Add up the counts of some token folders."""
    train = [shard for manifest in manifests for shard in manifest.train]
    val = [shard for manifest in manifests for shard in manifest.val]
    losses = sum((Counter(manifest.losses) for manifest in manifests), Counter[str]())
    return Tokenized(
        train_tokens=sum(shard.tokens for shard in train),
        train_documents=sum(shard.documents for shard in train),
        val_tokens=sum(shard.tokens for shard in val),
        val_documents=sum(shard.documents for shard in val),
        empty_documents=sum(manifest.empty_documents for manifest in manifests),
        skipped_records=sum(manifest.skipped_records for manifest in manifests),
        unknown_tokens=losses["unknown_tokens"],
        dropped_characters=losses["dropped_characters"],
    )
