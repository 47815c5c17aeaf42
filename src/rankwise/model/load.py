"""What MODEL names, ready to run. Runs and Hugging Face models alike go through transformers, which has a KV cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from rankwise.core import device as devices
from rankwise.core import hub
from rankwise.core.files import user_path
from rankwise.data.tokenizer import LEGACY_FILES, Tokenizer, load_tokenizer
from rankwise.errors import UserError, first_line
from rankwise.model.export import RECEIPT, as_transformers
from rankwise.model.hf import MODEL_FILES
from rankwise.model.trained import open_run
from rankwise.store.checkpoints import Checkpoint
from rankwise.store.run import RunFolder

USUAL_CONTEXT = 2048  # for a model whose config states none


@dataclass(frozen=True)
class LoadedModel:
    name: str
    model: Any  # one of transformers' causal language models, on the CPU until `running`
    tokenizer: Tokenizer | None  # None for a run on bare token files
    context: int
    stops: list[int]  # the ids that end a text
    start: int | None  # the id that a text follows, as the model was trained
    device: torch.device
    autocast: bool = False
    checkpoint: Checkpoint | None = None  # of a run

    @property
    def vocab(self) -> int:
        return self.model.get_input_embeddings().num_embeddings

    def needed_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError(
                f"{self.name} was trained on bare token files. Name the tokenizer that made them with --tokenizer."
            )
        return self.tokenizer

    @contextmanager
    def running(self) -> Iterator[None]:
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
                f"{self.name} ran out of GPU memory ({error!s:.200}). Use a free GPU, a lower --batch, or --device cpu."
            ) from None

    def diverged(self) -> UserError:
        return UserError(f"{self.name} gives logits that are not finite: it has diverged. Use an earlier checkpoint.")


def load_model(
    name: str, *, step: int | None = None, tokenizer: str | None = None, device: str = "auto"
) -> LoadedModel:
    """`name` is a run, a Hugging Face folder or a hub name."""
    transformers.logging.disable_progress_bar()
    where = devices.choose(device)
    if RunFolder(user_path(name)).is_training_run():
        loaded = _from_run(name, step, tokenizer, where)
    elif step is not None:
        raise UserError(f"--step {step} picks a checkpoint of a run, and {name} is not one. Leave it out.")
    else:
        loaded = _from_hf(name, tokenizer, where)
    loaded.model.eval().requires_grad_(False)
    if loaded.autocast:
        cast_linear_layers(loaded.model)
    return loaded


def cast_linear_layers(model: torch.nn.Module) -> None:
    """Store in bf16 the weights that autocast would cast on every call: it keeps its casts only of trainable ones.

    Embeddings and norms stay in fp32, so the results do not change. A tied output layer gets a copy of its own.
    """
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            for name, weight in list(layer.named_parameters()):
                setattr(layer, name, torch.nn.Parameter(weight.bfloat16(), requires_grad=False))


def _from_run(name: str, step: int | None, tokenizer_name: str | None, device: torch.device) -> LoadedModel:
    trained = open_run(user_path(name), step, tokenizer_name)
    config, tokenizer = trained.manifest.config, trained.tokenizer
    eos = tokenizer.eos if tokenizer else None
    return LoadedModel(
        name,
        as_transformers(trained),
        tokenizer,
        trained.model.shape.context,
        stops=[] if eos is None else [eos],
        start=_start(tokenizer, is_ours=True) if tokenizer and config.model.init_from else eos,
        device=device,
        autocast=device.type == "cuda" and config.train.precision != "fp32" and devices.has_fast_bf16(device),
        checkpoint=trained.checkpoint,
    )


def _from_hf(name: str, tokenizer_name: str | None, device: torch.device) -> LoadedModel:
    folder = hub.fetch(name, MODEL_FILES + LEGACY_FILES)
    if not (folder / "config.json").exists():
        raise UserError(f"{name} is neither a run (no run.json) nor a Hugging Face model (no config.json).")
    tokenizer = load_tokenizer(tokenizer_name or str(folder.absolute()))
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            use_safetensors=True,
            trust_remote_code=False,
            dtype="auto" if device.type == "cuda" else torch.float32,
        )
    except Exception as error:  # from transformers, safetensors or the hub client, with no common base
        reason = first_line(error)
        raise UserError(f"{name} did not load as a causal language model with safetensors weights: {reason}") from None
    ends = model.generation_config.eos_token_id
    stops = [end for end in [tokenizer.eos, *(ends if isinstance(ends, list) else [ends])] if end is not None]
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or USUAL_CONTEXT
    return LoadedModel(
        name, model, tokenizer, context, stops, _start(tokenizer, is_ours=(folder / RECEIPT).exists()), device
    )


def _start(tokenizer: Tokenizer, *, is_ours: bool) -> int | None:
    """BOS, else EOS, as lm-eval has it. A model of ours may name a BOS that it never saw, and then does not add it."""
    bos = None if is_ours and not tokenizer.backend.post_processor else tokenizer.settings.get("bos_token")
    return tokenizer.backend.token_to_id(bos) if bos else tokenizer.eos
