"""A lens together with its model: from a prompt to what each layer is disposed to say."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from rankwise.core.console import log
from rankwise.data.chat import Turns, Unusable
from rankwise.data.documents import SURROGATE
from rankwise.errors import UserError
from rankwise.lens import checkpoint
from rankwise.lens.accumulator import JacobianSums, spell
from rankwise.lens.fingerprint import tokenizer_fingerprint
from rankwise.lens.folder import FitFolder
from rankwise.lens.options import Options, parse_layers
from rankwise.lens.outcomes import Reading
from rankwise.lens.prompts import chat_text
from rankwise.lens.source import ModelSource, pick_device, pick_dtype

USUAL_SKIP = 16  # for a file that does not say


class Lens:
    """`matrices` has J for each fitted layer, in fp32."""

    def __init__(self, path: Path, model: str, options: Options, *, any_model: bool) -> None:
        sums, where = _load(path), pick_device(options.device)
        self._source = ModelSource(model, options.tokenizer)
        _check_model(sums, path, self._source, any_model)
        if (fitted := sums.origin.settings.get("tokenizer")) and fitted != tokenizer_fingerprint(
            self._source.tokenizer
        ):
            log.warning(f"{path} was fitted with another tokenizer. --tokenizer names the one to use.")
        self.decoder, self.tokenizer = (
            self._source.load(where, pick_dtype(options.dtype, where)),
            self._source.tokenizer,
        )
        self.matrices = {layer: (total / sums.count).to(where) for layer, total in sums.total.items()}
        self.name, self.prompts = Path(model).name or model, sums.count
        self.vocab = min(max(self.tokenizer.get_vocab().values()) + 1, self.decoder.config.vocab_size)
        self.last_layer = len(self.decoder.blocks) - 1
        skip = sums.origin.settings.get("skip_first", USUAL_SKIP)
        first = skip if sums.imported else min(prompt.start for prompt in sums.prompts.values())
        self.fitted = range(first, sums.origin.settings.get("max_seq_len", 2**31) - 1)  # positions
        self.spell = cache(self._spell)

    def __repr__(self) -> str:
        return f"Lens({self.name}, layers {spell(list(self.matrices))}, {self.prompts} prompts)"

    def encode(self, prompt: str | Turns) -> list[int]:
        if SURROGATE.search(prompt if isinstance(prompt, str) else "".join(content for _, content in prompt)):
            raise UserError(f"The prompt {prompt!r:.80} is not valid UTF-8. Check the terminal's encoding.")
        if not isinstance(prompt, str) and not self.tokenizer.chat_template:
            raise UserError(f"{self.name} has no chat template. Give the prompt as plain text.")
        try:
            text = prompt if isinstance(prompt, str) else chat_text(self.tokenizer, prompt)
        except Unusable as reason:
            raise UserError(f"The prompt was {reason}. Give it as plain text.") from None
        tokens = self.tokenizer.encode(text, add_special_tokens=isinstance(prompt, str), verbose=False)
        if not 0 < len(tokens) <= self._source.context:
            raise UserError(
                f"The prompt {text!r:.60} has {len(tokens):,} tokens. {self.name} takes 1 to {self._source.context:,}."
            )
        self._source.check_tokens(tokens)
        return tokens

    def pick_layers(self, given: str | Sequence[int] | None) -> list[int]:
        layers = list(self.matrices) if given is None else parse_layers(given, self.last_layer + 1)
        if absent := [layer for layer in layers if layer not in self.matrices]:
            raise UserError(f"The lens has no layer {absent[0]}. Choose among {spell(list(self.matrices))}.")
        return layers

    def residuals(self, tokens: list[int], layers: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """[layer, position, width] through the lens and as they are, and the last block's [position, width]."""
        found = self.decoder.residuals(self.decoder.batch(tokens), {*layers, self.last_layer})
        plain = torch.cat([found[layer] for layer in layers]).float()
        if not plain.isfinite().all():
            raise UserError(f"{self.name} gives numbers that are not finite: it has diverged. Use other weights.")
        carried = torch.stack([rows @ self.matrices[layer].T for layer, rows in zip(layers, plain, strict=True)])
        return carried, plain, found[self.last_layer][0].float()

    def logits(self, residuals: Tensor) -> Tensor:
        return self.decoder.unembed(residuals)[..., : self.vocab].cpu()  # the model may have spare rows

    def read(self, tokens: list[int], layers: list[int], positions: Sequence[int] | None, logit_lens: bool) -> Reading:
        places = list(range(len(tokens)) if positions is None else positions)
        if not places or not all(-len(tokens) <= place < len(tokens) for place in places):
            raise UserError(f"The positions {places} are not all in the prompt, which has {len(tokens)} tokens.")
        carried, plain, last = self.residuals(tokens, layers)
        logits = self.logits((plain if logit_lens else carried)[:, places])
        top = {layer: list(map(self.spell, row)) for layer, row in zip(layers, logits.argmax(-1).tolist(), strict=True)}
        spelled = [self.spell(tokens[place]) for place in places]
        return Reading(tokens=spelled, layers=layers, logits=logits, model_logits=self.logits(last[places]), top=top)

    def _spell(self, token: int) -> str:
        """A token as text, with its leading space. Part of a character is shown as its bytes, such as \\xe6\\x9d."""
        anchor = self.tokenizer.encode("a", add_special_tokens=False)[-1:]  # SentencePiece drops a text's first space
        before, whole = (
            self.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (anchor, [*anchor, token])
        )
        text = whole.removeprefix(before)
        piece = self.tokenizer.convert_ids_to_tokens(token) or f"<{token}>"
        if "\ufffd" in text and all(char in BYTES for char in piece) and not piece.isascii():
            return bytes(BYTES[char] for char in piece).decode(errors="backslashreplace")
        return text if text and "\ufffd" not in text else piece


