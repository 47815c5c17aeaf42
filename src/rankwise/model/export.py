"""Exports a run as a Hugging Face model folder.

The folder gets its final name only after transformers has loaded it and has computed the same logits as our model.
"""

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from rankwise import __version__
from rankwise.core import files, lock
from rankwise.core.console import log
from rankwise.data.tokenizer import Tokenizer
from rankwise.errors import JobFailed, UserError
from rankwise.model.hf import WEIGHTS_FILE, hf_name, to_hf_config
from rankwise.model.trained import TrainedModel, open_run

FORMAT = 1
RECEIPT = "rankwise.json"  # says which checkpoint the folder was exported from
TOLERANCE = 1e-4  # for the difference between our logits and those of transformers
SAMPLE_LENGTH = 64
SAMPLE_TEXT = "The  price rose 1234.5%,\n\n\tor so they'd say: naïve 東京."


def export(run: Path, out: Path, *, step: int | None, tokenizer: str | None) -> None:
    """Write a checkpoint of `run` to `out`. Do nothing if `out` already holds that export."""
    trained = open_run(run, step, tokenizer)
    source = _describe_source(trained)
    if (out / RECEIPT).exists() and files.read_json(out / RECEIPT).get("source") == source:
        log.info(f"{out} already holds step {trained.checkpoint.step} of {run}.")
        return
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(
            f"{out} exists and is not empty, and an export never overwrites files. Remove it, or give another --out."
        )
    if trained.tokenizer is None:
        log.warning(f"{run} has no tokenizer, so only the model is exported. To add one, give --tokenizer.")

    out = out.resolve()
    workspace = out.with_name(f".{out.name}.partial")
    with lock.claim(workspace):
        partial = workspace / "model"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            difference = _write_and_check(trained, partial)
            receipt = {"format": FORMAT, "rankwise": __version__, "source": source, "logit_difference": difference}
            files.write_json(partial / RECEIPT, receipt)
            files.publish(partial, out)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    log.info(f"Exported step {trained.checkpoint.step}. In transformers, its logits differ by {difference:.1e}.")


def as_transformers(trained: TrainedModel, dtype: torch.dtype = torch.float32) -> Any:
    """Convert the model to its class in transformers, without writing any file."""
    config = transformers.AutoConfig.for_model(**_hf_config(trained))
    model_class = getattr(transformers, trained.model.shape.architecture.hf_class)
    return model_class.from_pretrained(None, config=config, state_dict=_hf_weights(trained), dtype=dtype)


def _describe_source(trained: TrainedModel) -> dict[str, Any]:
    """Return the part of the receipt that identifies what is exported."""
    return {
        "run": trained.manifest.id,
        "step": trained.checkpoint.step,
        "checkpoint": trained.checkpoint.checksum,
        "tokenizer": trained.tokenizer.fingerprint if trained.tokenizer else None,
    }


def _hf_config(trained: TrainedModel) -> dict[str, Any]:
    eos = trained.tokenizer.eos if trained.tokenizer else None
    return to_hf_config(trained.model.shape, eos)


def _hf_weights(trained: TrainedModel) -> dict[str, Tensor]:
    return {hf_name(name): weight for name, weight in trained.model.weights().items()}


@torch.no_grad()
def _write_and_check(trained: TrainedModel, folder: Path) -> float:
    """Write the export and load it with transformers. Return the largest difference between the two sets of logits."""
    shape = trained.model.shape
    length = min(SAMPLE_LENGTH, shape.context)
    sample = torch.randint(shape.vocab, (2, length), generator=torch.Generator().manual_seed(0))
    our_logits = trained.model.logits(sample)
    _write_model(trained, folder)
    trained.model.to_empty(device="meta")  # so that only one copy of the weights is in memory at a time

    transformers.logging.disable_progress_bar()
    hf_logits = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(sample).logits
    difference = float((our_logits - hf_logits).abs().max())
    if not difference <= TOLERANCE:  # written like this, NaN fails too
        raise _mismatch_error(f"its logits differ from ours by {difference:.1e}, more than {TOLERANCE:.0e}")
    if trained.tokenizer:
        trained.tokenizer.save(folder)
        _check_tokenizer(trained.tokenizer, folder)
    return difference


def _write_model(trained: TrainedModel, folder: Path) -> None:
    files.write_json(folder / "config.json", _hf_config(trained))
    weights_file = folder / WEIGHTS_FILE
    try:
        save_file(_hf_weights(trained), weights_file, {"format": "pt"})
    except SafetensorError as error:
        raise UserError(
            f"The weights could not be written ({error}). Free some space, or give another --out."
        ) from None
    shutil.copymode(folder / "config.json", weights_file)  # safetensors ignores the umask and makes the file private
    files.sync(weights_file)


def _check_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    hf_ids = transformers.AutoTokenizer.from_pretrained(folder).encode(SAMPLE_TEXT, add_special_tokens=False)
    our_ids = tokenizer.encode([SAMPLE_TEXT])[0].tolist()
    if hf_ids != our_ids:
        raise _mismatch_error("its tokenizer gives other ids than the run's tokenizer")


def _mismatch_error(problem: str) -> JobFailed:
    return JobFailed(
        f"transformers {transformers.__version__} loaded the export, but {problem}. Nothing was written, and the run "
        "is unchanged. Try the version of transformers in rankwise's constraints.txt."
    )
