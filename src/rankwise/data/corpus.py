"""What `data.path` and `data.val` point at: token folders, nanoGPT folders, or token files."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from rankwise.config import DataConfig
from rankwise.core.console import log
from rankwise.core.files import user_path
from rankwise.data import nanogpt
from rankwise.data.batches import count_sequences
from rankwise.data.folder import read_manifest
from rankwise.data.inputs import expand
from rankwise.data.mixture import Mixture
from rankwise.data.rawfiles import SUFFIXES, open_token_files
from rankwise.data.stream import Survey, TokenFile, TokenStream
from rankwise.data.tokenizer import Tokenizer, load_tokenizer
from rankwise.errors import UserError
from rankwise.store.tokens import MANIFEST, UNFINISHED

HELD_OUT_NAME = re.compile(r"(?<![a-z])(val|valid|validation)(?![a-z])", re.IGNORECASE)
TEST_NAME = re.compile(r"(?<![a-z])test(?![a-z])", re.IGNORECASE)


@dataclass
class _Source:
    train: list[TokenFile]
    val: list[TokenFile] = field(default_factory=list)
    tokenizer: Tokenizer | None = None
    vocab: int | None = None
    max_id: int = 0  # as far as a manifest tells


@dataclass(frozen=True)
class Corpus:
    train: TokenStream
    val: TokenStream | None
    tokenizer: Tokenizer | None
    vocab: int | None  # None: nothing states it, and the files are too long to read through
    max_id: int
    max_id_place: str
    train_fingerprint: str
    val_fingerprint: str | None


def absolute(paths: str | list[str] | None) -> str | list[str] | None:
    """The same paths or globs, valid from any working directory."""
    if isinstance(paths, list):
        return [str(absolute(path)) for path in paths]
    return paths and str(user_path(paths).absolute())


def open_corpus(data: DataConfig, key: str = "data.path=") -> Corpus:
    """`key` stands before the path in messages."""
    if data.path is None:
        raise UserError("No data was given. Add data.path=FOLDER, with a folder made by `rankwise tokenize`.")
    mixed = _open_each(data) if data.weights else []
    source = _join(mixed) if mixed else _open(key, data.path, data.dtype)
    tokenizers = [source.tokenizer, load_tokenizer(data.tokenizer) if data.tokenizer else None]
    if data.val is not None:
        other = _open("data.val=", data.val, data.dtype or _headerless_dtype(source))
        source.val, source.max_id = other.val or other.train, max(source.max_id, other.max_id)
        tokenizers.append(other.tokenizer)
        if other.val:
            log.info(f"data.val={data.val} has training and validation tokens of its own; only the latter are scored.")
        held_out = {file.path.resolve() for file in source.val}
        if both := [file.path for file in source.train if file.path.resolve() in held_out]:
            log.warning(f"{both[0]} is in data.path and in data.val, so the validation loss will look too good.")
    tokenizer = _one_tokenizer(tokenizers)

    train = Mixture([each.train for each in mixed], data.weights) if data.weights else TokenStream(source.train)
    val = TokenStream(source.val)
    if data.val is not None and len(val) < 2:
        raise UserError(f"data.val={data.val} has {len(val)} tokens, too few to score. Give more, or leave it out.")
    surveys = [(stream, _survey(stream)) for stream in (train, val)]
    stream, top = max(surveys, key=lambda pair: pair[1].highest)
    place = "the data"
    if top.highest >= source.max_id and len(stream):
        file, position = stream.locate(top.highest_at)
        place = f"{file.path} (token {position:,}, read as {file.dtype.name})"
    vocab = tokenizer.vocab if tokenizer else source.vocab
    if vocab is None and all(survey.complete for _, survey in surveys):
        vocab = top.highest + 1
    has_val = len(val) >= 2
    borders = f" {train.lengths}" if isinstance(train, Mixture) else ""
    return Corpus(
        train=train,
        val=val if has_val else None,
        tokenizer=tokenizer,
        vocab=vocab,
        max_id=max(top.highest, source.max_id),
        max_id_place=place,
        train_fingerprint=surveys[0][1].fingerprint + borders,
        val_fingerprint=surveys[1][1].fingerprint if has_val else None,
    )


def _survey(stream: TokenStream) -> Survey:
    survey = stream.survey()
    if survey.lowest < 0:
        raise UserError(f"The tokens in {stream.files[0].path.parent} include the id {survey.lowest}. Remove padding.")
    return survey


def _headerless_dtype(source: _Source) -> str | None:
    """Validation files are as wide as the training files beside them, and often too short to show it."""
    loose = source.vocab is None and source.train and source.train[0].offset == 0
    return source.train[0].dtype.name if loose else None


def _one_tokenizer(candidates: list[Tokenizer | None]) -> Tokenizer | None:
    found = [tokenizer for tokenizer in candidates if tokenizer]
    for other in found[1:]:
        if other.fingerprint != found[0].fingerprint:
            raise UserError(
                f"The data was made with the tokenizer {found[0].name}, but {other.name} was given too (through "
                "data.path, data.val or data.tokenizer), and its ids differ. Use one tokenizer throughout."
            )
    return found[0] if found else None


def _open_each(data: DataConfig) -> list[_Source]:
    """What each weight is for: a folder, a file, or all that a glob matches."""
    patterns, weights = [data.path] if isinstance(data.path, str) else data.path or [], data.weights or []
    if len(patterns) != len(weights):
        raise UserError(
            f"data.weights has {len(weights)} numbers, and data.path {len(patterns)} paths. Give one for each, "
            """as in 'data.path=["web", "code"]' data.weights=[0.7,0.3]."""
        )
    sources = [_open("data.path=", pattern, data.dtype) for pattern in patterns]
    for pattern, source in zip(patterns, sources, strict=True):
        if not count_sequences(tokens := sum(file.tokens for file in source.train), data.seq_len):
            raise UserError(
                f"{pattern} has {tokens:,} training tokens, too few for a sequence of data.seq_len={data.seq_len}. "
                "Add text, or leave it out."
            )
    return sources


def _join(sources: list[_Source]) -> _Source:
    vocabs = [source.vocab for source in sources]
    return _Source(
        train=[file for source in sources for file in source.train],
        val=[file for source in sources for file in source.val],
        tokenizer=_one_tokenizer([source.tokenizer for source in sources]),
        vocab=max(filter(None, vocabs)) if all(vocabs) else None,
        max_id=max(source.max_id for source in sources),
    )


def _open(key: str, patterns: str | list[str], dtype: str | None) -> _Source:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    paths = [path for pattern in patterns for path in _expand(key, pattern)]
    if not (folders := [path for path in paths if path.is_dir()]):
        return _sort_by_name(open_token_files(paths, dtype))
    if len(folders) < len(paths):
        raise UserError(
            f"{key}{patterns} has the folder {folders[0]} among files. Give only folders or only token files, "
            "or mix them with data.weights."
        )
    return _join([_open_folder(key, folder, dtype) for folder in folders])


def _open_folder(key: str, folder: Path, dtype: str | None) -> _Source:
    if (folder / MANIFEST).exists():
        return _open_token_folder(folder, dtype)
    if (folder / UNFINISHED).exists():
        raise UserError(f"{folder} is half written. Run the same `rankwise tokenize` command again to finish it.")
    if (folder / "train.bin").exists() and not (folder / "train.idx").exists():
        vocab, tokenizer = nanogpt.read_meta(folder)
        both = [path for path in (folder / "train.bin", folder / "val.bin") if path.exists()]
        train, *val = open_token_files(both, dtype, usual="uint16")
        return _Source([train], val, tokenizer, vocab)
    return _open_shard_folder(key, folder, dtype)


def _expand(key: str, pattern: str) -> list[Path]:
    """Megatron's pair is one file to us, whether it is named by either half or, as Megatron does, by their stem."""
    stem = user_path(f"{pattern}.idx")
    matches = expand(user_path(pattern).absolute()) or [stem.absolute()] * stem.exists()
    if not matches:
        raise UserError(f"{key}{pattern} matches no file or folder. Check the path.")
    return list(dict.fromkeys(path.with_suffix(".bin") if path.suffix == ".idx" else path for path in matches))


