from dataclasses import replace
from typing import get_args

import pytest

from rankwise import api
from rankwise.config import OptimizerName
from rankwise.model.shape import resolve_shape
from rankwise.plan.disk import checkpoint_bytes
from rankwise.plan.optimizers import OPTIMIZER_COSTS, Traffic
from rankwise.store.run import RunFolder


def plan_with_adamw():
    settings = {"optim.name": "adamw", "train.parallel": "ddp", "train.activation_checkpointing": False}
    return api.plan("olmo2-1b", settings, site="snellius-h100", ranks=4)


def test_every_optimizer_that_the_settings_accept_has_its_costs():
    assert set(OPTIMIZER_COSTS) == set(get_args(OptimizerName))


@pytest.mark.parametrize(
    ("cost", "value", "result"),
    [
        ("state_bytes", 2**35, "gpu_memory_gib"),
        ("state_bytes", 2**35, "checkpoint_gib"),
        ("workspace_bytes", 2**36, "gpu_memory_gib"),
        ("launches", 10**6, "hours"),
        ("flops", 1e15, "hours"),
        ("traffic", Traffic(bytes_sent=1e12, collectives=1), "hours"),
    ],
)
def test_each_cost_in_the_table_reaches_the_plan(cost, value, result, monkeypatch):
    before = plan_with_adamw()
    monkeypatch.setitem(OPTIMIZER_COSTS, "adamw", replace(OPTIMIZER_COSTS["adamw"], **{cost: lambda _: value}))
    assert getattr(plan_with_adamw(), result) > getattr(before, result)


def test_the_estimated_checkpoint_has_the_size_of_a_real_one(finished_run):
    config = RunFolder(finished_run).manifest().config
    shape = resolve_shape(config.model, config.data.seq_len)
    stored = (finished_run / "checkpoints/step-40/rank-00000.safetensors").stat().st_size
    assert checkpoint_bytes(config, shape) == pytest.approx(stored, rel=0.05)  # the file also has a header
