"""Real sweeps, here and on Slurm."""

import json
import statistics
import sys

import pytest

from rankwise import api
from tests.jobs.queued_run import Job, write_site
from tests.slurm import Cluster
from tests.tiny import last_step, metrics, rankwise, saved_steps, snapshot, sweep_words

pytestmark = pytest.mark.slow


def test_trials_are_ranked_and_a_new_value_adds_only_its_own(tokens, tmp_path):
    shown = rankwise(*sweep_words(tokens, tmp_path, "optim.lr=1e-2", "train.seed=1,2", "--max-parallel", 2)).out
    assert "edge" not in shown
    before = snapshot(tmp_path / "seed-1")
    done = rankwise(*sweep_words(tokens, tmp_path, "optim.lr=1e-2,1e-4", "train.seed=1", "log.wandb=me/lab"))
    assert "2 trials, 1 of them to run" in done.err
    assert "The best optim.lr, 0.01, is at the edge of the grid. Add a value above it." in done.out
    assert snapshot(tmp_path / "seed-1") == before
    unlike = sweep_words(tokens, tmp_path, "optim.lr=1e-3,2e-3", "train.steps=60")
    assert "other trials have train.steps=40, not 60" in rankwise(*unlike, status=2).err
    derived = sweep_words(tokens, tmp_path, "model.head_dim=10,12", "--site", "snellius-a100", "--dry-run")
    assert "2 trials, 1 of them to queue" in rankwise(*derived).err
    (record,) = tmp_path.glob("seed-1_lr-0.0001/wandb/offline-*/*.wandb")
    assert bytes([len(tmp_path.name)]) + tmp_path.name.encode() in record.read_bytes()  # the group

    ranking = json.loads(rankwise("status", tmp_path, "--json").out)
    losses = {name: metrics(tmp_path / name)[-1]["val_loss"] for name in ("seed-1", "seed-2")}
    assert (ranking["state"], ranking["best"], len(ranking["trials"])) == ("finished", min(losses, key=losses.get), 3)
    best = ranking["candidates"][0]
    assert (best["mean"], best["spread"]) == (statistics.fmean(losses.values()), statistics.stdev(losses.values()))


def test_a_loser_is_pruned_with_its_checkpoint_and_can_go_on(tokens, tmp_path):
    words = sweep_words(tokens, tmp_path, "optim.lr=1e-2,8e-3,1e-6")
    rankwise(*words, "--prune")
    loser = api.ranking(tmp_path).trials[-1]
    assert (loser.name, loser.state, loser.reason) == ("lr-1e-06", "stopped", "pruned")
    assert saved_steps(loser.path)[-1] == loser.step < 40
    assert "none of them to run" in rankwise(*words, "--prune").err
    assert api.doctor(tmp_path).cause == "healthy"
    assert "finished at step 40" in rankwise("train", "--out", loser.path).out


def test_stop_saves_the_trial_in_hand_and_starts_no_other(tokens, tmp_path, start):
    command = start(*sweep_words(tokens, tmp_path, "train.seed=1,2", "train.steps=1000000"))
    command.until(lambda: last_step(tmp_path / "seed-1"))
    assert [trial.state for trial in api.ranking(tmp_path).trials] == ["running", "queued"]
    assert api.stop(tmp_path / "seed-2")
    assert api.ranking(tmp_path).trials[1].state == "stopped"
    rankwise("stop", tmp_path)
    command.finish(0)
    assert (saved_steps(tmp_path / "seed-1")[-1], metrics(tmp_path / "seed-2")) == (last_step(tmp_path / "seed-1"), [])


def test_trials_take_only_visible_gpus_that_are_free(fake_driver):
    (fake_driver.faults / "idle-0").touch()
    (fake_driver.faults / "idle-1").touch()
    (fake_driver.faults / "idle-3").touch()
    code = "from rankwise.sweep.local import find_slots; print(find_slots(1, None, on_cpu=False)[1])"
    out = rankwise(program=[sys.executable, "-c", code], env=fake_driver.env | {"CUDA_VISIBLE_DEVICES": "1,2,3"}).out
    assert [uuid[0] for uuid in out.split("GPU-")[1:]] == ["1", "3"]


@pytest.mark.slurm
def test_a_job_array_with_one_task_requeued_and_one_diverging(tokens, tmp_path, monkeypatch):
    with Cluster("MaxArraySize=2") as cluster:
        monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
        out = tmp_path / "my sweep's 100%"
        words = sweep_words(tokens, out, "optim.lr=1e-3,1e-2,1e3", "train.steps=400", "optim.name=adamw")
        words += ["--site", write_site(tmp_path), "--max-parallel", 2]
        rankwise(*words)
        job = Job(cluster, out / "lr-0.01")
        job.trains(1)
        cluster.run("scontrol", "requeue", job.status.job_id)
        assert "none of them to queue" in rankwise(*words).err
        job.ends()
        ranking = api.ranking(out, wait=True)
        assert {trial.name: trial.attempts for trial in ranking.trials} == {
            "lr-0.01": ["preempted", "finished"],
            "lr-0.001": ["finished"],
            "lr-1000": ["loss-diverged"],
        }
        assert (ranking.state, ranking.best, ranking.trials[-1].step < 50) == ("finished", "lr-0.01", True)
        assert len({trial.job_id.partition("_")[0] for trial in ranking.trials}) == 2
        found = api.doctor(out)
        assert found.cause == "loss-diverged"
        assert found.summary.startswith("Trial lr-1000:")
        assert job.log.count("rankwise: attempt") == 2
        assert [row["step"] for row in metrics(job.run)] == list(range(1, 401))
        assert "none of them to queue" in rankwise(*words).err
