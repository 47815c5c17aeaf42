"""Working out which model a run's settings choose, and where its first weights are. This needs no torch."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rankwise.config import GENERAL_MODEL_KEYS, Config, ModelConfig
from rankwise.core.files import user_path
from rankwise.core.sources import Source
from rankwise.core.user_code import absolute_spec
from rankwise.errors import UserError
from rankwise.model.custom.exported import is_own_export, open_own_export
from rankwise.model.hf import fetch_weights, open_pretrained, stated_vocab, to_hf_config
from rankwise.model.inherited import Inherited, inherit_from_folder, read_exported_context, write_inherited
from rankwise.model.parent import Parent, drop_copy, find_parent, link_frozen_model
from rankwise.model.shape import UNKNOWN_VOCAB, resolve_shape
from rankwise.own_code.gather import KnownSources
from rankwise.own_code.kept import runnable_config
from rankwise.store.checkpoints import TensorFiles
from rankwise.store.run import RunFolder


@dataclass(frozen=True)
class ChosenModel:
    """The model section with nothing left to derive, and with paths that hold in any working directory."""

    settings: ModelConfig
    # The rest is about model.init_from, and is left out once the run has a checkpoint.
    source_folder: Path | None = None  # where its tokenizer is
    pretrained: TensorFiles | None = None  # its weights, if the built-in decoder reads them
    inherited: Inherited | None = None
    parent: Parent | None = None
    made_sources: KnownSources = field(default_factory=dict)  # a config.json for `gather_code` that is in no folder

    def keep_source(self, run: RunFolder, *, is_frozen: bool) -> None:
        """Store what a run without a checkpoint needs from model.init_from. LoRA needs a frozen model for good."""
        link_frozen_model(run, self.source_folder if is_frozen and not self.parent else None)
        if self.parent:
            self.parent.keep_copy(run)
        else:
            drop_copy(run)
        if self.inherited:
            write_inherited(run, self.inherited)
        else:
            run.inherited_file.unlink(missing_ok=True)


def choose_model(
    config: Config,
    data_vocab: int | None,
    saved: ModelConfig | None = None,
    *,
    run: RunFolder | None = None,
    trust_code: bool = False,
    thorough: bool = False,
) -> ChosenModel:
    """Resolve the model section. `saved` is that of a run with a checkpoint, which needs model.init_from no more.

    `run` may keep a copy of the run in model.init_from. Only with `thorough` are that run's checksums verified.
    """
    model = _with_absolute_paths(config.model)
    chosen = ChosenModel(model)
    if model.init_from and saved and saved.init_from in (model.init_from, _absolute(model.init_from)):
        chosen = ChosenModel(_override(saved, model, init_from=saved.init_from))
    elif model.init_from:
        needs_transformers = bool(model.args or config.lora.rank or model.hf_config)
        parent = find_parent(model.init_from, run, thorough=thorough)
        if parent:
            chosen = _start_from_run(model, parent, needs_transformers=needs_transformers, trust_code=trust_code)
            if run and chosen.settings.is_builtin:
                chosen = replace(chosen, pretrained=parent.tensors_in_copy(run))
        elif is_own_export(user_path(model.init_from)):
            chosen = _start_from_own_export(model, Path(model.init_from), trust_code=trust_code)
        else:
            chosen = _start_from_published(model, needs_transformers=needs_transformers)
    return replace(chosen, settings=_fill_in_sizes(chosen.settings, config.data.seq_len, data_vocab))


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


def _given(model: ModelConfig) -> dict[str, Any]:
    """Return the keys that the recipe or the command line sets."""
    return {key: getattr(model, key) for key in model.model_fields_set if getattr(model, key) is not None}


def _override(source: ModelConfig, model: ModelConfig, **changes: Any) -> ModelConfig:
    """Return the settings of `source`, changed by those that `model` sets."""
    return source.model_copy(update=_given(model) | {"args": source.args | model.args} | changes)


def _start_from_published(model: ModelConfig, *, needs_transformers: bool) -> ChosenModel:
    """Choose the built-in decoder for model.init_from if that can compute it, and else its class in transformers."""
    name = model.init_from
    assert name is not None
    if model.code:
        raise UserError(f"model.init_from={name} is a Hugging Face model, so model.code cannot build it. Keep one.")
    source = None if needs_transformers else open_pretrained(name)
    if source:
        folder = source.tensors.folder
        _refuse_other_shape(model, asdict(resolve_shape(source.model, 1)))
        return ChosenModel(_override(source.model, model), folder, source.tensors, inherit_from_folder(folder))

    _refuse_decoder_keys(model, "a transformers model")
    _refuse_other_shape(model, {"vocab": stated_vocab(name)})
    folder = fetch_weights(name)
    settings = _override(ModelConfig(hf_config=name, context=read_exported_context(folder)), model)
    return ChosenModel(settings, folder, inherited=inherit_from_folder(folder))


def _start_from_own_export(model: ModelConfig, folder: Path, *, trust_code: bool) -> ChosenModel:
    source = open_own_export(folder, trust_code=trust_code or model.code is not None).config.model
    _check_own_class(model, source)
    return ChosenModel(_override(source, model), folder, inherited=inherit_from_folder(folder))


def _start_from_run(model: ModelConfig, parent: Parent, *, needs_transformers: bool, trust_code: bool) -> ChosenModel:
    """Choose the model that the parent has. Its loss and its optimizer are not taken over."""
    runs_its_code = parent.manifest.config.model.code is not None and model.code is None
    config = runnable_config(parent.run, trust_code=trust_code or not runs_its_code)
    source = config.model
    made_sources = {}
    if source.code:
        _check_own_class(model, source)
    elif model.code:
        raise UserError(f"model.init_from={parent.name} was trained without model.code. Keep one of the two.")
    elif source.is_builtin and not needs_transformers:
        _refuse_other_shape(model, asdict(resolve_shape(source, 1)))
    else:
        _refuse_decoder_keys(model, "a transformers model")
        _refuse_other_shape(model, {"vocab": source.vocab})
        if source.is_builtin:
            made_sources[parent.name] = _make_hf_config(parent)
            source = ModelConfig(hf_config=parent.name, vocab=source.vocab, context=source.context)
        elif not parent.inherited().is_published:
            source = source.model_copy(update={"context": max(source.context or 0, config.data.seq_len)})
    settings = _override(source, model, init_from=parent.name)
    return ChosenModel(settings, parent.run.tokenizer, None, parent.inherited(), parent, dict(made_sources))


def _make_hf_config(parent: Parent) -> Source:
    """Describe a run of the built-in decoder as a transformers model."""
    manifest = parent.manifest
    content = to_hf_config(resolve_shape(manifest.config.model, manifest.config.data.seq_len), manifest.eos)
    content |= parent.inherited().special_ids(manifest.eos)
    name = "config.json"
    return Source(name, {name: json.dumps(content, indent=2).encode()}, {name: parent.run.manifest_file})


def _check_own_class(model: ModelConfig, source: ModelConfig) -> None:
    if model.hf_config:
        raise UserError(f"model.init_from={model.init_from} is not a transformers model. Leave model.hf_config out.")
    _refuse_decoder_keys(model, "a class of its own")
    _refuse_other_shape(model, {"vocab": source.vocab})


def _refuse_decoder_keys(model: ModelConfig, kind: str) -> None:
    for key in sorted(_given(model).keys() - GENERAL_MODEL_KEYS):
        raise UserError(
            f"model.{key} changes only the built-in decoder, but {model.init_from} is trained as {kind}. "
            "Leave that key out. To change the model's config, give model.args.NAME=VALUE."
        )


def _refuse_other_shape(model: ModelConfig, source_shape: dict[str, object]) -> None:
    for key, value in sorted(_given(model).items()):
        may_differ = key == "context" or key.startswith("rope_") or source_shape.get(key) is None
        if not may_differ and value != source_shape[key]:
            raise UserError(f"model.{key}={value}, but {model.init_from} has {source_shape[key]}. Leave that key out.")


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
