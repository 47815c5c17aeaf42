"""Jobs under the rules of real sites: limits of a QOS, a submit filter, and several clusters."""

from pathlib import Path

import pytest

from rankwise import api
from rankwise.api import lens
from rankwise.cli import main
from rankwise.jobs.successor import submit_successor
from rankwise.slurm import client
from rankwise.slurm.pending import find_obstacle
from rankwise.slurm.records import QueueEntry
from rankwise.store.run import RunFolder
from rankwise.store.tokens import TokenFolder
from tests.data.folders import shards, use_small_parts
from tests.jobs.queued_run import Job, write_site
from tests.tiny import SETTINGS, rankwise, sweep_words, write_corpus

NEVER_CLEAR = """
    QOSMaxWallDurationPerJobLimit AssocMaxWallDurationPerJobLimit QOSMaxCpuPerJobLimit QOSMaxNodePerJobLimit
    QOSMaxGRESPerJob QOSMaxGRESPerNode AssocMaxMemPerJob QOSMaxMemoryPerNode QOSMaxCpuMinutesPerJobLimit
    AssocMaxGRESMinutesPerJob QOSMaxBillingPerJob QOSMinGRES QOSMinCpuNotSatisfied PartitionTimeLimit PartitionNodeLimit
    BadConstraints InvalidAccount InvalidQOS DependencyNeverSatisfied JobHeldUser JobHeldAdmin
    launch_failed_requeued_held
"""
CLEAR = """
    Priority Resources Dependency BeginTime JobArrayTaskLimit QOSMaxJobsPerUserLimit QOSMaxGRESPerUser AssocGrpGRES
    AssocMaxJobsLimit QOSGrpNodeLimit MaxGRESPerAccount PartitionDown Reservation Licenses Prolog
"""


def submit(folder, *site, **options):
    queueing = api.Queueing(write_site(folder, *site), time=options.pop("time", None))
    return api.submit(["true"], out=folder / "run", queueing=queueing, **options).job_id


def test_the_reasons_that_never_clear():
    def is_blocked(reason, *partitions):
        return find_obstacle(QueueEntry("7", "7", "PENDING", reason, None, [], partitions)) is not None

    assert [reason for reason in (NEVER_CLEAR + CLEAR).split() if is_blocked(reason, "gpu")] == NEVER_CLEAR.split()
    assert is_blocked("launch failed requeued held", "short", "long")
    assert not is_blocked("PartitionTimeLimit", "short", "long")


@pytest.mark.slurm
def test_a_job_above_a_limit_is_refused_at_submission(slurm_with_accounting, tokens, tmp_path):
    cluster = slurm_with_accounting
    cluster.limit(MaxWall="30:00", MaxTRESPerUser="gres/gpu=3")
    queueing = api.Queueing(write_site(tmp_path))
    text = write_corpus(tmp_path / "text.jsonl", 5)
    settings = SETTINGS | {"data.path": tokens}
    for start in (
        lambda: submit(tmp_path),
        lambda: api.submit_tokenizing(text, tokenizer="bytes", out=tmp_path / "tokens", queueing=queueing),
        lambda: api.sweep("tiny", settings, grid={"train.seed": [1, 2]}, out=tmp_path / "sweep", queueing=queueing),
    ):
        with pytest.raises(api.UserError, match=r"time limit is longer than its QOS.*Lower --time"):
            start()
    with pytest.raises(api.UserError, match="asks for gres/gpu=4, and its QOS or its account allows 3"):
        submit(tmp_path, time="10", ranks=4)
    assert cluster.run("squeue", "--noheader") == ""
    assert "queued" not in {status.state for status in api.status(tmp_path)}


