import os

import pytest

from tests.null_gpu.build import find_packages
from tests.null_gpu.machine import NO_PYTHON, PYTHON, Machine


@pytest.fixture(scope="session")
def null_gpu(tmp_path_factory):
    """Make machines, as in `null_gpu("h100", gpus=4)`. pytest itself does not run on them."""
    if not find_packages(PYTHON):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(NO_PYTHON)

    def make(card, gpus=1, **options):
        return Machine(tmp_path_factory.mktemp(card), card, gpus, **options)

    return make
