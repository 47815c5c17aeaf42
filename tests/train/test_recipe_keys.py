"""The keys through which the recipe auto learns faster: first weights, rates by group, and the momentum's warm-up."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rankwise.train.initial_weights import fill_initial_weights
from rankwise.train.optim.adamw import AdamW
from rankwise.train.parallel import list_weights
from tests.tiny import assert_identical
from tests.train.trainers import build_trainer

SCALES = {"optim.embedding_lr_scale": 5, "optim.matrix_lr_scale": 0.25}


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def values(trainer):
    return {name: rows.local.clone() for name, rows in trainer.state().items()}


def take_step(trainer, step):
    """Return how far the step moves each tensor of the state."""
    before = values(trainer)
    trainer.step(step, np.random.default_rng(step).integers(40, size=(1, 7, 17)))
    return {name: tensor - before[name] for name, tensor in values(trainer).items()}


@pytest.mark.parametrize(
    ("arch", "branch_ends"),
    [("olmo2", ("post_attention_layernorm", "post_feedforward_layernorm")), ("llama", ("o_proj", "down_proj"))],
)
def test_each_init_key_scales_its_own_weights(arch, branch_ends):
    init = {"init.embedding_std": 1, "init.matrix_std": 0.06, "init.head_std": 0, "init.branch_scale": 0.5}
    trainer = build_trainer(init | {"model.arch": arch})
    usual = values(trainer)
    fill_initial_weights(trainer, None, None)
    for name, rows in trainer.weights().items():
        module = name.split(".")[-2]
        factor = {"embed_tokens": 50, "lm_head": 0}.get(module, 3 if module.endswith("_proj") else 1)
        if module in branch_ends:
            factor /= 2
        torch.testing.assert_close(rows.local, usual[name] * factor)


def test_each_group_of_adamw_moves_by_its_own_scale():
    usual = take_step(build_trainer({"optim.name": "adamw"}), 1)
    trainer = build_trainer({"optim.name": "adamw"} | SCALES)
    scaled = take_step(trainer, 1)
    for name, rows in trainer.weights().items():
        factor = 5 if name == "embed_tokens.weight" else {1: 1, 2: 0.25}[rows.local.ndim]
        torch.testing.assert_close(scaled[name], usual[name] * factor, rtol=1e-3, atol=1e-7)


def test_the_kernel_for_bf16_copies_uses_the_matrices_scale(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    trainer = build_trainer({"train.precision": "bf16", "optim.weight_decay": 0} | SCALES)
    head = list_weights(trainer.model.module, trainer.model.parameters, trainer.model.mesh)[-1]
    start = head.local.clone()
    head.source.parameter.grad = torch.ones_like(head.source.parameter)
    AdamW([head], trainer.config.optim, compiled=True).step(1.0, torch.tensor(1.0), torch.tensor(0.0))
    torch.testing.assert_close(head.local, start - 0.25 * trainer.config.optim.lr)


@pytest.mark.parametrize(("step", "momentum"), [(1, 0.86), (5, 0.9), (10, 0.95), (30, 0.95)])
def test_the_momentum_rises_with_the_runs_step(step, momentum):
    name = "muon.momentum.layers.0.mlp.up_proj.weight"
    usual = take_step(build_trainer({}), step)[name]
    warming = take_step(build_trainer({"optim.muon_momentum_warmup": 10}), step)[name]
    torch.testing.assert_close(warming / (1 - momentum), usual / (1 - 0.95))


def test_a_skipped_step_in_the_warm_up_changes_nothing():
    trainer = build_trainer({"optim.muon_momentum_warmup": 10} | SCALES)
    take_step(trainer, 1)
    trainer.weights()["norm.weight"].local[0] = torch.inf
    before = values(trainer)
    take_step(trainer, 2)
    assert_identical(values(trainer), before)