def _open_token_folder(folder: Path, dtype: str | None) -> _Source:
    manifest = read_manifest(folder)
    if dtype not in (None, manifest.dtype):
        raise UserError(f"data.dtype={dtype}, but {folder} holds {manifest.dtype}. Leave data.dtype out.")

    tokenizer = load_tokenizer(str(folder))
    if tokenizer.fingerprint != manifest.tokenizer.fingerprint:
        raise UserError(
            f"The tokenizer files in {folder} are not those of {manifest.tokenizer.name}, which made its tokens. "
            "Copy the folder again, or remove it and tokenize again."
        )
    tokenizer.name, tokenizer.eos = manifest.tokenizer.name, manifest.tokenizer.eos
    return _Source(
        train=manifest.files(folder, manifest.train),
        val=manifest.files(folder, manifest.val),
        tokenizer=tokenizer,
        vocab=tokenizer.vocab,
        max_id=max((shard.max_id for shard in manifest.train + manifest.val), default=0),
    )


def _open_shard_folder(key: str, folder: Path, dtype: str | None) -> _Source:
    paths = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in SUFFIXES)
    if not paths:
        raise UserError(
            f"{key}{folder} holds no manifest.json, train.bin or token files (.npy, .bin). "
            "Text must go through `rankwise tokenize` first."
        )
    if tests := [path for path in paths if TEST_NAME.search(path.stem)]:
        raise UserError(f"{folder} holds {tests[0].name}, which may be test data. Name the files to use.")
    return _sort_by_name(open_token_files(paths, dtype))


def _sort_by_name(files: list[TokenFile]) -> _Source:
    """Among other files, those named like validation data are validation data."""
    train = [file for file in files if not HELD_OUT_NAME.search(file.path.stem)]
    return _Source(train, [file for file in files if HELD_OUT_NAME.search(file.path.stem)]) if train else _Source(files)
