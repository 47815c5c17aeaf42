"""The model, its optimizers and the training step. A step only queues work: nothing in it waits for the device."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from rankwise.config import Config
from rankwise.core import device as devices
from rankwise.core.console import log
from rankwise.data.batches import PADDING
from rankwise.model.shape import Shape
from rankwise.model.transformer import Transformer
from rankwise.model.weights import Rows
from rankwise.plan.layout import Layout
from rankwise.train.ddp import ReplicatedModel
from rankwise.train.fsdp import ShardedModel
from rankwise.train.muon import Muon
from rankwise.train.optim import AdamW, schedule
from rankwise.train.parallel import ParallelModel, Weight, list_weights, update_copies
from rankwise.train.phases import phase

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class Trainer:
    """After construction, fill `weights()` or all of `state()`, then call `warm_up`."""

    def __init__(self, config: Config, shape: Shape, layout: Layout, device: torch.device) -> None:
        self.config, self.layout, self.device = config, layout, device
        self.dtype = _choose_dtype(config.train.precision, device)
        if config.train.deterministic:
            _make_deterministic()
        with torch.device("meta"):
            model = Transformer(shape, recompute=layout.recompute, z_loss=config.optim.z_loss)
        self.compiled = layout.compile and devices.can_compile(device, self.dtype)
        if self.compiled:
            _compile(model)
        parallel = ReplicatedModel if layout.parallel == "ddp" else ShardedModel
        self.model: ParallelModel = parallel(model, layout, device, self.dtype, DTYPES[config.train.reduce_precision])
        self._weights = list_weights(model, self.model.parameters, self.model.grid)
        self._is_warm = False

        for_muon: list[Weight] = []
        for_adamw: list[Weight] = []
        for weight in self._weights:
            hidden_matrix = weight.name.startswith("layers.") and len(weight.shape) == 2
            (for_muon if hidden_matrix and config.optim.name == "muon" else for_adamw).append(weight)
        self.optimizers: list[AdamW | Muon] = [AdamW(for_adamw, config.optim, compiled=self.compiled)]
        if for_muon:
            self.optimizers.append(Muon(for_muon, config.optim, self.model.grid, self.dtype, compiled=self.compiled))

    def weights(self) -> dict[str, Rows]:
        return {weight.name: weight.rows() for weight in self._weights}

    def state(self) -> dict[str, Rows]:
        """All that a checkpoint needs besides the step: the data order and the schedule follow from that."""
        return self.weights() | {name: rows for each in self.optimizers for name, rows in each.state().items()}

    def warm_up(self) -> None:
        """Make the bf16 copies of the weights that were just filled in. From here on, the optimizers update them."""
        update_copies(self._weights)
        self._is_warm = True

    def step(self, step: int, batch: NDArray[np.int64]) -> Tensor:
        """Train on [passes, micro-batch, seq_len + 1]. Returns [loss, gradient norm], the same on all ranks.

        If the norm is not finite, every rank leaves its weights and optimizer state exactly as they were.
        """
        config, parameters = self.config, self.model.parameters.values()
        loss = torch.zeros((), device=self.device)
        for number, micro_batch in enumerate(devices.upload(batch, self.device), 1):
            with self.model.accumulating(number, len(batch)):
                with phase("forward"):
                    objective, cross_entropy = self._forward(micro_batch)
                # The ranks' shares of the batch may differ, so each token gets its weight in the whole batch.
                with phase("backward"):
                    (objective * (self.model.gradient_divisor / config.tokens_per_step)).backward()
            loss += cross_entropy / config.tokens_per_step

        squares = devices.sum_of_squares([parameter.grad for parameter in parameters]) / self.layout.replicas
        totals = torch.stack([loss, squares])
        dist.all_reduce(totals)
        loss, norm = totals[0], torch.where(totals[0].isfinite(), totals[1].sqrt(), torch.nan)
        skip = (~norm.isfinite()).float()
        divisor = (norm / config.optim.clip).clamp(min=1) if config.optim.clip else torch.ones_like(norm)
        with phase("optimizer"):
            for optimizer in self.optimizers:
                optimizer.step(schedule(config.optim, step, config.steps), divisor, skip)
        for parameter in parameters:
            parameter.clear_grad()
        return torch.stack([loss, norm])

    @torch.no_grad()
    def evaluate(self, micro_batches: Iterable[NDArray[np.int64]]) -> float:
        """The mean cross-entropy over all ranks' micro-batches."""
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        for micro_batch in micro_batches:
            ids = devices.upload(micro_batch, self.device)
            totals[0] += self._forward(ids)[1]
            totals[1] += (ids[:, 1:] != PADDING).sum()
        dist.all_reduce(totals)
        return float(totals[0] / totals[1])

    def _forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        assert self._is_warm, "call warm_up once the weights are filled in"
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self.model.module(ids[:, :-1].clamp(min=0), ids[:, 1:])


def _choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    fast = devices.has_fast_bf16(device)
    if precision == "auto":
        return torch.bfloat16 if fast else torch.float32
    if precision == "bf16" and not fast:
        log.warning(f"This {devices.name(device)} only emulates bf16. train.precision=fp32 would be far faster.")
    return DTYPES[precision]


def _make_deterministic() -> None:
    """Choose kernels that always add in the same order, so that a GPU repeats a step bit for bit."""
    torch.use_deterministic_algorithms(True)
    # Filling would cost a launch for each new tensor.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def _compile(model: Transformer) -> None:
    """Compile block by block: all blocks share one compilation, and the ranks can communicate between them."""
    import torch._dynamo
    import torch._functorch.config

    torch._dynamo.config.recompile_limit = 64  # Muon is compiled for each shape of stack
    # Just below 1, cheap elementwise results are worked out again inside the backward kernels instead of being kept.
    torch._functorch.config.activation_memory_budget = 0.99
    for block in model.layers:
        block.compile(fullgraph=True, dynamic=False)
    model.loss.compile_softmax()
