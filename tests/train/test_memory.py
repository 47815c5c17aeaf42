"""Compares the memory estimate with the peak of live tensors in the real step."""

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.train.peak import measure

SHAPES = {
    "deep": {"arch": "olmo2", "layers": 8, "width": 64, "heads": 4, "vocab": 257},
    "wide": {"arch": "llama", "layers": 3, "width": 128, "heads": 8, "kv_heads": 2, "vocab": 512},
    "large-vocab": {"arch": "qwen3", "layers": 4, "width": 48, "heads": 4, "vocab": 6000, "tie_embeddings": True},
}
CASES = [
    ("deep", 1, "ddp", "adamw", False, "fp32"),
    ("deep", 4, "ddp", "muon", True, "fp32"),
    ("deep", 2, "fsdp", "muon", False, "bf16"),
    ("deep", 8, "hsdp", "adamw", True, "fp32"),
    ("wide", 1, "ddp", "muon", True, "fp32"),
    ("wide", 4, "ddp", "adamw", False, "bf16"),
    ("wide", 8, "fsdp", "adamw", True, "fp32"),
    ("wide", 4, "hsdp", "muon", False, "fp32"),
    ("large-vocab", 1, "ddp", "muon", False, "fp32"),
    ("large-vocab", 2, "ddp", "adamw", True, "fp32"),
    ("large-vocab", 4, "fsdp", "muon", True, "bf16"),
    ("large-vocab", 8, "hsdp", "adamw", False, "fp32"),
]


def make_settings(shape, ranks, precision, device):
    settings = {f"model.{key}": value for key, value in SHAPES[shape].items()}
    settings["train.micro_batch"] = 4
    settings["train.batch"] = 4 * ranks
    if device == "cpu":
        return settings | {"data.seq_len": 64, "train.precision": precision}
    # On a GPU, the model must be much larger than cuBLAS's workspace. One shape is compiled, as in a real run.
    settings["model.width"] *= 16
    settings["model.vocab"] *= 16
    return settings | {"data.seq_len": 1024, "train.precision": "bf16", "train.compile": shape == "deep"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("shape", "ranks", "parallel", "optimizer", "recompute", "precision"), CASES)
def test_the_estimate_is_within_a_tenth(shape, ranks, parallel, optimizer, recompute, precision, device):
    settings = make_settings(shape, ranks, precision, device)
    settings |= {"train.parallel": parallel, "optim.name": optimizer, "train.activation_checkpointing": recompute}
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        estimated, measured = measure(settings, device)
    finally:
        dist.destroy_process_group()
    assert estimated == pytest.approx(measured, rel=0.1)
