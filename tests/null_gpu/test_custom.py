"""A user's own parts, transformers models and LoRA take their steps on CUDA."""

from pathlib import Path

import pytest
import torch.distributed as dist

from rankwise.core import device as devices
from rankwise.core.hardware import Hardware
from rankwise.plan.layout import choose_layout
from rankwise.train.step import Trainer
from rankwise.train.trial.measure import measure
from tests.custom.models import OWN, resolve, save_base, take_step
from tests.null_gpu.child import play_rank_zero
from tests.null_gpu.counters import counting

pytestmark = [pytest.mark.null_gpu, pytest.mark.slow]

RANKS = 4


def count_host_syncs(folder):
    """Return how often the second step of each case waits for the GPU."""
    qwen = {"model.init_from": save_base(Path(folder), "qwen2")}
    own = {"model.code": f"{OWN}:Model", "model.args.dropout": 0.1, "model.args.drifts": True}
    cases = {
        "transformers": qwen,
        "lora": qwen | {"lora.rank": 4},
        "own model and loss": own | {"train.loss": f"{OWN}:smoothed_loss"},
        "elementwise optimizer": own | {"optim.code": "torch.optim:AdamW"},
    }
    measured = {name: measure(resolve(settings)) for name, settings in cases.items()}
    device = devices.claim("cuda", 0)
    hardware = Hardware("cuda", RANKS, RANKS, devices.gpu_memory(), bf16=True)
    play_rank_zero(RANKS)
    syncs = {}
    for name, settings in cases.items():
        facts = measured[name]
        for parallel in ("ddp", "fsdp"):
            config = resolve(settings | {"train.parallel": parallel, "train.precision": "bf16"})
            trainer = Trainer(config, facts, choose_layout(config, facts, hardware), device)
            trainer.make_bf16_copies()
            take_step(trainer, 1)
            with counting() as counts:
                take_step(trainer, 2)
            assert counts.gemm > 0
            syncs.setdefault(name, []).append(counts.sync - 1)  # `take_step` reads the loss
    dist.destroy_process_group()
    return syncs


def test_a_step_waits_for_the_gpu_at_most_once(null_gpu, tmp_path):
    assert null_gpu("h100").call(count_host_syncs, str(tmp_path)) == {
        "transformers": [1, 1],  # its own code checks the positions
        "lora": [1, 1],
        "own model and loss": [0, 0],
        "elementwise optimizer": [1, 1],  # to learn whether the step is skipped
    }
