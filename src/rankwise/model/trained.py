"""Reading a run's model back from one of its checkpoints."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from rankwise.config import Config
from rankwise.core.console import log
from rankwise.data.rendering.prompt import ChatPrompter
from rankwise.data.tokenizer import Tokenizer, load_tokenizer
from rankwise.errors import UserError, ignore
from rankwise.model import weights
from rankwise.model.custom.build import keeping_generators
from rankwise.model.custom.restore import build_trained
from rankwise.model.inherited import Inherited, read_inherited
from rankwise.model.shape import resolve_shape
from rankwise.model.transformer import Transformer
from rankwise.own_code.kept import runnable_config
from rankwise.store.checkpoints import Checkpoint
from rankwise.store.run import RunFolder
from rankwise.store.run_manifest import RunManifest


@dataclass(frozen=True)
class TrainedModel:
    run: RunFolder
    manifest: RunManifest
    checkpoint: Checkpoint
    model: Any  # the built-in decoder, a transformers model or the user's own. It is on the CPU, in fp32
    tokenizer: Tokenizer | None
    inherited: Inherited

    @property
    def config(self) -> Config:
        return self.manifest.config

    @property
    def eos(self) -> int | None:
        """The id that ended each document in training."""
        return self.tokenizer.eos if self.tokenizer else None

    @property
    def context(self) -> int:
        """The most tokens that the model was trained on, in this run or before it."""
        model = self.config.model
        context = max(model.context or 0, self.config.data.seq_len)
        if model.hf_config is None:
            return context
        config = self.model.config.get_text_config()
        stated = getattr(config, "max_position_embeddings", None) or context
        if self.inherited.is_published and model.context is None:
            context = max(context, stated)
        if not getattr(config, "rope_parameters", None):  # it may have learnt each position
            context = min(context, stated)
        return max(context, self.config.data.seq_len)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """The content of generation_config.json. Generation stops at the end of a document, or of a chat's turn."""
        stops = [] if self.eos is None else [self.eos]
        if self.tokenizer and self.tokenizer.settings.get("chat_template"):
            with ignore(UserError):  # a broken template matters only to --chat, which reports it
                stops += ChatPrompter(self.tokenizer).end_of_turn()
        return self.inherited.generation_config(stops)


def open_run(
    path: Path, step: int | None = None, tokenizer_name: str | None = None, *, trust_code: bool = False
) -> TrainedModel:
    """Read the checkpoint of `step`, or the newest one.

    `tokenizer_name` is for a run on bare token files, which has no tokenizer of its own.
    """
    run = RunFolder(path)
    manifest = run.manifest()
    runs_no_code = manifest.config.model.code is None  # the user's loss and optimizer are only for training
    config = runnable_config(run, trust_code=trust_code or runs_no_code)
    inherited = read_inherited(run)
    tokenizer = _open_tokenizer(run, manifest, tokenizer_name)
    if tokenizer:
        _adapt_tokenizer(tokenizer, manifest, inherited)
    checkpoint, model = _load_model(run, config, step)
    return TrainedModel(run, manifest, checkpoint, model.eval(), tokenizer, inherited)


def _open_tokenizer(run: RunFolder, manifest: RunManifest, name: str | None) -> Tokenizer | None:
    """Return the run's own tokenizer if it has one, and else the one that the user named."""
    named = load_tokenizer(name) if name else None
    if not manifest.tokenizer:
        return named
    if named and named.fingerprint != manifest.tokenizer:
        raise UserError(f"{run.path} was trained with another tokenizer than {name}. Leave --tokenizer out.")
    tokenizer = load_tokenizer(str(run.tokenizer.absolute()))
    tokenizer.eos = manifest.eos
    return tokenizer


def _adapt_tokenizer(tokenizer: Tokenizer, manifest: RunManifest, inherited: Inherited) -> None:
    """Keep the tokenizer from adding tokens that the model does not know."""
    vocab = manifest.config.model.vocab
    assert vocab is not None
    if tokenizer.vocab > vocab and not manifest.tokenizer:
        log.warning(f"{tokenizer.name} has {tokenizer.vocab} ids, but the model knows only {vocab}.")
    if tokenizer.eos is not None and tokenizer.eos >= vocab:
        tokenizer.eos = None
    if not inherited.knows_start_token:
        tokenizer.backend.post_processor = None


def _load_model(run: RunFolder, config: Config, step: int | None) -> tuple[Checkpoint, Any]:
    """Build the model from a checkpoint. Try again if a live run replaces the checkpoint while it is read."""
    while True:
        steps_before = run.checkpoints.steps()
        try:
            checkpoint = _pick_checkpoint(run, config, step)
            return checkpoint, _build_model(run, config, checkpoint)
        except (FileNotFoundError, UserError) as error:
            if run.checkpoints.steps() == steps_before:
                raise
            log.debug("The run's checkpoints changed while one was read: %s", error)


def _build_model(run: RunFolder, config: Config, checkpoint: Checkpoint) -> Any:
    if not config.model.is_builtin:
        with keeping_generators():
            return build_trained(config, run, checkpoint)
    with torch.device("meta"):
        model = Transformer(resolve_shape(config.model, config.data.seq_len))
    model.to_empty(device="cpu")
    weights.load({name: weights.Rows(weight, 0) for name, weight in model.weights().items()}, checkpoint.tensors)
    return model


def _pick_checkpoint(run: RunFolder, config: Config, step: int | None) -> Checkpoint:
    if step is not None:
        return run.checkpoints.at(step)
    checkpoint = run.newest_checkpoint()
    if checkpoint is None:
        every = config.checkpoint.every
        raise UserError(f"{run.path} has no checkpoint yet. It saves every {every} steps, and on `rankwise stop`.")
    return checkpoint
