"""A torch that does not suit the GPU or its driver is the user's to replace. No node is to blame."""

import os

import pytest

from rankwise.errors import UserError
from rankwise.train.rank import check_device
from rankwise.train.supervise import verdict_of
from tests.null_gpu.commands import gpu_train_words, run_commands

pytestmark = pytest.mark.null_gpu

IN_A_JOB_WITH_GPUS = {"SLURM_JOB_GPUS": "0", "SLURM_GPUS_ON_NODE": "1"}
MACHINES = {
    "no kernels": ({"card": "v100"}, "has no kernels for the Tesla V100-SXM2-32GB (sm_70)"),
    "old driver": ({"card": "a100", "driver": 12040}, "is for CUDA 12.4"),
}


@pytest.mark.parametrize(("machine", "cause"), MACHINES.values(), ids=MACHINES)
def test_each_command_names_the_build_to_install(null_gpu, machine, cause, cpu_run, tokens, text, tmp_path):
    fit = ["lens", "fit", "--model", cpu_run, "--data", text, "--out", tmp_path / "lens"]
    commands = {
        "train": gpu_train_words(tokens, tmp_path / "run"),
        "eval": ["eval", cpu_run, "--data", tokens, "--device", "cuda"],
        "generate": ["generate", cpu_run, "--prompt", "the", "--device", "cuda"],
        "lens": [*fit, "--device", "cuda"],
    }
    for name, result in run_commands(null_gpu(**machine), commands, IN_A_JOB_WITH_GPUS).items():
        assert result.status == 2, (name, result.err)
        (message,) = result.err.splitlines()
        assert cause in message
        assert "cu126" in message
    assert not any(tmp_path.iterdir())


def verdict_of_a_rank():
    os.environ["RANK"] = "3"
    with pytest.raises(UserError) as raised:
        check_device("cuda")
    return vars(verdict_of(raised.value))


@pytest.mark.parametrize(("machine", "cause"), MACHINES.values(), ids=MACHINES)
def test_a_rank_on_another_node_does_not_blame_that_node(null_gpu, machine, cause):
    verdict = null_gpu(**machine).call(verdict_of_a_rank)
    assert (verdict["cause"], verdict["host"]) == ("gpu-build-mismatch", None)
    assert cause in verdict["summary"]


def test_with_an_old_driver_and_no_device_asked_for_the_cpu_is_taken_with_a_warning(null_gpu, cpu_run):
    commands = {"generate": ["generate", cpu_run, "--prompt", "the", "--max-tokens", 2]}
    (result,) = run_commands(null_gpu("a100", driver=12040), commands).values()
    assert (result.status, result.gemm) == (0, 0)
    (warning,) = result.err.splitlines()
    assert warning.startswith("Warning: Computing on the CPU")


def test_a_node_whose_driver_suits_and_that_shows_no_gpu_is_still_at_fault(null_gpu, tokens, tmp_path):
    machine = null_gpu("a100", gpus=0)
    command = machine.rankwise(*gpu_train_words(tokens, tmp_path), status=1, env=IN_A_JOB_WITH_GPUS)
    assert "Cause: gpu-hardware" in command.err
