"""The learning-rate schedules, and AdamW on a rank's local rows."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rankwise.config import OptimConfig
from rankwise.model.weights import Rows
from rankwise.plan.memory import UPDATE_ELEMENTS
from rankwise.train.parallel import Weight, in_batches, update_copies

EPSILON = 1e-8


def schedule(optim: OptimConfig, step: int, steps: int) -> float:
    """The share of the peak learning rate at `step`, counted from 1."""
    if step <= optim.warmup:
        return step / optim.warmup
    if optim.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - optim.warmup) / (steps - optim.warmup))) / 2
    elif optim.schedule == "wsd" and optim.decay_fraction:
        height = min(1.0, (steps - step) / min(optim.decay_fraction * steps, steps - optim.warmup))
    else:
        return 1.0
    return optim.min_lr_ratio + (1 - optim.min_lr_ratio) * height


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


class AdamW:
    """AdamW that also clips and skips on the device, with state that a checkpoint can cut by rows."""

    def __init__(self, weights: Sequence[Weight], config: OptimConfig, *, compiled: bool) -> None:
        self.config, self.weights = config, weights
        device = weights[0].local.device
        sources = list(dict.fromkeys(weight.source for weight in weights))
        self.mean = {source: torch.zeros_like(source.master) for source in sources}
        self.square = {source: torch.zeros_like(source.master) for source in sources}
        self.updates = torch.zeros(1, device=device)  # the steps that were not skipped

        # Only linear layers have copies, and all of those are decayed.
        self._with_copies = [source for source in sources if compiled and source.fp32_master is not None]
        if self._with_copies:
            self._update_with_copy = torch.compile(update_with_copy, fullgraph=True, dynamic=False)
        # torch's kernel takes only fp32 gradients. With batches, not all of them have to be converted at once.
        self._batches: list[tuple[list[Weight], float]] = []
        others = [weight for weight in weights if weight.local.numel() and weight.source not in self._with_copies]
        for decayed, decay in ((True, config.weight_decay), (False, 0.0)):
            group = [weight for weight in others if _is_decayed(weight) == decayed]
            self._batches += [(batch, decay) for batch in in_batches(group, UPDATE_ELEMENTS[device.type])]

    def state(self) -> dict[str, Rows]:
        state = {"adamw.updates": Rows(self.updates, 0, on_every_shard=True)}
        for weight in self.weights:
            state[f"adamw.mean.{weight.name}"] = weight.rows(self.mean[weight.source][weight.local_rows])
            state[f"adamw.square.{weight.name}"] = weight.rows(self.square[weight.source][weight.local_rows])
        return state

    def step(self, rate: float, divisor: Tensor, skip: Tensor) -> None:
        """Update from the gradients over `divisor`, unless `skip` is 1."""
        lr = self.config.lr * rate
        if self._with_copies:
            self._step_with_copies(lr, divisor, skip)
        for batch, decay in self._batches:
            adamw(
                params=[weight.local for weight in batch],
                grads=_in_fp32([weight.grad for weight in batch]),
                exp_avgs=[self.mean[weight.source][weight.local_rows] for weight in batch],
                exp_avg_sqs=[self.square[weight.source][weight.local_rows] for weight in batch],
                max_exp_avg_sqs=[],
                state_steps=list(self.updates.repeat(len(batch)).unbind()),  # it counts up a copy for each tensor
                fused=True,
                grad_scale=divisor,
                found_inf=skip,
                amsgrad=False,
                beta1=self.config.beta1,
                beta2=self.config.beta2,
                lr=lr,
                weight_decay=decay,
                eps=EPSILON,
                maximize=False,
            )
            update_copies(batch)
        self.updates += 1 - skip

    def _step_with_copies(self, lr: float, divisor: Tensor, skip: Tensor) -> None:
        config, count = self.config, self.updates[0] + 1
        shrink = torch.full_like(skip, 1 - lr * config.weight_decay)
        step_size = lr / (1 - config.beta1**count)
        correction = (1 - config.beta2**count).sqrt()
        factors = torch.stack([divisor, skip, shrink, step_size, correction])  # as numbers, each would recompile
        for source in self._with_copies:
            tensors = source.master, source.parameter.detach(), source.grad, self.mean[source], self.square[source]
            self._update_with_copy(*tensors, factors, config)


def _is_decayed(weight: Weight) -> bool:
    return len(weight.shape) == 2 and weight.name != "embed_tokens.weight"


def _in_fp32(grads: list[Tensor]) -> list[Tensor]:
    """Convert those that are in bf16, with one launch for all of them."""
    in_bf16 = {index: grad for index, grad in enumerate(grads) if grad.dtype == torch.bfloat16}
    converted = {index: torch.empty_like(grad, dtype=torch.float32) for index, grad in in_bf16.items()}
    if converted:
        torch._foreach_copy_(list(converted.values()), list(in_bf16.values()))
    return [converted.get(index, grad) for index, grad in enumerate(grads)]
