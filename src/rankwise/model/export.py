"""Exports a run as a Hugging Face model folder, as a user's own model with its code, or as an adapter for PEFT.

A model's folder gets its final name only after it has been loaded again and has computed the same logits as the run.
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
from rankwise.model import adapter as adapters
from rankwise.model import convert
from rankwise.model.custom import exported
from rankwise.model.custom.hf import load_folder, quiet
from rankwise.model.custom.restore import build_exported, list_stored_tensors
from rankwise.model.custom.wrapper import logits_of
from rankwise.model.hf import WEIGHTS_FILE
from rankwise.model.inherited import GENERATION_FILE, RECEIPT
from rankwise.model.trained import TrainedModel, open_run
from rankwise.store.run import RunFolder

FORMAT = 1
TOLERANCE = 1e-4  # for the difference between the run's logits and those of the export
SAMPLE_LENGTH = 64
SAMPLE_TEXT = "The  price rose 1234.5%,\n\n\tor so they'd say: naïve 東京."
MODEL_INPUTS = ["input_ids", "attention_mask"]  # transformers 4 would add token_type_ids, which `generate` refuses


def export(run: Path, out: Path, *, step: int | None, tokenizer: str | None, adapter: bool, trust_code: bool) -> None:
    """Write a checkpoint of `run` to `out`. Do nothing if `out` already holds that export."""
    if adapter and not RunFolder(run).manifest().config.lora.rank:
        raise UserError(f"--adapter exports the adapters of LoRA, but {run} has no lora.rank. Leave --adapter out.")
    trained = open_run(run, step, tokenizer, trust_code=trust_code)
    source = _describe_source(trained, adapter)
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
            receipt = {"format": FORMAT, "rankwise": __version__, "source": source, "context": trained.context}
            difference = _write_and_check(trained, partial, adapter)
            files.write_json(partial / RECEIPT, receipt | {"logit_difference": difference})
            files.publish(partial, out)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    _announce(trained, difference)


def _describe_source(trained: TrainedModel, adapter: bool) -> dict[str, Any]:
    """Return the part of the receipt that identifies what is exported."""
    source = {
        "run": trained.manifest.id,
        "step": trained.checkpoint.step,
        "checkpoint": trained.checkpoint.checksum,
        "tokenizer": trained.tokenizer.fingerprint if trained.tokenizer else None,
    }
    if adapter:
        source["adapter"] = True
    return source


def _announce(trained: TrainedModel, difference: float | None) -> None:
    step = trained.checkpoint.step
    if difference is None:
        log.info(f"Exported the adapters of step {step}. {adapters.describe_base(trained)}")
    elif trained.config.model.code:
        log.info(f"Exported step {step} with its code. Built from that code, its logits differ by {difference:.1e}.")
    else:
        log.info(f"Exported step {step}. In transformers, its logits differ by {difference:.1e}.")


@torch.no_grad()
def _write_and_check(trained: TrainedModel, folder: Path, adapter: bool) -> float | None:
    """Write the export. Return the largest difference between its logits and the run's, or None for an adapter."""
    files.write_json(folder / GENERATION_FILE, trained.generation_config)
    difference = None
    if adapter:
        files.write_json(folder / adapters.CONFIG_FILE, adapters.make_config(trained))
        _write_weights(adapters.read_weights(trained), folder / adapters.WEIGHTS_FILE)
    else:
        difference = _write_model(trained, folder)
    if trained.tokenizer:
        _write_tokenizer(trained, trained.tokenizer, folder)
    return difference


def _write_model(trained: TrainedModel, folder: Path) -> float:
    """Write the model and load it again. Return the largest difference between the two sets of logits."""
    sample = _draw_sample(trained)
    if trained.config.model.code:
        expected = logits_of(trained.model(sample))
        _write_weights(list_stored_tensors(trained.model), folder / WEIGHTS_FILE)
        found = logits_of(build_exported(exported.write_code(trained.run, folder).config, folder).eval()(sample))
    else:
        expected = trained.model.logits(sample) if trained.config.model.is_builtin else trained.model(sample).logits
        _write_hf_config(trained, folder)
        _write_weights(convert.hf_weights(trained), folder / WEIGHTS_FILE)
        trained.model.to_empty(device="meta")  # so that only one copy of the weights is in memory at a time
        with quiet():
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        found = load_folder("The export", folder, config, torch.float32)(sample).logits

    vocab = trained.config.model.vocab  # further columns are padding, and may be infinite
    difference = float((expected - found)[..., :vocab].abs().max())
    if not difference <= TOLERANCE:  # written like this, NaN fails too
        raise _mismatch_error(trained, f"its logits differ from ours by {difference:.1e}, more than {TOLERANCE:.0e}")
    return difference


def _draw_sample(trained: TrainedModel) -> Tensor:
    config = trained.config
    assert config.model.vocab is not None
    length = config.data.seq_len if config.model.code else min(SAMPLE_LENGTH, trained.context)
    return torch.randint(config.model.vocab, (2, length), generator=torch.Generator().manual_seed(0))


def _write_hf_config(trained: TrainedModel, folder: Path) -> None:
    if trained.config.model.is_builtin:
        files.write_json(folder / "config.json", convert.builtin_config(trained))
        return
    config = trained.model.config
    config.architectures = [type(trained.model).__name__]
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = torch.float32
    vars(config).pop("auto_map", None)  # it names code that is not in the export
    if trained.eos is not None:
        config.get_text_config().eos_token_id = trained.inherited.special_ids(trained.eos)["eos_token_id"]
    files.write_atomic(folder / "config.json", config.to_json_string())


def _write_weights(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"})
    except SafetensorError as error:
        raise UserError(
            f"The weights could not be written ({error}). Free some space, or give another --out."
        ) from None
    shutil.copymode(file.parent / GENERATION_FILE, file)  # safetensors ignores the umask and makes the file private
    files.sync(file)


def _write_tokenizer(trained: TrainedModel, tokenizer: Tokenizer, folder: Path) -> None:
    settings: dict[str, Any] = {"model_max_length": trained.context, "model_input_names": MODEL_INPUTS}
    settings |= trained.inherited.tokenizer
    settings["model_max_length"] = max(settings["model_max_length"], trained.config.data.seq_len)
    tokenizer.settings |= settings
    tokenizer.save(folder)
    with quiet():
        hf_tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        hf_ids = hf_tokenizer.encode(SAMPLE_TEXT, add_special_tokens=False)
    if hf_ids != tokenizer.encode([SAMPLE_TEXT])[0].tolist():
        raise JobFailed(_blame_transformers("its tokenizer gives other ids than the run's tokenizer"))


def _mismatch_error(trained: TrainedModel, problem: str) -> JobFailed:
    if not trained.config.model.code:
        return JobFailed(_blame_transformers(problem))
    return JobFailed(
        f"The export was built again from its code, but {problem}. Nothing was written, and the run is unchanged. "
        "In eval mode the model must draw no random numbers, and all that it learns must be in its state_dict."
    )


def _blame_transformers(problem: str) -> str:
    return (
        f"transformers {transformers.__version__} loaded the export, but {problem}. Nothing was written, and the run "
        "is unchanged. Try the version of transformers in rankwise's constraints.txt."
    )
