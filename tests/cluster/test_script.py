"""The sbatch scripts that rankwise writes."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.errors import UserError
from rankwise.slurm import client
from rankwise.slurm.script import TASK_FOLDER, TASK_INDEX, SbatchArray, SbatchSpec, place_ranks, render
from rankwise.slurm.site import Site, load_site

SNELLIUS = r"""#!/bin/bash
#SBATCH --job-name=llama
#SBATCH --partition=gpu_h100
#SBATCH --nodes=64
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=64
#SBATCH --mem=720G
#SBATCH --time=5-00:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --chdir=/projects/lab
#SBATCH --output=/projects/lab/llama/logs/slurm-%j.out
#SBATCH --open-mode=append
#SBATCH --requeue

set -e
trap 'echo "rankwise: the job script failed at: $BASH_COMMAND" >&2' ERR
trap '' USR1  # the warning must not kill the job before the command can handle it
module load 2024 Python/3.12.3-GCCcore-13.3.0 NCCL/2.22.3-GCCcore-13.3.0-CUDA-12.6.0

export SRUN_CPUS_PER_TASK=64
export SLURM_EXPORT_ENV=ALL
export OMP_NUM_THREADS=16
cd /projects/lab
exec python train.py
"""


def site(**keys):
    defaults = {"partition": "gpu", "gpus_per_node": 4}
    return Site(**defaults | keys)


def spec(workdir=Path("/w"), **fields):
    defaults = {"name": "a", "ranks": 1, "log": Path("log"), "workdir": workdir, "command": ["true"]}
    return SbatchSpec(**defaults | fields)


def submit(folder, job_site, job_spec):
    (folder / "job.sbatch").write_text(render(job_site, job_spec))
    return client.submit(folder / "job.sbatch")


def test_64_nodes_of_snellius(monkeypatch):
    monkeypatch.setenv("USER", "somebody")
    log = Path("llama/logs/slurm-%j.out")
    workdir = Path("/projects/lab")
    job = SbatchSpec("llama", 256, log, workdir, ["python", "train.py"], warning=300)
    assert render(load_site("snellius-h100"), job) == SNELLIUS


def test_ranks_fill_whole_nodes():
    assert [place_ranks(site(), ranks) for ranks in (1, 3, 4, 8)] == [(1, 1), (1, 3), (1, 4), (2, 4)]
    assert place_ranks(site(gpus_per_node=0), 6) == (1, 6)
    assert place_ranks(site(gpus_per_node=0, ranks_per_node=2), 6) == (3, 2)
    with pytest.raises(UserError, match="Give --ranks 8 or 12"):
        place_ranks(site(), 10)
    with pytest.raises(UserError, match="1 or more"):
        place_ranks(site(), 0)


def test_time_and_warning_stay_within_the_limit():
    assert "--time" not in render(site(), spec())
    assert "--time=00:02:00\n#SBATCH --signal=B:USR1@60\n" in render(site(), spec(seconds=120, warning=300))
    with pytest.raises(UserError, match="02:00:00 is above the site's max_time of 01:00:00"):
        render(site(max_time="1h"), spec(seconds=7200))
    with pytest.raises(UserError, match="--time is 0"):
        render(site(), spec(seconds=0))


def test_cpu_work_asks_for_no_gpu():
    script = render(load_site("snellius-a100"), spec(cpu_only=True))
    assert "--partition=rome" in script
    assert "gpu" not in script
    assert "--mem" not in script


def test_each_task_of_an_array_gets_its_own_folder():
    array = SbatchArray(2, max_parallel=1, folders=[Path("/my runs/a"), Path("/my runs/b $c")])
    script = render(site(), spec(Path("/"), command=["echo", TASK_INDEX, TASK_FOLDER], array=array))
    assert "#SBATCH --array=0-1%1\n" in script
    output = subprocess.check_output(["bash", "-c", script], env=os.environ | {"SLURM_ARRAY_TASK_ID": "1"}, text=True)
    assert output == "1 /my runs/b $c\n"


@pytest.mark.parametrize("folder", ["/a\nb", "/a\rb", "/a\\b", "/a\udcffb"])
def test_a_path_that_slurm_would_change_is_refused(folder):
    with pytest.raises(UserError, match="Rename"):
        render(site(), spec(log=Path(folder, "log")))


any_bytes = st.binary().map(lambda raw: raw.replace(b"\0", b""))
shell_syntax = st.text("'\"\\$`!#~* \n{a}").map(str.encode)


@given(st.lists(any_bytes | shell_syntax))
def test_any_argument_stays_text(words):
    script = render(site(), spec(Path("/"), command=["printf", r"%s\0", "", *map(os.fsdecode, words)]))
    output = subprocess.check_output(["bash", "-c", script.encode()])
    assert output.split(b"\0")[1:-1] == words


@pytest.mark.slurm
def test_odd_paths_names_and_arguments_stay_text_on_the_cluster(slurm, tmp_path):
    odd = "a b'c\"d $HOME `id` %j 50% #e é hetjob PackJob"
    workdir = tmp_path / f"{odd} \\n"
    logs = tmp_path / odd
    workdir.mkdir()
    logs.mkdir()
    words = [odd, "", "two\nlines\r\n", "#SBATCH --nodes=9", "back\\slash"]
    show = "import json, os, sys; print(json.dumps([os.getcwd(), sys.argv[1:], dict(os.environ)]))"
    keys = {"env": {"A": '$(id) `id` "\\ $SLURM_JOB_ID'}, "scratch": "~/s p", "setup": ["cd /", "export B=1"]}
    job = spec(workdir, name=odd, log=logs / "%j.out", command=[sys.executable, "-c", show, *words])
    job_id = submit(tmp_path, site(**keys), job)
    assert slurm.wait(job_id) == "COMPLETED"
    cwd, argv, env = json.loads((logs / f"{job_id}.out").read_text())
    assert cwd == str(workdir)
    assert argv == words
    assert env["SLURM_JOB_NAME"] == odd
    assert env["A"] == f'$(id) `id` "\\ {job_id}'
    assert env["B"] == "1"
    assert env["RANKWISE_SCRATCH"] == f"{Path.home()}/s p"


@pytest.mark.slurm
def test_srun_gets_the_tasks_gpus_and_cpus(slurm, tmp_path):
    show = ["srun", "/bin/sh", "-c", 'echo "$SLURM_CPUS_PER_TASK $OMP_NUM_THREADS [$CUDA_VISIBLE_DEVICES]"']
    no_export = {"sbatch": "--export=NONE", "env": {"PATH": os.environ["PATH"]}}  # the tests' srun is not in /usr/bin
    cases = [
        (site(gres="gpu:a6000:1", memory_per_gpu="8G"), {"ranks": 8}, ["16 4 [0,1,2,3]"] * 2),
        (site(cpus_per_gpu=3, requeue=False), {"ranks": 4, "tasks": "per-gpu"}, ["3 3 [0,1,2,3]"] * 4),
        (site(gpus_per_node=0, ranks_per_node=2, **no_export), {"ranks": 4}, ["8 4 []"] * 2),
    ]
    # The jobs are submitted together, so that they wait for the scheduler only once.
    job_ids = []
    for job_site, fields, _ in cases:
        job_ids.append(submit(tmp_path, job_site, spec(tmp_path, log=Path("%j"), command=show, **fields)))
    for job_id, (job_site, _, lines) in zip(job_ids, cases, strict=True):
        assert slurm.wait(job_id) == "COMPLETED", (tmp_path / job_id).read_text()
        assert (tmp_path / job_id).read_text().splitlines() == lines
        assert client.job(job_id).requeue == job_site.requeue


@pytest.mark.slurm
def test_a_failing_setup_line_or_command_fails_the_job(slurm, tmp_path):
    failing_lines = ["module load nothing", "false && true", "true\nfalse\ntrue"]
    job = spec(tmp_path, log=Path("%j"), command=["sh", "-c", "echo ran; exit 7"])
    with_bad_setup = [submit(tmp_path, site(setup=[line, "true"]), job) for line in failing_lines]
    with_good_setup = submit(tmp_path, site(setup=["true"]), job)
    for job_id in with_bad_setup:
        assert slurm.wait(job_id) == "FAILED"
        assert "the job script failed at" in (tmp_path / job_id).read_text().splitlines()[-1]
    assert slurm.wait(with_good_setup) == "FAILED"
    assert client.job(with_good_setup).exit_status == 7


@pytest.mark.slurm
def test_the_warning_spares_the_setup_and_reaches_the_command(slurm, tmp_path):
    wait = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: exit()); open('ready', 'w'); time.sleep(60)"
    setup = ["touch loading", "until [ -e loaded ]; do sleep 0.05; done"]
    job = spec(tmp_path, command=[sys.executable, "-c", wait], seconds=600, warning=60)
    job_id = submit(tmp_path, site(setup=setup), job)
    for before, after in (("loading", "loaded"), ("ready", "done")):
        slurm.until((tmp_path / before).exists)
        slurm.run("scancel", "--batch", "--signal=USR1", job_id)
        time.sleep(0.3)  # for the signal to arrive
        (tmp_path / after).touch()
    assert slurm.wait(job_id, seconds=20) == "COMPLETED"
