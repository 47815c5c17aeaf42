"""Opening the training and validation tokens that the `data` settings describe, and checking their ids."""

from dataclasses import dataclass, replace
from pathlib import Path

from rankwise.config import DataConfig
from rankwise.core.console import log, plural
from rankwise.core.files import user_path
from rankwise.data.batches import count_sequences
from rankwise.data.chat_data import ChatData, ChatSource, take_sample
from rankwise.data.chat_folder import ChatFile, Chats
from rankwise.data.long_chats import check_lengths
from rankwise.data.mixture import Mixture
from rankwise.data.rawfiles import DTYPE_KEY
from rankwise.data.stream import TokenFile, TokenStream, TokenSurvey
from rankwise.data.token_sets import TokenSet, TokenSetOpener, common_tokenizer, join_sets
from rankwise.data.tokenizer import Tokenizer, load_tokenizer
from rankwise.errors import UserError

MIN_VAL_TOKENS = 2  # an input and its target


@dataclass(frozen=True)
class Corpus:
    train: TokenStream | ChatData
    val: TokenStream | ChatData | None
    tokenizer: Tokenizer | None
    vocab: int | None  # None if nothing states it, and the files are too long to read completely
    max_id: int
    max_id_place: str  # for messages
    train_fingerprint: str
    val_fingerprint: str | None
    files: list[TokenFile]  # of plain text and of chats, for training and for validation


def absolute_paths(paths: str | list[str] | None) -> str | list[str] | None:
    """Return the same paths or globs in a form that is valid from any working directory."""
    if not paths:
        return paths
    if isinstance(paths, list):
        return [str(absolute_paths(path)) for path in paths]
    return str(user_path(paths).absolute())


def open_corpus(data: DataConfig, key: str = "data.path=", dtype_key: str = DTYPE_KEY) -> Corpus:
    """Open the data, and survey its ids. In messages, `key` stands before the path and `dtype_key` before the dtype."""
    if data.path is None:
        raise UserError("No data was given. Add data.path=FOLDER, with a folder made by `rankwise tokenize`.")
    opener = TokenSetOpener(data.dtype, key, dtype_key)
    train: TokenStream
    if data.weights:
        train_sets = _open_weighted_sets(opener, data.path, len(data.weights), data.seq_len)
        token_set = join_sets(train_sets)
        train = Mixture([each.train for each in train_sets], data.weights)
    else:
        token_set = opener.open(data.path)
        train_sets = [token_set]
        train = TokenStream(token_set.train)

    if data.tokenizer:
        token_set.tokenizer = common_tokenizer([token_set.tokenizer, load_tokenizer(data.tokenizer)])
    if data.val is not None:
        val_opener = TokenSetOpener(data.dtype or _headerless_dtype(token_set), "data.val=", dtype_key)
        _replace_validation(token_set, val_opener.open(data.val), f"data.val={data.val}")
    _warn_of_other_templates(token_set)
    corpus = _survey_corpus(token_set, train, TokenStream(token_set.val))
    if token_set.train_chats:
        corpus = _add_training_chats(corpus, train_sets, data)
    if token_set.val_chats:
        corpus = _add_validation_chats(corpus, token_set, data.seq_len)
    return corpus


def arrange_chats(corpus: Corpus, *, may_pack: bool) -> Corpus:
    """Report the chats that are too long. For a model that cannot keep chats apart, give each chat its own row."""
    if isinstance(corpus.train, ChatData):
        for source in corpus.train.sources:
            check_lengths(source.chats, corpus.train.seq_len, kind="training chats")
        if not may_pack:
            corpus = replace(corpus, train=replace(corpus.train, is_packed=False))
    if isinstance(corpus.val, ChatData):
        (source,) = corpus.val.sources
        check_lengths(source.chats, corpus.val.seq_len, kind="validation chats", may_refuse=False)
        if take_sample(source, corpus.val.seq_len, None).count_targets() == 0:
            return replace(corpus, val=None)
        corpus = replace(corpus, val=replace(corpus.val, is_packed=may_pack))
    return corpus


def _add_training_chats(corpus: Corpus, sets: list[TokenSet], data: DataConfig) -> Corpus:
    """Put the chats beside the plain text, which may be empty. Their fingerprints cover the masks too."""
    sources = [ChatSource(Chats(each.train_chats), TokenStream(each.train)) for each in sets]
    fingerprint = " ".join([corpus.train_fingerprint, *(source.chats.fingerprint for source in sources)])
    return replace(corpus, train=ChatData(sources, data.weights, data.seq_len), train_fingerprint=fingerprint)


def _add_validation_chats(corpus: Corpus, token_set: TokenSet, seq_len: int) -> Corpus:
    source = ChatSource(Chats(token_set.val_chats), TokenStream(token_set.val))
    fingerprint = source.chats.fingerprint
    if corpus.val_fingerprint:
        fingerprint += f" {corpus.val_fingerprint}"
    return replace(corpus, val=ChatData([source], None, seq_len), val_fingerprint=fingerprint)


