"""Real processes, real kills and a real Slurm."""

import re
import shutil
import signal

import psutil
import pytest

from rankwise import api
from rankwise.api import JobFailed, Queueing, UserError, lens
from rankwise.cli import main
from tests.lens.conftest import assert_same_fit, checkpoint
from tests.lens.test_fit import fit

pytestmark = pytest.mark.slow

MANY = 160  # enough that a shard is still at work when it is hit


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


def test_a_killed_shard_is_named_and_any_rank_count_finishes_the_fit(model, corpus, fitted, whole, start, tmp_path):
    out = shutil.copytree(fitted, tmp_path / "a b 'c' $d %e [f] é")
    command = start(*words(model, corpus, out, "--ranks", 2, "--num-prompts", MANY - 20))
    command.until((out / "shard-1/fit-checkpoint-fp32.pt").exists)
    next(child for child in psutil.Process(command.process.pid).children() if child.cmdline()[-1] == "1").kill()
    assert re.search(r"Shard 1 has \d+ of its 64 prompts left. It was killed by SIGKILL", command.finish(1).err)
    assert "Shard 0" not in command.err
    assert (api.status(out)[0].state, api.doctor(out).rank) == ("failed", 1)
    assert checkpoint(out / "shard-0")["n_done"] == 12 + 64
    assert fit(model, corpus, out, num_prompts=MANY).prompts == MANY
    assert_same_fit(out, whole)

    shutil.rmtree(out / "shard-1")
    with pytest.raises(UserError, match="Remove all the shard folders"):
        fit(model, corpus, out, num_prompts=MANY + 1)
    shutil.rmtree(out / "shard-0")
    assert fit(model, corpus, out, num_prompts=MANY + 1).prompts == MANY + 1


def test_shards_save_and_end_when_their_launcher_is_killed(model, corpus, whole, start, tmp_path):
    command = start(*words(model, corpus, tmp_path, "--ranks", 2))
    command.until((tmp_path / "shard-0/fit-checkpoint-fp32.pt").exists)
    shards = psutil.Process(command.process.pid).children()
    command.process.send_signal(signal.SIGKILL)
    psutil.wait_procs(shards, 60)
    assert not any(shard.is_running() and shard.status() != "zombie" for shard in shards)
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
def test_an_array_outlives_its_time_limit_and_names_a_cancelled_shard(model, corpus, whole, site, slurm, tmp_path):
    out, options = tmp_path / "a b 'c' $d %a", lens.Options(num_prompts=MANY, ranks=2, device="cpu", checkpoint_every=2)
    array, merge = lens.submit(model, corpus, out, options, queueing=Queueing(site, time="10:00")).job_ids
    slurm.run("scancel", f"{array}_1")
    slurm_knew = "CANCELLED" in slurm.run("scontrol", "show", "job", array)
    with pytest.raises(UserError, match=f"scancel {array} {merge}"):
        fit(model, corpus, out, num_prompts=MANY)
    slurm.until((out / "shard-0/fit-checkpoint-fp32.pt").exists, 200)
    slurm.run("scancel", "--batch", "--signal=USR1", f"{array}_0")
    slurm.wait(f"{array}_0", "PENDING")
    assert slurm.field(merge, "State") == "PENDING"
    slurm.hurry(f"{array}_0")
    with pytest.raises(JobFailed, match=r"^Shard 1 has 80 of its 80 prompts left.*\n80 prompts are saved"):
        lens.wait(out)
    assert "Shard 1 has 80" in (out / "logs/merge.log").read_text()
    (status,) = api.status(out)
    assert (status.state, status.step, api.doctor(out).rank) == ("failed", 80, 1)
    # Slurm keeps no record of a task that was cancelled before it was split off its array.
    assert status.reason == ("cancelled" if slurm_knew else "unknown")

    assert main(words(model, corpus, out, "--site", site, "--wait")) == 0
    assert f"a lens of {MANY} prompts" in (out / "logs/merge.log").read_text()
    assert_same_fit(out, whole)
