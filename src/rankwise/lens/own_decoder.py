"""The lens's view of a user's own class. Nothing is known about it, so all that the lens assumes is checked."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rankwise.core.device import attention_for_any_length
from rankwise.errors import UserError
from rankwise.lens.decoder import Decoder, count_parameters, no_head_error, residual_of, with_residual
from rankwise.model.custom.inference import OwnModel
from rankwise.model.custom.structure import find_blocks

TOLERANCE = 1e-3  # relative, for the logits that follow from the last block's output alone


@dataclass(frozen=True)
class OwnConfig:
    """The sizes of a user's own model, under the names that transformers has for them."""

    block_paths: list[str]
    hidden_size: int
    vocab_size: int
    model_type: str = "own"

    @property
    def num_hidden_layers(self) -> int:
        return len(self.block_paths)


class OwnDecoder(Decoder):
    """The weights stay as they are. In bf16 the model runs under autocast, as it does in training."""

    def __init__(self, model: OwnModel, config: OwnConfig, dtype: torch.dtype = torch.float32) -> None:
        self.model = model
        self.config = config
        self.width = config.hidden_size
        self.device = next(model.parameters()).device
        self.dtype = dtype
        self.blocks = nn.ModuleList(model.module.get_submodule(path) for path in config.block_paths)

    @cached_property
    def head(self) -> Tensor:
        """The one matrix of the right shape that the logits depend on after the last block."""
        matrices = [weight for weight in self.model.parameters() if weight.shape[1:] == (self.width,)]
        candidates = [weight for weight in matrices if len(weight) >= self.config.vocab_size]
        with ExitStack() as undo, torch.enable_grad(), attention_for_any_length():
            for weight in candidates:
                weight.requires_grad_()
                undo.callback(weight.requires_grad_, False)
            logits = self._unembed_sequence(torch.ones(1, self.width, device=self.device))
            if not logits.requires_grad:
                raise no_head_error(self.width)
            gradients = torch.autograd.grad(logits[0, 0], candidates, allow_unused=True)
        used = [weight for weight, gradient in zip(candidates, gradients, strict=True) if gradient is not None]
        if len(used) != 1:
            raise no_head_error(self.width)
        return used[0]

    @property
    def stops(self) -> list[int]:
        return self.model.stops

    @torch.no_grad()
    @attention_for_any_length()
    def unembed(self, residuals: Tensor) -> Tensor:
        """Return the logits for residuals [..., width].

        They replace the last block's output in a forward pass of the shape that the model knows from training.
        """
        rows = residuals.reshape(-1, self.width).to(self.device)
        logits = [self._unembed_sequence(part) for part in rows.split(self.model.seq_len)]
        return torch.cat(logits).reshape(*residuals.shape[:-1], -1).float()

    def sample(self, tokens: list[int], count: int, on_token: Callable[[], None]) -> list[int]:
        tokens = list(tokens)
        for _ in range(count):
            with torch.no_grad(), attention_for_any_length():
                logits = self.run(self.batch(tokens))[0, -1, : self.config.vocab_size]
            tokens.append(int(torch.multinomial(logits.float().softmax(0), 1)))
            on_token()
            if tokens[-1] in self.model.stops:
                break
        return tokens

    @torch.no_grad()
    @attention_for_any_length()
    def step(self, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        return self.run(tokens)[:, -1], None

    def run(self, tokens: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self.model(tokens.to(self.device)).logits

    def residual_at_tokens(self, output: Any, length: int) -> Tensor:
        return residual_of(output)[:, :length]  # a model that takes only one length has got padding

    def pass_on(self, output: Any, residual: Tensor) -> Any:
        # This is a copy, so the model may change it in place.
        padding = residual_of(output)[:, residual.shape[1] :]
        return with_residual(output, torch.cat([residual, padding], dim=1))

    def _unembed_sequence(self, rows: Tensor) -> Tensor:
        padded = F.pad(rows, (0, 0, 0, self.model.seq_len - len(rows)))[None]

        def replace_output(_block: nn.Module, _inputs: Any, output: Any) -> Any:
            return with_residual(output, padded.to(residual_of(output).dtype))

        with self.blocks[-1].register_forward_hook(replace_output):
            return self.run(self.batch([0] * self.model.seq_len))[0, : len(rows)]


def find_config(name: str, model: OwnModel) -> OwnConfig:
    """Find the blocks of a model on the CPU, and refuse the model if the lens would not be right for it."""
    problems = []
    for paths in _list_candidates(model.module):
        config = _measure_blocks(model, paths)
        if config is None:
            problems.append(f"the blocks {paths[0]} to {paths[-1]} do not each run once and give [batch, seq, width]")
        elif not _last_block_decides_logits(OwnDecoder(model, config)):
            problems.append(f"its logits do not follow from the output of {config.block_paths[-1]} alone")
        else:
            return config
    problems.append("it has no list of two or more blocks")
    raise UserError(
        f"The lens cannot read {name}, because {problems[0]}. It needs the blocks in one nn.ModuleList, each called "
        "as `x = block(x)`, and after them only layers that treat each position alone, such as a norm and the head. "
        "Change the class in that way, and train it again."
    )


def _list_candidates(module: nn.Module) -> Iterator[list[str]]:
    """Yield the paths of the blocks of each list, starting with the list that has the most parameters."""
    lists: dict[str, list[str]] = {}
    for path in find_blocks(module):
        lists.setdefault(path.rpartition(".")[0], []).append(path)
    for name in sorted(lists, key=lambda name: -count_parameters(module.get_submodule(name))):
        if len(lists[name]) > 1:
            yield lists[name]


@torch.no_grad()
def _measure_blocks(model: OwnModel, paths: Sequence[str]) -> OwnConfig | None:
    """Watch the blocks in a forward pass. Return None unless each gives one residual for each token."""
    ids = model.sample_ids()
    calls: list[tuple[str, tuple[int, ...]]] = []

    def watch(path: str) -> Callable[..., None]:
        return lambda _block, _inputs, output: calls.append((path, getattr(residual_of(output), "shape", ())))

    with ExitStack() as hooks:
        for path in paths:
            hooks.enter_context(model.module.get_submodule(path).register_forward_hook(watch(path)))
        model(ids)
    if sorted(path for path, _ in calls) != sorted(paths):
        return None
    _, first_shape = calls[0]
    if first_shape[:-1] != ids.shape:
        return None
    # An nn.Sequential may end with a head, whose output has another width.
    blocks = [path for path, shape in calls if shape == first_shape]
    if len(blocks) < 2:
        return None
    return OwnConfig(blocks, first_shape[-1], model.vocab)


@torch.no_grad()
def _last_block_decides_logits(decoder: OwnDecoder) -> bool:
    """Check that the last block's output gives the model's own logits, also at another position in another text."""
    ids = decoder.model.sample_ids()[:1]
    last_layer = len(decoder.blocks) - 1
    vocab = decoder.config.vocab_size
    expected = decoder.run(ids)[..., :vocab]
    residuals = decoder.residuals(ids, [last_layer])[last_layer]
    found = decoder.unembed(residuals.flip(1)).flip(1)[..., :vocab]
    return not (found - expected).norm() > TOLERANCE * expected.norm()  # NaN passes, and is reported as divergence
