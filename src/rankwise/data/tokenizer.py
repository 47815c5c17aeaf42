"""Loading and saving tokenizers.

Every kind is a Hugging Face `tokenizer.json` inside, also `bytes` and nanoGPT's characters.
"""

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
from rankwise.core.console import log
from rankwise.data.loss.check import LossCheck
from rankwise.data.loss.parts import byte_characters
from rankwise.errors import UserError, first_line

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
        # Some tokenizer.json files ask for truncation or padding, which would change the documents.
        self.backend.no_truncation()
        self.backend.no_padding()
        switch_off_dropout(self.backend, self.name)
        self.backend.encode_special_tokens = True  # "<|endoftext|>" in a document is ordinary text

    @cached_property
    def ids(self) -> dict[str, int]:
        """The id of each token."""
        return self.backend.get_vocab()

    @cached_property
    def vocab(self) -> int:
        """The size of the vocabulary, including any unused ids."""
        return max(self.ids.values(), default=0) + 1

    @cached_property
    def definition(self) -> str:
        """The text of its tokenizer.json."""
        return self.backend.to_str()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what each id means. Unlike a hash of the file, it does not depend on the library's version."""
        return hashlib.sha256(json.dumps(sorted(self.ids.items())).encode()).hexdigest()

    @cached_property
    def losses(self) -> LossCheck:
        """Give it each text with its ids, so that the user learns of any text that was lost."""
        return LossCheck(self.backend, self.name)

    @property
    def is_plain_bytes(self) -> bool:
        """Whether the ids of a text are simply its bytes, so that the backend is not needed."""
        return self.name == BYTES and self.backend.encode_special_tokens

    def encode(self, texts: Sequence[str]) -> list[NDArray[np.unsignedinteger]]:
        """Return the ids of each text, without adding special tokens."""
        if self.is_plain_bytes:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def recognize_markers(self) -> None:
        """From now on, encode the text of a special token as that token. The output of a chat template needs this."""
        self.backend.encode_special_tokens = False

    def save(self, folder: Path) -> None:
        """Write the files that `load_tokenizer` and transformers' AutoTokenizer read."""
        # The generic class uses tokenizer.json as it is, while a model's own class may rebuild parts of it.
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        settings |= self.settings
        # If an ordinary token were named as the EOS, transformers would split text around it.
        added_tokens = self.backend.get_added_tokens_decoder()
        if self.eos in added_tokens:
            settings["eos_token"] = added_tokens[self.eos].content
        folder.mkdir(exist_ok=True)
        files.write_atomic(folder / "tokenizer.json", self.definition)
        files.write_json(folder / "tokenizer_config.json", settings)


def switch_off_dropout(backend: tokenizers.Tokenizer, name: str) -> None:
    """Make a tokenizer give the same ids each time. With BPE dropout, it would skip merges at random."""
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
        log.warning(
            f"The tokenizer {name} has BPE dropout. It is switched off, so that a text always has the same ids."
        )


def load_tokenizer(name: str) -> Tokenizer:
    """Load the tokenizer called `name`: "bytes", a folder, a tokenizer.json file or a name on the hub."""
    if name == BYTES:
        return _byte_tokenizer()
    file = files.user_path(name)
    if not file.is_file():
        file = hub.fetch(name, HUB_FILES) / "tokenizer.json"
    backend = _load_backend(name, file)
    settings = _read_settings(file.parent, backend)
    return Tokenizer(name, backend, _find_eos(backend, settings, file.parent), settings)


def character_tokenizer(ids: Mapping[str, int]) -> Tokenizer:
    """Build a tokenizer that has one id for each character."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(dict(ids), []))
    backend.decoder = tokenizers.decoders.Fuse()
    return Tokenizer("characters", backend, eos=None)


def _byte_tokenizer() -> Tokenizer:
    """Build the tokenizer whose ids 0 to 255 are the bytes of the UTF-8 text, and whose id 256 ends a document."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_characters(), []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer(BYTES, backend, eos=256)


def _load_backend(name: str, file: Path) -> tokenizers.Tokenizer:
    try:
        if file.exists():
            return tokenizers.Tokenizer.from_file(str(file))
        return _convert_legacy(name)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        reason = first_line(error)
        raise UserError(f"The tokenizer {name} cannot be read: {reason}. Give one with a tokenizer.json.") from None


def _convert_legacy(name: str) -> tokenizers.Tokenizer:
    """Load an older tokenizer from its vocabulary and merge files, which only transformers can put together."""
    folder = hub.fetch(name, HUB_FILES + LEGACY_FILES)
    if not any((folder / file).exists() for file in LEGACY_FILES):
        raise UserError(f"{name} holds no tokenizer files. Give a tokenizer's hub name or folder, or `bytes`.")
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer


def _read_settings(folder: Path, backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """Read the special tokens and the chat template from the files beside tokenizer.json."""
    published = _read_optional_json(folder / "special_tokens_map.json")
    for key, value in _read_optional_json(folder / "tokenizer_config.json").items():
        if value:
            published[key] = value

    settings: dict[str, Any] = {}
    for key in SPECIAL_TOKENS:
        token = published.get(key)
        if isinstance(token, dict):
            token = token.get("content")
        if isinstance(token, str) and backend.token_to_id(token) is not None:
            settings[key] = token
    template_file = folder / "chat_template.jinja"
    if template_file.exists():
        try:
            settings["chat_template"] = template_file.read_text("utf-8")
        except UnicodeError:
            raise UserError(f"{template_file} is not UTF-8 text. Save it as UTF-8.") from None
    elif "chat_template" in published:
        settings["chat_template"] = published["chat_template"]
    return settings


def _find_eos(backend: tokenizers.Tokenizer, settings: dict[str, Any], folder: Path) -> int | None:
    """Return the id that ends a document: the tokenizer's own, else the model's, else that of a usual token."""
    if "eos_token" in settings:
        return backend.token_to_id(settings["eos_token"])
    eos = _read_optional_json(folder / "config.json").get("eos_token_id")
    if isinstance(eos, int):
        return eos
    for token in (END_OF_TEXT, "</s>", settings.get("sep_token", "[SEP]")):
        eos = backend.token_to_id(token)
        if eos is not None:
            return eos
    return None


def _read_optional_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    return files.read_json(path)
