"""Turning a run's model into one of transformers' models, without writing any file."""

from typing import Any

import torch
import transformers
from torch import Tensor

from rankwise.model.custom.hf import quiet, with_stored_names
from rankwise.model.custom.restore import list_stored_tensors
from rankwise.model.hf import hf_name, to_hf_config
from rankwise.model.trained import TrainedModel


def as_transformers(trained: TrainedModel, dtype: torch.dtype = torch.float32) -> Any:
    """Return the model in its class in transformers. It may share its weights with `trained`."""
    with quiet():
        if trained.config.model.is_builtin:
            model_class = getattr(transformers, trained.model.shape.architecture.hf_class)
            config = transformers_config(trained)
        else:
            model_class = type(trained.model)
            config = trained.model.config
        if type(trained.model) is model_class and trained.model.dtype == dtype:
            model = trained.model
        else:
            # Unlike `to`, this leaves in fp32 what needs the digits, such as the rotary frequencies.
            model = model_class.from_pretrained(None, config=config, state_dict=hf_weights(trained), dtype=dtype)
        model.generation_config = transformers.GenerationConfig.from_dict(dict(trained.generation_config))
    return model


def transformers_config(trained: TrainedModel) -> Any:
    """Return the model's config in transformers."""
    if not trained.config.model.is_builtin:
        return trained.model.config
    with quiet():  # it warns if RoPE is scaled for a longer context than the model was trained on
        return transformers.AutoConfig.for_model(**builtin_config(trained))


def builtin_config(trained: TrainedModel) -> dict[str, Any]:
    """Return the content of config.json for the built-in decoder."""
    return to_hf_config(trained.model.shape, trained.eos) | trained.inherited.special_ids(trained.eos)


def hf_weights(trained: TrainedModel) -> dict[str, Tensor]:
    """Return the weights as a Hugging Face folder stores them."""
    if trained.config.model.is_builtin:
        return {hf_name(name): weight for name, weight in trained.model.weights().items()}
    return with_stored_names(trained.model, list_stored_tensors(trained.model))
