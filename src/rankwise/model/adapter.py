"""The adapters of a LoRA run, in the format that PEFT loads."""

from typing import Any

from torch import Tensor, nn

from rankwise.model import lora
from rankwise.model.custom.restore import read_adapters
from rankwise.model.trained import TrainedModel

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."


def make_config(trained: TrainedModel) -> dict[str, Any]:
    """Return the content of adapter_config.json."""
    config = trained.config
    assert config.lora.rank is not None
    layers = lora.find_targets(trained.model, config.lora)
    return {
        "peft_type": "LORA",
        "task_type": None if config.model.code else "CAUSAL_LM",
        "base_model_name_or_path": config.model.init_from,
        "r": config.lora.rank,
        "lora_alpha": _as_int_if_possible(config.lora.scale * config.lora.rank),
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _name_targets(trained.model, list(layers)),
        "fan_in_fan_out": not any(isinstance(layer, nn.Linear) for layer in layers.values()),  # as in GPT-2
        "inference_mode": True,
    }


def read_weights(trained: TrainedModel) -> dict[str, Tensor]:
    """Return the content of adapter_model.safetensors."""
    adapters = read_adapters(trained.checkpoint.tensors, trained.model, trained.config.lora)
    return {PREFIX + name: tensor for name, tensor in adapters.items()}


def describe_base(trained: TrainedModel) -> str:
    """Tell the user which model the adapters belong to."""
    parent = trained.inherited.parent
    if parent is None:
        return f"PEFT loads them onto {trained.config.model.init_from}."
    return (
        f"They belong to step {parent.step} of the run {parent.path}, and PEFT needs that as a model. "
        f"To get it, run `rankwise export` on {trained.run.parent_copy}."
    )


def _name_targets(model: nn.Module, paths: list[str]) -> list[str]:
    """Return short names such as q_proj, which other programs expect, unless they would name further layers."""
    names = {path.rpartition(".")[2] for path in paths}
    named_paths = {path for path, _ in model.named_modules() if path.rpartition(".")[2] in names}
    if named_paths == set(paths):
        return sorted(names)
    return paths


def _as_int_if_possible(number: float) -> float:
    """Write 32 and not 32.0, because some programs read only that."""
    return round(number) if abs(number - round(number)) < 1e-9 else number
