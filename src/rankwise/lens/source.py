"""The model of a fit or of a lens. `rankwise.model` finds and builds it, and this module adds what the lens needs."""

from functools import cached_property
from pathlib import Path

import torch

from rankwise.core import device as devices
from rankwise.core.console import log
from rankwise.errors import UserError
from rankwise.lens.decoder import Decoder
from rankwise.lens.fingerprint import model_fingerprint, own_model_fingerprint
from rankwise.lens.own_decoder import OwnDecoder, find_config
from rankwise.model.custom.hf import explain_load_errors
from rankwise.model.custom.inference import OwnModel
from rankwise.model.find import find_model

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
UNLIMITED_CONTEXT = 2**20  # for a model whose config states no limit
CAUSAL_TOLERANCE = 0.01  # the relative change in a token's residual that counts as seeing the next token


class ModelSource:
    """A model's config, tokenizer and fingerprint. Planning needs only these, so `load` is a separate step."""

    def __init__(self, name: str, tokenizer: str | Path | None = None, *, trust_code: bool = False) -> None:
        tokenizer_name = str(tokenizer) if tokenizer else None
        self._found = find_model(name, tokenizer=tokenizer_name, trust_code=trust_code)
        self.name = name
        self.folder = self._found.folder
        self.config = self._found.config
        self._own: OwnModel | None = None
        if self.config is None:  # only a forward pass shows the sizes of a user's own class
            self._own = self._found.build(None)
            self.config = find_config(name, self._own)
        self.context = self._found.context or UNLIMITED_CONTEXT
        self.tokenizer = self._found.hf_tokenizer()

    @cached_property
    def vocab(self) -> int:
        """The number of token ids that both the tokenizer and the model know. The model may have spare rows."""
        return min(max(self.tokenizer.get_vocab().values()) + 1, self.config.vocab_size)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what the model computes. Making it reads all the weights."""
        with explain_load_errors(self.name):
            if self._own:
                return own_model_fingerprint(self._own.identity, self._found.weights())
            return model_fingerprint(self.config, self._found.weights())

    def load(self, device: torch.device, dtype: str) -> Decoder:
        """Build the model on `device`. `dtype` is "fp32" or "bf16"."""
        if dtype == "bf16" and not devices.has_fast_bf16(device):
            log.warning(f"This {devices.name(device)} only emulates bf16. --dtype fp32 is many times faster.")
        try:
            decoder = self._build_decoder(device, DTYPES[dtype])
        except torch.OutOfMemoryError:
            raise UserError(f"{self.name} does not fit on {device} in {dtype}. Use bf16 or a larger GPU.") from None
        self._check_causal(decoder)
        return decoder

    def check_tokens(self, tokens: list[int]) -> None:
        """Refuse token ids that the model has no embedding for."""
        if max(tokens) >= self.config.vocab_size:
            raise UserError(
                f"A prompt has the token id {max(tokens)}, but {self.name} knows only {self.config.vocab_size}. "
                "Check the tokenizer."
            )

    def _build_decoder(self, device: torch.device, dtype: torch.dtype) -> Decoder:
        if self._own:
            return OwnDecoder(self._own.to(device), self.config, dtype)
        return Decoder(self._found.build_on(device, dtype))

    def _check_causal(self, decoder: Decoder) -> None:
        """Refuse a model such as BERT, which transformers also loads as a causal language model."""
        same_first_token = torch.tensor([[1, 2], [1, 3]])
        first_layer = decoder.residuals(same_first_token, [0])[0]
        one, other = first_layer[:, 0].float().cpu()
        if (one - other).norm() > CAUSAL_TOLERANCE * one.norm():
            raise UserError(f"In {self.name}, a token sees the tokens after it. Give a causal language model.")


def pick_dtype(name: str | None, device: torch.device) -> str:
    """Return the --dtype, or the default for this device."""
    if name:
        return name
    if device.type == "cuda" and devices.has_fast_bf16(device):
        return "bf16"
    return "fp32"
