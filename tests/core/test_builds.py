import pytest

from rankwise.core import torch_build

CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.mark.parametrize(
    ("architectures", "capability", "runs"),
    [
        (CU130, (7, 0), False),
        (CU130, (7, 5), True),
        (CU130, (8, 9), True),  # an L40S runs the kernels of 8.6
        (CU130, (10, 3), True),
        (CU130, (13, 0), False),
        ([*CU130, "compute_120"], (13, 0), True),
        ([*CU130, "compute_120"], (7, 0), False),
        (["sm_86"], (8, 0), False),
        (["sm_90a", "compute_90a"], (9, 0), True),
        (["sm_100a", "compute_100a"], (10, 3), False),
        (["sm_100f"], (10, 3), True),
        (["compute_100f"], (12, 0), False),
        (["gfx942"], (9, 4), True),
        ([], (8, 0), True),
    ],
)
def test_which_gpus_a_build_runs_on(architectures, capability, runs):
    """Kernels run on later GPUs of the same major version, and PTX (compute_*) runs on all later GPUs."""
    assert torch_build.has_kernels(architectures, capability) == runs


def test_the_advice_names_a_build_that_would_run():
    assert "cu126" in torch_build.advice_for_gpu((7, 0))
    assert "cu130" in torch_build.advice_for_gpu((12, 0))
    assert "another GPU" in torch_build.advice_for_gpu((3, 7))
    assert "cu126" in torch_build.advice_for_driver(12)
    assert "cu1" not in torch_build.advice_for_driver(11)
