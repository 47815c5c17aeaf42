"""A run's model, read back from one of its checkpoints."""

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
    """`tokenizer_name` is for a run on bare token files, which has no tokenizer of its own."""
    run = RunFolder(path)
    manifest = run.manifest()
    shape = resolve_shape(manifest.config.model, manifest.config.data.seq_len)
    tokenizer = _open_tokenizer(run, manifest, tokenizer_name)
    if tokenizer_name and tokenizer and tokenizer.vocab > shape.vocab and not manifest.tokenizer:
        log.warning(f"{tokenizer_name} has {tokenizer.vocab} ids, and the model knows only {shape.vocab}.")
    if tokenizer and tokenizer.eos is not None and tokenizer.eos >= shape.vocab:
        tokenizer.eos = None
    with torch.device("meta"):
        model = Transformer(shape)
    model.to_empty(device="cpu")
    rows = {name: weights.Rows(weight, 0) for name, weight in model.weights().items()}
    while True:
        before = run.checkpoints.steps()
        try:
            checkpoint = run.newest_checkpoint() if step is None else run.checkpoints.at(step)
            if checkpoint is None:
                every = manifest.config.checkpoint.every
                raise UserError(f"{path} has no checkpoint yet. It saves every {every} steps, and on `rankwise stop`.")
            weights.load(rows, checkpoint.tensors)
            return TrainedModel(manifest, checkpoint, model, tokenizer)
        except (FileNotFoundError, UserError):
            if run.checkpoints.steps() == before:  # otherwise the run is live, and has replaced it meanwhile
                raise


def _open_tokenizer(run: RunFolder, manifest: RunManifest, name: str | None) -> Tokenizer | None:
    tokenizer = load_tokenizer(name) if name else None
    if manifest.tokenizer:
        if tokenizer and tokenizer.fingerprint != manifest.tokenizer:
            raise UserError(f"{run.path} was trained with another tokenizer than {name}. Leave --tokenizer out.")
        tokenizer = load_tokenizer(str(run.tokenizer.absolute()))
        tokenizer.eos = manifest.eos
    if tokenizer and not manifest.config.model.init_from:
        # This model never saw the start token that some tokenizers add, so prompts must not get one either.
        tokenizer.backend.post_processor = None
    return tokenizer
