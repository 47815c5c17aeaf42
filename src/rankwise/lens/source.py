"""Where a model comes from: a run, a Hugging Face folder or the hub. Its identity is known without loading it."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from rankwise.core import device, files, hub
from rankwise.core.console import log
from rankwise.core.files import user_path
from rankwise.data.tokenizer import HUB_FILES, LEGACY_FILES
from rankwise.errors import UserError, first_line
from rankwise.lens.decoder import Decoder
from rankwise.lens.fingerprint import function_settings
from rankwise.model.export import as_transformers
from rankwise.model.hf import MODEL_FILES, to_hf_config
from rankwise.model.trained import open_run
from rankwise.store.run import RunFolder

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
LONGEST = 2**20  # for a model that names no limit


class ModelSource:
    def __init__(self, name: str, tokenizer: str | Path | None = None) -> None:
        tokenizer = str(tokenizer) if tokenizer else None
        transformers.logging.disable_progress_bar()
        if not name:
            raise UserError("--model is empty. Give a run, a Hugging Face folder or a hub name.")
        self.name, path = name, user_path(name)
        self._run = open_run(path, tokenizer_name=tokenizer) if RunFolder(path).is_training_run() else None
        if self._run:
            if (own := self._run.tokenizer) is None:
                raise UserError(f"{name} was trained on bare token files. Name their tokenizer with --tokenizer.")
            own.backend.encode_special_tokens = False  # in a prompt, chat markers are meant as markers
            self.folder = path.absolute()
            self.config = transformers.AutoConfig.for_model(**to_hf_config(self._run.model.shape, own.eos))
            self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=own.backend, **own.settings)
            self.context: int = self._run.model.shape.context
            return
        self.folder = hub.fetch(name, MODEL_FILES + LEGACY_FILES).absolute()
        if not (self.folder / "config.json").exists():
            raise UserError(f"{name} is neither a run (no run.json) nor a Hugging Face model (no config.json).")
        with self._explained():
            whole = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            if whole.is_encoder_decoder or type(whole) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                raise UserError(f"{name} is a {whole.model_type} model, not a decoder. Give a causal language model.")
            self.config = whole.get_text_config()
            self.context = getattr(self.config, "max_position_embeddings", None) or LONGEST
            folder = hub.fetch(tokenizer, HUB_FILES + LEGACY_FILES) if tokenizer else self.folder
            if not any((folder / file).exists() for file in ("tokenizer.json", *LEGACY_FILES)):
                raise UserError(f"{tokenizer or name} has no tokenizer files. Name a tokenizer with --tokenizer.")
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the settings and the weights as bf16. It survives export, another precision and renamed tensors."""
        digests = set()  # in which tied weights count once
        with self._explained():
            for name, weight in self._weights():
                if weight.is_floating_point() and not name.endswith(("inv_freq", ".attn.bias", "masked_bias")):
                    raw = weight.to(torch.bfloat16).flatten().view(torch.int16).numpy().data
                    digests.add((*re.findall(r"\.(\d+)\.", name), hashlib.sha256(raw).hexdigest()))
            settings = function_settings(self.config)
        return hashlib.sha256(json.dumps([settings, sorted(digests)], sort_keys=True).encode()).hexdigest()

    def load(self, where: torch.device, dtype: str) -> Decoder:
        if dtype == "bf16" and not device.has_fast_bf16(where):
            log.warning(f"This {device.name(where)} only emulates bf16. --dtype fp32 is many times faster.")
        with self._explained():
            if self._run:
                model = as_transformers(self._run, DTYPES[dtype])
            else:
                model, report = transformers.AutoModelForCausalLM.from_pretrained(
                    self.folder,
                    use_safetensors=True,
                    trust_remote_code=False,
                    dtype=DTYPES[dtype],
                    output_loading_info=True,
                )
                if missing := sorted(report["missing_keys"]):  # which transformers fills with random numbers
                    raise UserError(f"{self.name} lacks the weight {missing[0]}. Save or download the model again.")
        if getattr(self.config, "attn_logit_softcapping", None):  # which the default attention leaves out
            model.set_attn_implementation("eager")
        try:
            decoder = Decoder(model.to(where))
        except torch.OutOfMemoryError:
            raise UserError(f"{self.name} does not fit on {where} in {dtype}. Use bf16 or a larger GPU.") from None
        self._check_causal(decoder)
        return decoder

    def check_tokens(self, tokens: list[int]) -> None:
        if max(tokens) >= self.config.vocab_size:
            raise UserError(
                f"A prompt has the token id {max(tokens)}, and {self.name} knows only {self.config.vocab_size}. "
                "Check the tokenizer."
            )

    def _check_causal(self, decoder: Decoder) -> None:
        """transformers also loads BERT and its kin as causal language models."""
        one, other = decoder.residuals(torch.tensor([[1, 2], [1, 3]]), [0])[0][:, 0].float().cpu()
        if (one - other).norm() > 0.01 * one.norm():
            raise UserError(f"In {self.name} a token sees those after it. Give a causal language model.")

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        if self._run:
            yield from self._run.model.weights().items()
            return
        index, names = self.folder / "model.safetensors.index.json", {"model.safetensors"}
        if not (self.folder / "model.safetensors").exists():
            if not index.exists():
                raise UserError(
                    f"{self.name} has no model.safetensors, and pickled weights are not read. "
                    "Load it in transformers and write it again with save_pretrained."
                )
            names = set(files.read_json(index)["weight_map"].values())
        for name in names:
            with safe_open(self.folder / name, "pt") as file:
                yield from ((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # from transformers, safetensors or tokenizers, with no common base
            raise UserError(f"{self.name} did not load as a causal language model: {first_line(error)}") from None


def check_device(name: str | None) -> tuple[str, int | None]:
    """The kind, and the GPU's number if there is one in `name`. None and "auto" are a GPU where there is one."""
    kind, _, index = (device.default_device().type if name in (None, "auto") else str(name)).partition(":")
    if kind == "cuda":
        device.check_build("--device cpu", int(index or 0))
    if kind == "cuda" and int(index or 0) >= (gpus := device.count_gpus()):
        reason = f"only {gpus} are visible" if gpus else device.why_no_gpu()
        raise UserError(f"--device {name} asks for a GPU, and {reason}. Give another, or --device cpu.")
    return kind, int(index) if index else None


def pick_device(name: str | None, shard: int = 0) -> torch.device:
    kind, index = check_device(name)
    if kind == "cuda" and index is None:
        device.check_build("--device cpu", shard)
    return device.claim(kind, shard if index is None else index)


def pick_dtype(name: str | None, where: torch.device) -> str:
    return name or ("bf16" if where.type == "cuda" and device.has_fast_bf16(where) else "fp32")
