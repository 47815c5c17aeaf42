"""Reading nanoGPT's `meta.pkl` without letting it run code."""

import pickle
from pathlib import Path
from typing import Any

from rankwise.data.tokenizer import Tokenizer, character_tokenizer
from rankwise.errors import UserError

GPT2_VOCAB = 50257  # nanoGPT assumes this too for a folder without meta.pkl
MAX_META_BYTES = 64 * 2**20
# Dictionaries, lists, strings and numbers need no entry.
ALLOWED_CLASSES = {("collections", "OrderedDict"), ("builtins", "set"), ("builtins", "frozenset")}
WAY_OUT = "Point data.path at train.bin and data.val at val.bin, and set model.vocab."


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in ALLOWED_CLASSES:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is loaded")
        return super().find_class(module, name)


def read_meta(folder: Path) -> tuple[int, Tokenizer | None]:
    """Return the size of a nanoGPT folder's vocabulary, and a tokenizer if its tokens are characters."""
    path = folder / "meta.pkl"
    if not path.exists():
        return GPT2_VOCAB, None
    meta = _load_pickle(path)
    vocab = meta.get("vocab_size") if isinstance(meta, dict) else None
    if not isinstance(vocab, int) or vocab < 1:
        raise UserError(f"{path} has no vocab_size. {WAY_OUT}")
    ids = meta.get("stoi")
    if _maps_characters_to_ids(ids, vocab):
        return vocab, character_tokenizer(ids)
    return vocab, None


def _load_pickle(path: Path) -> Any:
    if path.stat().st_size > MAX_META_BYTES:
        raise UserError(f"{path} is over 64 MiB, which is too large for a vocabulary. {WAY_OUT}")
    try:
        with path.open("rb") as file:
            return _PlainDataUnpickler(file).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"{path} cannot be read: {error}. {WAY_OUT}") from None


def _maps_characters_to_ids(ids: Any, vocab: int) -> bool:
    if not isinstance(ids, dict) or not ids:
        return False
    are_characters = all(isinstance(token, str) and len(token) == 1 for token in ids)
    are_ids = all(isinstance(number, int) and 0 <= number < vocab for number in ids.values())
    return are_characters and are_ids
