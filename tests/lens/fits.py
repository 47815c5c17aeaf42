"""Making small fits, and reading their files without the product's reader."""

import torch

from rankwise.api import lens

CHECKPOINT = "fit-checkpoint-fp32.pt"
LENS = "lens-bf16.pt"


def fit(model, corpus, out, **options):
    """Fit on the CPU, by default on 12 prompts."""
    options = {"num_prompts": 12, "device": "cpu"} | options
    return lens.fit(model, corpus, out, lens.Options(**options))


def read(path):
    return torch.load(path, weights_only=True)


def checkpoint(folder):
    return read(folder / CHECKPOINT)


def write_reference_lens(path, matrix, count=5):
    """Write a lens as the reference library does, with the same matrix in layers 0 to 2."""
    content = {"J": dict.fromkeys(range(3), matrix), "n_prompts": count, "source_layers": [0, 1, 2], "d_model": 24}
    torch.save(content, path)
    return path


def assert_same_fit(one_folder, other_folder):
    one = checkpoint(one_folder)
    other = checkpoint(other_folder)
    assert sorted(prompt["id"] for prompt in one["prompts"]) == sorted(prompt["id"] for prompt in other["prompts"])
    for key in ("jacobian_sum", "half_sum", "n_done", "n_half"):
        torch.testing.assert_close(one[key], other[key], rtol=1e-4, atol=1e-3)
