import pytest

from tests.jobs.faults import Faults
from tests.lens.conftest import corpus, fitted, model  # noqa: F401


@pytest.fixture
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))
