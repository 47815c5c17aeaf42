"""Working out which model a run's settings choose, and where its first weights are. This needs no torch."""

from dataclasses import asdict, dataclass
from pathlib import Path

from rankwise.config import GENERAL_MODEL_KEYS, Config, ModelConfig
from rankwise.core.files import user_path
from rankwise.core.user_code import absolute_spec
from rankwise.errors import UserError
from rankwise.model.hf import fetch_weights, open_pretrained, stated_vocab
from rankwise.model.shape import UNKNOWN_VOCAB, resolve_shape
from rankwise.store.checkpoints import TensorFiles


@dataclass(frozen=True)
class ChosenModel:
    """The model section with nothing left to derive, and with paths that hold in any working directory."""

    settings: ModelConfig
    source_folder: Path | None = None  # of model.init_from, unless the run no longer needs it
    pretrained: TensorFiles | None = None  # the weights in that folder, if the built-in decoder reads them


def choose_model(config: Config, data_vocab: int | None, saved: ModelConfig | None = None) -> ChosenModel:
    """Resolve the model section. `saved` is that of a run with a checkpoint, which needs model.init_from no more."""
    model = _with_absolute_paths(config.model)
    chosen = ChosenModel(model)
    if model.init_from and saved and saved.init_from in (model.init_from, _absolute(model.init_from)):
        overrides = model.model_dump(exclude_unset=True, exclude={"init_from"})
        chosen = ChosenModel(saved.model_copy(update=overrides))
    elif model.init_from:
        chosen = _open_starting_model(model, needs_transformers=bool(model.args or config.lora.rank))
    settings = _fill_in_sizes(chosen.settings, config.data.seq_len, data_vocab)
    return ChosenModel(settings, chosen.source_folder, chosen.pretrained)


def absolute_if_local(name: str) -> str:
    """Make a path absolute, and leave the name of a model on the hub as it is."""
    return _absolute(name) if user_path(name).exists() else name


def _absolute(path: str) -> str:
    return str(user_path(path).absolute())


def _with_absolute_paths(model: ModelConfig) -> ModelConfig:
    changes = {}
    if model.init_from:
        changes["init_from"] = absolute_if_local(model.init_from)
    if model.hf_config:
        changes["hf_config"] = absolute_if_local(model.hf_config)
    if model.code:
        changes["code"] = str(absolute_spec(model.code))
    return model.model_copy(update=changes)


def _open_starting_model(model: ModelConfig, *, needs_transformers: bool) -> ChosenModel:
    """Choose the built-in decoder for model.init_from if that can compute it, and else its class in transformers."""
    name = model.init_from
    assert name is not None
    if model.code:
        raise UserError(f"model.init_from={name} is a Hugging Face model, so model.code cannot build it. Keep one.")
    overrides = model.model_dump(exclude_unset=True)
    source = None
    if model.is_builtin and not needs_transformers:
        source = open_pretrained(name)
    if source:
        _refuse_other_shape(name, overrides, asdict(resolve_shape(source.model, 1)))
        return ChosenModel(source.model.model_copy(update=overrides), source.tensors.folder, source.tensors)

    for key in sorted(overrides.keys() - GENERAL_MODEL_KEYS):
        raise UserError(
            f"model.{key} changes only the built-in decoder, but {name} is trained as a transformers model. "
            "Leave that key out. To change the model's config, give model.args.NAME=VALUE."
        )
    _refuse_other_shape(name, overrides, {"vocab": stated_vocab(name)})
    return ChosenModel(model.model_copy(update={"hf_config": model.hf_config or name}), fetch_weights(name))


def _refuse_other_shape(name: str, overrides: dict[str, object], source_shape: dict[str, object]) -> None:
    for key, value in overrides.items():
        may_differ = key == "context" or key.startswith("rope_") or key not in source_shape
        if not may_differ and value != source_shape[key]:
            raise UserError(f"model.{key}={value}, but {name} has {source_shape[key]}. Leave that key out.")


def _fill_in_sizes(model: ModelConfig, seq_len: int, data_vocab: int | None) -> ModelConfig:
    if model.is_builtin:
        return model.model_copy(update=asdict(resolve_shape(model, seq_len, data_vocab)))
    vocab = model.vocab or _default_vocab(model, data_vocab)
    if vocab is None:
        raise UserError(UNKNOWN_VOCAB)
    return model.model_copy(update={"vocab": vocab})


def _default_vocab(model: ModelConfig, data_vocab: int | None) -> int | None:
    """Return the data's vocabulary. A transformers model keeps its own, unless it is fresh and that is too small."""
    if model.hf_config is None:
        return data_vocab
    if "vocab_size" in model.args:
        raise UserError("rankwise sets model.args.vocab_size itself. Did you mean model.vocab?")
    own = stated_vocab(model.hf_config)
    if own is None or data_vocab is None or model.init_from:
        return own or data_vocab
    return max(own, data_vocab)
