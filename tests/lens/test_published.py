"""Lenses by hub name, from a cache of the hub that the test has filled."""

import huggingface_hub
import pytest
import torch

from rankwise.api import UserError, lens
from tests.lens.fits import write_reference_lens

COMMIT = "a" * 40
FILES = ["small/wiki/qwen3_jacobian_lens.pt", "large/wiki/big_jacobian_lens.pt", "large/code/big_jacobian_lens.pt"]


@pytest.fixture(autouse=True)
def _cached_repository(tmp_path, monkeypatch):
    """Store the repository lab/lenses. The number of prompts in each lens is its place in FILES, from 1."""
    repository = tmp_path / "hub/models--lab--lenses"
    (repository / "refs").mkdir(parents=True)
    for revision in ("main", "v1"):
        (repository / "refs" / revision).write_text(COMMIT)
    for count, file in enumerate(FILES, 1):
        path = repository / "snapshots" / COMMIT / file
        path.parent.mkdir(parents=True)
        write_reference_lens(path, torch.eye(24), count)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "prompts"), [("lab/lenses", 1), ("lab/lenses@v1/large/wiki", 2), (f"lab/lenses/{FILES[2]}", 3)]
)
def test_a_name_finds_one_lens(name, prompts, model):
    assert lens.load(name, model, device="cpu").prompts == prompts


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lab/lenses/large", "has 2 lenses"),
        ("lab/lenses/medium", "has no lens for"),
        ("lab/other", "is not a local folder, and the Hugging Face hub did not supply it"),
        ("hub/typo", "There is no file hub/typo"),
        ("typo/lens.pt", "There is no file typo/lens.pt"),
    ],
)
def test_other_names_are_refused(name, message, model):
    with pytest.raises(UserError, match=message):
        lens.load(name, model, device="cpu")
