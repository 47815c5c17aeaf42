"""Every layout computes the same run, and can take it over from any other."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from rankwise.core.files import read_jsonl
from tests.tiny import assert_identical, curve, metrics, rankwise, saved_steps, state, torchrun, train_words

pytestmark = pytest.mark.slow


def assert_same_curve(run, reference, tolerance=1e-5):
    for row, expected in zip(curve(run), curve(reference), strict=True):
        assert row["loss"] == pytest.approx(expected["loss"], rel=tolerance)
        assert row == pytest.approx(expected, rel=20 * tolerance)


def back_to(run, step):
    """As if the run had been killed before its later checkpoints."""
    for later in saved_steps(run):
        if later > step:
            shutil.rmtree(run / "checkpoints" / f"step-{later}")


@pytest.mark.parametrize(
    "stages",
    [
        [(4, "hsdp"), (3, "fsdp"), (2, "ddp"), (1, "ddp")],
        pytest.param([(4, "fsdp"), (3, "ddp"), (1, "ddp"), (4, "hsdp")], marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_run_moves_between_layouts_on_the_same_curve(stages, finished_run, tokens, tmp_path):
    for (ranks, parallel), step in zip(stages, (0, 10, 20, 30), strict=True):
        back_to(tmp_path, step)
        settings = [f"train.parallel={parallel}", f"train.micro_batch={ranks - 1 or 5}", "checkpoint.keep=9"]
        err = rankwise(*train_words(tokens, tmp_path, *settings, "--ranks", ranks)).err
        assert not step or f"Resuming from step {step}" in err
        assert_same_curve(tmp_path, finished_run)
    torch.testing.assert_close(state(tmp_path), state(finished_run), rtol=0, atol=1e-4)


def test_all_layouts_start_from_the_same_weights_even_with_idle_ranks(tokens, tmp_path):
    """Two sequences for four ranks; tied embeddings; and per-head norms of two numbers, which leave shards empty."""
    settings = ["optim.lr=0", "optim.muon_lr=0", "train.steps=1", "train.batch=2", "model.tie_embeddings=true"]
    settings += ["model.arch=qwen3", "model.head_dim=2", "train.activation_checkpointing=true"]
    rankwise(*train_words(tokens, tmp_path / "one", *settings))
    rankwise(*train_words(tokens, tmp_path / "four", *settings, "train.parallel=fsdp", "--ranks", 4))
    one, four = (
        {k: v for k, v in state(tmp_path / n).items() if not k.startswith(("adamw", "muon"))} for n in ("one", "four")
    )
    assert_identical(one, four)
    assert_same_curve(tmp_path / "four", tmp_path / "one")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_bf16_on_two_ranks_follows_fp32_and_resumes_exactly(parallel, finished_run, tokens, tmp_path):
    settings = ["train.precision=bf16", f"train.parallel={parallel}", "train.micro_batch=2", "--ranks", 2]
    rankwise(*train_words(tokens, tmp_path, *settings))
    assert_same_curve(tmp_path, finished_run, tolerance=0.03)
    expected = state(tmp_path)
    back_to(tmp_path, 30)
    rankwise(*train_words(tokens, tmp_path, *settings))
    assert_identical(state(tmp_path), expected)


def test_plain_torchrun_trains_resumes_and_refuses(finished_run, tokens, tmp_path):
    program = torchrun(2, "-m", "rankwise")
    assert rankwise(*train_words(tokens, tmp_path), program=program).out.count("finished at step 40") == 1
    assert_same_curve(tmp_path, finished_run)
    expected = state(tmp_path)
    back_to(tmp_path, 30)
    rankwise(*train_words(tokens, tmp_path, "--ranks", 2))
    assert_identical(state(tmp_path), expected)
    refused = rankwise(*train_words(tokens, tmp_path, "train.seed=5"), program=program, status=1)
    assert refused.err.count("was started with train.seed=1, not 5") == 1


def ready(run):
    return [event for event in read_jsonl(run / "attempts.jsonl") if event["event"] == "ready"][-1]


def test_compiled_follows_eager_and_resumes_exactly(finished_run, tokens, tmp_path):
    words = train_words(tokens, tmp_path, "train.compile=true", "train.activation_checkpointing=true", "--ranks", 2)
    rankwise(*words, "train.parallel=fsdp")
    assert ready(tmp_path)["compiled"]
    assert_same_curve(tmp_path, finished_run)
    expected = state(tmp_path)
    back_to(tmp_path, 30)
    rankwise(*words, "train.parallel=fsdp")
    assert_identical(state(tmp_path), expected)
    back_to(tmp_path, 30)
    rankwise(*words, "train.parallel=ddp")
    assert_same_curve(tmp_path, finished_run)


def test_without_a_compiler_there_is_a_notice_and_the_run_goes_on(finished_run, tokens, tmp_path):
    env = {"CXX": str(tmp_path / "no-such-compiler"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    err = rankwise(*train_words(tokens, tmp_path / "run", "train.compile=true"), env=env).err
    assert "Training without torch.compile" in err
    assert "Traceback" not in err
    assert not ready(tmp_path / "run")["compiled"]
    assert_same_curve(tmp_path / "run", finished_run)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.gpu
def test_on_gpus_a_compiled_bf16_run_learns_resumes_and_exports(parallel, tokens, tmp_path):
    ranks = min(4, torch.cuda.device_count())
    calm, run = tmp_path / "calm", tmp_path / "run"
    settings = ["train.device=cuda", "train.precision=bf16", "train.compile=true", "model.width=128", "log.every=5"]
    settings += ["optim.lr=3e-3", f"train.parallel={parallel}", "--ranks", ranks]
    rankwise(*train_words(tokens, calm, *settings))
    assert ready(calm)["compiled"]
    assert ready(calm)["device"] != "CPU"
    assert metrics(calm)[-1]["val_loss"] < 2.5
    back_to(shutil.copytree(calm, run), 30)
    assert "Resuming from step 30" in rankwise(*train_words(tokens, run, *settings)).err
    assert_same_curve(run, calm, tolerance=0.02)
    rankwise("export", run, "--out", tmp_path / "model")
    assert rankwise("generate", run, "--prompt", "the cat").out.startswith("the cat")


def test_the_last_of_256_ranks_takes_a_step_of_llama3_1b():
    done = rankwise(255, "fsdp", program=[sys.executable, Path(__file__).with_name("fake_ranks.py")])
    # Each of the 16 blocks and the rest are gathered and reduced once; one all-reduce carries loss and norm.
    collectives = {"allgather_base": 17, "reduce_scatter_base": 17, "allreduce": 1}
    assert json.loads(done.out) == {"share": 1 / 256, "result": [2], "collectives": collectives}
