"""Trying out the optimizer in optim.code, and measuring its memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from rankwise.config import Config
from rankwise.errors import ignore
from rankwise.model.measured import MeasuredOptimizer
from rankwise.model.trainable import StoredWeight, TrainableModel
from rankwise.train.optim.user import UserOptimizer, build_optimizer, is_elementwise
from rankwise.train.parallel import LocalParameter, Mesh, Weight
from rankwise.train.trial import places
from rankwise.train.trial.calling import explaining
from rankwise.train.trial.places import Mistake
from rankwise.train.trial.tracer import Tracer

MAX_REAL_PARAMETERS = 5_000_000
MAX_SIDE = 64  # the weights of a larger model are cut to this size for the real steps
STEPS = 2  # the first one makes the state


def try_optimizer(
    config: Config, factory: Any, model: TrainableModel, device: torch.device, targets: list[str]
) -> tuple[MeasuredOptimizer, bool]:
    """Take real steps with the optimizer. Return its memory, and whether that was counted at the full size."""
    parameters = dict(model.named_parameters())
    trained = [weight for weight in model.stored_weights() if parameters[weight.parameter].requires_grad]
    full_size = sum(_shape_of(weight, parameters).numel() for weight in trained)
    max_side = MAX_SIDE if full_size > MAX_REAL_PARAMETERS else None
    weights = [_make_weight(weight, parameters, device, max_side) for weight in trained]
    with explaining("tried a step of the optimizer"):
        state_bytes = _take_real_steps(config, weights)
        elementwise = is_elementwise(config.optim)
    if not all(weight.local.isfinite().all() for weight in weights):
        problem = "A step of the optimizer turns finite weights and gradients into NaN or infinity."
        raise Mistake(places.of_definition(getattr(factory, "step", factory)), problem, "Look for a division by 0.")

    with ignore(Exception):  # it may decide by values, which fake tensors do not have
        counts = {target: _take_fake_steps(config, trained, parameters, target) for target in targets}
        workspace = {target: count[1] for target, count in counts.items()}
        state_bytes = counts[targets[0]][0]
        return MeasuredOptimizer(is_elementwise=elementwise, state_bytes=state_bytes, workspace_bytes=workspace), True
    state_bytes = state_bytes * full_size // sum(weight.local.numel() for weight in weights)
    workspace = dict.fromkeys(targets, 4 * max(_shape_of(weight, parameters).numel() for weight in trained) * 3)
    measured = MeasuredOptimizer(is_elementwise=elementwise, state_bytes=state_bytes, workspace_bytes=workspace)
    return measured, max_side is None


def _shape_of(weight: StoredWeight, parameters: Mapping[str, nn.Parameter]) -> torch.Size:
    return torch.Size([len(weight.rows), *parameters[weight.parameter].shape[1:]])


def _make_weight(
    stored: StoredWeight, parameters: Mapping[str, nn.Parameter], device: torch.device, max_side: int | None
) -> Weight:
    """Make a copy of a weight, as the only rank of a run would hold it."""
    source = parameters[stored.parameter]
    values = torch.atleast_1d(source.detach())[stored.rows.start : stored.rows.stop]
    values = values[(slice(max_side),) * values.ndim].to(device).clone(memory_format=torch.contiguous_format)
    local = LocalParameter(nn.Parameter(values), marks=vars(source))
    return Weight(stored.name, stored.role, local, range(len(values)), slice(None), start=0)


def _take_real_steps(config: Config, weights: list[Weight]) -> int:
    """Update the weights with the trainer's own code. Return the bytes of the optimizer's state."""
    torch.manual_seed(0)
    optimizer = UserOptimizer(weights, config.optim, Mesh(replicas=1, shards=1, rank=0))
    one = weights[0].local.new_ones(())
    for _ in range(STEPS):
        for weight in weights:
            weight.source.parameter.grad = 0.01 * torch.randn_like(weight.local)
        optimizer.step(1.0, divisor=one, skip=one - 1)
    return sum(rows.local.nbytes for rows in optimizer.state().values() if rows.local.is_floating_point())


def _take_fake_steps(
    config: Config, trained: list[StoredWeight], parameters: Mapping[str, nn.Parameter], target: str
) -> tuple[int, int]:
    """Return the bytes of the optimizer's state, and the most that an update needs in addition."""
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    tracer = Tracer(fake_mode)
    with fake_mode:
        fakes = [nn.Parameter(torch.empty(_shape_of(weight, parameters))) for weight in trained]
        for fake, weight in zip(fakes, trained, strict=True):
            vars(fake).update(vars(parameters[weight.parameter]), full_name=weight.name)
            fake.grad = torch.empty_like(fake)
        with tracer:
            optimizer = build_optimizer(config.optim, list(fakes))
            for group in optimizer.param_groups:
                if target == "cuda" and group.get("foreach", False) is None and not group.get("fused"):
                    group["foreach"] = True  # torch's optimizers then update all weights at once
            for _ in range(STEPS):
                optimizer.step()

    changes = np.zeros(tracer.time + 2, np.int64)
    for allocation in tracer.allocations:
        changes[allocation.birth] += allocation.size
        changes[min(allocation.death, tracer.time + 1)] -= allocation.size
    held = changes.cumsum()
    return int(held[tracer.time]), int(held.max() - held[tracer.time])