@pytest.mark.slurm
def test_a_job_that_gets_stuck_later_is_named_everywhere(slurm, tokens, tmp_path, capsys):
    slurm.add_partition("short", "State=DOWN")
    site = write_site(tmp_path)
    site.write_text(site.read_text().replace('"gpu"', '"short"'))
    queueing = api.Queueing(site)
    text = write_corpus(tmp_path / "text.jsonl", 5)
    run, folder, sweep = (tmp_path / "jobs" / name for name in ("run", "tokens", "sweep"))
    job_id = api.submit(["true"], out=run, queueing=queueing).job_id
    api.submit_tokenizing(text, tokenizer="bytes", out=folder, workers=1, queueing=queueing)
    settings = SETTINGS | {"data.path": tokens}
    (array,) = api.sweep("tiny", settings, grid={"train.seed": [1, 2]}, out=sweep, queueing=queueing)
    assert {api.doctor(each).cause for each in (job_id, run, folder, sweep)} == {"healthy"}

    slurm.run("scontrol", "update", "PartitionName=short", "MaxTime=5", "State=UP")
    slurm.until(lambda: {status.reason for status in api.status(run.parent)} == {"PartitionTimeLimit"})
    for target in (job_id, run, folder, sweep, array.job_id):
        found = api.doctor(target)
        assert (found.cause, found.fix.split(",")[0]) == ("slurm-refused", "Lower --time")
    for target in (run, folder, sweep):
        assert main(["status", str(target)]) == 0
        assert capsys.readouterr().out.count("will not start") == 1
    for wait in (lambda: api.wait(run), lambda: api.wait_for_tokens(folder), lambda: api.ranking(sweep, wait=True)):
        with pytest.raises(api.JobFailed, match="rankwise stop") as failure:
            wait()
        assert failure.value.verdict.cause == "slurm-refused"

    assert api.stop(sweep)
    found = api.doctor(array.job_id)
    assert found.cause == "cancelled"
    assert found.evidence[0].startswith(f"Slurm: job {array.job_id} is CANCELLED")


@pytest.mark.slurm
def test_a_filters_words_are_shown_once_and_never_taken_for_silence(slurm, tmp_path, caplog):
    slurm.set_filter('return refuse("GPU nodes are temporarily unavailable")')
    with pytest.raises(client.Refused, match="GPU nodes are temporarily unavailable"):
        submit(tmp_path)
    slurm.set_filter('slurm.log_user("Your budget is running low")')
    queueing = api.Queueing(write_site(tmp_path, 'sbatch = "--begin=now+1hour"'))
    text = write_corpus(tmp_path / "text.jsonl", 5)
    api.submit_tokenizing(text, tokenizer="bytes", out=tmp_path / "tokens", workers=1, queueing=queueing)
    assert caplog.text.count("Your budget is running low") == 1


@pytest.mark.slurm
def test_a_job_for_another_cluster_is_refused(slurm, tmp_path, monkeypatch):
    for option in ("--clusters=b", "--cluster b", "-M b", "-Mb", "--nice --clusters='b'"):
        with pytest.raises(api.UserError, match="export SLURM_CLUSTERS=b"):
            submit(tmp_path, f'sbatch = "{option}"')
    with pytest.raises(api.UserError, match="only one"):
        submit(tmp_path, 'sbatch = "--clusters=testbed,b"')
    monkeypatch.setenv("SBATCH_CLUSTERS", "b")
    with pytest.raises(api.UserError, match="export SLURM_CLUSTERS=b"):
        submit(tmp_path)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.slurm
def test_trials_take_turns_in_the_one_job_that_is_allowed(slurm_with_accounting, tokens, tmp_path, capsys):
    cluster = slurm_with_accounting
    cluster.limit(MaxSubmitJobsPerUser=2)
    out = tmp_path / "my sweep's 100%"
    rates = "optim.lr=3e-2,1e-2,1e3,2e-2,4e-2"  # the trials start from the middle outwards
    settings = [rates, "optim.name=adamw", "train.steps=1000000", "checkpoint.every=5"]
    words = [str(word) for word in sweep_words(tokens, out, *settings, "--site", write_site(tmp_path))]
    assert main(words) == 2
    assert "set max_jobs" in capsys.readouterr().err
    write_site(tmp_path, "max_jobs = 2", "requeue = false")  # the second place is for the successor
    assert main(words) == 0

    def states():
        return [(status.state, status.reason) for status in (job.status for job in jobs)]

    jobs = [Job(cluster, out / f"lr-{rate}") for rate in (1000, 0.01, 0.02, 0.03, 0.04)]
    diverged, first, skipped, second, last = jobs
    waits = ("queued", "waits for its turn")
    first.trains(1)
    assert api.stop(skipped.run)
    assert states() == [("failed", "loss-diverged"), ("running", ""), ("stopped", ""), waits, waits]
    assert api.doctor(last.run).cause == "healthy"

    cluster.run("scancel", "--batch", "--signal=USR1", first.status.job_id)
    first.trains(2)
    assert first.status.job_id == last.status.job_id != diverged.status.job_id
    assert "#SBATCH" not in api.doctor(next(first.run.glob("logs/slurm-*_0.log"))).fix
    assert api.stop(first.run)
    second.trains(1)
    assert first.status.attempts == ["time-limit", "stopped"]
    assert api.doctor(out).summary.startswith("Trial lr-1000:")

    assert api.stop(out)
    assert [state for state, _ in states()] == ["failed", *["stopped"] * 4]
    assert [len(job.events("start")) for job in jobs] == [1, 2, 0, 1, 0]
    cluster.until(lambda: not cluster.run("squeue", "--noheader"))
    write_site(tmp_path, "max_jobs = 2", 'sbatch = "--hold"')
    assert main(words) == 0
    assert [job.status.job_id[-2:] for job in jobs[1:]] == ["_0", "_1", "_0", "_1"]


