import pytest

from tests.jobs.faults import Faults
from tests.jobs.slurm_calls import SlurmCalls
from tests.lens.conftest import corpus, fitted, model  # noqa: F401


@pytest.fixture
def slurm_calls(slurm, tmp_path, monkeypatch):
    return SlurmCalls(tmp_path / "wrappers", monkeypatch)


@pytest.fixture
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))
