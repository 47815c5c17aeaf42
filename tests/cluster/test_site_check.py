"""`rankwise site check`, with real jobs."""

import json
import sys
import venv

import pytest

from rankwise import api
from rankwise.cli import main
from rankwise.sitecheck import start
from rankwise.slurm import client
from tests.jobs.queued_run import write_site

pytestmark = pytest.mark.slurm


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(folder, **keys):
    """Check a site with these keys, and return its findings by name."""
    site = write_site(folder, *(f"{key} = {json.dumps(value)}" for key, value in keys.items()))
    checked = api.check_site(site)
    assert checked.ok == all(finding.state != "failed" for finding in checked.findings)
    return {finding.check: finding for finding in checked.findings}


def write_program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return [str(path)]


def test_two_nodes_pass_all_checks_but_that_of_their_gpus(slurm, lmod, tmp_path, capsys):
    setup = [*lmod, "module load tool", "test $TOOL = loaded"]
    write_site(tmp_path, f"setup = {json.dumps(setup)}", "[env]", 'CUDA_VISIBLE_DEVICES = ""')
    assert main(["site", "check", "--json"]) == 1
    checked = json.loads(capsys.readouterr().out)
    findings = {finding["check"]: finding for finding in checked["findings"]}
    assert findings.pop("compiler")["state"] in ("ok", "warning")
    gpu = findings.pop("gpu")
    assert gpu["state"] == "failed"
    assert "No GPU works" in gpu["summary"]
    passed = ["sbatch", "cpu-jobs", "setup", "python", "signals", "folder", "imports", "all-reduce"]
    assert {name: finding["state"] for name, finding in findings.items()} == dict.fromkeys(passed, "ok")
    assert findings["all-reduce"]["hosts"] == slurm.nodes_of(checked["job_id"])
    assert len(gpu["hosts"]) == 2
    assert slurm.field(checked["job_id"], "TimeLimit") == "2:00"
    assert checked["log"] == str(tmp_path / "rankwise-site-check/job.log")


def test_a_module_that_does_not_exist_is_named(slurm, lmod, tmp_path, capsys):
    write_site(tmp_path, f"setup = {json.dumps([*lmod, 'module load nope/2.0'])}")
    assert main(["site", "check"]) == 1
    shown = capsys.readouterr().out
    assert "FAILED   setup       `module load nope/2.0` fails." in shown
    assert "Fix: " in shown
    assert "skipped  imports" in shown


def test_a_python_without_rankwise_and_a_wrapper_that_dies_of_the_warning(slurm, tmp_path):
    venv.create(tmp_path / "empty", symlinks=True)
    wrapper = write_program(tmp_path / "wrapper", f'{tmp_path}/empty/bin/python -I "$@"\nexit $?')
    findings = check(tmp_path, python=wrapper)
    assert f"{tmp_path}/empty/bin/python" in findings["python"].summary
    assert "No module named 'rankwise'" in findings["python"].summary
    assert findings["signals"].state == "failed"
    assert "exec" in findings["signals"].fix


def test_an_option_that_srun_does_not_know_on_the_one_node_that_is_left(slurm, tmp_path):
    slurm.run("scontrol", "update", f"NodeName={','.join(slurm.nodes[1:])}", "State=DRAIN", "Reason=test")
    findings = check(tmp_path, srun=["--container-image=torch.sqsh"])
    assert findings["setup"].hosts == slurm.nodes[:1]
    assert "unrecognized option '--container-image" in findings["python"].summary


def test_an_interrupted_check_goes_on_and_names_a_broken_package(slurm, tmp_path, monkeypatch):
    (tmp_path / "packages").mkdir()
    (tmp_path / "packages/numpy.py").write_text("raise ImportError('libopenblas.so.0: cannot open shared object')")
    python = ["env", f"PYTHONPATH={tmp_path}/packages", sys.executable]

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(start, "_await_findings", interrupt)
        check(tmp_path, python=python)
    (first_job,) = client.queue()
    checked = api.check_site("site.toml")
    assert checked.job_id == first_job
    (failure,) = [finding for finding in checked.findings if finding.state == "failed"]
    assert failure.check == "imports"
    assert "`import numpy` fails with ImportError: libopenblas.so.0" in failure.summary


def test_a_job_that_leaves_no_log_does_not_share_the_folder(slurm, tmp_path, monkeypatch):
    monkeypatch.setattr(start, "QUESTION_SECONDS", 0.5)
    monkeypatch.setattr(start, "FIRST_QUESTION_SECONDS", 0.5)
    slurm.set_filter('job.std_out = "/dev/null/job.log"')  # the node cannot open it
    findings = check(tmp_path)
    assert findings["folder"].state == "failed"
    assert f"does not share {tmp_path}" in findings["folder"].summary


def test_a_check_that_would_wait_for_ever_leaves_the_queue(slurm, tmp_path, monkeypatch):
    monkeypatch.setattr(start, "QUESTION_SECONDS", 0.2)
    monkeypatch.setattr(start, "FIRST_QUESTION_SECONDS", 0.2)
    submit = client.submit

    def submit_with_long_time(script):  # as a filter does that changes only real jobs
        return submit(script, "--time=6-0")

    monkeypatch.setattr(start.slurm, "submit", submit_with_long_time)
    checked = api.check_site(write_site(tmp_path))
    (failure,) = [finding for finding in checked.findings if finding.state == "failed"]
    assert "PartitionTimeLimit" in failure.summary
    assert client.queue() == {}
