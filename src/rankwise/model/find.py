"""Finding the model that a user names: a run, a Hugging Face folder or a hub name.

Every command that reads a model starts with `find_model`. The result gives the config, the tokenizer and the stored
weights without a GPU, so a login node can check a job before it is queued.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from rankwise.core import files, hub
from rankwise.data.tokenizer import BYTES, HUB_FILES, LEGACY_FILES, Tokenizer, load_tokenizer, switch_off_dropout
from rankwise.errors import UserError
from rankwise.model import adapter, convert
from rankwise.model.custom import exported
from rankwise.model.custom.hf import explain_load_errors, load_folder, quiet
from rankwise.model.custom.inference import OwnModel
from rankwise.model.custom.restore import build_exported, list_stored_tensors
from rankwise.model.hf import MODEL_FILES
from rankwise.model.inherited import GENERATION_FILE, RECEIPT, as_list, read_exported_context
from rankwise.model.trained import open_run
from rankwise.store.run import RunFolder


class FoundModel(ABC):
    """A model whose files are on this machine."""

    name: str  # as the user gave it
    folder: Path  # absolute
    config: Any  # transformers' config of the decoder. A user's own model has None
    context: int | None  # the most tokens that the model takes, if that is known

    @abstractmethod
    def hf_tokenizer(self) -> Any:
        """Return the tokenizer as a transformers class, which can apply a chat template."""

    @abstractmethod
    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the name and the value of each stored weight."""

    @abstractmethod
    def build(self, dtype: torch.dtype | None) -> Any:
        """Return one of transformers' causal language models, on the CPU. None keeps the stored dtype.

        For a user's own class, return an `OwnModel`. That stays in its own dtype, which its code may rely on.
        """

    def build_on(self, device: torch.device, dtype: torch.dtype) -> Any:
        """Return the result of `build`, on a device."""
        return self.build(dtype).to(device)


class RunModel(FoundModel):
    """A checkpoint of a rankwise run."""

    context: int

    def __init__(self, name: str, step: int | None, tokenizer_name: str | None, trust_code: bool) -> None:
        path = files.user_path(name)
        self.name = name
        self.folder = path.absolute()
        self.trained = open_run(path, step, tokenizer_name, trust_code=trust_code)
        self.stops = as_list(self.trained.generation_config.get("eos_token_id"))
        self.context = self.trained.context
        self.config = None
        if not self.trained.config.model.code:
            self.config = convert.transformers_config(self.trained).get_text_config()

    def hf_tokenizer(self) -> Any:
        tokenizer = self.trained.tokenizer
        if tokenizer is None:
            raise no_tokenizer_error(self.name)
        tokenizer.backend.encode_special_tokens = False  # a chat marker in a prompt must become its special token
        return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend, **tokenizer.settings)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        if self.trained.config.model.code:
            yield from list_stored_tensors(self.trained.model).items()
        else:
            yield from convert.hf_weights(self.trained).items()

    def build(self, dtype: torch.dtype | None) -> Any:
        if self.trained.config.model.code:
            return OwnModel(self.trained.model, exported.identify_run(self.trained.run), self.stops)
        return convert.as_transformers(self.trained, dtype or torch.float32)


class FolderModel(FoundModel):
    """A folder with weights in safetensors files, and usually with a tokenizer."""

    def __init__(self, name: str, folder: Path, tokenizer_name: str | None) -> None:
        self.name = name
        self.folder = folder
        self._tokenizer_name = tokenizer_name

    def is_export(self) -> bool:
        """Check whether `rankwise export` wrote this folder."""
        return (self.folder / RECEIPT).exists()

    def tokenizer(self) -> Tokenizer:
        """Return the tokenizer as rankwise's own class."""
        return load_tokenizer(self._tokenizer_name or str(self.folder))

    def hf_tokenizer(self) -> Any:
        folder = self.folder
        if self._tokenizer_name:
            folder = _fetch_tokenizer(self._tokenizer_name)
        if not any((folder / file).exists() for file in ("tokenizer.json", *LEGACY_FILES)):
            name = self._tokenizer_name or self.name
            raise UserError(f"{name} has no tokenizer files. Name a tokenizer with --tokenizer.")
        with explain_load_errors(self.name):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if hasattr(tokenizer, "backend_tokenizer"):
            switch_off_dropout(tokenizer.backend_tokenizer, self._tokenizer_name or self.name)
        return tokenizer

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for path in self._weight_files():
            with safe_open(path, "pt") as file:
                names = file.keys()
                for name in names:
                    yield name, file.get_tensor(name)

    def _weight_files(self) -> set[Path]:
        single_file = self.folder / "model.safetensors"
        if single_file.exists():
            return {single_file}
        index = self.folder / "model.safetensors.index.json"
        if not index.exists():
            raise UserError(
                f"{self.name} has no model.safetensors, and rankwise does not read pickled weights. "
                "Load the model in transformers and write it again with save_pretrained."
            )
        with explain_load_errors(self.name):
            return {self.folder / name for name in files.read_json(index)["weight_map"].values()}


