"""Every layout computes the same run, and can resume it from any other."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from rankwise.store.run import RunFolder
from tests.tiny import assert_identical, curve, metrics, rankwise, saved_steps, state, train_words
from tests.train.forked_ranks import rankwise_on_ranks

pytestmark = pytest.mark.slow


def assert_same_curve(run, reference, tolerance=1e-5):
    for row, expected in zip(curve(run), curve(reference), strict=True):
        assert row["loss"] == pytest.approx(expected["loss"], rel=tolerance)
        assert row == pytest.approx(expected, rel=20 * tolerance)


def roll_back(run, step):
    """Make the run look as if it had been killed before its later checkpoints."""
    for later in saved_steps(run):
        if later > step:
            shutil.rmtree(run / "checkpoints" / f"step-{later}")


def weights_of(run):
    return {name: tensor for name, tensor in state(run).items() if not name.startswith(("adamw", "muon"))}


def ready_event(run):
    return RunFolder(run).history().last.ready


def test_a_run_moves_between_layouts_on_the_same_curve(finished_run, tokens, tmp_path):
    stages = [  # first step, ranks, layout, micro-batch
        (0, 4, "hsdp", 3),
        (10, 3, "fsdp", 2),
        (20, 2, "ddp", 1),
        (30, 1, "ddp", 5),
        (30, 4, "fsdp", 1),
    ]
    for step, ranks, parallel, micro_batch in stages:
        roll_back(tmp_path, step)
        settings = [f"train.parallel={parallel}", f"train.micro_batch={micro_batch}", "checkpoint.keep=9"]
        err = rankwise_on_ranks(ranks, *train_words(tokens, tmp_path, *settings)).err
        if step > 0:
            assert f"Resuming from step {step}" in err
        assert_same_curve(tmp_path, finished_run)
        torch.testing.assert_close(state(tmp_path), state(finished_run), rtol=0, atol=1e-4)


def test_all_layouts_start_from_the_same_weights_even_with_idle_ranks(tokens, tmp_path):
    settings = [
        "optim.lr=0",
        "optim.muon_lr=0",
        "train.steps=1",
        "train.batch=2",  # for four ranks
        "train.activation_checkpointing=true",
        "model.tie_embeddings=true",
        "model.arch=qwen3",
        "model.head_dim=2",  # norms of two numbers leave shards empty
    ]
    rankwise_on_ranks(1, *train_words(tokens, tmp_path / "one", *settings))
    rankwise_on_ranks(4, *train_words(tokens, tmp_path / "four", *settings, "train.parallel=fsdp"))
    assert_identical(weights_of(tmp_path / "four"), weights_of(tmp_path / "one"))
    assert_same_curve(tmp_path / "four", tmp_path / "one")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_bf16_on_two_ranks_follows_fp32_and_resumes_exactly(parallel, finished_run, tokens, tmp_path):
    words = train_words(tokens, tmp_path, "train.precision=bf16", f"train.parallel={parallel}", "train.micro_batch=2")
    rankwise_on_ranks(2, *words)
    assert_same_curve(tmp_path, finished_run, tolerance=0.03)
    expected = state(tmp_path)
    roll_back(tmp_path, 30)
    rankwise_on_ranks(2, *words)
    assert_identical(state(tmp_path), expected)


def test_compiled_follows_eager_and_resumes_exactly(finished_run, tokens, tmp_path):
    words = train_words(tokens, tmp_path, "train.compile=true", "train.activation_checkpointing=true")
    rankwise_on_ranks(2, *words, "train.parallel=fsdp")
    assert ready_event(tmp_path).compiled
    assert_same_curve(tmp_path, finished_run)

    expected = state(tmp_path)
    roll_back(tmp_path, 30)
    rankwise_on_ranks(2, *words, "train.parallel=fsdp")
    assert_identical(state(tmp_path), expected)

    roll_back(tmp_path, 30)
    rankwise_on_ranks(2, *words, "train.parallel=ddp")
    assert_same_curve(tmp_path, finished_run)


def test_without_a_compiler_there_is_a_notice_and_training_continues(finished_run, tokens, tmp_path):
    env = {"CXX": str(tmp_path / "no-such-compiler"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    err = rankwise(*train_words(tokens, tmp_path / "run", "train.compile=true"), env=env).err
    assert "Training without torch.compile" in err
    assert "Traceback" not in err
    assert not ready_event(tmp_path / "run").compiled
    assert_same_curve(tmp_path / "run", finished_run)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.gpu
def test_on_gpus_a_compiled_bf16_run_learns_resumes_and_exports(parallel, tokens, tmp_path):
    ranks = min(4, torch.cuda.device_count())
    settings = ["train.device=cuda", "train.precision=bf16", "train.compile=true", "model.width=128", "log.every=5"]
    settings += ["optim.lr=3e-3", f"train.parallel={parallel}", "--ranks", ranks]
    undisturbed = tmp_path / "undisturbed"
    rankwise(*train_words(tokens, undisturbed, *settings))
    assert ready_event(undisturbed).compiled
    assert ready_event(undisturbed).device != "CPU"
    assert metrics(undisturbed)[-1]["val_loss"] < 2.5

    run = shutil.copytree(undisturbed, tmp_path / "run")
    roll_back(run, 30)
    assert "Resuming from step 30" in rankwise(*train_words(tokens, run, *settings)).err
    assert_same_curve(run, undisturbed, tolerance=0.02)
    rankwise("export", run, "--out", tmp_path / "model")
    assert rankwise("generate", run, "--prompt", "the cat").out.startswith("the cat")


def test_the_last_of_256_ranks_takes_a_step_of_llama3_1b():
    done = rankwise(255, "fsdp", program=[sys.executable, Path(__file__).with_name("fake_ranks.py")])
    report = json.loads(done.out)
    assert report["share"] == 1 / 256
    assert report["result"] == [2]
    # Each of the 16 blocks and the rest are gathered and reduced once. One all-reduce carries the loss and the norm.
    assert report["collectives"] == {"allgather_base": 17, "reduce_scatter_base": 17, "allreduce": 1}
