"""Jobs at sites that choose partitions themselves, separate CPU work, have drained nodes or need another Python."""

import json
import sys
import venv
from unittest.mock import Mock

import pytest

from rankwise import api
from rankwise.api._settings import read_queueing
from rankwise.cli import main
from rankwise.errors import UserError
from rankwise.lens.folder import FitFolder
from rankwise.lens.submit import _render as render_lens_fit
from rankwise.slurm import client
from tests.jobs.queued_run import write_site
from tests.tiny import SETTINGS, write_corpus

SEPARATE_CPU_WORK = """
    if job.partition then return refuse("Do not name a partition") end
    if job.tres_per_node and job.account ~= "lab@gpu" then return refuse("GPUs need the GPU account") end
    if not job.tres_per_node and (job.account ~= "lab@cpu" or job.qos or job.comment) then
        return refuse("CPU work needs the CPU account, and no QOS or comment")
    end
"""
SEPARATE_SITE = """
gpus_per_node = 4
account = "lab@gpu"
qos = "normal"
sbatch = ["--comment=a100"]
max_time = "2h"
rendezvous_host = "127.0.0.1"
{more}
[cpu]
account = "lab@cpu"
qos = ""
sbatch = []
max_time = "30m"
cpus = 2
memory = "6G"
"""
NOTE_PROCESS = "import os, sys; print(*sys.orig_argv[1:6], os.environ['WRAPPED'], file=open({notes!r}, 'a'))"


def other_python(folder):
    """Make a second environment, and a wrapper that starts it. Return the site's line, and the notes of its processes.

    A note has a process's first arguments, and one x for each time that the wrapper stands above the process.
    """
    environment = folder / "other env"
    venv.create(environment, symlinks=True)
    notes = folder / "notes"
    (packages,) = environment.glob("lib/*/site-packages")
    lines = [path for path in sys.path if path.endswith(("/src", "site-packages"))]
    (packages / "shared.pth").write_text("\n".join([*lines, NOTE_PROCESS.format(notes=str(notes))]))
    (folder / "wrapper").write_text('export WRAPPED="x$WRAPPED"\nexec "$@"\n')
    words = ["sh", "$SITE_FOLDER/wrapper", "${SITE_FOLDER}/other env/bin/python"]
    return f'python = {json.dumps(words)}\nsetup = "SITE_FOLDER={folder}"\nsrun = "--job-name \'my step\'"', notes


@pytest.mark.slurm
@pytest.mark.slow
def test_tokenizing_and_training_in_another_python_on_the_oldest_slurm(oldest_slurm, tmp_path):
    oldest_slurm.set_filter(SEPARATE_CPU_WORK)
    keys, notes = other_python(tmp_path)
    (tmp_path / "site.toml").write_text(SEPARATE_SITE.format(more=keys))
    queueing = api.Queueing(tmp_path / "site.toml")
    corpus = write_corpus(tmp_path / "text.jsonl")
    merge = api.submit_tokenizing(corpus, tokenizer="bytes", out=tmp_path / "tokens", queueing=queueing).job_id
    assert [oldest_slurm.field(merge, name) for name in ("TimeLimit", "NumCPUs", "MinMemory")] == ["30:00", "2", "6G"]
    assert api.wait_for_tokens(tmp_path / "tokens").train_tokens > 0

    settings = SETTINGS | {"data.path": tmp_path / "tokens", "train.steps": 2, "eval.every": 0}
    api.submit_training("tiny", settings, out=tmp_path / "run", queueing=queueing)
    assert api.wait(tmp_path / "run").state == "finished"
    started = notes.read_text()
    for role in ("rankwise _job task", "rankwise _job work", "rankwise train", "rankwise.train.rank"):
        assert f"-m {role} " in started
    assert "_job driver" not in started
    assert all(line.endswith(" x") for line in started.splitlines())


@pytest.mark.slurm
def test_python_in_a_submitted_command_is_that_of_the_site(slurm, tmp_path):
    keys, _ = other_python(tmp_path)
    show = "import os, sys; print('I am', sys.prefix, os.environ['WRAPPED'], os.environ['SLURM_JOB_NAME'])"
    queueing = api.Queueing(write_site(tmp_path, keys))
    job_id = api.submit(["python", "-c", show], out=tmp_path / "out", queueing=queueing).job_id
    assert slurm.wait(job_id) == "COMPLETED"
    assert f"I am {tmp_path}/other env x my step\n" in (tmp_path / f"out/logs/slurm-{job_id}.log").read_text()