class HfModel(FolderModel):
    """A Hugging Face folder, or a downloaded model from the hub."""

    def __init__(self, name: str, folder: Path, tokenizer_name: str | None) -> None:
        super().__init__(name, folder, tokenizer_name)
        if not (folder / "config.json").exists():
            if (folder / adapter.CONFIG_FILE).exists():
                raise UserError(f"{name} holds only LoRA adapters. Give their run, or export that without --adapter.")
            raise UserError(f"{name} is neither a run (no run.json) nor a Hugging Face model (no config.json).")
        with explain_load_errors(name), quiet():
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                raise UserError(f"{name} is a {config.model_type} model, not a decoder. Give a causal language model.")
        self._full_config = config
        self.config = config.get_text_config()
        self.context = read_exported_context(folder) or getattr(self.config, "max_position_embeddings", None)

    def build(self, dtype: torch.dtype | None) -> Any:
        return load_folder(self.name, self.folder, self._full_config, dtype)

    def build_on(self, device: torch.device, dtype: torch.dtype) -> Any:
        if device.type == "cpu":
            return self.build(dtype)
        return load_folder(self.name, self.folder, self._full_config, dtype, gpu=device)


class ExportedOwnModel(FolderModel):
    """The export of a user's own class."""

    def __init__(self, name: str, folder: Path, tokenizer_name: str | None, trust_code: bool) -> None:
        super().__init__(name, folder, tokenizer_name)
        self._export = exported.open_own_export(folder, trust_code=trust_code)
        self.config = None
        self.context = read_exported_context(folder) or self._export.config.data.seq_len

    def build(self, dtype: torch.dtype | None) -> Any:
        stops = as_list(files.read_json(self.folder / GENERATION_FILE).get("eos_token_id"))
        return OwnModel(build_exported(self._export.config, self.folder), self._export.identity(), stops)


def find_model(
    name: str, *, step: int | None = None, tokenizer: str | None = None, trust_code: bool = False
) -> RunModel | FolderModel:
    """Open a run, an export, a Hugging Face folder or a hub name. The other arguments are the flags of those names."""
    transformers.logging.disable_progress_bar()
    if not name:
        raise UserError("The model's name is empty. Give a run, a Hugging Face folder or a hub name.")
    path = files.user_path(name)
    if RunFolder(path).is_training_run():
        return RunModel(name, step, tokenizer, trust_code)
    if step is not None:
        raise UserError(f"--step {step} picks a checkpoint of a run, but {name} is not a run. Leave --step out.")
    if exported.is_own_export(path):
        return ExportedOwnModel(name, path.absolute(), tokenizer, trust_code)
    return HfModel(name, hub.fetch(name, MODEL_FILES + LEGACY_FILES).absolute(), tokenizer)


def offline_tokenizer_name(name: str) -> str:
    """Return a name under which a node without network finds this tokenizer. Download it if necessary."""
    if name == BYTES or Path(name).is_file():
        return name
    return str(_fetch_tokenizer(name).absolute())


def no_tokenizer_error(name: str) -> UserError:
    """Build the error for a run that has no tokenizer of its own."""
    return UserError(f"{name} was trained on bare token files. Name the tokenizer that made them with --tokenizer.")


def _fetch_tokenizer(name: str) -> Path:
    return hub.fetch(name, HUB_FILES + LEGACY_FILES)
