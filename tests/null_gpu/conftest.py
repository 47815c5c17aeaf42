import os

import pytest

from rankwise import api
from tests.evaluation.conftest import tasks  # noqa: F401
from tests.null_gpu.build import find_packages
from tests.null_gpu.machine import NO_PYTHON, PYTHON, Machine
from tests.tiny import SETTINGS, write_corpus


@pytest.fixture(scope="session")
def null_gpu(tmp_path_factory):
    """Make machines, as in `null_gpu("h100", gpus=4)`. pytest itself does not run on them."""
    if not find_packages(PYTHON):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(NO_PYTHON)

    def make(card, gpus=1, **options):
        return Machine(tmp_path_factory.mktemp(card), card, gpus, **options)

    return make


@pytest.fixture(scope="session")
def cpu_run(tokens, tmp_path_factory):
    """Train a run on the CPU, for the commands that only read one. On a GPU they may use bf16."""
    run = tmp_path_factory.mktemp("cpu") / "run"
    changes = {"data.path": tokens, "model.width": 32, "train.precision": "auto", "train.steps": 10}
    api.train("tiny", SETTINGS | changes, out=run)
    return run


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("text") / "text.jsonl", documents=8)
