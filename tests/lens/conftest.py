import logging

import pytest
import torch

from rankwise.api import lens
from rankwise.core.console import log
from tests.lens.models import make_model, save_model, sentences
from tests.tiny import write_jsonl


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(make_model("qwen3"), tmp_path_factory.mktemp("models") / "qwen3")


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    return save_model(make_model("qwen3", seed=1), tmp_path_factory.mktemp("models") / "other")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("lens-corpus") / "text.jsonl", sentences(400))


@pytest.fixture(scope="session")
def fitted(model, corpus, tmp_path_factory):
    """The first 12 prompts. Copy it before changing it."""
    out = tmp_path_factory.mktemp("fitted") / "lens"
    lens.fit(model, corpus, out, lens.Options(num_prompts=12, device="cpu"))
    return out


@pytest.fixture(autouse=True)
def _own_logger(monkeypatch):
    """The command line takes over the logger for good, which later tests must not inherit."""
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    level = log.level
    yield
    log.setLevel(level)


@pytest.fixture
def notices():
    """What has been logged so far, whether or not a command line has taken over the logger."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    return lambda: "\n".join(lines)


def checkpoint(folder):
    return torch.load(folder / "fit-checkpoint-fp32.pt", weights_only=True)


def assert_same_fit(one, other):
    one, other = checkpoint(one), checkpoint(other)
    assert sorted(prompt["id"] for prompt in one["prompts"]) == sorted(prompt["id"] for prompt in other["prompts"])
    for key in ("jacobian_sum", "half_sum", "n_done", "n_half"):
        torch.testing.assert_close(one[key], other[key], rtol=1e-4, atol=1e-3)
