"""Building a user's own model or a transformers model with trained weights: those of a run, or of model.init_from.

`config` always describes the model to build. No code but that in `config` runs, whichever run the weights are from.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_model
from torch import Tensor, nn

from rankwise.config import Config, LoraConfig
from rankwise.core.console import log
from rankwise.errors import UserError
from rankwise.model import lora, weights
from rankwise.model.custom import build
from rankwise.model.custom.exported import is_own_export
from rankwise.model.hf import WEIGHTS_FILE
from rankwise.model.parent import find_parent, point_at_parent_copy, start_from
from rankwise.store.checkpoints import Checkpoint, TensorFiles
from rankwise.store.run import RunFolder


def build_initial(config: Config) -> nn.Module:
    """Build the model on the CPU, with the weights that the run starts from."""
    if config.model.init_from is None:
        return build.build_fresh(config)
    parent = find_parent(config.model.init_from, child=None)
    if parent:
        return build_trained(config, parent.run, parent.checkpoint)
    if is_own_export(Path(config.model.init_from)):
        return build_exported(config, Path(config.model.init_from))
    from rankwise.model.custom import hf  # importing transformers takes seconds

    return hf.load_pretrained(config.model)


def build_trained(config: Config, run: RunFolder, checkpoint: Checkpoint) -> nn.Module:
    """Build the model on the CPU, with the weights in a run's checkpoint. The adapters of LoRA are merged into them."""
    trained_with = run.manifest().config
    if not trained_with.lora.rank:
        module = build_unfilled(config)
        _fill(list_stored_tensors(module), checkpoint.tensors, _naming(trained_with), run)
        return module

    module = build_initial(_start_from_base(config, run)).float()
    saved = read_adapters(checkpoint.tensors, module, trained_with.lora)
    saved[lora.FINGERPRINT] = _read_tensor(checkpoint.tensors, lora.FINGERPRINT, torch.uint8)
    lora.merge(module, saved, trained_with.lora)
    buffers = {name: buffer for name, buffer in module.named_buffers() if name in checkpoint.tensors.pieces}
    _fill(buffers, checkpoint.tensors, str, run)
    return module


def build_exported(config: Config, folder: Path) -> nn.Module:
    """Build a user's own model on the CPU, with the weights in its export."""
    with build.keeping_generators():
        module = build_unfilled(config)
    try:
        load_model(module, folder / WEIGHTS_FILE)
    except (SafetensorError, RuntimeError, FileNotFoundError) as error:
        reason = " ".join(str(error).split())
        raise UserError(
            f"The weights in {folder} do not fit the model ({reason:.300}). "
            "Copy the folder again, or use the code and the arguments that it was exported with."
        ) from None
    return module


def check_initial(config: Config, empty: nn.Module) -> None:
    """Refuse a model.init_from whose weights do not fit the model. `empty` is that model, without any adapters."""
    if config.model.init_from is None:
        return
    parent = find_parent(config.model.init_from, child=None)
    if is_own_export(Path(config.model.init_from)):
        build_exported(config, Path(config.model.init_from))
    elif parent is None:
        from rankwise.model.custom import hf

        hf.check_pretrained(config.model, empty)
    elif parent.manifest.config.lora.rank:
        check_initial(_start_from_base(config, parent.run), empty)
    else:
        _check_sizes(list_stored_tensors(empty), parent.checkpoint.tensors, _naming(parent.manifest.config), parent.run)


def build_unfilled(config: Config) -> nn.Module:
    """Build the model as training does, so that buffers which are not stored get the same values."""
    try:
        module = build.build_empty(config)
    except Exception as error:  # the user's code may raise anything. If it has a real mistake, it raises again
        log.debug("The model cannot be built without its weights: %s", error)
        return build.build_fresh(config)
    if any(_has_empty_attribute(part) for part in module.modules()):
        return build.build_fresh(config)
    for parameter in module.parameters():
        build.replace_in_place(parameter, torch.empty_like(parameter, device="cpu"))
    return module


def list_stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that a checkpoint holds: each parameter once, and the persistent buffers."""
    persistent = module.state_dict().keys()
    tensors = {name: parameter.detach() for name, parameter in module.named_parameters()}
    return tensors | {name: buffer for name, buffer in module.named_buffers() if name in persistent}


def read_adapters(source: TensorFiles, module: nn.Module, config: LoraConfig) -> dict[str, Tensor]:
    """Read the matrices of LoRA for the layers of `module` from a checkpoint."""
    names = [f"{path}.lora_{half}.weight" for path in lora.find_targets(module, config) for half in "AB"]
    return {name: _read_tensor(source, name, torch.float32) for name in names}


def _read_tensor(source: TensorFiles, name: str, dtype: torch.dtype) -> Tensor:
    if name not in source.pieces:
        raise UserError(f"{source.folder} has no {name}. Use the same code and model.args as that run.")
    tensor = torch.empty(_stored_size(source, name), dtype=dtype)
    weights.load({name: weights.Rows(tensor, 0)}, source)
    return tensor


def _start_from_base(config: Config, run: RunFolder) -> Config:
    """Return the settings with model.init_from naming the frozen model of a LoRA run."""
    base = point_at_parent_copy(run.manifest().config, run).model.init_from
    assert base is not None
    return start_from(config, base)


def _naming(trained_with: Config) -> Callable[[str], str]:
    """Return the function that gives a tensor's name in a run's checkpoint."""
    if trained_with.model.is_builtin:
        return lambda name: name.removeprefix("model.")
    return str


def _has_empty_attribute(module: nn.Module) -> bool:
    """Tell whether a buffer or a plain attribute was computed from a parameter that had no values."""
    tensors = [*module.buffers(recurse=False), *vars(module).values()]
    return any(isinstance(tensor, Tensor) and tensor.is_meta for tensor in tensors)


def _fill(tensors: dict[str, Tensor], source: TensorFiles, naming: Callable[[str], str], run: RunFolder) -> None:
    _check_sizes(tensors, source, naming, run)
    weights.load({name: weights.Rows(torch.atleast_1d(tensor), 0) for name, tensor in tensors.items()}, source, naming)


def _check_sizes(tensors: dict[str, Tensor], source: TensorFiles, naming: Callable[[str], str], run: RunFolder) -> None:
    for name, tensor in tensors.items():
        needed = tuple(tensor.shape) or (1,)
        if naming(name) not in source.pieces:
            problem = f"it has no {name}"
        elif _stored_size(source, naming(name)) != needed:
            problem = f"its {name} is {_stored_size(source, naming(name))} instead of {needed}"
        else:
            continue
        raise UserError(
            f"The checkpoint of {run.path} does not fit this model: {problem}. "
            "Use the same code, model.args and data.seq_len as that run."
        )


def _stored_size(source: TensorFiles, name: str) -> tuple[int, ...]:
    pieces = source.pieces[name]
    with safe_open(source.folder / pieces[0].file, "pt") as file:
        _, *other_dimensions = file.get_slice(name).get_shape()
    return max(piece.stop for piece in pieces), *other_dimensions
