"""Choosing a device, and loading a model to run on it.

Runs and Hugging Face models both become transformers models, because those have a KV cache. Only a user's own class
stays what it is.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from rankwise.core import device as devices
from rankwise.data.tokenizer import Tokenizer
from rankwise.errors import UserError
from rankwise.model.custom.inference import OwnModel
from rankwise.model.device_flag import DeviceChoice, parse_device
from rankwise.model.find import FolderModel, RunModel, find_model, no_tokenizer_error
from rankwise.model.inherited import as_list
from rankwise.store.checkpoints import Checkpoint

DEFAULT_CONTEXT = 2048  # for a model whose config states none
CPU_FLAG = "--device cpu"


@dataclass(frozen=True)
class LoadedModel:
    """A model that is ready to generate or to score text."""

    name: str
    model: Any  # a causal language model of transformers, or an OwnModel. It stays on the CPU until `running`
    tokenizer: Tokenizer | None  # None for a run on bare token files
    context: int
    stops: list[int]  # the token ids that end a text
    start: int | None  # the token id that came before each text in training
    device: torch.device
    autocast: bool = False
    checkpoint: Checkpoint | None = None  # if the model comes from a run

    @property
    def vocab(self) -> int:
        """The number of token ids that the model has an embedding for."""
        if isinstance(self.model, OwnModel):
            return self.model.vocab
        return self.model.get_input_embeddings().num_embeddings

    @property
    def first_module(self) -> torch.nn.Module:
        """A module that every forward pass calls."""
        if isinstance(self.model, OwnModel):
            return self.model
        return self.model.get_input_embeddings()

    @property
    def has_rotary_positions(self) -> bool:
        """Whether the model is known to run on more tokens than its context."""
        if isinstance(self.model, OwnModel):
            return False
        return bool(getattr(self.model.config.get_text_config(), "rope_parameters", None))

    def needed_tokenizer(self) -> Tokenizer:
        """Return the tokenizer, or raise a UserError if there is none."""
        if self.tokenizer is None:
            raise no_tokenizer_error(self.name)
        return self.tokenizer

    @contextmanager
    def running(self) -> Iterator[None]:
        """Move the model to its device, and set torch up for inference during the block."""
        try:
            self.model.to(self.device)
            with (
                torch.no_grad(),
                torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast),
                devices.attention_for_any_length(),
            ):
                yield
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"{self.name} ran out of GPU memory ({error!s:.200}). Use a free GPU, a lower --batch, or {CPU_FLAG}."
            ) from None

    def diverged(self) -> UserError:
        """Build the error for logits that are not finite."""
        return UserError(f"{self.name} gives logits that are not finite: it has diverged. Use an earlier checkpoint.")


def load_model(
    name: str, *, step: int | None = None, tokenizer: str | None = None, device: str = "auto", trust_code: bool = False
) -> LoadedModel:
    """Load a run, a Hugging Face folder or a hub name for inference."""
    picked_device = pick_device(device)
    found = find_model(name, step=step, tokenizer=tokenizer, trust_code=trust_code)
    if isinstance(found, RunModel):
        loaded = _load_run(found, picked_device)
    else:
        loaded = _load_folder(found, picked_device)
    loaded.model.eval().requires_grad_(False)
    if loaded.autocast and not isinstance(loaded.model, OwnModel):  # a user's code may need its weights in fp32
        cast_linear_layers(loaded.model)
    return loaded


def check_device(name: str | None) -> DeviceChoice:
    """Check that this machine has the --device. The kind in the result is "cpu" or "cuda", never "auto"."""
    choice = parse_device(name)
    if choice.kind == "auto":
        choice = DeviceChoice(devices.default_device().type)
    if choice.kind == "cpu":
        return choice

    gpu = choice.gpu or 0
    devices.check_build(CPU_FLAG, gpu)
    visible = devices.count_gpus()
    if not visible:
        raise UserError(
            f"--device {name} asks for a GPU, but there is no GPU: {devices.why_no_gpu()}. "
            f"Use a machine that has one, or give {CPU_FLAG}."
        )
    if gpu >= visible:
        raise UserError(
            f"--device {name} asks for a GPU that is not visible. The last one is cuda:{visible - 1}. "
            f"Give another GPU, or {CPU_FLAG}."
        )
    return choice


def pick_device(name: str | None, shard: int | None = None) -> torch.device:
    """Return the device for a --device. If that names no single GPU, the shards of a job take the GPUs in turn."""
    choice = check_device(name)
    if choice.gpu is not None:
        return devices.claim(choice.kind, choice.gpu)
    if choice.kind == "cuda" and shard is not None:
        devices.check_build(CPU_FLAG, shard)
        return devices.claim(choice.kind, shard)
    return torch.device(choice.kind)


def cast_linear_layers(model: torch.nn.Module) -> None:
    """Store the linear layers' weights in bf16. Autocast would cast frozen weights again on every call.

    Embeddings and norms stay in fp32, so the results do not change. A tied output layer gets a copy of its own.
    """
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            for name, weight in list(layer.named_parameters()):
                setattr(layer, name, torch.nn.Parameter(weight.bfloat16(), requires_grad=False))


def _load_run(run: RunModel, device: torch.device) -> LoadedModel:
    config = run.trained.manifest.config
    tokenizer = run.trained.tokenizer
    start = run.trained.eos
    if tokenizer and run.trained.inherited.knows_start_token:
        start = _start_token(tokenizer, trained_by_rankwise=True)
    return LoadedModel(
        name=run.name,
        model=run.build(torch.float32),
        tokenizer=tokenizer,
        context=run.context,
        stops=_eos_first(run.trained.eos, run.stops),
        start=start,
        device=device,
        autocast=device.type == "cuda" and config.train.precision != "fp32" and devices.has_fast_bf16(device),
        checkpoint=run.trained.checkpoint,
    )


def _load_folder(found: FolderModel, device: torch.device) -> LoadedModel:
    tokenizer = found.tokenizer()
    if device.type == "cuda":
        model = found.build(dtype=None)
    else:
        model = found.build(torch.float32)
    stops = model.stops if isinstance(model, OwnModel) else as_list(model.generation_config.eos_token_id)
    return LoadedModel(
        name=found.name,
        model=model,
        tokenizer=tokenizer,
        context=found.context or DEFAULT_CONTEXT,
        stops=_eos_first(tokenizer.eos, stops),
        start=_start_token(tokenizer, trained_by_rankwise=found.is_export()),
        device=device,
    )


def _eos_first(eos: int | None, stops: list[int]) -> list[int]:
    """Return all ids that end a text. An empty prompt starts with the first of them."""
    return list(dict.fromkeys(as_list(eos) + stops))


def _start_token(tokenizer: Tokenizer, *, trained_by_rankwise: bool) -> int | None:
    """Return the BOS token, or EOS if there is no BOS, as lm-eval does."""
    bos = tokenizer.settings.get("bos_token")
    # A model that rankwise trained may name a BOS token that it never saw. Its tokenizer then does not add it.
    never_saw_bos = trained_by_rankwise and not tokenizer.backend.post_processor
    if not bos or never_saw_bos:
        return tokenizer.eos
    return tokenizer.backend.token_to_id(bos)
