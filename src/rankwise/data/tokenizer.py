"""Tokenizers. Every kind, `bytes` and nanoGPT's characters included, is a Hugging Face `tokenizer.json` inside."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from rankwise.core import files, hub
from rankwise.errors import UserError, first_line, ignore

BYTES = "bytes"
END_OF_TEXT = "<|endoftext|>"
SAVED_FILES = ("tokenizer.json", "tokenizer_config.json")
HUB_FILES = [*SAVED_FILES, "special_tokens_map.json", "config.json", "chat_template.jinja"]
LEGACY_FILES = ["vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model", "added_tokens.json"]
SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token")


@dataclass
class Tokenizer:
    name: str
    backend: tokenizers.Tokenizer
    eos: int | None
    settings: dict[str, Any] = field(default_factory=dict)  # the special tokens and the chat template

    def __post_init__(self) -> None:
        # Some tokenizer.json files ask for these, which would cut or pad documents.
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True  # "<|endoftext|>" in a document is text

    @cached_property
    def ids(self) -> dict[str, int]:
        return self.backend.get_vocab()

    @cached_property
    def vocab(self) -> int:
        return max(self.ids.values(), default=0) + 1

    @cached_property
    def definition(self) -> str:
        """The text of its tokenizer.json."""
        return self.backend.to_str()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what each id means. Unlike one of the file, it survives being saved by another library version."""
        return hashlib.sha256(json.dumps(sorted(self.ids.items())).encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[NDArray[np.unsignedinteger]]:
        if self.name == BYTES:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def save(self, folder: Path) -> None:
        """Write the files that `load_tokenizer` and transformers' AutoTokenizer read."""
        # The generic class takes tokenizer.json as it is; a model's own class may rebuild parts of it.
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        settings |= self.settings
        # Naming an ordinary token here would make transformers split text around it.
        if self.eos is not None and (end := self.backend.get_added_tokens_decoder().get(self.eos)):
            settings["eos_token"] = end.content
        folder.mkdir(exist_ok=True)
        files.write_atomic(folder / "tokenizer.json", self.definition)
        files.write_json(folder / "tokenizer_config.json", settings)


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is "bytes", a folder, a tokenizer.json file or a hub name."""
    if name == BYTES:
        return _byte_tokenizer()
    file = files.user_path(name)
    if not file.is_file():
        file = hub.fetch(name, HUB_FILES) / "tokenizer.json"
    try:
        backend = tokenizers.Tokenizer.from_file(str(file)) if file.exists() else _convert_legacy(name)
    except UserError:
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        reason = first_line(error)
        raise UserError(f"The tokenizer {name} cannot be read: {reason}. Give one with a tokenizer.json.") from None

    published = _optional_json(file.parent / "special_tokens_map.json")
    published |= {key: value for key, value in _optional_json(file.parent / "tokenizer_config.json").items() if value}
    settings: dict[str, Any] = {}
    for key in SPECIAL_TOKENS:
        token = published.get(key)
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str) and backend.token_to_id(token) is not None:
            settings[key] = token
    with ignore(FileNotFoundError):
        published["chat_template"] = (file.parent / "chat_template.jinja").read_text("utf-8")
    if "chat_template" in published:
        settings["chat_template"] = published["chat_template"]
    return Tokenizer(name, backend, _find_eos(backend, settings, file.parent), settings)


def character_tokenizer(ids: Mapping[str, int]) -> Tokenizer:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(dict(ids), []))
    backend.decoder = tokenizers.decoders.Fuse()
    return Tokenizer("characters", backend, eos=None)


def _byte_tokenizer() -> Tokenizer:
    """Ids 0 to 255 are the bytes of the UTF-8 text, and 256 ends a document."""
    # ByteLevel spells a printable byte as that character, and the others, in order, with the characters from 256 up.
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (char for char in alphabet if ord(char) >= 256)
    ids = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer(BYTES, backend, eos=256)


def _convert_legacy(name: str) -> tokenizers.Tokenizer:
    """Older tokenizers come as vocabulary and merge files, which only transformers can put together."""
    folder = hub.fetch(name, HUB_FILES + LEGACY_FILES)
    if not any((folder / file).exists() for file in LEGACY_FILES):
        raise UserError(f"{name} holds no tokenizer files. Give a tokenizer's hub name or folder, or `bytes`.")
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer


def _find_eos(backend: tokenizers.Tokenizer, settings: dict[str, Any], folder: Path) -> int | None:
    if "eos_token" in settings:
        return backend.token_to_id(settings["eos_token"])
    if isinstance(eos := _optional_json(folder / "config.json").get("eos_token_id"), int):
        return eos
    usual = (backend.token_to_id(token) for token in (END_OF_TEXT, "</s>", settings.get("sep_token", "[SEP]")))
    return next((eos for eos in usual if eos is not None), None)


def _optional_json(path: Path) -> dict[str, Any]:
    return files.read_json(path) if path.exists() else {}
