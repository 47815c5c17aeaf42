"""Optimizers as researchers write them, each with something that could break sharding or a resume."""

from collections import deque

import numpy as np
import torch


class Normalised(torch.optim.Optimizer):
    """Needs complete matrices and a sum over all of them, replaces `.data`, and keeps state in odd forms and places."""

    def __init__(self, parameters, lr, noise=0.0):
        super().__init__(parameters, {"lr": lr})
        self.steps = 0
        self.noise = noise
        self.recent = deque(maxlen=3)
        self.generator = torch.Generator().manual_seed(5)
        self.anchors = [each.detach().clone() for each in self.param_groups[0]["params"]]

    def step(self):
        self.steps += 1
        (group,) = self.param_groups
        total = sum(each.grad.norm() for each in group["params"] if each.grad is not None)
        self.recent.append(total)
        for each, anchor in zip(group["params"], self.anchors, strict=True):
            if each.grad is None:
                continue
            state = self.state[each]
            state["columns"] = state.get("columns", 0) + each.grad.double().square().sum(0)
            state["signs"] = state.get("signs", 0) + each.grad.sign().to(torch.int8)
            update = each.grad / (state["columns"].sqrt().float() + 1e-3) / (1 + sum(self.recent))
            update += 0.01 * (each.data - anchor)
            update += self.noise * (torch.randn_like(each) + torch.randn(each.shape, generator=self.generator))
            each.data = each.data - group["lr"] * update / np.sqrt(self.steps)


class Grouped(torch.optim.Optimizer):
    """Forms groups by name and by a mark of the model, and leaves the work to an inner optimizer."""

    def __init__(self, parameters, lr):
        marked = [each for each in parameters if getattr(each, "is_slow", False)]
        others = [each for each in parameters if not getattr(each, "is_slow", False)]
        assert [each.full_name for each in marked] == ["positions"]
        self.inner = torch.optim.Adam([{"params": marked, "lr": lr / 10}, {"params": others}], lr=lr)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()


class Signs(torch.optim.Optimizer):
    elementwise = True

    def __init__(self, parameters, lr, normalise=False, keeps=None):
        super().__init__(parameters, {"lr": lr})
        self.normalise = normalise
        self.keeps = keeps

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            mean = self.state[each].setdefault("mean", torch.zeros_like(each)).lerp_(each.grad, 0.1)
            each -= self.param_groups[0]["lr"] * (mean / mean.norm() if self.normalise else mean.tanh())
            if self.keeps == "object":
                self.state[each]["helper"] = object()
            if self.keeps == "rank":
                self.state[each]["rank"] = torch.distributed.get_rank()