# Byte-level tokenizers spell a printable byte as that character, and the others, in order, from 256 up.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTES = {chr(256 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte): byte for byte in range(256)}


def _load(path: Path) -> JacobianSums:
    sums = _fullest(FitFolder(path)) if path.is_dir() else checkpoint.load(path)
    if not sums.count:
        raise UserError(f"{path} has no prompts in it. Let its fit run for longer.")
    return sums


def _fullest(folder: FitFolder) -> JacobianSums:
    """The lens, unless it is still to be written or the fit has gone on since."""
    saved = folder.shard_checkpoints() or [folder.checkpoint] * folder.checkpoint.exists()
    lens = checkpoint.load(folder.lens) if folder.lens.exists() else None
    if lens and all(path.stat().st_mtime <= folder.lens.stat().st_mtime for path in saved):
        return lens
    if not saved:
        raise UserError(
            f"{folder.path} has no {folder.lens.name} and no checkpoint yet. Give a fit's folder or a lens file."
        )
    sums = checkpoint.merge(saved)
    if lens and lens.count >= sums.count:
        return lens
    log.info(f"The fit in {folder.path} has not finished. Reading the {sums.count:,} prompts that it has saved.")
    return sums


def _check_model(sums: JacobianSums, path: Path, source: ModelSource, any_model: bool) -> None:
    width, blocks = source.config.hidden_size, source.config.num_hidden_layers
    if sums.origin.settings["d_model"] != width or max(sums.total) >= blocks:
        raise UserError(
            f"{path} has a width of {sums.origin.settings['d_model']} and goes up to layer {max(sums.total)}; "
            f"{source.name} has {width} and {blocks} layers. Give the --model that it was fitted on."
        )
    if not (fitted := sums.origin.model):
        log.info(f"{path} does not say what model it is for; its size suits {source.name}.")
    elif not any_model and fitted.fingerprint != source.fingerprint:
        raise UserError(
            f"{path} was fitted on {fitted.name} ({fitted.fingerprint[:8]}), and {source.name} has other weights or "
            f"another config ({source.fingerprint[:8]}). Give that model, or --any-model to use the lens all the same."
        )
