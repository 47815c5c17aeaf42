"""Finding the model that a user names: a run, a Hugging Face folder or a hub name.

Every command that reads a model starts with `find_model`. The result gives the config, the tokenizer and the stored
weights without building the network, so a login node can check a job before it is queued.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from rankwise.core import files, hub
from rankwise.data.tokenizer import BYTES, HUB_FILES, LEGACY_FILES, Tokenizer, load_tokenizer
from rankwise.errors import UserError, first_line
from rankwise.model.export import RECEIPT, as_transformers
from rankwise.model.hf import MODEL_FILES, to_hf_config
from rankwise.model.trained import open_run
from rankwise.store.run import RunFolder


class FoundModel(ABC):
    """A model whose files are on this machine."""

    name: str  # as the user gave it
    folder: Path  # absolute
    config: Any  # transformers' config of the decoder
    context: int | None  # the most tokens that the model takes, if its config says so

    @abstractmethod
    def hf_tokenizer(self) -> Any:
        """Return the tokenizer as a transformers class, which can apply a chat template."""

    @abstractmethod
    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the name and the value of each stored weight."""

    @abstractmethod
    def build(self, dtype: torch.dtype | None) -> Any:
        """Return one of transformers' causal language models, on the CPU. None keeps the stored dtype."""


class RunModel(FoundModel):
    """A checkpoint of a rankwise run."""

    context: int

    def __init__(self, name: str, step: int | None, tokenizer_name: str | None) -> None:
        path = files.user_path(name)
        self.name = name
        self.folder = path.absolute()
        self.trained = open_run(path, step, tokenizer_name)
        self.eos = self.trained.tokenizer.eos if self.trained.tokenizer else None
        shape = self.trained.model.shape
        self.config = transformers.AutoConfig.for_model(**to_hf_config(shape, self.eos))
        self.context = shape.context

    def hf_tokenizer(self) -> Any:
        tokenizer = self.trained.tokenizer
        if tokenizer is None:
            raise no_tokenizer_error(self.name)
        tokenizer.backend.encode_special_tokens = False  # a chat marker in a prompt must become its special token
        return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend, **tokenizer.settings)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.trained.model.weights().items()

    def build(self, dtype: torch.dtype | None) -> Any:
        return as_transformers(self.trained, dtype or torch.float32)


class HfModel(FoundModel):
    """A Hugging Face folder, or a model from the hub, which is downloaded first."""

    def __init__(self, name: str, tokenizer_name: str | None) -> None:
        self.name = name
        self.folder = hub.fetch(name, MODEL_FILES + LEGACY_FILES).absolute()
        self._tokenizer_name = tokenizer_name
        if not (self.folder / "config.json").exists():
            raise UserError(f"{name} is neither a run (no run.json) nor a Hugging Face model (no config.json).")
        with explain_load_errors(name):
            config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                raise UserError(f"{name} is a {config.model_type} model, not a decoder. Give a causal language model.")
            self.config = config.get_text_config()
        self.context = getattr(self.config, "max_position_embeddings", None)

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
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for path in self._weight_files():
            with safe_open(path, "pt") as file:
                names = file.keys()
                for name in names:
                    yield name, file.get_tensor(name)

    def build(self, dtype: torch.dtype | None) -> Any:
        with explain_load_errors(self.name):
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.folder,
                use_safetensors=True,
                trust_remote_code=False,
                dtype=dtype or "auto",
                output_loading_info=True,
            )
        missing = report["missing_keys"]
        if missing:  # transformers has filled them with random numbers
            raise UserError(f"{self.name} lacks the weight {min(missing)}. Save or download the model again.")
        if getattr(self.config, "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # the default attention leaves Gemma 2's soft cap out
        return model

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


def find_model(name: str, *, step: int | None = None, tokenizer: str | None = None) -> RunModel | HfModel:
    """Open a run, a Hugging Face folder or a hub name. `step` and `tokenizer` are the flags of those names."""
    transformers.logging.disable_progress_bar()
    if not name:
        raise UserError("The model's name is empty. Give a run, a Hugging Face folder or a hub name.")
    if RunFolder(files.user_path(name)).is_training_run():
        return RunModel(name, step, tokenizer)
    if step is not None:
        raise UserError(f"--step {step} picks a checkpoint of a run, but {name} is not a run. Leave --step out.")
    return HfModel(name, tokenizer)


def offline_tokenizer_name(name: str) -> str:
    """Return a name under which a node without network finds this tokenizer. Download it if necessary."""
    if name == BYTES or Path(name).is_file():
        return name
    return str(_fetch_tokenizer(name).absolute())


def no_tokenizer_error(name: str) -> UserError:
    """Build the error for a run that has no tokenizer of its own."""
    return UserError(f"{name} was trained on bare token files. Name the tokenizer that made them with --tokenizer.")


@contextmanager
def explain_load_errors(name: str) -> Iterator[None]:
    """Turn any error from reading a model's files into a UserError."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the errors of transformers, safetensors and tokenizers have no common base
        raise UserError(f"{name} did not load as a causal language model: {first_line(error)}") from None


def _fetch_tokenizer(name: str) -> Path:
    return hub.fetch(name, HUB_FILES + LEGACY_FILES)
