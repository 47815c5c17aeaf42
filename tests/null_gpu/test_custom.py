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
from tests.train.peak import compare
from tests.trial.code import name_code, write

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


def compare_with_peaks(folder):
    """Return the estimate over the allocator's peak, for a user's class under each layout."""
    settings = name_code(write(Path(folder), {})) | {"model.args.width": 1024, "model.args.heads": 16}
    settings |= {"model.vocab": 8192, "data.seq_len": 512, "train.device": "cuda", "train.precision": "bf16"}
    settings |= {"train.micro_batch": 4, "train.batch": 8 * RANKS, "optim.name": "adamw"}
    facts = measure(resolve(settings))
    devices.claim("cuda", 0)
    play_rank_zero(RANKS)
    pairs = [compare(resolve(settings | {"train.parallel": name}), facts, "cuda") for name in ("ddp", "fsdp")]
    dist.destroy_process_group()
    return [estimate / peak for estimate, peak in pairs]


def test_the_memory_of_an_own_class_is_estimated_closely(null_gpu, tmp_path):
    assert null_gpu("h100").call(compare_with_peaks, str(tmp_path)) == pytest.approx([1, 1], abs=0.1)