def _open_weighted_sets(opener: TokenSetOpener, path: str | list[str], weights: int, seq_len: int) -> list[TokenSet]:
    """Open the data of each weight, which is a folder, a file, or everything that a glob matches."""
    patterns = [path] if isinstance(path, str) else path
    if len(patterns) != weights:
        raise UserError(
            f"data.weights has {plural(weights, 'number')}, but data.path has {plural(len(patterns), 'path')}. "
            """Give one number for each path, as in 'data.path=["web", "code"]' data.weights=[0.7,0.3]."""
        )
    sets = [opener.open(pattern) for pattern in patterns]
    for pattern, token_set in zip(patterns, sets, strict=True):
        tokens = sum(file.tokens for file in token_set.train)
        if count_sequences(tokens, seq_len) == 0 and not token_set.train_chats:
            raise UserError(
                f"{pattern} has {tokens:,} training tokens, too few for a sequence of data.seq_len={seq_len}. "
                "Add text, or leave it out."
            )
    return sets


def _headerless_dtype(token_set: TokenSet) -> str | None:
    """Return the dtype of bare training files. Validation files have the same, but are often too short to show it."""
    if token_set.vocab is None and token_set.train and token_set.train[0].offset == 0:
        return token_set.train[0].dtype.name
    return None


def _replace_validation(token_set: TokenSet, given: TokenSet, setting: str) -> None:
    """Use the `given` tokens for validation: their own validation part if they have one, and otherwise all."""
    has_val = bool(given.val or given.val_chats)
    token_set.val = given.val if has_val else given.train
    token_set.val_chats = given.val_chats if has_val else given.train_chats
    token_set.max_id = max(token_set.max_id, given.max_id)
    token_set.tokenizer = common_tokenizer([token_set.tokenizer, given.tokenizer])
    if has_val:
        log.info(f"{setting} has both training and validation tokens. Only its validation tokens are scored.")

    val_paths = {path.resolve() for path in _list_paths(token_set.val, token_set.val_chats)}
    in_both = [path for path in _list_paths(token_set.train, token_set.train_chats) if path.resolve() in val_paths]
    if in_both:
        log.warning(f"{in_both[0]} is in data.path and in data.val, so the validation loss will look too good.")
    tokens = sum(file.tokens for file in token_set.val)
    if tokens < MIN_VAL_TOKENS and not token_set.val_chats:
        raise UserError(f"{setting} has {tokens} tokens, too few to score. Give more, or leave it out.")


def _warn_of_other_templates(token_set: TokenSet) -> None:
    """Point out chats in two templates. Their ids agree, but a model keeps only the first template."""
    folders = dict.fromkeys(file.path.parent for file in token_set.train_chats + token_set.val_chats)
    if len(folders) < 2:
        return
    first, *others = folders
    template = _read_template(first)
    for other in others:
        if _read_template(other) != template:
            log.warning(
                f"{other} was tokenized with another chat template than {first}, and a model keeps only that of "
                f"{first}. Tokenize the chats of {other} again, with --chat-template {first}."
            )


def _read_template(folder: Path) -> object:
    return load_tokenizer(str(folder)).settings.get("chat_template")


def _list_paths(text: list[TokenFile], chats: list[ChatFile]) -> list[Path]:
    return [file.path for file in text] + [file.path for file in chats]


def _survey_corpus(token_set: TokenSet, train: TokenStream, val: TokenStream) -> Corpus:
    """Read the tokens, or a sample of them, for their fingerprints and their largest id."""
    train_survey = _survey(train)
    val_survey = _survey(val)
    max_seen = max(train_survey.max_id, val_survey.max_id)
    if max_seen < token_set.max_id:  # a manifest knows of an id that the sample has missed
        max_id_place = "the data"
    elif max_seen == train_survey.max_id:
        max_id_place = _describe_place(train, train_survey.max_id_position)
    else:
        max_id_place = _describe_place(val, val_survey.max_id_position)

    vocab = token_set.vocab
    if token_set.tokenizer:
        vocab = token_set.tokenizer.vocab
    elif vocab is None and train_survey.is_complete and val_survey.is_complete:
        vocab = max_seen + 1

    train_fingerprint = train_survey.fingerprint
    if isinstance(train, Mixture):  # the order also depends on where each corpus ends
        train_fingerprint += f" {train.lengths}"
    has_val = len(val) >= MIN_VAL_TOKENS
    return Corpus(
        train=train,
        val=val if has_val else None,
        tokenizer=token_set.tokenizer,
        vocab=vocab,
        max_id=max(max_seen, token_set.max_id),
        max_id_place=max_id_place,
        train_fingerprint=train_fingerprint,
        val_fingerprint=val_survey.fingerprint if has_val else None,
        files=[*train.files, *val.files, *(each.file for each in token_set.train_chats + token_set.val_chats)],
    )


def _survey(stream: TokenStream) -> TokenSurvey:
    survey = stream.survey()
    if survey.min_id < 0:
        folder = stream.files[0].path.parent
        raise UserError(f"The tokens in {folder} include the id {survey.min_id}. Remove the padding.")
    return survey


def _describe_place(stream: TokenStream, position: int) -> str:
    if len(stream) == 0:
        return "the data"
    file, position_in_file = stream.locate(position)
    return f"{file.path} (token {position_in_file:,}, read as {file.dtype.name})"
