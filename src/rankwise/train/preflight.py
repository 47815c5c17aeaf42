"""The checks of `prepare` that a login node can make, in seconds and without torch, for a job that will queue."""

import operator
import shutil
import sys
from dataclasses import replace

from rankwise.core.console import format_bytes, log
from rankwise.core.hardware import Hardware
from rankwise.errors import UserError
from rankwise.plan.disk import checkpoint_bytes, checkpoints_at_once
from rankwise.plan.layout import choose_layout
from rankwise.store.run import RunFolder
from rankwise.train.prepare import Corpora, TrainRequest, ValidatedRun, check_request


def check(
    run: RunFolder, request: TrainRequest, hardware: Hardware, corpora: Corpora | None = None
) -> ValidatedRun | None:
    """None if the run has already finished."""
    checked = check_request(run, request, thorough=False, corpora=corpora)
    config = checked.manifest.config
    if checked.is_finished():
        return None
    if config.train.device == "cuda" and hardware.device == "cpu":
        raise UserError("train.device=cuda, but there are no GPUs to run on. Leave that setting out.")
    if config.train.device == "cpu" and hardware.device == "cuda":
        log.info("train.device=cpu, so the job's GPUs will stand idle.")
        hardware = replace(hardware, device="cpu", memory=sys.maxsize, bf16=False)
    choose_layout(config, checked.shape, hardware)  # for what it refuses
    return checked


def check_room(runs: list[ValidatedRun]) -> None:
    """They share a disk."""
    sizes = [checkpoint_bytes(each.manifest.config, each.shape) for each in runs]
    counts = [max(1, checkpoints_at_once(each.manifest.config) - len(each.run.checkpoints.steps())) for each in runs]
    first = runs[0].run.checkpoints.folder
    folder = next(path for path in (first, *first.parents) if path.exists())
    needed, free = sum(map(operator.mul, sizes, counts)), shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"Checkpoints of {format_bytes(max(sizes))} will need {format_bytes(needed)} more "
            f"(checkpoint.keep, and the one being "
            f"written), and {folder} has {format_bytes(free)} free. "
            f"Lower checkpoint.keep, or give an --out on a larger disk."
        )
