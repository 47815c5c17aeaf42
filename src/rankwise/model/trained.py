"""Reading a run's model back from one of its checkpoints."""

from dataclasses import dataclass
from pathlib import Path

import torch

from rankwise.core.console import log
from rankwise.data.tokenizer import Tokenizer, load_tokenizer
from rankwise.errors import UserError
from rankwise.model import weights
from rankwise.model.shape import resolve_shape
from rankwise.model.transformer import Transformer
from rankwise.store.checkpoints import Checkpoint
from rankwise.store.run import RunFolder
from rankwise.store.run_manifest import RunManifest


@dataclass(frozen=True)
class TrainedModel:
    manifest: RunManifest
    checkpoint: Checkpoint
    model: Transformer  # on the CPU, in fp32
    tokenizer: Tokenizer | None


def open_run(path: Path, step: int | None = None, tokenizer_name: str | None = None) -> TrainedModel:
    """Read the checkpoint of `step`, or the newest one.

    `tokenizer_name` is for a run on bare token files, which has no tokenizer of its own.
    """
    run = RunFolder(path)
    manifest = run.manifest()
    shape = resolve_shape(manifest.config.model, manifest.config.data.seq_len)
    tokenizer = _open_tokenizer(run, manifest, tokenizer_name)
    if tokenizer:
        if tokenizer.vocab > shape.vocab and not manifest.tokenizer:
            log.warning(f"{tokenizer_name} has {tokenizer.vocab} ids, but the model knows only {shape.vocab}.")
        if tokenizer.eos is not None and tokenizer.eos >= shape.vocab:
            tokenizer.eos = None
        if not manifest.config.model.init_from:
            # This model never saw the start token that some tokenizers add, so prompts must not get one either.
            tokenizer.backend.post_processor = None

    with torch.device("meta"):
        model = Transformer(shape)
    model.to_empty(device="cpu")
    checkpoint = _load_weights(model, run, manifest, step)
    return TrainedModel(manifest, checkpoint, model, tokenizer)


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


def _load_weights(model: Transformer, run: RunFolder, manifest: RunManifest, step: int | None) -> Checkpoint:
    """Fill the model from a checkpoint. Try again if a live run replaces the checkpoint while it is read."""
    rows = {name: weights.Rows(weight, 0) for name, weight in model.weights().items()}
    while True:
        steps_before = run.checkpoints.steps()
        try:
            checkpoint = _pick_checkpoint(run, manifest, step)
            weights.load(rows, checkpoint.tensors)
            return checkpoint
        except (FileNotFoundError, UserError) as error:
            if run.checkpoints.steps() == steps_before:
                raise
            log.debug("The run's checkpoints changed while one was read: %s", error)


def _pick_checkpoint(run: RunFolder, manifest: RunManifest, step: int | None) -> Checkpoint:
    if step is not None:
        return run.checkpoints.at(step)
    checkpoint = run.newest_checkpoint()
    if checkpoint is None:
        every = manifest.config.checkpoint.every
        raise UserError(f"{run.path} has no checkpoint yet. It saves every {every} steps, and on `rankwise stop`.")
    return checkpoint
