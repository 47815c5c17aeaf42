"""A lens together with its model: from a prompt to the tokens that each layer predicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from rankwise.core.console import log
from rankwise.core.units import format_ranges
from rankwise.data.chat import Turns, Unusable
from rankwise.data.documents import SURROGATE
from rankwise.data.loss.check import check_with_transformers
from rankwise.errors import UserError
from rankwise.lens import checkpoint
from rankwise.lens.accumulator import JacobianSums
from rankwise.lens.fingerprint import tokenizer_fingerprint
from rankwise.lens.folder import FitFolder
from rankwise.lens.options import Options, parse_layers
from rankwise.lens.outcomes import Reading
from rankwise.lens.prompts import apply_chat_template
from rankwise.lens.source import ModelSource, pick_dtype
from rankwise.lens.token_text import format_words, token_text
from rankwise.lens.words import find_token
from rankwise.model.load import pick_device

# These stand in for settings that a file of the reference library does not have.
ASSUMED_SKIP_FIRST = 16
ASSUMED_MAX_SEQ_LEN = 2**31


@dataclass(frozen=True)
class Residuals:
    """A prompt's residual stream, in fp32."""

    jacobian: Tensor  # [layer, position, width], multiplied by each layer's J
    plain: Tensor  # [layer, position, width], as the logit lens reads it
    final: Tensor  # [position, width], after the last block


class Lens:
    """A lens with its model loaded. `matrices` has J for each fitted layer, in fp32.

    After a fit with --tokens, a layer's matrix has only those tokens' lens vectors as its rows.
    """

    def __init__(self, path: Path, model: str, options: Options, *, any_model: bool) -> None:
        sums = _load_sums(path)
        device = pick_device(options.device)
        self._source = ModelSource(model, options.tokenizer, trust_code=options.trust_code)
        _check_model(sums, path, self._source, any_model)
        _warn_of_other_tokenizer(sums, path, self._source)

        self.name = Path(model).name or model
        self.decoder = self._source.load(device, pick_dtype(options.dtype, device))
        self.last_layer = len(self.decoder.blocks) - 1
        self.tokenizer = self._source.tokenizer
        self.token_text = cache(partial(token_text, self.tokenizer))
        self.vocab = self._source.vocab
        self.context = self._source.context
        self.stops = {*self.decoder.stops, self.tokenizer.eos_token_id}

        self.matrices = {layer: (total / sums.count).to(device) for layer, total in sums.total.items()}
        self.prompts = sums.count
        self.fitted_positions = _fitted_positions(sums)
        self.is_full = not sums.origin.tokens
        self._fitted_tokens = sums.origin.tokens

    def __repr__(self) -> str:
        return f"Lens({self.name}, layers {format_ranges(self.matrices)}, {self.prompts} prompts)"

    def encode(self, prompt: str | Turns) -> list[int]:
        """Tokenize a text or a chat, and check that the model can read it."""
        if isinstance(prompt, str):
            _check_unicode(prompt)
            text = prompt
        else:
            text = self._chat_text(prompt)
        tokens = self.tokenizer.encode(text, add_special_tokens=isinstance(prompt, str), verbose=False)
        check_with_transformers(self.tokenizer, [text], tokens)
        context = self.context
        if not 0 < len(tokens) <= context:
            raise UserError(f"The prompt {text!r:.60} has {len(tokens):,} tokens. {self.name} takes 1 to {context:,}.")
        self._source.check_tokens(tokens)
        return tokens

    def pick_layers(self, given: str | Sequence[int] | None) -> list[int]:
        """Return the layers of --layers, or all fitted layers."""
        if given is None:
            return list(self.matrices)
        layers = parse_layers(given, self.last_layer + 1)
        for layer in layers:
            if layer not in self.matrices:
                raise UserError(f"The lens has no layer {layer}. Choose among {format_ranges(self.matrices)}.")
        return layers

    def find_token(self, word: str, flag: str) -> int:
        """Return the token of a word, and check that the lens has a vector for it. `flag` is for messages."""
        token = find_token(self.tokenizer, word, self.vocab, flag)
        if self._fitted_tokens and token not in self._fitted_tokens:
            raise UserError(
                f"{flag} is {self.token_text(token)!r}, but the lens was fitted only for "
                f"{format_words(self._fitted_tokens.values())}. Give one of those, or fit a lens with other --tokens."
            )
        return token

    def vectors(self, tokens: list[int], layer: int) -> Tensor:
        """Return the lens vectors [token, width] of these tokens at a layer."""
        if self._fitted_tokens:
            row_tokens = list(self._fitted_tokens)
            return self.matrices[layer][[row_tokens.index(token) for token in tokens]]
        return self.decoder.head[tokens].float() @ self.matrices[layer]

    def check_full(self) -> None:
        """Refuse a lens that was fitted with --tokens, for work that needs the whole vocabulary."""
        if self._fitted_tokens:
            raise UserError(
                f"The lens was fitted only for {format_words(self._fitted_tokens.values())}. It can steer, swap and "
                "ablate those. To read layers, draw a page or decompose, fit a lens without --tokens."
            )

    def explain_unfitted(self) -> str:
        """Say what it means that a position is not fitted."""
        positions = self.fitted_positions
        if positions.stop < self.context - 1:
            span = f"{positions.start} to {positions.stop - 1}"
        else:
            span = f"from {positions.start} on"
        return (
            f"The lens is a mean over the positions {span}, so it is less reliable at any other position. "
            "The flags --skip-first and --max-seq-len of `lens fit` set that range."
        )

    def diverged(self) -> UserError:
        """Build the error for a model whose numbers are not finite."""
        return UserError(f"{self.name} gives numbers that are not finite: it has diverged. Use other weights.")

    def residuals(self, tokens: list[int], layers: list[int], copies: int = 1) -> Residuals:
        """Run the model on a prompt, and apply the lens to the outputs of these layers. The last copy is read."""
        self.check_full()
        outputs = self.decoder.residuals(self.decoder.batch(tokens, copies), {*layers, self.last_layer})
        plain = torch.stack([outputs[layer][-1] for layer in layers]).float()
        if not plain.isfinite().all():
            raise self.diverged()
        jacobian = torch.stack([rows @ self.matrices[layer].T for layer, rows in zip(layers, plain, strict=True)])
        return Residuals(jacobian, plain, final=outputs[self.last_layer][-1].float())

    def logits(self, residuals: Tensor) -> Tensor:
        """Return the logits for residuals [..., width], on the CPU."""
        return self.decoder.unembed(residuals)[..., : self.vocab].cpu()

    def read(self, tokens: list[int], layers: list[int], positions: Sequence[int] | None, logit_lens: bool) -> Reading:
        """Return the logits of these layers at these positions. None means all positions."""
        if positions is None:
            positions = range(len(tokens))
        positions = list(positions)
        if not positions or not all(-len(tokens) <= position < len(tokens) for position in positions):
            raise UserError(f"The positions {positions} are not all in the prompt, which has {len(tokens)} tokens.")

        residuals = self.residuals(tokens, layers)
        if logit_lens:
            logits = self.logits(residuals.plain[:, positions])
        else:
            logits = self.logits(residuals.jacobian[:, positions])
        top = {}
        for layer, best_tokens in zip(layers, logits.argmax(-1).tolist(), strict=True):
            top[layer] = [self.token_text(token) for token in best_tokens]
        return Reading(
            tokens=[self.token_text(tokens[position]) for position in positions],
            layers=layers,
            logits=logits,
            model_logits=self.logits(residuals.final[positions]),
            top=top,
        )

    def _chat_text(self, turns: Turns) -> str:
        for turn in turns:
            _check_unicode(turn.content)
        if not self.tokenizer.chat_template:
            raise UserError(f"{self.name} has no chat template. Give the prompt as plain text.")
        try:
            return apply_chat_template(self.tokenizer, turns)
        except Unusable as reason:
            raise UserError(f"The prompt was {reason}. Give it as plain text.") from None


