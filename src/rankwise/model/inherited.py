"""What a run takes over from model.init_from besides the weights. It keeps that, as the model may be deleted."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from rankwise.core import files
from rankwise.data.tokenizer import Tokenizer
from rankwise.errors import UserError
from rankwise.store.run import RunFolder

FORMAT = 1
RECEIPT = "rankwise.json"  # in an export. It says which checkpoint the folder was exported from
GENERATION_FILE = "generation_config.json"
TOKEN_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
TOKENIZER_KEYS = ("model_max_length", "model_input_names", "padding_side")
NOT_SETTINGS = ("_from_model_config", "transformers_version")  # in generation_config.json


class ParentStep(BaseModel):
    """The checkpoint of another run that a run started from."""

    path: str
    run: str  # its id
    step: int


class Inherited(BaseModel):
    """The contents of a run's inherited.json."""

    format: int = FORMAT
    token_ids: dict[str, Any] = {}  # from config.json
    generation: dict[str, Any] = {}  # from generation_config.json
    tokenizer: dict[str, Any] = {}  # from tokenizer_config.json
    knows_start_token: bool  # whether the model was trained with the token that some tokenizers put before a text
    is_published: bool = False  # whether the context in its config.json is one that it was trained on
    parent: ParentStep | None = None

    def special_ids(self, eos: int | None) -> dict[str, Any]:
        """Return the ids that config.json names. `eos` ends the documents that the run was trained on."""
        ids: dict[str, Any] = dict.fromkeys(TOKEN_ID_KEYS) | self.token_ids
        if ids["eos_token_id"] is None:
            ids["eos_token_id"] = eos
        return ids

    def generation_config(self, stops: list[int]) -> dict[str, Any]:
        """Return the content of generation_config.json, for a model that has also learnt to stop at `stops`."""
        config = self.token_ids | self.generation
        all_stops = list(dict.fromkeys(as_list(config.get("eos_token_id")) + stops))
        if len(all_stops) == 1:
            config["eos_token_id"] = all_stops[0]
        elif all_stops:
            config["eos_token_id"] = all_stops
        return config


def as_list(ids: int | list[int] | None) -> list[int]:
    """Return an eos_token_id of transformers as a list."""
    if isinstance(ids, int):
        return [ids]
    return list(ids or [])


def inherit_from_folder(folder: Path) -> Inherited:
    """Read what a run takes over from a Hugging Face folder."""
    config = _read_filled_keys(folder / "config.json")
    config = config.get("text_config", {}) | config
    generation = _read_filled_keys(folder / GENERATION_FILE)
    tokenizer_config = _read_filled_keys(folder / "tokenizer_config.json")
    has_tokenizer = (folder / "tokenizer.json").exists()
    return Inherited(
        token_ids={key: config[key] for key in TOKEN_ID_KEYS if key in config},
        generation={key: value for key, value in generation.items() if key not in NOT_SETTINGS},
        tokenizer={key: tokenizer_config[key] for key in TOKENIZER_KEYS if key in tokenizer_config},
        knows_start_token=not has_tokenizer or "post_processor" in _read_filled_keys(folder / "tokenizer.json"),
        is_published=True,
    )


def read_exported_context(folder: Path) -> int | None:
    """Return the context of a model that rankwise has exported. Its config.json may state a longer one."""
    return _read_filled_keys(folder / RECEIPT).get("context")


def read_inherited(run: RunFolder) -> Inherited:
    """Return what a run has taken over. That is nothing for a run from scratch, or for a run of version 0.1.0."""
    if not run.inherited_file.exists():
        return Inherited(knows_start_token=run.manifest().config.model.init_from is not None)
    content = files.read_manifest(run.inherited_file, FORMAT)
    expected = content.pop("sha256", None)  # earlier versions wrote none
    if expected not in (None, _checksum(content)):
        raise UserError(
            f"{run.inherited_file} does not match its checksum. Restore it from a copy. "
            "If you have edited it on purpose, remove its sha256 line."
        )
    try:
        return Inherited.model_validate(content)
    except ValidationError:
        raise UserError(f"{run.inherited_file} is damaged. Restore it from a copy.") from None


def write_inherited(run: RunFolder, inherited: Inherited) -> None:
    """Store it with a checksum, since a damaged id would go into every export unnoticed."""
    content = inherited.model_dump()
    files.write_json(run.inherited_file, {"sha256": _checksum(content), **content})


def add_model_settings(tokenizer: Tokenizer, of_model: Tokenizer, *, data_has_chats: bool) -> Tokenizer:
    """Return the data's tokenizer, with the special tokens and the chat template of the model that a run starts from.

    Chats teach the model the template that they were tokenized with, so that one stays.
    """
    settings = of_model.settings | tokenizer.settings
    if "chat_template" in of_model.settings and not data_has_chats:
        settings["chat_template"] = of_model.settings["chat_template"]
    return Tokenizer(tokenizer.name, tokenizer.backend, tokenizer.eos, settings)


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _read_filled_keys(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    return {key: value for key, value in files.read_json(file).items() if value is not None}
