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
from rankwise.train.optim import OPTIMIZERS, OptimizerSetup
from rankwise.train.optim.schedule import schedule
from rankwise.train.parallel import ParallelModel, list_weights, update_copies
from rankwise.train.phases import phase

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class Trainer:
    """One rank's part of the model and of its optimizers.

    After construction, fill in `weights()` or all of `state()`, and then call `make_bf16_copies`.
    """

    def __init__(self, config: Config, shape: Shape, layout: Layout, device: torch.device) -> None:
        self.config = config
        self.layout = layout
        self.device = device
        self.dtype = _choose_dtype(config.train.precision, device)
        if config.train.deterministic:
            _make_deterministic()

        with torch.device("meta"):  # no memory is allocated yet, so no rank ever holds more than its part
            model = Transformer(shape, recompute=layout.recompute, z_loss=config.optim.z_loss)
        self.compiled = layout.compile and devices.can_compile(device, self.dtype)
        if self.compiled:
            _compile(model)
        model_class = ReplicatedModel if layout.parallel == "ddp" else ShardedModel
        reduce_dtype = DTYPES[config.train.reduce_precision]
        self.model: ParallelModel = model_class(model, layout, device, self.dtype, reduce_dtype)
        self._weights = list_weights(model, self.model.parameters, self.model.mesh)
        self._has_copies = False

        setup = OptimizerSetup(config.optim, self.model.mesh, self.dtype, self.compiled)
        self.optimizers = OPTIMIZERS[config.optim.name].build(self._weights, setup)

    def weights(self) -> dict[str, Rows]:
        """Return this rank's rows of each weight, in fp32. Writing to them changes the model."""
        return {weight.name: weight.rows() for weight in self._weights}

    def state(self) -> dict[str, Rows]:
        """Return all that a checkpoint needs besides the step, from which the data order and the schedule follow."""
        state = self.weights()
        for optimizer in self.optimizers:
            state.update(optimizer.state())
        return state

    def make_bf16_copies(self) -> None:
        """Make the bf16 copies of the weights that were just filled in. After this, the optimizers update them."""
        update_copies(self._weights)
        self._has_copies = True

    def step(self, step: int, batch: NDArray[np.int64]) -> Tensor:
        """Train on [micro-steps, micro-batch, seq_len + 1]. Return [loss, gradient norm], the same on all ranks.

        If the norm is not finite, every rank leaves its weights and optimizer state exactly as they were.
        """
        local_loss = self._compute_gradients(batch)
        loss, norm = self._total_loss_and_norm(local_loss)
        skip = (~norm.isfinite()).float()
        divisor = self._clipping_divisor(norm)
        lr_factor = schedule(self.config.optim, step, self.config.steps)
        with phase("optimizer"):
            for optimizer in self.optimizers:
                optimizer.step(lr_factor, divisor, skip)
        for parameter in self.model.parameters.values():
            parameter.clear_grad()
        return torch.stack([loss, norm])

    @torch.no_grad()
    def evaluate(self, micro_batches: Iterable[NDArray[np.int64]]) -> float:
        """Return the mean cross-entropy over all ranks' micro-batches."""
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)  # [cross-entropy, tokens]
        for micro_batch in micro_batches:
            ids = devices.upload(micro_batch, self.device)
            _, cross_entropy = self._forward(ids)
            totals[0] += cross_entropy
            totals[1] += (ids[:, 1:] != PADDING).sum()
        dist.all_reduce(totals)
        return float(totals[0] / totals[1])

    def _compute_gradients(self, batch: NDArray[np.int64]) -> Tensor:
        """Run the micro-steps, which also add up the gradients over the ranks. Return this rank's part of the loss."""
        tokens = self.config.tokens_per_step
        # The ranks' shares of the batch may differ, so each token gets its weight in the complete batch.
        token_weight = self.model.gradient_divisor / tokens
        loss = torch.zeros((), device=self.device)
        for number, micro_batch in enumerate(devices.upload(batch, self.device), start=1):
            with self.model.micro_step(number, len(batch)):
                with phase("forward"):
                    objective, cross_entropy = self._forward(micro_batch)
                with phase("backward"):
                    (objective * token_weight).backward()
            loss += cross_entropy / tokens
        return loss

    def _total_loss_and_norm(self, local_loss: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss and the gradient norm over all ranks. The norm is NaN if the loss is not finite."""
        grads = [parameter.grad for parameter in self.model.parameters.values()]
        local_squares = devices.sum_of_squares(grads) / self.layout.replicas  # each replica holds the same gradients
        totals = torch.stack([local_loss, local_squares])
        dist.all_reduce(totals)  # one collective carries both numbers
        loss = totals[0]
        norm = torch.where(loss.isfinite(), totals[1].sqrt(), torch.nan)
        return loss, norm

    def _clipping_divisor(self, norm: Tensor) -> Tensor:
        """Return what the gradients must be divided by, so that their norm is at most optim.clip."""
        clip = self.config.optim.clip
        if not clip:
            return torch.ones_like(norm)
        return (norm / clip).clamp(min=1)

    def _forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the objective and the cross-entropy, each summed over the tokens."""
        assert self._has_copies, "call make_bf16_copies once the weights are filled in"
        inputs = ids[:, :-1].clamp(min=0)  # padding is negative, and carries no loss
        targets = ids[:, 1:]
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self.model.module(inputs, targets)


def _choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    has_fast_bf16 = devices.has_fast_bf16(device)
    if precision == "auto":
        return torch.bfloat16 if has_fast_bf16 else torch.float32
    if precision == "bf16" and not has_fast_bf16:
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
    # Just below 1, cheap elementwise results are computed again inside the backward kernels instead of being kept.
    torch._functorch.config.activation_memory_budget = 0.99
    for block in model.layers:
        block.compile(fullgraph=True, dynamic=False)
    model.loss.compile_softmax()
