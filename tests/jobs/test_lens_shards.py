"""Real processes, real kills and a real Slurm."""

import shutil
import signal

import psutil
import pytest

from rankwise import api
from rankwise.api import JobFailed, Queueing, UserError, lens
from rankwise.cli import main
from rankwise.store.lens import LensFolder
from tests.jobs.faults import is_alive, wait_until
from tests.lens.fits import assert_same_fit, checkpoint, fit
from tests.tiny import rankwise

pytestmark = pytest.mark.slow

MANY = 40


@pytest.fixture(scope="session")
def whole(model, corpus, tmp_path_factory):
    return fit(model, corpus, tmp_path_factory.mktemp("whole"), num_prompts=MANY).path.parent


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site.toml").write_text('partition = "gpu"\ngpus_per_node = 2\ngres = "gpu:a6000"\ncpus_per_gpu = 1')
    return tmp_path / "site.toml"


def words(model, corpus, out, *more):
    fixed = ["--device", "cpu", "--num-prompts", MANY, "--checkpoint-every", 2]
    return [
        str(word) for word in ["lens", "fit", "--model", model, "--data", corpus, "--output-dir", out, *fixed, *more]
    ]


def test_a_killed_shard_and_a_hung_one_are_restarted(model, corpus, whole, faults, tmp_path):
    faults.plant("shard-0", "hang")
    faults.plant("shard-1", "kill")
    rankwise(*words(model, corpus, tmp_path / "lens", "--ranks", 2, "--stall-after", 4), env=faults.env)
    assert_same_fit(tmp_path / "lens", whole)
    hung, killed = (task.history().attempts[0].verdict for task in map(LensFolder(tmp_path / "lens").task, "01"))
    assert hung.cause == "rank-stalled"
    assert "sitecustomize.py" in hung.evidence[0]
    assert "SIGKILL" in killed.summary


def test_a_failed_shard_is_named_and_any_rank_count_finishes_the_fit(model, corpus, fitted, whole, faults, tmp_path):
    out = shutil.copytree(fitted, tmp_path / "a b 'c' $d %e [f] é")
    faults.plant("shard-1", "raise")
    command = rankwise(*words(model, corpus, out, "--ranks", 2, "--num-prompts", MANY - 8), env=faults.env, status=1)
    assert "Shard 1 has 8 of its 10 prompts left. ZeroDivisionError" in command.err
    assert "Shard 0" not in command.err
    assert api.status(out)[0].state == "failed"
    assert api.doctor(out).rank == 1
    assert str(out / "logs/shard-1.log") in api.doctor(out).evidence[-1]
    assert checkpoint(out / "shard-0")["n_done"] == 12 + 10
    assert fit(model, corpus, out, num_prompts=MANY).prompts == MANY
    assert_same_fit(out, whole)

    shutil.rmtree(out / "shard-1")
    with pytest.raises(UserError, match="Remove all the shard folders"):
        fit(model, corpus, out, num_prompts=MANY + 1)
    shutil.rmtree(out / "shard-0")
    assert fit(model, corpus, out, num_prompts=MANY + 1).prompts == MANY + 1


def test_shards_save_and_end_when_their_launcher_is_killed(model, corpus, whole, start, faults, tmp_path):
    faults.plant("shard-0", "dawdle")
    command = start(*words(model, corpus, tmp_path, "--ranks", 2), env=faults.env)
    command.until(lambda: faults.has_struck("shard-0"))
    shards = psutil.Process(command.process.pid).children(recursive=True)
    command.process.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, shards)))
    assert checkpoint(tmp_path / "shard-0")["n_done"] < MANY / 2
    fit(model, corpus, tmp_path, num_prompts=MANY)
    assert_same_fit(tmp_path, whole)


def test_shards_stop_together_once_the_error_is_low_enough(model, corpus, tmp_path):
    result = fit(model, corpus, tmp_path, num_prompts=400, ranks=2, until_error=0.3, checkpoint_every=2)
    assert 4 <= result.prompts < 400
    assert max(result.errors.values()) <= 0.3


def test_a_dry_run_prints_both_scripts_and_writes_nothing(model, corpus, site, tmp_path, capsys):
    assert main(words(model, corpus, tmp_path / "out", "--ranks", 5, "--site", site, "--time", "2h", "--dry-run")) == 0
    shards, merge = capsys.readouterr().out.split("#!/bin/bash")[1:]
    assert all(f"#SBATCH --{option}\n" in shards for option in ("array=0-4", "gres=gpu:a6000:1", "time=02:00:00"))
    assert "--array" not in merge
    assert not (tmp_path / "out").exists()


@pytest.mark.slurm
def test_a_fit_outlives_its_time_limit_without_requeue_and_names_a_cancelled_shard(
    model, corpus, whole, site, slurm, faults, tmp_path, monkeypatch
):
    faults.plant("shard-0", "dawdle")
    faults.export(monkeypatch)
    site.write_text(site.read_text() + "\nrequeue = false")
    out = tmp_path / "a b 'c' $d %a"
    options = lens.Options(num_prompts=MANY, ranks=2, device="cpu", checkpoint_every=2)
    array, _ = lens.submit(model, corpus, out, options, queueing=Queueing(site, time="10:00")).job_ids
    slurm.run("scancel", f"{array}_1")
    with pytest.raises(UserError, match=f"already (queued|running), as job {array}"):
        fit(model, corpus, out, num_prompts=MANY)

    slurm.until(lambda: faults.has_struck("shard-0"), 200)
    assert api.status(out)[0].state == "running"
    slurm.run("scancel", "--batch", "--signal=USR1", f"{array}_0")
    with pytest.raises(JobFailed, match=r"^Shard 1 has 20 of its 20 prompts left.*\n20 prompts are saved"):
        lens.wait(out)
    first, second = LensFolder(out).task("0").history().attempts
    assert first.cause == "time-limit"
    assert second.job_id == first.recovery.successor != f"{array}_0"
    assert "will merge after them" in (out / "logs/merge.log").read_text()
    assert "Shard 1 has 20" in (out / "logs/merge.log").read_text()
    assert api.status(out)[0].state == "failed"
    assert api.status(out)[0].step == 20
    assert api.doctor(out).rank == 1

    assert main(words(model, corpus, out, "--site", site, "--wait")) == 0
    assert f"a lens of {MANY} prompts" in (out / "logs/merge.log").read_text()
    assert_same_fit(out, whole)
