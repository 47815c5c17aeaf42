"""eval, generate and the lens on the null GPU."""

import json

import pytest
import torch
from torch.nn.attention import SDPBackend

from rankwise import api
from tests.null_gpu.commands import run_commands

pytestmark = pytest.mark.null_gpu

# As on a real GPU. If cuDNN is then chosen, the command fails.
CUDNN_ALLOWED = {"TORCH_CUDNN_SDPA_DEPRIORITIZED": "0"}
FEW_PROMPTS = ["--num-prompts", 2, "--max-seq-len", 16, "--skip-first", 2]


@pytest.mark.parametrize("card", ["t4", "a6000", "h100"])
def test_every_command_that_reads_a_model_runs_on_the_gpu_without_cudnn(
    null_gpu, card, cpu_run, tokens, tasks, text, tmp_path
):
    exported = api.export(cpu_run, out=tmp_path / "exported")
    lens = tmp_path / "lens"
    items = tmp_path / "items.json"
    items.write_text(json.dumps({"items": [{"prompt": "the cat", "intermediates": ["s"]}]}))
    questions = tmp_path / "questions.jsonl"
    questions.write_text('{"prompt": "a cat"}\n{"prompt": "a dog"}\n')
    fit = ["lens", "fit", "--model", cpu_run, *FEW_PROMPTS]
    commands = {
        "eval": ["eval", cpu_run, "--data", tokens, "--tasks", tasks, "--json"],
        "generate": ["generate", cpu_run, "--prompt", "the", "--max-tokens", 20],
        "generate from an export": ["generate", exported, "--prompt", "the", "--max-tokens", 3],
        "fit": [*fit, "--data", text, "--out", lens],
        "fit on responses": [*fit, "--data", questions, "--generate", "--out", tmp_path / "responses"],
        "show": ["lens", "show", lens, "--model", cpu_run, "--prompt", "the cat", "--html", tmp_path / "lens.html"],
        "lens eval": ["lens", "eval", lens, "--model", cpu_run, "--data", items, "--json"],
    }
    results = run_commands(null_gpu(card), commands, CUDNN_ALLOWED)

    for name, result in results.items():
        if name == "fit on responses":  # transformers reads "all have ended" as true after the first token
            assert "the response sampled for questions.jsonl:1 is too short" in result.err
        else:
            assert result.status == 0, (name, result.err)
        assert result.gemm > 0, name
        assert "cudnn" not in result.attention, name
        assert result.weight_casts == 0, name
    if card != "t4":  # which has no bf16
        for name in ("eval", "generate", "fit", "fit on responses", "show", "lens eval"):
            assert "flash" in results[name].attention, name
    assert {score["task"] for score in json.loads(results["eval"].out)["scores"]} == {"pick", "read", "write"}
    assert results["generate"].out.startswith("the")
    assert "a lens of 2 prompts" in results["fit"].out
    assert (tmp_path / "lens.html").exists()
    assert json.loads(results["lens eval"].out)["items"] == 1


def choices_of_attention():
    from rankwise.core.device import attention_for_any_length

    def choice():
        heads = torch.empty(1, 2, 16, 16, device="cuda", dtype=torch.bfloat16)
        return SDPBackend(torch._fused_sdp_choice(heads, heads, heads, is_causal=True)).name

    before = choice()
    with attention_for_any_length():
        inside = choice()
    return [before, inside, choice()]


def test_cudnn_is_left_out_only_while_lengths_vary(null_gpu):
    choices = null_gpu("h100").call(choices_of_attention, env=CUDNN_ALLOWED)
    assert choices == ["CUDNN_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION"]


def test_a_fit_has_a_shard_on_each_gpu(null_gpu, cpu_run, text, tmp_path):
    machine = null_gpu("a6000", gpus=2)
    machine.occupy(1, gib=48)
    words = ["lens", "fit", "--model", cpu_run, *FEW_PROMPTS, "--data", text, "--out", tmp_path]
    assert "does not fit on cuda:1" in machine.rankwise(*words, status=1).err
    assert machine.counts().gemm > 0
    assert api.lens.load(tmp_path, cpu_run, device="cpu").prompts == 1  # what the shard on GPU 0 has saved


def test_a_model_that_does_not_fit_gets_a_message(null_gpu, cpu_run):
    machine = null_gpu("t4")
    machine.occupy(0, gib=15)
    (result,) = run_commands(machine, {"generate": ["generate", cpu_run, "--prompt", "the"]}).values()
    assert result.status == 2
    assert "ran out of GPU memory" in result.err
