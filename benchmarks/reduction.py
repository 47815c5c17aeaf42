"""The effect of train.reduce_precision=bf16: python benchmarks/reduction.py TEXT [section.key=value ...]

The same runs are trained over gloo with each precision. Four ranks round a sum only three times, so the error of a
ring of many ranks is worked out too, from real gradients.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from rankwise import api
from rankwise.model.trained import open_run
from rankwise.recipe import parse_overrides
from rankwise.store.run import RunFolder

RANKS = 4
SEEDS = (1, 2, 3)
SETTINGS = {
    "model.layers": 2,
    "model.width": 64,
    "model.heads": 2,
    "train.steps": 300,
    "train.batch": 32,
    "train.micro_batch": 4,  # two passes, whose sum FSDP also rounds
    "train.parallel": "fsdp",
    "train.device": "cpu",
    "eval.every": 300,
}


def ring_error(run: Path, tokens: Path, ranks: int) -> float:
    """Add up one gradient for each rank in bf16, as a ring does. Return the distance from the exact sum, as a share."""
    model = open_run(run).model
    length = model.shape.context + 1
    ids = np.fromfile(tokens / "train-00000.npy", "<u2")[: ranks * length].astype(np.int64)
    exact, rounded = torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.bfloat16)
    for sequence in torch.from_numpy(ids).view(ranks, 1, length):
        objective, _ = model(sequence[:, :-1], sequence[:, 1:])
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(objective, list(model.parameters()))])
        exact = exact + gradient.double()
        rounded = rounded + gradient.bfloat16()
    return float((rounded - exact).norm() / exact.norm())


def main(text: str, *words: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        tokens = Path(scratch, "tokens")
        api.tokenize(text, tokenizer="bytes", out=tokens, val_fraction=0.1)
        settings = SETTINGS | {"data.path": tokens} | parse_overrides(words)
        rows = []
        for precision in ("fp32", "bf16"):
            losses = []
            for seed in SEEDS:
                out = Path(scratch, f"{precision}-{seed}")
                changes = {"train.reduce_precision": precision, "train.seed": seed}
                api.train("tiny", settings | changes, out=out, ranks=RANKS)
                losses.append(RunFolder(out).metrics()[-1]["val_loss"])
            each = ", ".join(f"{loss:.4f}" for loss in losses)
            rows.append(f"| {precision} | {each} | {statistics.mean(losses):.4f} |")
        print("| Reduced in | Validation loss of each seed | Mean |\n|---|---|---|", *rows, sep="\n")
        for ranks in (RANKS, 256):
            error = ring_error(Path(scratch, "fp32-1"), tokens, ranks)
            print(f"A ring of {ranks} ranks in bf16 is {error:.2%} off the exact gradient.")


if __name__ == "__main__":
    main(*sys.argv[1:])