@pytest.mark.slurm
@pytest.mark.parametrize(("max_jobs", "tasks"), [(1, 1), (3, 2)])
def test_tokenizing_keeps_to_max_jobs(max_jobs, tasks, slurm_with_accounting, tmp_path, monkeypatch):
    slurm_with_accounting.limit(MaxSubmitJobsPerUser=max_jobs)
    use_small_parts(monkeypatch)
    text = write_corpus(tmp_path / "text.jsonl", 150)
    out = tmp_path / "tokens"
    queueing = api.Queueing(write_site(tmp_path, f"max_jobs = {max_jobs}"))
    api.submit_tokenizing(text, tokenizer="bytes", out=out, workers=1, queueing=queueing)
    logs = [task.log for task in TokenFolder(out).numbered_tasks()]
    assert api.wait(out).state == "finished"
    counts = [log.read_text().partition("parts are done: ")[2].split()[:4] for log in logs]
    assert len(counts) == tasks
    assert f"{sum(int(words[0]) for words in counts)}." == counts[0][3]  # none was left for the merge
    api.tokenize(text, tokenizer="bytes", out=tmp_path / "here", workers=1)
    assert shards(out) == shards(tmp_path / "here")


def test_a_fit_keeps_to_max_jobs(model, corpus, tmp_path):
    queueing = api.Queueing(write_site(tmp_path, "max_jobs = 3"), dry_run=True)
    options = lens.Options(ranks=5, num_prompts=10, device="cpu")
    assert "--array=0-1\n" in lens.submit(model, corpus, tmp_path / "lens", options, queueing=queueing).scripts[0]


@pytest.mark.slurm
def test_successors_keep_to_max_parallel(slurm, tmp_path):
    record = f"echo begin >>{tmp_path}/order; sleep 0.3; echo end >>{tmp_path}/order"
    wait = f"until [ -e {tmp_path}/go ]; do sleep 0.1; done"
    array = slurm.submit(f"{wait}; {record}", "--array=0-1%1", "--job-name=sweep")
    trial = RunFolder(tmp_path / "trial")
    trial.path.mkdir()
    (tmp_path / "sweep.json").write_text('{"format": 1, "trials": {"trial": {}}}')
    trial.record_program(["sh"])
    trial.record_submission(f"{array}_1", ranks=1)
    trial.script_file.write_text(f"#!/bin/sh\n#SBATCH --output=/dev/null\n{record}\n")
    slurm.wait(f"{array}_0", "RUNNING")
    first = submit_successor(trial, f"{array}_0", client.job(f"{array}_0"))
    submit_successor(trial, f"{array}_0", client.job(f"{array}_0"))
    submit_successor(trial, first, client.job(first))
    (tmp_path / "go").touch()
    slurm.until(lambda: not slurm.run("squeue", "--noheader"))
    assert (tmp_path / "order").read_text().split() == ["begin", "end"] * 5


def test_the_script_does_not_depend_on_what_the_caller_has_imported(tokens, tmp_path):
    import huggingface_hub.constants  # noqa: F401

    queueing = api.Queueing("snellius-a100", dry_run=True)
    here = api.submit_training("tiny", {"data.path": tokens}, out=tmp_path / "run", queueing=queueing).script
    words = ["train", "tiny", f"data.path={tokens}", "--out", tmp_path / "run", "--site", "snellius-a100", "--dry-run"]
    assert rankwise(*words, cwd=Path.cwd()).out == here
