"""The learning-rate schedules, and AdamW on a rank's local rows."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rankwise.config import OptimConfig
from rankwise.model.weights import Rows
from rankwise.train.memory import UPDATE_ELEMENTS
from rankwise.train.parallel import Weight, in_batches, update_copies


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


class AdamW:
    """torch's fused kernel, which also clips and skips on the device, with state that a checkpoint can cut by rows."""

    def __init__(self, weights: Sequence[Weight], config: OptimConfig, device: torch.device) -> None:
        self.config = config
        self.mean = {weight.name: torch.zeros_like(weight.local) for weight in weights}
        self.square = {weight.name: torch.zeros_like(weight.local) for weight in weights}
        self.updates = torch.zeros(1, device=device)  # the steps that were not skipped
        self.weights = weights
        # The kernel takes only fp32 gradients. With batches, not all of them have to be converted at once.
        self._batches: list[tuple[list[Weight], float]] = []
        held = [weight for weight in weights if weight.local.numel()]
        for decayed, decay in ((True, config.weight_decay), (False, 0.0)):
            group = [weight for weight in held if _is_decayed(weight) == decayed]
            self._batches += [(batch, decay) for batch in in_batches(group, UPDATE_ELEMENTS[device.type])]

    def state(self) -> dict[str, Rows]:
        state = {"adamw.updates": Rows(self.updates, 0, on_every_shard=True)}
        for weight in self.weights:
            state[f"adamw.mean.{weight.name}"] = weight.rows(self.mean[weight.name])
            state[f"adamw.square.{weight.name}"] = weight.rows(self.square[weight.name])
        return state

    def step(self, rate: float, divisor: Tensor, skip: Tensor) -> None:
        """Update from the gradients over `divisor`, unless `skip` is 1."""
        for batch, decay in self._batches:
            adamw(
                params=[weight.local for weight in batch],
                grads=_in_fp32([weight.grad for weight in batch]),
                exp_avgs=[self.mean[weight.name] for weight in batch],
                exp_avg_sqs=[self.square[weight.name] for weight in batch],
                max_exp_avg_sqs=[],
                state_steps=list(self.updates.repeat(len(batch)).unbind()),  # it counts up a copy for each tensor
                fused=True,
                grad_scale=divisor,
                found_inf=skip,
                amsgrad=False,
                beta1=self.config.beta1,
                beta2=self.config.beta2,
                lr=self.config.lr * rate,
                weight_decay=decay,
                eps=1e-8,
                maximize=False,
            )
            update_copies(batch)
        self.updates += 1 - skip


def _is_decayed(weight: Weight) -> bool:
    return len(weight.shape) == 2 and weight.name != "embed_tokens.weight"


def _in_fp32(grads: list[Tensor]) -> list[Tensor]:
    """Convert those that are in bf16, with one launch for all of them."""
    in_bf16 = {index: grad for index, grad in enumerate(grads) if grad.dtype == torch.bfloat16}
    converted = {index: torch.empty_like(grad, dtype=torch.float32) for index, grad in in_bf16.items()}
    if converted:
        torch._foreach_copy_(list(converted.values()), list(in_bf16.values()))
    return [converted.get(index, grad) for index, grad in enumerate(grads)]
