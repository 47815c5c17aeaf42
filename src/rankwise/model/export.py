"""A run to a Hugging Face model folder, which gets its name only after transformers has loaded it and agreed."""

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file

from rankwise import __version__
from rankwise.core import files, lock
from rankwise.core.console import log
from rankwise.data.tokenizer import Tokenizer
from rankwise.errors import JobFailed, UserError
from rankwise.model.hf import hf_name, to_hf_config
from rankwise.model.trained import TrainedModel, open_run

FORMAT = 1
RECEIPT = "rankwise.json"
TOLERANCE = 1e-4
PROBE_LENGTH = 64
PROBE_TEXT = "The  price rose 1234.5%,\n\n\tor so they'd say: naïve 東京."


def export(run: Path, out: Path, *, step: int | None, tokenizer: str | None) -> None:
    trained = open_run(run, step, tokenizer)
    source = {
        "run": trained.manifest.id,
        "step": trained.checkpoint.step,
        "checkpoint": trained.checkpoint.checksum,
        "tokenizer": trained.tokenizer and trained.tokenizer.fingerprint,
    }
    if (out / RECEIPT).exists() and files.read_json(out / RECEIPT).get("source") == source:
        log.info(f"{out} already holds step {trained.checkpoint.step} of {run}.")
        return
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(
            f"{out} exists and is not empty; an export overwrites nothing. Remove it or give another --out."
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
    log.info(f"Exported step {trained.checkpoint.step}. transformers' logits differ from ours by {difference:.1e}.")


def as_transformers(trained: TrainedModel, dtype: torch.dtype = torch.float32) -> Any:
    """The model as transformers' class for it, without writing anything."""
    eos = trained.tokenizer.eos if trained.tokenizer else None
    config = transformers.AutoConfig.for_model(**to_hf_config(trained.model.shape, eos))
    state = {hf_name(name): weight for name, weight in trained.model.weights().items()}
    kind = getattr(transformers, config.architectures[0])
    return kind.from_pretrained(None, config=config, state_dict=state, dtype=dtype)


@torch.no_grad()
def _write_and_check(trained: TrainedModel, folder: Path) -> float:
    """Returns the largest difference between our logits and transformers'."""
    model, shape, tokenizer = trained.model, trained.model.shape, trained.tokenizer
    probe = torch.randint(
        shape.vocab, (2, min(PROBE_LENGTH, shape.context)), generator=torch.Generator().manual_seed(0)
    )
    ours = model.logits(probe)
    files.write_json(folder / "config.json", to_hf_config(shape, tokenizer.eos if tokenizer else None))
    stored = folder / "model.safetensors"
    try:
        save_file({hf_name(name): weight for name, weight in model.weights().items()}, stored, {"format": "pt"})
    except SafetensorError as error:
        raise UserError(
            f"The weights could not be written ({error}). Free some space, or give another --out."
        ) from None
    shutil.copymode(folder / "config.json", stored)  # safetensors makes it private, whatever the umask
    files.sync(stored)
    model.to_empty(device="meta")  # one copy in memory at a time

    transformers.logging.disable_progress_bar()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(probe).logits
    difference = float((ours - theirs).abs().max())
    if not difference <= TOLERANCE:
        raise _disagreement(f"its logits differ from ours by {difference:.1e}, more than {TOLERANCE:.0e}")
    if tokenizer:
        tokenizer.save(folder)
        _check_tokenizer(tokenizer, folder)
    return difference


def _check_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    theirs = transformers.AutoTokenizer.from_pretrained(folder).encode(PROBE_TEXT, add_special_tokens=False)
    if theirs != tokenizer.encode([PROBE_TEXT])[0].tolist():
        raise _disagreement("its tokenizer gives other ids than the run's")


def _disagreement(what: str) -> JobFailed:
    return JobFailed(
        f"transformers {transformers.__version__} loaded the export, but {what}. Nothing was written, and the run is "
        "unharmed. Try the version of transformers in rankwise's constraints.txt."
    )
