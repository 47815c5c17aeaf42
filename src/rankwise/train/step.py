"""The model, its optimizers and the training step. A step only queues work: nothing in it waits for the device."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from rankwise.config import Config
from rankwise.core import device as devices
from rankwise.core.console import log
from rankwise.data.batches import PADDING
from rankwise.data.chat_batches import PackedRows
from rankwise.model import lora
from rankwise.model.assemble import assemble
from rankwise.model.custom.build import seed_generators
from rankwise.model.measured import ModelFacts
from rankwise.model.packing import Packing, upload_packing, use_packing
from rankwise.model.trainable import TrainableModel
from rankwise.model.weights import Rows, load
from rankwise.plan.layout import Layout
from rankwise.store.checkpoints import TensorFiles
from rankwise.train.ddp import ReplicatedModel
from rankwise.train.fsdp import ShardedModel
from rankwise.train.optim import OptimizerSetup, find_optimizer
from rankwise.train.parallel import ParallelModel, list_weights, update_copies
from rankwise.train.phases import phase
from rankwise.train.schedule import schedule

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
BROADCAST_BYTES = 2**28

# One rank's share of a step. Plain text is an array of [micro-steps, micro-batch, seq_len + 1].
Batch = NDArray[np.int64] | Sequence[PackedRows]


class MicroBatch(NamedTuple):
    """The tensors of one forward pass, on the device."""

    inputs: Tensor
    targets: Tensor
    packing: Packing | None = None


class Trainer:
    """One rank's part of the model and of its optimizers.

    After construction, fill in `weights()` or `load` a checkpoint, and then call `make_bf16_copies`.
    """

    def __init__(self, config: Config, shape: ModelFacts, layout: Layout, device: torch.device) -> None:
        self.config = config
        self.layout = layout
        self.device = device
        self.dtype = _choose_dtype(config.train.precision, device)
        if config.train.deterministic:
            _make_deterministic()

        # The weights get no memory yet, so no rank ever holds more than its part.
        model = assemble(config, shape, recompute=layout.recompute)
        if config.lora.rank:
            lora.narrow_frozen_layers(model, self.dtype)
        self.compiled = layout.compile and devices.can_compile(device, self.dtype)
        if self.compiled:
            _compile(model)
        model_class = ReplicatedModel if layout.parallel == "ddp" else ShardedModel
        reduce_dtype = DTYPES[config.train.reduce_precision]
        self.model: ParallelModel = model_class(model, layout, device, self.dtype, reduce_dtype)
        self._weights = list_weights(model, self.model.parameters, self.model.mesh)
        self._trained = [local for local in self.model.parameters.values() if local.parameter.requires_grad]
        self._has_copies = False

        setup = OptimizerSetup(config.optim, self.model.mesh, self.dtype, self.compiled)
        trained_weights = [weight for weight in self._weights if weight.is_trained]
        self.optimizers = find_optimizer(config.optim).build(trained_weights, setup)

    def weights(self) -> dict[str, Rows]:
        """Return this rank's rows of each weight, in fp32, and the buffers. Writing to them changes the model."""
        weights = {weight.name: weight.rows() for weight in self._weights}
        for name, buffer in self.model.module.stored_buffers().items():
            weights[name] = Rows(torch.atleast_1d(buffer.detach()), 0, on_every_shard=True, may_be_infinite=True)
        return weights

    def state(self) -> dict[str, Rows]:
        """Return all that a checkpoint needs besides the step, from which the data order and the schedule follow."""
        state = self._saved_weights()
        for optimizer in self.optimizers:
            state.update(optimizer.state())
        return state

    def load(self, checkpoint: TensorFiles) -> None:
        """Fill in all that `state` returns."""
        load(self._saved_weights(), checkpoint)
        for optimizer in self.optimizers:
            optimizer.load(checkpoint)

    def make_bf16_copies(self) -> None:
        """Make the bf16 copies of the weights that were just filled in. After this, the optimizers update them."""
        update_copies(self._weights)
        self._has_copies = True

    def step(self, step: int, batch: Batch) -> Tensor:
        """Train on a batch. Return [loss, gradient norm], the same on all ranks.

        The figures of a user's loss follow those two, and for chats the number of trained tokens comes last. If the
        norm is not finite, every rank leaves its weights and optimizer state exactly as they were.
        """
        self._seed_step(step, stream=1 + self.model.mesh.rank)  # each rank needs dropout masks of its own
        local_figures = self._compute_gradients(batch)
        if isinstance(batch, np.ndarray):
            figures, norm = self._total_figures_and_norm(local_figures)
            divisor = self._clipping_divisor(norm)
        else:
            figures, norm, divisor = self._average_over_trained_tokens(local_figures, batch)
        self._share_buffers()
        self._seed_step(step, stream=0)  # replicas must take the same step, also with an optimizer that adds noise
        skip = (~norm.isfinite()).float()
        lr_factor = schedule(self.config.optim, step, self.config.steps)
        with phase("optimizer"):
            for optimizer in self.optimizers:
                optimizer.step(lr_factor, divisor, skip, step)
        for parameter in self._trained:
            parameter.clear_grad()
        return torch.cat([figures[:1], norm[None], figures[1:]])

    @torch.no_grad()
    def evaluate(self, micro_batches: Iterable[NDArray[np.int64] | PackedRows]) -> float:
        """Return the mean cross-entropy over all ranks' micro-batches."""
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)  # [cross-entropy, tokens]
        self.model.module.eval()
        for rows in micro_batches:
            if isinstance(rows, PackedRows):
                micro_batch = self._upload_chats(rows)
            else:
                micro_batch = _split_sequences(devices.upload(rows, self.device))
            with use_packing(micro_batch.packing):
                _, cross_entropy = self._forward(micro_batch)
            totals[0] += cross_entropy
            totals[1] += (micro_batch.targets != PADDING).sum()
        self.model.module.train()
        dist.all_reduce(totals)
        return float(totals[0] / totals[1])

    def _saved_weights(self) -> dict[str, Rows]:
        """Return the weights and buffers, without the frozen model of a LoRA run, which is read from its source."""
        weights = self.weights()
        if self.config.lora.rank:
            for weight in self._weights:
                if not weight.is_trained:
                    del weights[weight.name]
        return weights

    def _seed_step(self, step: int, stream: int) -> None:
        """Make every random number a function of the seed and the step, so that a resume repeats it."""
        if self.config.is_stock:  # it draws none
            return
        seeds = [self.config.train.seed, step]
        shared_seed = np.random.SeedSequence(seeds).generate_state(1)[0]
        torch_seed = np.random.SeedSequence(seeds, spawn_key=[stream]).generate_state(1, np.uint64)[0]
        seed_generators(int(shared_seed), int(torch_seed))

    def _compute_gradients(self, batch: Batch) -> Tensor:
        """Run the micro-steps, which also add up the gradients over the ranks.

        Return this rank's part of the loss, followed by that of each figure of a user's loss.
        """
        tokens = self.config.tokens_per_step
        # The ranks' shares of the batch may differ, so each token gets its weight in the complete batch.
        token_weight = self.model.gradient_divisor / tokens
        sums = []
        for number, micro_batch in enumerate(self._upload(batch), start=1):
            with self.model.micro_step(number, len(batch)), use_packing(micro_batch.packing):
                with phase("forward"):
                    objective, figures = self._forward(micro_batch)
                with phase("backward"):
                    (objective * token_weight).backward()
            sums.append(figures.reshape(-1) / tokens)
        for parameter in self._trained:
            parameter.fill_missing_grad()
        return functools.reduce(torch.add, sums)

    def _upload(self, batch: Batch) -> Iterator[MicroBatch]:
        """Yield each micro-batch on the device."""
        if not isinstance(batch, np.ndarray):
            yield from map(self._upload_chats, batch)
            return
        for index, ids in enumerate(devices.upload(batch, self.device)):
            if self.config.train.loss:
                ids = ids[: _count_rows_for_user_loss(batch[index])]
            yield _split_sequences(ids)

    def _upload_chats(self, rows: PackedRows) -> MicroBatch:
        if self.config.train.loss or not self.compiled:  # a compiled model is faster with a single shape
            rows = rows.without_empty_rows()
        inputs = devices.upload(rows.inputs, self.device)
        targets = devices.upload(rows.targets, self.device)
        return MicroBatch(inputs, targets, upload_packing(rows, self.device))

    def _average_over_trained_tokens(
        self, local_figures: Tensor, batch: Sequence[PackedRows]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the figures followed by the number of trained tokens, the gradient norm, and the gradients' divisor.

        So far, everything is a mean over all places of a full batch. The number of trained tokens travels with the
        figures, and the optimizers divide the gradients anyway. So the correction needs no further collective.
        """
        local_count = sum(int((rows.targets != PADDING).sum()) for rows in batch)
        counted = torch.cat([local_figures, local_figures.new_full((1,), local_count)])
        totals, norm = self._total_figures_and_norm(counted)
        trained_share = totals[-1] / self.config.tokens_per_step
        figures = torch.cat([totals[:-1] / trained_share, totals[-1:]])
        norm = norm / trained_share
        return figures, norm, self._clipping_divisor(norm) * trained_share

    def _total_figures_and_norm(self, local_figures: Tensor) -> tuple[Tensor, Tensor]:
        """Return the figures and the gradient norm over all ranks. The norm is NaN if the loss is not finite."""
        grads = [parameter.grad for parameter in self._trained]
        local_squares = devices.sum_of_squares(grads) / self.layout.replicas  # each replica holds the same gradients
        totals = torch.cat([local_squares[None], local_figures])
        dist.all_reduce(totals)  # one collective carries all the numbers
        figures = totals[1:]
        norm = torch.where(figures[0].isfinite(), totals[0].sqrt(), torch.nan)
        return figures, norm

    def _share_buffers(self) -> None:
        """Give all ranks the buffers of rank 0, such as running means, because a checkpoint has only one copy."""
        buffers = list(self.model.module.stored_buffers().values())
        if buffers and self.layout.ranks > 1:
            dist._broadcast_coalesced(dist.group.WORLD, buffers, BROADCAST_BYTES, 0)  # type: ignore[attr-defined,arg-type]

    def _clipping_divisor(self, norm: Tensor) -> Tensor:
        """Return what the gradients must be divided by, so that their norm is at most optim.clip."""
        clip = self.config.optim.clip
        if not clip:
            return torch.ones_like(norm)
        return (norm / clip).clamp(min=1)

    def _forward(self, micro_batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Return the objective and the cross-entropy, each summed over the tokens."""
        assert self._has_copies, "call make_bf16_copies once the weights are filled in"
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self.model.module(micro_batch.inputs, micro_batch.targets)


def _split_sequences(ids: Tensor) -> MicroBatch:
    """Split sequences of plain text into inputs and targets."""
    return MicroBatch(ids[:, :-1].clamp(min=0), ids[:, 1:])  # padding is negative, and carries no loss


def _count_rows_for_user_loss(micro_batch: NDArray[np.int64]) -> int:
    """Count the rows before the padding, which a user's loss need not know about. It gets at least one row."""
    has_targets = (micro_batch[:, 1:] != PADDING).any(axis=1)
    return max(1, int(has_targets.sum()))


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


def _compile(model: TrainableModel) -> None:
    import torch._dynamo
    import torch._functorch.config

    torch._dynamo.config.recompile_limit = 64  # Muon is compiled for each shape of stack
    # Just below 1, cheap elementwise results are computed again inside the backward kernels instead of being kept.
    torch._functorch.config.activation_memory_budget = 0.99
    model.compile_parts()
