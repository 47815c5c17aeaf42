"""Whole training commands on null GPUs, with a real process for each rank."""

import re

import pytest
from safetensors.torch import load_file

from rankwise import api
from rankwise.store.run import RunFolder
from tests.null_gpu.commands import gpu_train_words
from tests.null_gpu.machine import CARDS, PYTHON, uuid_of
from tests.stored_events import events
from tests.tiny import last_step, metrics, rankwise, saved_steps, torchrun

pytestmark = [pytest.mark.null_gpu, pytest.mark.slow]

ENDLESS = ["train.steps=1000000", "optim.schedule=constant"]
WATCHED_JOB = """
import os, sys, time, torch
matrix = torch.ones(8, 8, device="cuda:1")
while not os.path.exists(sys.argv[1]):
    matrix @ matrix
    time.sleep(0.05)
"""


def events_of_kind(run, kind):
    return [event for event in events(run) if event["event"] == kind]


def test_fsdp_goes_on_as_hsdp_on_other_gpus_and_is_exported(null_gpu, tokens, tmp_path):
    run = tmp_path / "run"
    constant = "optim.schedule=constant"
    two = null_gpu("a6000", gpus=2)
    two.rankwise(*gpu_train_words(tokens, run, constant, "train.parallel=fsdp"))
    assert {("all_gather", 2), ("reduce_scatter", 2)} <= two.counts().calls.keys()

    four = null_gpu("h100", gpus=4)
    four.rankwise(
        *gpu_train_words(tokens, run, constant, "train.parallel=hsdp", "train.shard_ranks=2", "train.steps=6")
    )
    assert {("all_gather", 2), ("reduce_scatter", 2), ("all_reduce", 2)} <= four.counts().calls.keys()

    starts = [
        (event["step"], event["layout"]["parallel"], event["layout"]["ranks"]) for event in events_of_kind(run, "start")
    ]
    assert starts == [(0, "fsdp", 2), (4, "hsdp", 4)]
    assert [event["device"] for event in events_of_kind(run, "ready")] == [CARDS["a6000"].name, CARDS["h100"].name]
    assert {event["dtype"] for event in events_of_kind(run, "ready")} == {"bfloat16"}
    assert [row["step"] for row in metrics(run)] == [1, 2, 3, 4, 5, 6]

    weights = load_file(api.export(run, out=tmp_path / "model") / "model.safetensors")
    assert weights["model.layers.1.mlp.up_proj.weight"].shape == (50, 32)


def test_a_run_is_compiled_for_its_gpu_and_scored_when_it_has_finished(null_gpu, tokens, tasks, tmp_path):
    machine = null_gpu("h100")
    settings = ["train.compile=true", "model.layers=1", "optim.name=adamw", f"eval.tasks={tasks / 'pick.yaml'}"]
    machine.rankwise(*gpu_train_words(tokens, tmp_path, *settings))
    assert [event["compiled"] for event in events_of_kind(tmp_path, "ready")] == [True]
    assert machine.counts().triton > 0
    assert {row["step"] for row in RunFolder(tmp_path).scores.rows() if "metrics" in row} == {2, 4}


def test_ddp_trains_under_torchrun(null_gpu, tokens, tmp_path):
    machine = null_gpu("h100", gpus=2)
    _, *launcher = torchrun(2, "-m", "rankwise")
    rankwise(*gpu_train_words(tokens, tmp_path, "train.parallel=ddp"), program=(PYTHON, *launcher), env=machine.env)
    assert saved_steps(tmp_path) == [2, 4]
    assert machine.counts().calls["all_reduce", 2] >= 2 * 4  # on both ranks, in each step
    assert machine.counts().gemm > 0


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_gpu_that_hangs_is_a_suspect_and_the_ranks_restart(null_gpu, gpus, tokens, tmp_path, start):
    machine = null_gpu("a6000", gpus)
    only_steps = [*ENDLESS, "checkpoint.every=1000000", "eval.every=0"]
    command = start(*gpu_train_words(tokens, tmp_path, *only_steps, "--stall-after", 5), **machine.options())
    command.until(lambda: last_step(tmp_path))
    machine.hang(gpus - 1)
    command.until(lambda: events_of_kind(tmp_path, "recovery"))
    reached = last_step(tmp_path)
    machine.recover(gpus - 1)
    command.until(lambda: len(events_of_kind(tmp_path, "ready")) == 2 and last_step(tmp_path) > reached)
    api.stop(tmp_path)
    assert f"stopped at step {saved_steps(tmp_path)[-1]}" in command.finish().out

    # Every rank waits in a collective, so none can be told from the others.
    verdict = RunFolder(tmp_path).history().attempts[0].verdict
    assert verdict.cause == "unknown"
    assert "gpu-hardware" in verdict.suspects
    assert re.search(r"waiting in _?all_", verdict.evidence[0])  # which collective depends on when the GPU hung


def test_a_gpu_that_runs_out_of_memory_gets_half_the_micro_batch(null_gpu, tokens, tmp_path):
    machine = null_gpu("a6000")
    machine.occupy(0, gib=48 - 1.5)  # which the estimate cannot know. The 32 sequences need about 2 GiB
    large = ["model.hidden=16384", "data.seq_len=256", "train.batch=32", "train.activation_checkpointing=false"]
    command = machine.rankwise(*gpu_train_words(tokens, tmp_path, *large, "eval.every=0"))
    assert "Restarting with train.micro_batch=16" in command.err
    assert [event["pass_size"] for event in events_of_kind(tmp_path, "start")] == [32, 16]
    assert [event["cause"] for event in events_of_kind(tmp_path, "recovery")] == ["cuda-oom"]
    assert metrics(tmp_path)[-1]["tokens"] == 4 * 32 * 256


def test_a_t4_trains_in_fp32_while_its_checkpoints_are_scored(null_gpu, tokens, tasks, tmp_path, start):
    machine = null_gpu("t4")
    scoring = [*ENDLESS, "checkpoint.keep=1000", f"eval.tasks={tasks / 'pick.yaml'}"]
    command = start(*gpu_train_words(tokens, tmp_path, *scoring), **machine.options())
    command.until(lambda: saved_steps(tmp_path))
    machine.hang(0)  # a scorer that used the rank's GPU would now never finish
    command.until(lambda: list(RunFolder(tmp_path).scores.rows()), pause=0.2)
    score = next(RunFolder(tmp_path).scores.rows())
    assert (score["task"], list(score["metrics"])[:1]) == ("pick", ["acc"])
    assert [(event["device"], event["dtype"]) for event in events_of_kind(tmp_path, "ready")] == [
        ("Tesla T4", "float32")
    ]


def test_watch_reads_the_gpu_that_a_job_uses(null_gpu, tmp_path, start):
    def gpu():
        return RunFolder(tmp_path).newest_telemetry().get(0, {}).get("gpu")

    machine = null_gpu("h100", gpus=4)
    machine.occupy(1, gib=3)
    job = tmp_path / "job.py"
    job.write_text(WATCHED_JOB)
    words = ["watch", "--out", tmp_path, "--", PYTHON, job, tmp_path / "enough"]
    command = start(*words, **machine.options({"CUDA_VISIBLE_DEVICES": "3,1"}))
    command.until(gpu)
    assert (gpu()["uuid"], gpu()["memory"], gpu()["memory_total"]) == (uuid_of(1), 3 * 2**30, 80 * 2**30)
    (tmp_path / "enough").touch()
    command.finish()
    assert machine.counts().gemm > 0
