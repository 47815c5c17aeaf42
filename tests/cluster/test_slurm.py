import os
import shutil
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise import slurm as client
from rankwise.errors import UserError
from rankwise.slurm import parse, records
from tests.slurm import Cluster

real = pytest.mark.slurm


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "PAUSES", (0.05, 0.05, 0.05))


def script(folder, lines, *options):
    path = folder / "job.sbatch"
    directives = "".join(f"#SBATCH {option}\n" for option in (f"--chdir='{folder}'", "--open-mode=append", *options))
    path.write_text(f"#!/bin/bash\n{directives}{lines}\n")
    return path


def intercept(monkeypatch, folder, program, first_time):
    """The first call of `program` runs these lines, in which $REAL is the program. Later calls go straight through."""
    (folder / "bin").mkdir()
    wrapper = folder / "bin" / program
    wrapper.write_text(
        f'#!/bin/bash\nREAL={shutil.which(program)}\nmkdir {folder}/seen 2>/dev/null || exec $REAL "$@"\n{first_time}\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")


@real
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
    queued, job = client.queue(timeout=10)[job_id], client.job(job_id)
    assert (queued.state, queued.reason, queued.nodes) == ("RUNNING", "", slurm.nodes[:2])
    assert 500 < queued.seconds_left <= 600
    assert (job.state, job.name, job.nodes, job.restarts) == ("RUNNING", "x Reason=y", slurm.nodes[:2], 0)
    assert (job.workdir, job.command, job.stdout) == (folder, str(path), f"{folder}/slurm-{job_id}.out")
    assert job.requeue and not job.preempted and 500 < job.end_time - time.time() <= 600

    client.cancel(job_id)
    assert slurm.wait(job_id) == "CANCELLED"
    client.cancel(job_id)
    assert not client.requeue(job_id)
    assert client.job(job_id).state == "CANCELLED"
    assert client.job("999999") is None
    assert client.job(f"{job_id}_7") is None


@real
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


@real
@pytest.mark.parametrize("call", [client.check, client.submit])
def test_a_refusal_is_quoted(slurm, tmp_path, call):
    with pytest.raises(client.Refused, match=r"invalid partition specified: nowhere.*site file"):
        call(script(tmp_path, "true", "--partition=nowhere"))


LOST = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1"


@real
@pytest.mark.parametrize(
    "first_time",
    [LOST, f'$REAL "$@" >/dev/null; {LOST}', '$REAL "$@"; exec sleep 60'],
    ids=["request", "reply", "hang"],
)
def test_a_lost_message_submits_exactly_one_job(slurm, tmp_path, monkeypatch, first_time):
    path = script(tmp_path, "true", "--hold")
    earlier = client.submit(path)
    intercept(monkeypatch, tmp_path, "sbatch", first_time)
    monkeypatch.setattr(client, "TIMEOUT", 2)
    job_id = client.submit(path)
    assert sorted(client.queue(), key=int) == [earlier, job_id]


@real
def test_a_request_that_arrives_after_its_retry_is_cancelled(slurm, tmp_path, monkeypatch):
    intercept(monkeypatch, tmp_path, "sbatch", LOST)
    wrapper = tmp_path / "bin/sbatch"
    wrapper.write_text(wrapper.read_text().replace('exec $REAL "$@"', '{ $REAL "$@" >/dev/null; exec $REAL "$@"; }'))
    job_id = client.submit(script(tmp_path, "true", "--hold"))
    assert list(client.queue()) == [job_id]


@real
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


@real
def test_an_unprivileged_job_requeues_itself_away_from_its_node(slurm):
    # Another user cannot be expected to read this checkout or this Python, so it gets the system's and a copy.
    other = os.geteuid() == 0 and Path("/usr/bin/python3").exists()
    folder = slurm.folder / "unprivileged"
    (folder / "rankwise").mkdir(parents=True)
    folder.chmod(0o777)
    package = shutil.copytree(Path(client.__file__).parent, folder / "rankwise/slurm")
    for name in ("errors.py", "verdict.py"):
        shutil.copy(Path(client.__file__).parent.with_name(name), package.parent)
    (folder / "job.py").write_text(
        "import os\nfrom rankwise import slurm\n"
        "print('on', os.environ['SLURMD_NODENAME'], flush=True)\n"
        "if 'SLURM_RESTART_COUNT' not in os.environ:\n"
        "    slurm.requeue(os.environ['SLURM_JOB_ID'], [os.environ['SLURMD_NODENAME']])\n"
    )
    job_id = slurm.submit(
        f"exec {'/usr/bin/python3' if other else sys.executable} -B job.py",
        f"--exclude={slurm.nodes[1]}",
        "--open-mode=append",
        cwd=folder,
        **{"user": "nobody", "group": "nogroup"} if other else {},
    )
    slurm.until(lambda: slurm.field(job_id, "RestartCnt") == "1" and slurm.field(job_id, "State") == "PENDING")
    slurm.hurry(job_id)
    assert slurm.wait(job_id) == "COMPLETED"
    log = (folder / f"slurm-{job_id}.out").read_text().splitlines()
    assert [line[3:] for line in log if line.startswith("on ")] == [slurm.nodes[0], slurm.nodes[2]]
    assert (client.job(job_id).excluded, client.job(job_id).restarts) == (slurm.nodes[:2], 1)


@real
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


@real
def test_nodes_and_partitions(slurm):
    first, second, _ = slurm.nodes
    slurm.set_down(second)
    nodes = client.nodes([first, second])
    assert {name: node.usable for name, node in nodes.items()} == {first: True, second: False}
    assert (nodes[first].cpus, nodes[first].memory_mib, nodes[first].gpus) == (64, 262144, {"a6000": 4})
    assert nodes[second].reason.startswith("test")
    assert {name: one.max_seconds for name, one in client.partitions().items()} == {"gpu": 5 * 86400, "urgent": None}
    assert client.settings()["KillWait"] == "5 sec"


@real
def test_a_cluster_leaves_nothing_behind():
    with Cluster("JobRequeue=0", nodes=1) as cluster:
        cluster.submit("sleep 100 & echo $! >pid; wait")
        pid = cluster.folder / "log/pid"
        sleeper = psutil.Process(int(cluster.until(lambda: pid.exists() and pid.read_text())))
        daemons = psutil.Process().children(recursive=True)
        ours = [sleeper, *(one for one in daemons if one.environ().get("SLURM_CONF") == cluster.env["SLURM_CONF"])]
        assert {link.laddr.ip[:4] for one in ours for link in one.net_connections("tcp")} == {"127."}
    assert not psutil.wait_procs(ours, timeout=10)[1]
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


@real
@given(
    st.lists(
        st.builds(
            "{}{:0{}}{}".format,
            st.sampled_from(["n", "gcn", "rack1-n"]),
            st.integers(0, 14) | st.integers(95, 105),
            st.integers(1, 3),
            st.sampled_from(["", "", "-ib"]),
        ),
        min_size=1,
        max_size=12,
    )
)
def test_expand_undoes_slurms_own_folding(slurm_cluster, names):
    assert parse.expand(slurm_cluster.run("scontrol", "show", "hostlist", ",".join(names))) == names


def test_expand_takes_several_brackets():
    assert parse.expand("r[1-2]n[09-10],x") == ["r1n09", "r1n10", "r2n09", "r2n10", "x"]
    assert parse.expand("") == []


TIMES = {"90": 5400, "90:30": 5430, "120:00:00": 432000, "2-3": 183600, "2-3:04": 183840, "2-03:04:05": 183845}


@pytest.mark.parametrize(("text", "seconds"), [*TIMES.items(), ("48h", 172800), ("1d12h", 129600), ("30s", 30)])
def test_time_spellings(text, seconds):
    assert client.parse_time(text) == seconds


@pytest.mark.parametrize("text", ["", "h", "-5", "1.5", "1:2:3:4", "1-", "soon", "٣"])
def test_bad_times_and_sizes(text):
    with pytest.raises(ValueError, match="such as"):
        client.parse_time(text)
    with pytest.raises(ValueError, match="such as"):
        client.parse_memory(text + "X")


@given(st.integers(0, 10**9))
def test_times_and_sizes_read_back(number):
    assert client.parse_time(client.format_time(number)) == number
    assert client.parse_memory(client.format_memory(number)) == number


def test_memory_spellings():
    assert [client.parse_memory(text) for text in ("2048", "2G", "2 GiB", "2gb", "2097152K")] == [2048] * 5
    assert client.parse_memory("0.5T") == 512 * 1024


# Composed from each version's format strings; only what differs between them is varied.
JOB = """\
JobId=812 ArrayJobId=810 ArrayTaskId=2 JobName={name}
   UserId=ada(1001) GroupId=lab(100) MCS_label=N/A
   JobState=NODE_FAIL Reason=NodeDown {failed}Dependency=(null)
   Requeue=0 Restarts=2 BatchFlag=1 Reboot=0 ExitCode=1:0
   StartTime=1767000000 EndTime=1767003600 Deadline=N/A
   Partition=gpu AllocNode:Sid=login1:4242
   ReqNodeList=(null) ExcNodeList=gcn3
   NodeList=gcn[08-09] SchedNodeList=gcn1
   {tres}
   Command={path}/job.sh
   {submit}WorkDir={path}
   Comment={name}
   StdErr={stderr}
   StdIn=/dev/null
   StdOut={path}/out
   {last}

"""
VERSIONS = {
    "22.05": {"failed": "", "tres": "TRES=cpu=8,node=2", "submit": "", "stderr": "/e", "last": "Power=\n   "},
    "23.02": {
        "failed": "FailedNode=gcn09 ",
        "tres": "ReqTRES=cpu=8,node=2\n   AllocTRES=cpu=8,node=2",
        "submit": "",
        "stderr": "/e",
        "last": "Power=\n   TresPerNode=gres:gpu:4",
    },
    "24.11": {
        "failed": "FailedNode=gcn09 ",
        "tres": "StepMgrEnabled=Yes\n   ReqTRES=cpu=8,gres/gpu=8\n   AllocTRES=(null)",
        "submit": "",
        "stderr": "/e",
        "last": "OOMKillStep=1\n   TresPerNode=gres/gpu:4",
    },
    "25": {
        "failed": "FailedNode=gcn09 ",
        "tres": "ReqTRES=cpu=8,gres/gpu=8\n   AllocTRES=cpu=8",
        "submit": "SubmitLine=sbatch --export=ALL job.sh WorkDir=/no StdOut=/no\n   ",
        "stderr": "",
        "last": "TresPerNode=gres/gpu:4",
    },
}
free_text = st.lists(
    st.sampled_from([" ", "=", "|", " JobState=X", " StdOut=y", " JobName=z", " Reason=r", "\r", "\u2028", "é", "a"])
).map("".join)


@pytest.mark.parametrize("version", VERSIONS)
@given(name=free_text, path=free_text.map("/{}x".format))
def test_a_job_of_any_version_with_any_name_and_path(version, name, path):
    first, second = records.parse_jobs(JOB.format(name=name, path=path, **VERSIONS[version]) * 2)
    assert first == second
    assert (first.id, first.number, first.user, first.name) == ("810_2", "812", "ada", name)
    assert (first.state, first.reason, first.exit_status, first.end_time) == ("NODE_FAIL", "NodeDown", 1, 1767003600)
    assert (first.nodes, first.excluded, first.requeue, first.restarts) == (["gcn08", "gcn09"], ["gcn3"], False, 2)
    assert (first.workdir, first.command, first.stdout) == (Path(path), f"{path}/job.sh", f"{path}/out")
    assert first.failed_node == (None if version == "22.05" else "gcn09")


@given(reason=free_text.map("ReqNodeNotAvail, {}".format))
def test_queue_rows(reason):
    text = "CLUSTER: big\n7_1|9|RUNNING|1-00:00:05|n[1-2]|None\n6+1|7|RUNNING|INVALID|n3|None\n"
    text += f"8|8|PENDING|UNLIMITED||{reason}\n"
    assert records.parse_queue(text) == {
        "7_1": client.QueueEntry("7_1", "9", "RUNNING", "", 86405, ["n1", "n2"]),
        "8": client.QueueEntry("8", "8", "PENDING", reason, None, []),
        "6+1": client.QueueEntry("6+1", "7", "RUNNING", "", None, ["n3"]),
    }


@pytest.mark.parametrize("newer", ["", "|/w/%x-%j.out||"], ids=["22.05", "24.05"])
def test_accounting_rows(newer):
    rows = ["5|5|CANCELLED by 1001|0:0|None|1767003600|n[1-2]|ada|train|/w", "5.0|5.0|OUT_OF_MEMORY|0:125||1|n1||x|"]
    (job,) = records.parse_accounting("".join(f"{row}{newer}\n" for row in rows).replace("|", records.SEPARATOR))
    assert (job.state, job.cancelled_by, job.step_states) == ("CANCELLED", "1001", ["OUT_OF_MEMORY"])
    assert (job.workdir, job.stdout) == (Path("/w"), "/w/%x-%j.out" if newer else None)


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("(null)", {}),
        ("gpu:4", {"": 4}),
        ("gpu:4(S:0-1),shard:32(S:0-1)", {"": 4}),
        ("gpu:h100:4(S:0,1),cpu:64", {"h100": 4}),
        ("gpu:3090:2(S:0),gpu:3090:2(S:1),gpu:1g.10gb:7,mps:gpu:100", {"3090": 4, "1g.10gb": 7}),
        ("gpu:(null):8,gpu_mem:no_consume:80G", {"": 8}),
    ],
)
def test_a_nodes_gpus(gres, gpus):
    text = (
        f"NodeName=g1 Arch=x86_64\n   CPUAlloc=0 CPUEfctv=62 CPUTot=64\n   Gres={gres}\n   OS=Linux 5.14 #1 State=x\n"
        "   RealMemory=9000 AllocMem=0\n   CoreSpecCount=2 MemSpecLimit=1000\n   State=MIXED+DRAIN Weight=1\n"
        "   Partitions=a,b \n   Reason=Xid 79 [root@1767000000]\n"
    )
    node = records.parse_nodes(text)["g1"]
    assert node == client.SlurmNode("g1", ["MIXED", "DRAIN"], "Xid 79 [root@1767000000]", ["a", "b"], 62, 8000, gpus)
    assert not node.usable
