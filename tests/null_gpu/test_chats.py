"""A step on packed chats uses a fused kernel with variable lengths, and never waits for the GPU."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from rankwise.core import device as devices
from rankwise.core.hardware import Hardware
from rankwise.model.shape import resolve_shape
from rankwise.plan.layout import choose_layout
from rankwise.train.step import Trainer
from rankwise.train.trial.measure import measure
from tests.custom.models import resolve, write_hf_config
from tests.data.chat_folders import random_chats, write_chat_folder
from tests.null_gpu.child import play_rank_zero
from tests.null_gpu.counters import counting
from tests.sft.steps import open_chats, read_batch

pytestmark = [pytest.mark.null_gpu, pytest.mark.slow]

RANKS = 2


def measure_chat_steps(folder, cases):
    """Return the attention operators and the host syncs of each case's second step, and its collectives."""
    chats = write_chat_folder(Path(folder, "chats"), random_chats(100))
    device = devices.claim("cuda", 0)
    hardware = Hardware("cuda", RANKS, RANKS, devices.gpu_memory(), devices.gpu_has_bf16())
    play_rank_zero(RANKS)
    found = []
    for family, settings in cases:
        if family:
            settings["model.hf_config"] = write_hf_config(Path(folder, family), family)
        config = resolve({"data.path": chats, "data.seq_len": 64, "train.precision": "auto"} | settings)
        facts = replace(measure(config), has_plain_head=False) if family else resolve_shape(config.model, 64)
        trainer = Trainer(config, facts, choose_layout(config, facts, hardware), device)
        trainer.make_bf16_copies()
        data = open_chats(config, facts)
        trainer.step(1, read_batch(trainer, data, 1))
        with torch.autograd.profiler.profile() as profile, counting() as counts:
            trainer.step(2, read_batch(trainer, data, 2))
        names = {event.name for event in profile.function_events}
        operators = sorted(name for name in names if name.startswith("aten::") and "attention" in name)
        found.append([operators, counts.sync, sum(counts.calls.values())])
    dist.destroy_process_group()
    return found


def test_each_kind_of_model_gets_a_fused_kernel_and_no_host_sync(null_gpu, tmp_path):
    flash = ["aten::_flash_attention_backward", "aten::_flash_attention_forward"]
    efficient = ["aten::_efficient_attention_backward", "aten::_efficient_attention_forward"]
    adamw = {"optim.name": "adamw", "train.parallel": "ddp"}
    cases = [
        [None, adamw | {"model.kv_heads": 2}],
        [None, adamw | {"model.kv_heads": 2, "train.precision": "fp32"}],
        ["mistral", adamw | {"train.precision": "fp32"}],
        ["gemma3_text", adamw | {"train.parallel": "fsdp", "train.activation_checkpointing": True}],
    ]
    steps = null_gpu("h100").call(measure_chat_steps, str(tmp_path), cases)
    assert [operators for operators, _, _ in steps] == [flash, efficient, efficient, flash]
    assert [syncs for _, syncs, _ in steps] == [0, 0, 0, 0]
    assert steps[0][2] == 2  # one collective for the gradients and one for the norm, as with plain text
