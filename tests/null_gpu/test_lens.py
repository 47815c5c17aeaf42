"""The lens's interventions on the null GPU, and loading a model straight to it."""

import json

import pytest

from rankwise import api
from tests.null_gpu.commands import run_commands
from tests.null_gpu.test_inference import CUDNN_ALLOWED, FEW_PROMPTS

pytestmark = pytest.mark.null_gpu


def test_the_interventions_run_on_the_gpu(null_gpu, cpu_run, text, tmp_path):
    exported = api.export(cpu_run, out=tmp_path / "exported")
    options = api.lens.Options(num_prompts=2, max_seq_len=16, skip_first=2, device="cpu")
    lens = api.lens.fit(exported, text, tmp_path / "lens", options).path
    common = [lens, "--model", exported, "--prompt", "the cat", "--max-tokens", 3, "--json"]
    few = ["--model", exported, "--data", text, "--out", tmp_path / "few", "--tokens", "a,b", *FEW_PROMPTS]
    commands = {
        "steer": ["lens", "steer", *common, "--token", "a", "--html", tmp_path / "page.html"],
        "swap": ["lens", "swap", *common, "--from", "a", "--to", "b"],
        "ablate": ["lens", "ablate", *common, "--token", "a,b"],
        "decompose": ["lens", "decompose", *common],
        "fit": ["lens", "fit", *few],
    }
    results = run_commands(null_gpu("h100"), commands, CUDNN_ALLOWED)
    for name, result in results.items():
        assert result.status == 0, (name, result.err)
        assert result.gemm > 0, name
        assert "flash" in result.attention, name
        assert "cudnn" not in result.attention, name
    assert len(json.loads(results["swap"].out)["control"]["top"]) == 10
    assert (tmp_path / "page.html").exists()
    assert "a lens of 2 prompts" in results["fit"].out


def test_a_folder_that_does_not_fit_gets_a_message(null_gpu, cpu_run, text, tmp_path):
    exported = api.export(cpu_run, out=tmp_path / "exported")
    machine = null_gpu("t4")
    machine.occupy(0, gib=15)
    words = ["lens", "fit", "--model", exported, *FEW_PROMPTS, "--data", text, "--out", tmp_path / "lens"]
    (result,) = run_commands(machine, {"fit": words}).values()
    assert "does not fit on cuda" in result.err
