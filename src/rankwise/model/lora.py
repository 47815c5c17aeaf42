"""LoRA: the model is frozen, and each adapted layer adds a trained product of two thin matrices to its output.

The adapters are children of their layer, called lora_A and lora_B as in PEFT. So the frozen weights keep their names.
"""

import hashlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.config import LoraConfig
from rankwise.errors import UserError, suggest
from rankwise.model.custom.build import replace_in_place
from rankwise.model.custom.structure import find_blocks

FINGERPRINT = "lora_base_fingerprint"  # a buffer, so that each checkpoint says which frozen model it belongs to
SAMPLED_VALUES = 4096  # of each frozen weight, for the fingerprint


def find_targets(model: nn.Module, config: LoraConfig) -> dict[str, Any]:
    """Return the layers to adapt, by their paths. A target is the end of a path, as in PEFT."""
    layers = _list_linear_layers(model)
    if not layers:
        raise UserError(f"LoRA adapts the linear layers in a model's blocks, and {type(model).__name__} has none.")
    if config.targets is None or config.targets == ["all-linear"]:
        return layers
    for target in config.targets:
        if not any(_matches(path, target) for path in layers):
            names = sorted({path.rpartition(".")[2] for path in layers})
            raise UserError(
                f"lora.targets has {target}, but no block has such a linear layer. {suggest(target, names)}"
            )
    return {path: layer for path, layer in layers.items() if any(_matches(path, each) for each in config.targets)}


def add_adapters(model: nn.Module, config: LoraConfig) -> None:
    """Freeze the model, and add adapters that do not change its output yet. They draw from torch's generator."""
    assert config.rank is not None
    model.register_buffer(FINGERPRINT, fingerprint(model))
    model.requires_grad_(False)
    for layer in find_targets(model, config).values():
        outputs, inputs = _as_linear(layer).shape
        layer.lora_A = nn.Linear(inputs, config.rank, bias=False, device=layer.weight.device)
        layer.lora_B = nn.Linear(config.rank, outputs, bias=False, device=layer.weight.device)
        nn.init.zeros_(layer.lora_B.weight)
        layer.register_forward_hook(partial(_add_adapter_output, config.scale))


def narrow_frozen_layers(model: nn.Module, dtype: torch.dtype) -> None:
    """Keep the frozen linear layers of the blocks in the dtype of the matmuls. Only trained weights need fp32."""
    for layer in _list_linear_layers(model).values():
        if not layer.weight.requires_grad:
            replace_in_place(layer.weight, torch.empty_like(layer.weight, dtype=dtype))


@torch.no_grad()
def merge(model: nn.Module, saved: Mapping[str, Tensor], config: LoraConfig) -> None:
    """Add a checkpoint's adapters to the weights of its frozen model, which must be in fp32 and have no adapters."""
    check_base(fingerprint(model), saved[FINGERPRINT])
    for path, layer in find_targets(model, config).items():
        _as_linear(layer).addmm_(saved[f"{path}.lora_B.weight"], saved[f"{path}.lora_A.weight"], alpha=config.scale)


def fingerprint(model: nn.Module) -> Tensor:
    """Return a hash of a sample of each weight, as 32 bytes. It does not depend on how the weights were stored."""
    digest = hashlib.sha256()
    for _, parameter in sorted(model.named_parameters()):
        if not parameter.is_meta:
            values = parameter.detach().flatten()
            sample = values[:: len(values) // SAMPLED_VALUES + 1]
            digest.update(sample.to("cpu", torch.float32).contiguous().numpy().data)
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)


def check_base(found: Tensor, saved: Tensor) -> None:
    """Refuse a frozen model whose fingerprint is not the one that a checkpoint has."""
    if not torch.equal(found.cpu(), saved.cpu()):
        raise UserError(
            "The model in model.init_from has other weights than when this LoRA run started, so the adapters do not "
            "fit it. Put the original model, or a link to it, in the run folder under the name base."
        )


def _list_linear_layers(model: nn.Module) -> dict[str, Any]:
    layers = {}
    for block in find_blocks(model):
        for path, module in model.get_submodule(block).named_modules(prefix=block):
            if isinstance(module, nn.Linear) or _is_transposed(module):
                layers[path] = module
    return layers


def _is_transposed(layer: nn.Module) -> bool:
    """Tell whether this is the linear layer of GPT-2, whose weight is [inputs, outputs]."""
    return type(layer).__name__ == "Conv1D"


def _as_linear(layer: Any) -> Tensor:
    """Return a layer's weight as [outputs, inputs]."""
    return layer.weight.T if _is_transposed(layer) else layer.weight


def _matches(path: str, target: str) -> bool:
    return path == target or path.endswith(f".{target}")


def _add_adapter_output(scale: float, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + layer.lora_B(layer.lora_A(inputs[0]) * scale)  # the thin middle is the cheapest place to scale
