"""AdamW in plain PyTorch, with weight decay only on matrices. Edit it freely.

rankwise calls Optimizer(parameters, lr=optim.lr), and passes each setting optim.args.NAME=VALUE as a further argument.
The schedule sets group["lr"] before each step. Each checkpoint holds what you keep in self.state.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


class Optimizer(torch.optim.Optimizer):
    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        betas: Sequence[float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
    ) -> None:
        super().__init__(parameters, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self.update(parameter, parameter.grad, group)

    def update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        """Take one step for one parameter."""
        state = self.state[parameter]
        if not state:
            state["step"] = 0
            state["mean"] = torch.zeros_like(parameter)
            state["mean_square"] = torch.zeros_like(parameter)

        beta1, beta2 = group["betas"]
        state["step"] += 1
        state["mean"].lerp_(gradient, 1 - beta1)
        state["mean_square"].lerp_(gradient.square(), 1 - beta2)
        mean = state["mean"] / (1 - beta1 ** state["step"])
        mean_square = state["mean_square"] / (1 - beta2 ** state["step"])

        if parameter.ndim >= 2:
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.sub_(group["lr"] * mean / (mean_square.sqrt() + group["eps"]))
