"""The memory estimate against the measured peak of the real step: python -m benchmarks.estimate [COUNT [SEED]]

Shapes and settings are drawn at random. Each is run as the first of its ranks, whose collectives go to torch's fake
group: it allocates nothing of its own, as NCCL does not, whereas gloo makes copies.
"""

import random
import sys

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from rankwise.core import device
from rankwise.core.console import log
from tests.train.peak import measure


def draw(chance: random.Random, scale: int) -> tuple[int, dict[str, object]]:
    width, layout = chance.choice((64, 128, 192)) * scale, chance.choice(("ddp", "ddp", "fsdp", "hsdp"))
    ranks = chance.choice({"ddp": (1, 4), "fsdp": (2, 8), "hsdp": (8,)}[layout])
    micro_batch = chance.choice((1, 2, 8))
    return ranks, {
        "model.arch": chance.choice(("olmo2", "llama", "qwen3")),
        "model.layers": chance.choice((4, 8, 12)),
        "model.width": width,
        "model.heads": 4 * scale,
        "model.kv_heads": chance.choice((1, 4)) * scale,
        "model.hidden": width * chance.choice((3, 4)),
        "model.vocab": chance.choice((257, 2048, 8000)) * scale,
        "model.tie_embeddings": chance.random() < 0.5,
        "data.seq_len": chance.choice((32, 128)) * scale,
        "train.micro_batch": micro_batch,
        "train.batch": micro_batch * ranks * chance.choice((1, 2)),
        "train.parallel": layout,
        "train.precision": chance.choice(("fp32", "bf16")),
        "train.activation_checkpointing": chance.random() < 0.4,
        "train.compile": chance.random() < 0.2,
        "optim.name": chance.choice(("muon", "adamw")),
    }


def main(count: int = 40, seed: int = 0) -> None:
    chance, ratios, kind = random.Random(seed), [], device.default_device().type
    log.disabled = True
    for _ in range(count):
        ranks, settings = draw(chance, 8 if kind == "cuda" else 1)
        torch.compiler.reset()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        estimated, measured = measure(settings, kind)
        dist.destroy_process_group()
        ratios.append(estimated / measured)
        print(f"{ratios[-1]:.3f}  {measured / 2**20:7.1f} MiB  {ranks} ranks", *settings.values(), flush=True)
    within = sum(abs(ratio - 1) <= 0.1 for ratio in ratios)
    print(f"estimate / measured: {min(ratios):.2f} to {max(ratios):.2f}; {within} of {count} within 10%")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
