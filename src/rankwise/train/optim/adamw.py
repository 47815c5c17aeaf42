"""AdamW on a rank's local rows. It clips gradients and skips steps on the device, so the host never waits."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rankwise.config import OptimConfig
from rankwise.model.trainable import Role
from rankwise.model.weights import Rows, load
from rankwise.plan.memory import UPDATE_ELEMENTS
from rankwise.store.checkpoints import TensorFiles
from rankwise.train.parallel import Weight, in_batches, update_copies

EPSILON = 1e-8


def update_with_copy(
    master: Tensor, copy: Tensor, grad: Tensor, mean: Tensor, square: Tensor, factors: Tensor, config: OptimConfig
) -> None:
    """Take an AdamW step on an fp32 master, and round the result into its bf16 copy.

    Compiled, this reads and writes each number once. torch's fused kernel needs a conversion before it and after it.
    """
    divisor, skip, shrink, step_size, correction = factors
    grad = grad.float() / divisor
    new_mean = mean.lerp(grad, 1 - config.beta1)
    new_square = square.lerp(grad * grad, 1 - config.beta2)
    new_master = master * shrink - step_size * new_mean / (new_square.sqrt() / correction + EPSILON)
    mean.copy_(torch.where(skip > 0, mean, new_mean))
    square.copy_(torch.where(skip > 0, square, new_square))
    master.copy_(torch.where(skip > 0, master, new_master))
    copy.copy_(master)


@dataclass(frozen=True)
class _AdamWBatch:
    """The weights of one call of torch's fused kernel."""

    weights: list[Weight]
    lr_scale: float
    weight_decay: float


class AdamW:
    """AdamW with state that a checkpoint can split by rows.

    In a compiled run, parameters that have a bf16 copy go through `update_with_copy`. All others go through torch's
    fused kernel.
    """

    def __init__(self, weights: Sequence[Weight], config: OptimConfig, *, compiled: bool) -> None:
        self._config = config
        self._weights = weights
        device = weights[0].local.device
        parameters = list(dict.fromkeys(weight.source for weight in weights))  # several weights may share one
        self._mean = {parameter: torch.zeros_like(parameter.master) for parameter in parameters}
        self._square = {parameter: torch.zeros_like(parameter.master) for parameter in parameters}
        self._updates = torch.zeros(1, device=device)  # the number of steps that were not skipped

        self._with_copies = []
        if compiled:
            self._with_copies = [parameter for parameter in parameters if parameter.fp32_master is not None]
        if self._with_copies:
            self._update_with_copy = torch.compile(update_with_copy, fullgraph=True, dynamic=False)

        others = [weight for weight in weights if weight.local.numel() and weight.source not in self._with_copies]
        self._batches = _make_batches(others, config, UPDATE_ELEMENTS[device.type])

    def state(self) -> dict[str, Rows]:
        """Return this rank's rows of the two moments, and the number of updates."""
        state = {"adamw.updates": Rows(self._updates, 0, on_every_shard=True)}
        for weight in self._weights:
            state[f"adamw.mean.{weight.name}"] = weight.rows(self._mean_of(weight))
            state[f"adamw.square.{weight.name}"] = weight.rows(self._square_of(weight))
        return state

    def load(self, source: TensorFiles) -> None:
        """Fill the state from a checkpoint."""
        load(self.state(), source)

    def step(self, lr_factor: float, divisor: Tensor, skip: Tensor, step: int = 1) -> None:
        """Update the weights from their gradients divided by `divisor`. Change nothing if `skip` is 1."""
        lr = self._config.lr * lr_factor
        if self._with_copies:
            self._step_with_copies(lr * self._config.matrix_lr_scale, divisor, skip)
        for batch in self._batches:
            self._step_fused(batch, lr * batch.lr_scale, divisor, skip)
        self._updates += 1 - skip

    def _step_with_copies(self, lr: float, divisor: Tensor, skip: Tensor) -> None:
        config = self._config
        count = self._updates[0] + 1
        # Only linear layers have copies, and all of those are decayed.
        shrink = torch.full_like(skip, 1 - lr * config.weight_decay)
        step_size = lr / (1 - config.beta1**count)
        correction = (1 - config.beta2**count).sqrt()
        # If these were Python numbers, each new value would cause another compilation.
        factors = torch.stack([divisor, skip, shrink, step_size, correction])
        for local in self._with_copies:
            copy = local.parameter.detach()
            self._update_with_copy(
                local.master, copy, local.grad, self._mean[local], self._square[local], factors, config
            )

    def _step_fused(self, batch: _AdamWBatch, lr: float, divisor: Tensor, skip: Tensor) -> None:
        weights = batch.weights
        adamw(
            params=[weight.local for weight in weights],
            grads=convert_to_fp32([weight.grad for weight in weights]),
            exp_avgs=[self._mean_of(weight) for weight in weights],
            exp_avg_sqs=[self._square_of(weight) for weight in weights],
            max_exp_avg_sqs=[],
            state_steps=list(self._updates.repeat(len(weights)).unbind()),  # the kernel adds 1 to each of these copies
            fused=True,
            grad_scale=divisor,
            found_inf=skip,
            amsgrad=False,
            beta1=self._config.beta1,
            beta2=self._config.beta2,
            lr=lr,
            weight_decay=batch.weight_decay,
            eps=EPSILON,
            maximize=False,
        )
        update_copies(weights)

    def _mean_of(self, weight: Weight) -> Tensor:
        return self._mean[weight.source][weight.local_rows]

    def _square_of(self, weight: Weight) -> Tensor:
        return self._square[weight.source][weight.local_rows]


def _make_batches(weights: Sequence[Weight], config: OptimConfig, max_elements: int) -> list[_AdamWBatch]:
    """Group the weights for torch's kernel.

    That kernel takes only fp32 gradients. With batches, not all of them have to be converted at once.
    """
    groups: dict[tuple[float, float], list[Weight]] = {}
    for weight in weights:
        groups.setdefault(_scale_and_decay(weight.role, config), []).append(weight)
    batches = []
    for (lr_scale, weight_decay), group in groups.items():
        batches += [_AdamWBatch(batch, lr_scale, weight_decay) for batch in in_batches(group, max_elements)]
    return batches


def _scale_and_decay(role: Role, config: OptimConfig) -> tuple[float, float]:
    """Return a weight's multiple of optim.lr, and its weight decay."""
    if role is Role.VECTOR:
        return 1.0, 0.0
    if role is Role.EMBEDDING:
        return config.embedding_lr_scale, 0.0
    return config.matrix_lr_scale, config.weight_decay


def convert_to_fp32(grads: list[Tensor]) -> list[Tensor]:
    """Return the gradients in fp32. Those in bf16 are converted, with one launch for all of them."""
    results = []
    sources = []
    targets = []
    for grad in grads:
        if grad.dtype == torch.bfloat16:
            target = torch.empty_like(grad, dtype=torch.float32)
            sources.append(grad)
            targets.append(target)
            results.append(target)
        else:
            results.append(grad)
    if targets:
        torch._foreach_copy_(targets, sources)
    return results
