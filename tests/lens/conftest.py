import logging

import pytest

from rankwise.core.console import log
from tests.lens.fits import fit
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
    """A finished fit of the first 12 prompts. Copy it before changing it."""
    out = tmp_path_factory.mktemp("fitted") / "lens"
    fit(model, corpus, out)
    return out


@pytest.fixture(autouse=True)
def _own_logger(monkeypatch):
    """Undo the command line's set-up of the logger, so that later tests do not inherit it."""
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    level = log.level
    yield
    log.setLevel(level)


@pytest.fixture
def notices():
    """A function that returns the log so far, whether or not the command line has set up the logger."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    return lambda: "\n".join(lines)
