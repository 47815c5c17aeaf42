"""The lens's interventions on the null GPU, and loading a model straight to it."""

import json

import pytest
import torch

from rankwise import api
from rankwise.errors import UserError
from tests.null_gpu.commands import _run_all
from tests.null_gpu.test_inference import CUDNN_ALLOWED, FEW_PROMPTS

pytestmark = pytest.mark.null_gpu


def load_on_two_gpus(folder):
    """Return the devices of the weights as transformers hands them over, and what is said if the GPU is full."""
    import transformers

    from rankwise.lens.source import ModelSource

    load = transformers.AutoModelForCausalLM.from_pretrained
    devices = set()

    def load_and_watch(*args, **options):
        model, report = load(*args, **options)
        devices.update(str(weight.device) for weight in model.parameters())
        return model, report

    transformers.AutoModelForCausalLM.from_pretrained = load_and_watch
    source = ModelSource(folder)
    source.load(torch.device("cuda", 0), "fp32")
    with pytest.raises(UserError) as refusal:
        source.load(torch.device("cuda", 1), "fp32")
    return sorted(devices), str(refusal.value)


def run_and_load(commands, folder):
    """Do both in one process, which saves importing torch again."""
    return _run_all(commands), load_on_two_gpus(folder)


def test_the_interventions_run_on_the_gpu_and_weights_go_straight_to_it(null_gpu, cpu_run, text, tmp_path):
    exported = api.export(cpu_run, out=tmp_path / "exported")
    options = api.lens.Options(num_prompts=2, max_seq_len=16, skip_first=2, device="cpu")
    lens = api.lens.fit(exported, text, tmp_path / "lens", options).path
    common = [lens, "--model", exported, "--prompt", "the cat", "--max-tokens", 3, "--json"]
    few = [
        "--model",
        exported,
        "--ranks",
        1,
        "--data",
        text,
        "--out",
        tmp_path / "few",
        "--tokens",
        "a,b",
        *FEW_PROMPTS,
    ]
    commands = {
        "steer": ["lens", "steer", *common, "--token", "a", "--html", tmp_path / "page.html"],
        "swap": ["lens", "swap", *common, "--from", "a", "--to", "b"],
        "ablate": ["lens", "ablate", *common, "--token", "a,b"],
        "decompose": ["lens", "decompose", *common],
        "fit": ["lens", "fit", *few],
    }
    commands = {name: list(map(str, words)) for name, words in commands.items()}
    machine = null_gpu("h100", gpus=2)
    machine.occupy(1, gib=80)
    results, (devices, refusal) = machine.call(run_and_load, commands, str(exported), env=CUDNN_ALLOWED)

    assert devices == ["cuda:0"]
    assert "does not fit on cuda:1" in refusal
    for name, result in results.items():
        assert result["status"] == 0, (name, result["err"])
        assert result["gemm"] > 0, name
        assert "flash" in result["attention"], name
        assert "cudnn" not in result["attention"], name
    assert len(json.loads(results["swap"]["out"])["control"]["top"]) == 10
    assert (tmp_path / "page.html").exists()
    assert "a lens of 2 prompts" in results["fit"]["out"]