def _check_unicode(text: str) -> None:
    if SURROGATE.search(text):
        raise UserError(f"The prompt {text!r:.80} is not valid UTF-8. Check the terminal's encoding.")


def _load_sums(path: Path) -> JacobianSums:
    if path.is_dir():
        sums = _load_folder(FitFolder(path))
    else:
        sums = checkpoint.load(path)
    if not sums.count:
        raise UserError(f"{path} has no prompts in it. Let its fit run for longer.")
    return sums


def _load_folder(folder: FitFolder) -> JacobianSums:
    """Return the folder's lens, or the sum of its checkpoints if they have more prompts."""
    checkpoints = folder.shard_checkpoints()
    if not checkpoints and folder.checkpoint.exists():
        checkpoints = [folder.checkpoint]

    lens = None
    if folder.lens.exists():
        lens = checkpoint.load(folder.lens)
        lens_time = folder.lens.stat().st_mtime
        if all(path.stat().st_mtime <= lens_time for path in checkpoints):
            return lens
    if not checkpoints:
        raise UserError(
            f"{folder.path} has no {folder.lens.name} and no checkpoint yet. Give a fit's folder or a lens file."
        )
    sums = checkpoint.merge(checkpoints)
    if lens and lens.count >= sums.count:
        return lens
    log.info(f"The fit in {folder.path} has not finished. Reading the {sums.count:,} prompts that it has saved.")
    return sums


def _fitted_positions(sums: JacobianSums) -> range:
    """Return the positions that the fit could score."""
    settings = sums.origin.settings
    if sums.imported:
        first = settings.get("skip_first", ASSUMED_SKIP_FIRST)
    else:
        first = min(prompt.start for prompt in sums.prompts.values())
    return range(first, settings.get("max_seq_len", ASSUMED_MAX_SEQ_LEN) - 1)


def _check_model(sums: JacobianSums, path: Path, source: ModelSource, any_model: bool) -> None:
    """Refuse a model of another size, and also one with other weights unless --any-model is given."""
    lens_width = sums.origin.settings["d_model"]
    highest_layer = max(sums.total)
    width = source.config.hidden_size
    blocks = source.config.num_hidden_layers
    if lens_width != width or highest_layer >= blocks:
        raise UserError(
            f"{path} has a width of {lens_width} and goes up to layer {highest_layer}, but {source.name} has a width "
            f"of {width} and {blocks} layers. Give the --model that the lens was fitted on."
        )
    fitted_on = sums.origin.model
    if not fitted_on:
        log.info(f"{path} does not say which model it is for. Its size suits {source.name}.")
    elif not any_model and fitted_on.fingerprint != source.fingerprint:
        raise UserError(
            f"{path} was fitted on {fitted_on.name} ({fitted_on.fingerprint[:8]}), but {source.name} has other "
            f"weights or another config ({source.fingerprint[:8]}). "
            "Give that model, or add --any-model to use the lens anyway."
        )


def _warn_of_other_tokenizer(sums: JacobianSums, path: Path, source: ModelSource) -> None:
    fitted_with = sums.origin.settings.get("tokenizer")
    if fitted_with and fitted_with != tokenizer_fingerprint(source.tokenizer):
        log.warning(f"{path} was fitted with another tokenizer. Name that tokenizer with --tokenizer.")
