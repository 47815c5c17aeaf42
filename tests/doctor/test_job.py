"""`rankwise doctor JOBID`, against a real cluster."""

import pytest

from rankwise.api import doctor
from rankwise.doctor.slurm_job import diagnose_job_state
from rankwise.errors import UserError
from rankwise.slurm import client
from tests.doctor.cases import saved

STEPS = "echo step 1 loss 5.0; echo step 2 loss 4.0"
OOM = "echo 'torch.OutOfMemoryError: CUDA out of memory.' >&2; exit 1"


def start_job(cluster, folder, *options):
    """Submit a job that logs two steps and then sleeps. Return its id once it is running."""
    job = cluster.submit(f"{STEPS}; touch ready; sleep 300", *options, cwd=folder)
    cluster.until((folder / "ready").exists)
    return job


def assert_cause(job, cause):
    """Check the verdict both with the job's log and from Slurm's state alone."""
    assert doctor(job).cause == cause
    assert diagnose_job_state(job).cause == cause


@pytest.mark.slurm
def test_a_failed_job_is_read_from_both_its_logs(slurm, tmp_path):
    job = slurm.submit(f"{STEPS}; {OOM}", "-J", "lm", "-o", "%x-%j.out", "-e", "%N-%5j.err", cwd=tmp_path)
    slurm.wait(job)
    assert doctor(job).cause == "cuda-oom"
    assert diagnose_job_state(job).cause == "unknown"


@pytest.mark.slurm
def test_slurms_state_decides_for_a_log_that_says_nothing(slurm, tmp_path):
    scripts = {"echo hello": "healthy", f"{STEPS}; exit 3": "unknown", "true": "healthy"}
    jobs = {slurm.submit(lines, cwd=tmp_path): cause for lines, cause in scripts.items()}
    for job, cause in jobs.items():
        slurm.wait(job)
        assert doctor(job).cause == cause


@pytest.mark.slurm
def test_a_job_without_a_folder_for_its_log(slurm, tmp_path):
    (tmp_path / "logs").touch()  # a file, so that no version of Slurm can make the folder
    job = slurm.submit("true", "-o", "logs/%j.out", cwd=tmp_path)
    slurm.wait(job)
    assert_cause(job, "missing-log-dir")


@pytest.mark.slurm
def test_a_job_is_healthy_until_it_is_cancelled(slurm, tmp_path):
    job = start_job(slurm, tmp_path)
    assert_cause(job, "healthy")
    slurm.run("scancel", job)
    slurm.wait(job)
    assert_cause(job, "cancelled")


@pytest.mark.slurm
def test_a_dead_node_is_named(slurm, tmp_path):
    job = start_job(slurm, tmp_path, "--nodes=2", "--no-requeue")
    node = slurm.nodes_of(job)[1]
    slurm.set_down(node)
    slurm.wait(job)
    for found in (doctor(job), diagnose_job_state(job)):
        assert found.cause == "node-failure"
        assert found.host == node


@pytest.mark.slurm
def test_a_preempted_job(slurm, tmp_path):
    job = start_job(slurm, tmp_path, "--no-requeue")
    slurm.preempt(job)
    slurm.wait(job)
    assert_cause(job, "preempted")


@pytest.mark.slurm
def test_an_array_is_judged_by_its_failed_task(slurm, tmp_path):
    job = slurm.submit(f"[ $SLURM_ARRAY_TASK_ID != 1 ] || {{ {OOM}; }}", "--array=0-2", cwd=tmp_path)
    slurm.until(lambda: not slurm.run("squeue", "--noheader"))
    assert doctor(job).cause == "cuda-oom"
    assert doctor(f"{job}_1").cause == "cuda-oom"
    assert doctor(f"{job}_2").cause == "healthy"


@pytest.mark.slurm
def test_a_forgotten_job_is_found_by_its_logs_name(slurm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert diagnose_job_state("987654") is None
    with pytest.raises(UserError, match="does not know job 987654"):
        doctor("987654")
    saved(tmp_path, "KeyError: 'x'\n", "logs/lm-987654.err")
    assert doctor("987654").cause == "user-exception"


@pytest.mark.slurm
@pytest.mark.slow
def test_accounting_remembers_a_job_that_the_controller_forgot(slurm_with_accounting, tmp_path):
    cluster = slurm_with_accounting
    job = cluster.submit(OOM, cwd=tmp_path)
    cluster.until(lambda: any(row.state == "FAILED" and row.workdir for row in client.accounted(job)))
    cluster.restart_controller()
    assert doctor(job).cause == "cuda-oom"


def test_without_slurm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert diagnose_job_state("12") is None
    with pytest.raises(UserError, match="Give the log's path"):
        doctor("12")
