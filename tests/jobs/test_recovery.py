"""Real jobs on a real Slurm, with all that a cluster does to them."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from rankwise import api
from rankwise.store.run import RunFolder
from tests.jobs.queued_run import Job, write_site
from tests.slurm import Cluster
from tests.tiny import assert_identical, curve, last_step, rankwise, saved_steps, state, train_words

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

JOBS = Path(__file__).parent.parent / "watch/jobs"
ENDLESS = ["train.steps=1000000", "checkpoint.every=5", "optim.schedule=constant"]

# The driver notices a new time limit at once, and takes its job for an old one. Slurm's own warning may be 30 s late.
ALERT_DRIVER = """
import sys
if "driver" in sys.orig_argv:
    from rankwise.jobs import deadline
    deadline.ASK_SECONDS = deadline.MIN_ASK_SECONDS = 2
    real_init = deadline.Deadline.__init__
    def init(self, job_id):
        real_init(self, job_id)
        self._started -= 3600
    deadline.Deadline.__init__ = init
"""


def queue_training(cluster, tokens, run, *extra, site=(), env=None):
    rankwise(*train_words(tokens, run, *ENDLESS, *extra), "--site", write_site(run.parent, *site), env=env)
    return Job(cluster, run)


def test_a_run_survives_a_time_limit_a_preemption_a_killed_rank_and_a_dead_node(slurm, tokens, tmp_path, fake_driver):
    layout = ["train.parallel=fsdp", "train.batch=8", "--ranks", 4]
    (tmp_path / "sitecustomize.py").write_text(ALERT_DRIVER)
    env = fake_driver.env | {"GPU_METRICS_NODES": "1,10", "PYTHONPATH": str(tmp_path)}
    job = queue_training(slurm, tokens, tmp_path / "my run's 100% $HOME", *layout, env=env)
    job.trains(1)
    number = job.status.job_id
    assert job.status.state == "running"
    assert "already running" in rankwise("train", "--out", job.run, "--site", tmp_path / "site.toml", status=2).err
    job.until(lambda: "gpu" in RunFolder(job.run).newest_telemetry().get(3, {}))
    assert [rank for rank, row in sorted(RunFolder(job.run).newest_telemetry().items()) if "gpu" in row] == [2, 3]

    slurm.run("scontrol", "update", f"JobId={number}", "EndTime=now+60")
    slurm.until(lambda: "the time limit is near" in job.log)
    slurm.run("scontrol", "update", f"JobId={number}", "TimeLimit=60")  # for the later attempts
    job.trains(2)
    assert job.events("start")[1]["step"] == job.events("end")[0]["step"]  # no step was lost
    slurm.preempt(number)
    job.trains(3)
    job.process("rankwise.train.rank", RANK="3").kill()
    job.trains(4)
    lost = slurm.nodes_of(number)[1]
    slurm.set_down(lost)
    job.trains(5)
    assert lost not in job.events("ready")[-1]["hosts"]
    assert f"ExcNodeList={lost}" in slurm.run("scontrol", "show", "job", number)

    rankwise("stop", job.run)
    status = job.ends()
    assert status.attempts == ["time-limit", "preempted", "unknown", "node-failure", "stopped"]
    assert job.events("recovery")[2]["verdict"]["rank"] == 3
    assert (status.state, status.job_id, slurm.field(number, "State")) == ("stopped", number, "COMPLETED")
    assert job.log.count("rankwise: attempt") == 5
    assert "Traceback" not in job.log

    calm = tmp_path / "calm"
    rankwise(*train_words(tokens, calm, *ENDLESS, *layout, f"train.steps={status.step}"))
    assert_identical(state(job.run), state(calm))
    assert [row["loss"] for row in curve(job.run)] == [row["loss"] for row in curve(calm)]


def test_without_requeue_a_successor_goes_on_and_scancel_stays_cancelled(slurm, tokens, tmp_path):
    job = queue_training(slurm, tokens, tmp_path / "run", site=["requeue = false"])
    job.trains(1)
    first = job.status.job_id
    slurm.run("scancel", "--batch", "--signal=USR1", first)  # Slurm's own warning
    job.trains(2)
    second = job.status.job_id
    assert (second != first, slurm.field(first, "State")) == (True, "COMPLETED")
    slurm.preempt(second)
    job.trains(3)

    slurm.run("scancel", job.status.job_id)
    status = job.ends()
    assert (status.state, status.attempts) == ("stopped", ["time-limit", "preempted", "cancelled"])
    assert slurm.run("squeue", "--noheader") == ""
    assert saved_steps(job.run)[-1] == last_step(job.run)
    assert api.doctor(job.run).cause == api.doctor(status.job_id).cause == "cancelled"


def test_a_preempted_job_saves_in_its_grace_time_and_requeues_itself(tokens, tmp_path, monkeypatch):
    with Cluster("PartitionName=kind Nodes=ALL PriorityTier=1 GraceTime=300 PreemptMode=CANCEL", nodes=1) as cluster:
        monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
        site = write_site(tmp_path)
        site.write_text(site.read_text().replace('"gpu"', '"kind"'))
        rankwise(*train_words(tokens, tmp_path / "run", *ENDLESS), "--site", site)
        job = Job(cluster, tmp_path / "run")
        job.trains(1)
        cluster.preempt(job.status.job_id)
        job.trains(2)
        assert job.status.attempts == ["preempted", "running"]
        assert job.events("start")[1]["step"] == job.events("end")[0]["step"]

        number = job.status.job_id
        job.process("rankwise.train.rank", RANK="0").suspend()  # a save that outlasts the user's patience
        cluster.submit("true", "--partition=urgent", "--exclusive")
        cluster.until(lambda: "PreemptTime=2" in cluster.run("scontrol", "show", "job", number))
        cluster.run("scancel", number)
        assert (job.ends().state, job.status.job_id) == ("stopped", number)


def test_the_users_own_mistake_ends_the_job_with_the_verdict_last(slurm, tokens, tmp_path):
    words = train_words(tokens, tmp_path / "run", "optim.lr=1e12", "optim.name=adamw", "--ranks", 2)
    done = rankwise(*words, "--site", write_site(tmp_path), "--wait", status=1)
    job = Job(slurm, tmp_path / "run")
    assert "failed at step" in done.out
    assert "Cause: loss-diverged" in done.err
    assert (job.ends().attempts, slurm.field(job.status.job_id, "State")) == (["loss-diverged"], "FAILED")
    assert re.search(r"rankwise: Cause: loss-diverged\n(rankwise: .*\n)+\Z", job.log)
    assert json.loads(rankwise("doctor", job.status.job_id, "--json").out)["cause"] == "loss-diverged"


def test_a_job_that_was_given_gpus_and_sees_none_does_not_train(slurm, tokens, tmp_path):
    job = queue_training(slurm, tokens, tmp_path / "run", "train.device=auto", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (job.ends().state, job.status.step) == ("failed", 0)
    assert "This job was given GPUs, but there is no GPU" in api.doctor(job.run).summary


def test_a_dead_job_is_never_called_running(slurm, tokens, tmp_path):
    job = queue_training(slurm, tokens, tmp_path / "run")
    job.trains(1)
    for process in (job.process("driver"), job.process("rankwise", SLURM_STEP_ID="0")):
        process.kill()
    slurm.wait(job.status.job_id)
    assert (job.status.state, job.status.attempts) == ("failed", ["killed"])
    assert api.doctor(job.run).cause == "unknown"


def test_a_set_up_that_fails_is_a_failed_run(slurm, tokens, tmp_path):
    job = queue_training(slurm, tokens, tmp_path / "run", site=['setup = ["no-such-module load cuda"]'])
    assert job.ends().state == "failed"
    assert "no-such-module" in " ".join(api.doctor(job.run).evidence)


def test_a_queued_run_is_not_queued_twice_and_stop_takes_it_out(slurm, tokens, tmp_path):
    job = queue_training(slurm, tokens, tmp_path / "run", site=['sbatch = ["--begin=now+1hour"]'])
    shown = json.loads(rankwise("status", job.run, "--json").out)
    assert (shown["state"], shown["step"], shown["job_id"]) == ("queued", 0, slurm.run("squeue", "-h", "-o%i"))
    again = ["train", "--out", job.run, "--site", tmp_path / "site.toml"]
    assert f"already queued, as job {shown['job_id']}" in rankwise(*again, status=2).err
    assert "already queued" in rankwise("train", "--out", job.run, status=2).err
    assert not api.stop(shutil.copytree(job.run, tmp_path / "copy"))
    assert api.stop(job.run)
    assert (job.status.state, slurm.field(shown["job_id"], "State")) == ("stopped", "CANCELLED")
    assert not api.stop(job.run)
    rankwise(*again)
    slurm.run("scancel", job.status.job_id)
    assert (job.status.state, job.status.reason) == ("stopped", "left the queue")


@pytest.mark.parametrize(
    ("change", "words", "said"),
    [
        (("a6000", "h100"), [], "Requested node configuration is not available"),
        (("1:00:00", "9-00:00:00"), [], "Partition gpu allows 5-00:00:00"),
        (("", ""), ["--ranks", 3], "Give --ranks 2 or 4"),
        (("", ""), ["model.vocab=100"], "beyond the vocabulary"),
        (("", ""), ["model.width=65536", "model.layers=500"], "Lower checkpoint.keep"),
    ],
)
def test_what_cannot_work_is_refused_before_the_queue(change, words, said, slurm, tokens, tmp_path):
    site = write_site(tmp_path)
    site.write_text(site.read_text().replace(*change))
    assert said in rankwise(*train_words(tokens, tmp_path / "run", *words), "--site", site, status=2).err
    assert not (tmp_path / "run").exists()
    assert slurm.run("squeue", "--noheader") == ""


def test_a_finished_run_is_not_queued(slurm, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    assert "finished" in rankwise("train", "--out", run, "--site", write_site(tmp_path)).out
    assert slurm.run("squeue", "--noheader") == ""


def test_a_node_that_cannot_be_spared_is_waited_for(slurm, tmp_path):
    words = ["--ranks", 6, "--tasks", "per-node", "--", "sh", "-c", "echo up; exec sleep 999"]
    rankwise("submit", "--out", tmp_path / "run", "--site", write_site(tmp_path), *words)
    job = Job(slurm, tmp_path / "run")
    job.until(lambda: job.log.splitlines().count("up") == 3)
    slurm.set_down(slurm.nodes[2])
    job.until(lambda: "too few nodes to avoid" in job.log)
    slurm.resume(slurm.nodes[2])
    job.until(lambda: job.log.splitlines().count("up") == 6)


def test_a_task_that_fails_after_another_has_finished_fails_the_run(slurm, tmp_path):
    late = f'sleep $((2 * SLURM_PROCID)); exec "$0" -m rankwise watch --out {tmp_path} -- test $SLURM_PROCID = 0'
    slurm.run("srun", "-N2", "bash", "-c", late, sys.executable, check=False)
    assert api.status(tmp_path)[0].state == "failed"


def test_the_trainer_runs_under_a_users_own_srun(slurm, tokens, tmp_path):
    words = [sys.executable, "-m", "rankwise", *train_words(tokens, tmp_path / "run", "train.steps=5")]
    out = slurm.run("srun", "-N2", "--export=ALL,MASTER_ADDR=127.0.0.1", *words, timeout=240)
    assert out == f"{tmp_path / 'run'}: finished at step 5"
    assert len(Job(slurm, tmp_path / "run").events("ready")[0]["hosts"]) == 2


def submit(cluster, folder, *words, status=0):
    done = rankwise("submit", "--out", folder / "run", "--site", write_site(folder), "--wait", *words, status=status)
    job = Job(cluster, folder / "run")
    job.ends()
    return job, done


def test_a_lightning_script_goes_through_submit_unchanged(slurm, tmp_path):
    job, done = submit(slurm, tmp_path, "--ranks", 4, "--", sys.executable, JOBS / "lit.py", "none", 0, tmp_path, 2)
    assert sorted(re.findall(r"rank (\d) of 4 is done", done.err)) == ["0", "1", "2", "3"]
    assert (job.status.state, job.status.attempts) == ("finished", ["finished"])


def test_hugging_faces_trainer_goes_through_accelerate_on_two_nodes(slurm, tmp_path):
    site = write_site(tmp_path)
    site.write_text(site.read_text().replace("gpus_per_node = 2", "gpus_per_node = 1"))
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", 2]
    program = [*launch, Path(__file__).with_name("hf_trainer.py"), tmp_path / "model"]
    done = rankwise("submit", "--out", tmp_path / "run", "--site", site, "--wait", "--", *program)
    assert sorted(re.findall(r"rank (\d) of 2 is done", done.err)) == ["0", "1"]
    assert "--num_machines=2" in (tmp_path / "run/job.sbatch").read_text()


def test_a_torchrun_job_on_two_nodes_is_told_which_rank_stalls(slurm, tmp_path):
    laptop = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", 1]
    job, _ = submit(
        slurm, tmp_path, "--ranks", 4, "--stall-after", 4, "--", *laptop, JOBS / "ddp.py", "stall", 3, status=1
    )
    found = api.doctor(job.run)
    assert (found.cause, found.rank, found.host) == ("rank-stalled", 3, slurm.nodes_of(job.status.job_id)[1])
    assert job.status.attempts == ["rank-stalled"]


def test_somebody_elses_program_is_requeued_only_so_often(slurm, tmp_path):
    saving = "import signal, sys, time; signal.signal(signal.SIGUSR1, lambda *_: sys.exit(99)); "
    program = [sys.executable, "-c", saving + "print('up', flush=True); time.sleep(999)", "a b", "$HOME\n'"]
    rankwise("submit", "--out", tmp_path / "run", "--site", write_site(tmp_path), "--attempts", 2, "--", *program)
    job = Job(slurm, tmp_path / "run")
    for attempt in (1, 2):
        job.until(lambda attempt=attempt: job.log.splitlines().count("up") == attempt)
        assert job.process("-c").cmdline() == program
        slurm.run("scancel", "--batch", "--signal=USR1", job.status.job_id)
    assert (job.ends().state, job.status.attempts) == ("failed", ["time-limit"] * 2)
    assert "--attempts allows more" in job.log
    assert "Cause: unknown" not in job.log
