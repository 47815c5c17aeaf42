"""The checks that a login node can make before a job is queued, in seconds and without torch."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

from rankwise.core.console import format_bytes, log
from rankwise.core.hardware import Hardware
from rankwise.data.epochs import count_epochs_of_sources
from rankwise.errors import UserError
from rankwise.plan.advice import on_repeats
from rankwise.plan.disk import checkpoint_bytes, checkpoints_at_once
from rankwise.plan.layout import choose_layout
from rankwise.store.run import RunFolder
from rankwise.train.job import TrainRequest
from rankwise.train.trial.launch import Trials
from rankwise.train.validation import Corpora, ValidatedRun, check_request


def check(
    run: RunFolder,
    request: TrainRequest,
    hardware: Hardware,
    corpora: Corpora | None = None,
    trials: Trials | None = None,
) -> ValidatedRun | None:
    """Check that the request can run on this hardware. Return None if the run has already finished."""
    validated = check_request(run, request, thorough=False, corpora=corpora, trials=trials)
    if validated.is_finished:
        validated.announce_finished()
        return None
    config = validated.manifest.config
    if config.train.device == "cuda" and hardware.device == "cpu":
        raise UserError("train.device=cuda, but there are no GPUs to run on. Leave that setting out.")
    if config.train.device == "cpu" and hardware.device == "cuda":
        log.info("train.device=cpu, so the job's GPUs will not be used.")
        hardware = replace(hardware, device="cpu", memory=sys.maxsize, bf16=False)
    choose_layout(config, validated.shape, hardware)  # this refuses a run that cannot fit
    warn_of_repeats(validated)
    return validated


def warn_of_repeats(validated: ValidatedRun) -> None:
    """Warn if a run will go through its data too often, unless it only resumes with the length that it had."""
    manifest = validated.manifest
    if validated.saved and validated.saved.config.steps == manifest.config.steps:
        return
    epochs = count_epochs_of_sources(manifest.config, validated.corpus.train, manifest.position)
    for text in on_repeats(manifest.config, epochs, is_branch=manifest.fork is not None):
        log.warning(text)


def check_room(runs: list[ValidatedRun]) -> None:
    """Refuse runs whose checkpoints will not fit on the disk that they share."""
    needed = 0
    largest = 0
    for validated in runs:
        config = validated.manifest.config
        size = checkpoint_bytes(config, validated.shape)
        existing = len(validated.run.checkpoints.steps())
        fork = validated.manifest.fork
        needed += size * max(1, checkpoints_at_once(config, fork.step if fork else 0) - existing)
        largest = max(largest, size)
    folder = _nearest_existing(runs[0].run.checkpoints.folder)
    free = shutil.disk_usage(folder).free
    if needed > free and any(validated.manifest.config.checkpoint.keep_every for validated in runs):
        raise UserError(
            f"Checkpoints of {format_bytes(largest)} will need {format_bytes(needed)} more, with those that are kept "
            f"for good, and {folder} has {format_bytes(free)} free. "
            "Raise checkpoint.keep_every, or give an --out on a larger disk."
        )
    if needed > free:
        raise UserError(
            f"Checkpoints of {format_bytes(largest)} will need {format_bytes(needed)} more "
            f"(checkpoint.keep, and the one being written), and {folder} has {format_bytes(free)} free. "
            "Lower checkpoint.keep, or give an --out on a larger disk."
        )


def _nearest_existing(path: Path) -> Path:
    while not path.exists() and path != path.parent:
        path = path.parent
    return path