def test_a_lens_merge_is_a_cpu_job_within_its_own_limit(tmp_path):
    (tmp_path / "site.toml").write_text(SEPARATE_SITE.format(more='python = "box python"\nsrun = "--mpi=none"'))
    queueing = read_queueing(api.Queueing(tmp_path / "site.toml", time="2h"))
    shards, merge = render_lens_fit(FitFolder(tmp_path), 2, queueing)
    assert all(f"#SBATCH --{option}\n" in shards for option in ("account=lab@gpu", "time=02:00:00", "comment=a100"))
    assert all(f"#SBATCH --{option}\n" in merge for option in ("account=lab@cpu", "time=00:30:00"))
    assert not any(f"--{option}" in merge for option in ("partition", "qos", "comment", "gpus"))
    for script in (shards, merge):
        assert " --mpi=none box python -P -m rankwise _job task " in script


def test_tokenizing_on_snellius_uses_the_cores_that_it_pays_for(tmp_path):
    options = {"tokenizer": "bytes", "out": tmp_path / "out", "queueing": api.Queueing("snellius-a100", dry_run=True)}
    corpus = write_corpus(tmp_path / "text.jsonl")
    assert api.submit_tokenizing(corpus, **options).script.count("--cpus-per-task=16\n") == 2
    assert api.submit_tokenizing(corpus, workers=32, **options).script.count("--cpus-per-task=32\n") == 2


@pytest.mark.slurm
def test_a_refusal_that_comes_after_the_trial_leaves_no_job_behind(slurm, tokens, tmp_path, monkeypatch):
    monkeypatch.setattr("rankwise.jobs.submit.try_script", lambda _: Mock(lacks_nodes=False))  # it has missed the limit
    slurm.add_partition("single", "MaxNodes=1")
    (tmp_path / "site.toml").write_text('gpus_per_node = 2\npartition = "single"')
    options = {"ranks": 4, "queueing": api.Queueing(tmp_path / "site.toml")}
    settings = SETTINGS | {"data.path": tokens}
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").touch()
    for submit in (
        lambda: api.submit(["true"], out=tmp_path / "mine", **options),
        lambda: api.submit_training("tiny", settings, out=tmp_path / "out", **options),
        lambda: api.sweep("tiny", settings, grid={"train.seed": [1, 2]}, out=tmp_path / "out", **options),
    ):
        with pytest.raises(UserError, match="taken the job out of the queue"):
            submit()
        assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine", "notes.txt", "site.toml"]
    assert not client.queue()


@pytest.mark.slurm
def test_drained_nodes_delay_a_valid_job_and_do_not_save_an_impossible_one(slurm, tmp_path, capsys):
    slurm.add_partition("single", "MaxNodes=1")
    slurm.run("scontrol", "update", f"NodeName={','.join(slurm.nodes)}", "State=DRAIN", "Reason=test")
    site = tmp_path / "site.toml"
    site.write_text('gpus_per_node = 4\ngres = "gpu:h100"')
    with pytest.raises(UserError, match="node configuration is not available"):
        api.submit(["true"], out=tmp_path / "out", queueing=api.Queueing(site))
    assert not (tmp_path / "out").exists()

    # If the scheduler replaces the trial job's reason before we have read it, the real job's reason gives the refusal.
    site.write_text('gpus_per_node = 4\npartition = "single"')
    reasons = r"node configuration is not available|more than its partition allows"
    with pytest.raises(UserError, match=reasons):
        api.submit(["true"], out=tmp_path / "too-large", ranks=8, queueing=api.Queueing(site))
    assert not (tmp_path / "too-large").exists()
    assert not client.queue()
    capsys.readouterr()

    site.unlink()
    assert main(["site", "init", "--out", str(site)]) == 0
    assert main(["submit", "--site", str(site), "--out", str(tmp_path / "out"), "--", "true"]) == 0
    assert "out of service now, so it will wait" in capsys.readouterr().err
    assert list(client.queue()) == [api.status(tmp_path / "out")[0].job_id]
