"""The calls to Slurm's programs, against a real cluster."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

import rankwise
from rankwise.errors import UserError
from rankwise.slurm import client
from tests.slurm import Cluster

LOST = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "RETRY_PAUSES", (0.05, 0.05, 0.05))


def script(folder, lines, *options):
    path = folder / "job.sbatch"
    directives = "".join(f"#SBATCH {option}\n" for option in (f"--chdir='{folder}'", "--open-mode=append", *options))
    path.write_text(f"#!/bin/bash\n{directives}{lines}\n")
    return path


def intercept(monkeypatch, folder, program, first_time, later='exec $REAL "$@"'):
    """Replace `program` with shell commands, one for its first call and one for later calls. $REAL is the program."""
    (folder / "bin").mkdir()
    wrapper = folder / "bin" / program
    wrapper.write_text(
        f"#!/bin/bash\nREAL={shutil.which(program)}\n"
        f"if mkdir {folder}/seen 2>/dev/null; then {first_time}; else {later}; fi\n"
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")


@pytest.mark.slurm
def test_a_job_from_submission_to_cancellation(slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("SQUEUE_STATES", "failed")
    monkeypatch.setenv("SCANCEL_STATE", "pending")
    monkeypatch.setenv("SBATCH_TIMELIMIT", "1")
    folder = tmp_path / "a JobState=b |c"
    folder.mkdir()
    path = script(folder, "sleep 100", "--nodes=2", "--time=10", "--job-name='x Reason=y'", "--comment='z Restarts=9'")
    assert "to start at" in client.check(path)
    assert client.queue() == {}

    job_id = client.submit(path)
    slurm.wait(job_id, "RUNNING")
    entry = client.queue(timeout=10)[job_id]
    assert entry.state == "RUNNING"
    assert entry.reason == ""
    assert entry.nodes == slurm.nodes[:2]
    assert 500 < entry.seconds_left <= 600

    job = client.job(job_id)
    assert job.state == "RUNNING"
    assert job.name == "x Reason=y"
    assert job.nodes == slurm.nodes[:2]
    assert job.restarts == 0
    assert job.workdir == folder
    assert job.command == str(path)
    assert job.stdout == f"{folder}/slurm-{job_id}.out"
    assert job.requeue
    assert not job.preempted
    assert 500 < job.end_time - time.time() <= 600

    client.cancel(job_id)
    assert slurm.wait(job_id) == "CANCELLED"
    client.cancel(job_id)
    assert not client.requeue(job_id)
    assert client.job(job_id).state == "CANCELLED"
    assert client.job("999999") is None
    assert client.job(f"{job_id}_7") is None


@pytest.mark.slurm
def test_tasks_of_an_array_have_ids_of_their_own(slurm, tmp_path):
    array = client.submit(script(tmp_path, "sleep 100", "--array=0-2%1"))
    slurm.wait(f"{array}_0", "RUNNING")
    queue = client.queue()
    assert {key: row.state for key, row in queue.items()} == {
        f"{array}_0": "RUNNING",
        f"{array}_1": "PENDING",
        f"{array}_2": "PENDING",
    }
    assert client.job(queue[f"{array}_0"].number).id == f"{array}_0"
    assert client.job(f"{array}_2").state == "PENDING"


@pytest.mark.slurm
@pytest.mark.parametrize("call", [client.check, client.submit])
def test_a_refusal_is_quoted(slurm, tmp_path, call):
    with pytest.raises(client.Refused, match=r"invalid partition specified: nowhere.*site file"):
        call(script(tmp_path, "true", "--partition=nowhere"))


@pytest.mark.slurm
@pytest.mark.parametrize(
    "first_time",
    [LOST, f'$REAL "$@" >/dev/null; {LOST}', '$REAL "$@"; exec sleep 60'],
    ids=["request", "reply", "hang"],
)
def test_a_lost_message_submits_exactly_one_job(slurm, tmp_path, monkeypatch, first_time):
    path = script(tmp_path, "true", "--hold")
    earlier = client.submit(path)
    intercept(monkeypatch, tmp_path, "sbatch", first_time)
    monkeypatch.setattr(client, "TIMEOUT_SECONDS", 2)
    job_id = client.submit(path)
    assert sorted(client.queue(), key=int) == [earlier, job_id]


@pytest.mark.slurm
def test_a_request_that_arrives_after_its_retry_is_cancelled(slurm, tmp_path, monkeypatch):
    intercept(monkeypatch, tmp_path, "sbatch", LOST, later='$REAL "$@" >/dev/null; exec $REAL "$@"')
    job_id = client.submit(script(tmp_path, "true", "--hold"))
    assert list(client.queue()) == [job_id]


@pytest.mark.slurm
def test_a_silent_controller_costs_only_the_timeout(slurm, tmp_path, monkeypatch):
    controller = psutil.Process(int((slurm.folder / "state/slurmctld.pid").read_text()))
    controller.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(client.Unreachable, match=r"no reply in 0\.2 s"):
            client.queue(timeout=0.2)
    finally:
        controller.send_signal(signal.SIGCONT)
    intercept(monkeypatch, tmp_path, "squeue", LOST)
    assert client.queue() == {}


def copy_client(folder):
    """Copy rankwise.slurm, and the few modules that it imports, into a folder."""
    source = Path(rankwise.__file__).parent
    shutil.copytree(source / "slurm", folder / "rankwise/slurm")
    shutil.copytree(source / "core", folder / "rankwise/core")
    for name in ("errors.py", "verdict.py"):
        shutil.copy(source / name, folder / "rankwise")


@pytest.mark.slurm
def test_an_unprivileged_job_requeues_itself_away_from_its_node(slurm):
    python = sys.executable
    identity = {}
    if os.geteuid() == 0 and Path("/usr/bin/python3").exists():
        # Another user may not be able to read this checkout or this Python. So it gets a copy and the system's Python.
        python = "/usr/bin/python3"
        identity = {"user": "nobody", "group": "nogroup"}
    folder = slurm.folder / "unprivileged"
    copy_client(folder)
    folder.chmod(0o777)
    (folder / "job.py").write_text(
        "import os\nfrom rankwise import slurm\n"
        "print('on', os.environ['SLURMD_NODENAME'], flush=True)\n"
        "if 'SLURM_RESTART_COUNT' not in os.environ:\n"
        "    slurm.requeue(os.environ['SLURM_JOB_ID'], [os.environ['SLURMD_NODENAME']])\n"
    )
    options = [f"--exclude={slurm.nodes[1]}", "--open-mode=append"]
    job_id = slurm.submit(f"exec {python} -B job.py", *options, cwd=folder, **identity)
    slurm.until(lambda: slurm.field(job_id, "RestartCnt") == "1" and slurm.field(job_id, "State") == "PENDING")
    slurm.hurry(job_id)
    assert slurm.wait(job_id) == "COMPLETED"
    log = (folder / f"slurm-{job_id}.out").read_text().splitlines()
    nodes_used = [line.removeprefix("on ") for line in log if line.startswith("on ")]
    assert nodes_used == [slurm.nodes[0], slurm.nodes[2]]
    job = client.job(job_id)
    assert job.excluded == slurm.nodes[:2]
    assert job.restarts == 1


@pytest.mark.slurm
def test_a_forbidden_requeue_is_refused_and_a_successor_inherits_no_allocation(slurm, tmp_path, monkeypatch):
    job_id = client.submit(script(tmp_path, "sleep 100", "--no-requeue"))
    slurm.wait(job_id, "RUNNING")
    with pytest.raises(client.Refused, match="disabled"):
        client.requeue(job_id)
    for name, value in {"SLURM_JOB_ID": job_id, "SLURM_RESTART_COUNT": "3", "KEPT": "yes"}.items():
        monkeypatch.setenv(name, value)
    successor = client.submit(script(tmp_path, 'echo "$KEPT[$SLURM_RESTART_COUNT]"'), "--output=log")
    slurm.wait(successor)
    assert (tmp_path / "log").read_text() == "yes[]\n"


@pytest.mark.slurm
def test_nodes_and_partitions(slurm):
    first, second, _ = slurm.nodes
    slurm.set_down(second)
    nodes = client.nodes([first, second])
    assert {name: node.usable for name, node in nodes.items()} == {first: True, second: False}
    assert nodes[first].cpus == 64
    assert nodes[first].memory_mib == 262144
    assert nodes[first].gpus == {"a6000": 4}
    assert nodes[second].reason.startswith("test")
    time_limits = {name: partition.max_seconds for name, partition in client.partitions().items()}
    assert time_limits == {"gpu": 5 * 86400, "urgent": None}
    assert client.settings()["KillWait"] == "5 sec"


@pytest.mark.slurm
def test_a_cluster_leaves_nothing_behind():
    with Cluster("JobRequeue=0", nodes=1) as cluster:
        cluster.submit("sleep 100 & echo $! >pid; wait")
        pid_file = cluster.folder / "log/pid"
        cluster.until(lambda: pid_file.exists() and pid_file.read_text())
        processes = [psutil.Process(int(pid_file.read_text()))]
        for child in psutil.Process().children(recursive=True):
            if child.environ().get("SLURM_CONF") == cluster.env["SLURM_CONF"]:
                processes.append(child)
        addresses = []
        for process in processes:
            addresses += [connection.laddr.ip for connection in process.net_connections("tcp")]
        assert addresses
        assert all(address.startswith("127.") for address in addresses)
    _, still_alive = psutil.wait_procs(processes, timeout=10)
    assert not still_alive
    assert not cluster.folder.exists()
    assert not list(Path("/sys/fs/cgroup").glob(f"*/slurm_{cluster.nodes[0]}"))


@pytest.mark.skipif(not shutil.which("squeue"), reason="needs Slurm's client")
def test_a_client_without_a_cluster_is_unreachable(tmp_path, monkeypatch):
    (tmp_path / "slurm.conf").touch()
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    with pytest.raises(client.Unreachable, match="squeue finds no cluster configuration"):
        client.queue()


def test_without_slurm_the_message_comes_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "gone.conf"))
    with pytest.raises(client.Unreachable, match=r"SLURM_CONF names .*gone\.conf"):
        client.queue()
    monkeypatch.delenv("SLURM_CONF")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(client.Unreachable, match="squeue is not on PATH"):
        client.submit(script(tmp_path, "true"))


@pytest.mark.parametrize("job_id", ["", "0", "--me", "1,2", "1 ", "4294967297", "²"])
def test_only_a_job_id_reaches_slurm(job_id):
    for call in (client.cancel, client.job, client.requeue):
        with pytest.raises(UserError, match="not a Slurm job id"):
            call(job_id)
