"""Reading Slurm's formats, and the output of its programs."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.slurm import parse, records

node_names = st.builds(
    "{}{:0{}}{}".format,
    st.sampled_from(["n", "gcn", "rack1-n"]),  # the prefix
    st.integers(0, 14) | st.integers(95, 105),  # the number
    st.integers(1, 3),  # its width
    st.sampled_from(["", "", "-ib"]),  # the suffix
)


@pytest.mark.slurm
@given(st.lists(node_names, min_size=1, max_size=12))
def test_expand_undoes_slurms_own_compression(slurm_cluster, names):
    node_list = slurm_cluster.run("scontrol", "show", "hostlist", ",".join(names))
    assert parse.expand_node_list(node_list) == names


def test_expand_takes_several_brackets():
    assert parse.expand_node_list("r[1-2]n[09-10],x") == ["r1n09", "r1n10", "r2n09", "r2n10", "x"]
    assert parse.expand_node_list("") == []


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 5400),
        ("90:30", 5430),
        ("120:00:00", 432000),
        ("2-3", 183600),
        ("2-3:04", 183840),
        ("2-03:04:05", 183845),
        ("48h", 172800),
        ("1d12h", 129600),
        ("30s", 30),
    ],
)
def test_time_formats(text, seconds):
    assert parse.parse_time(text) == seconds


@pytest.mark.parametrize("text", ["", "h", "-5", "1.5", "1:2:3:4", "1-", "soon", "٣"])
def test_bad_times_and_sizes(text):
    with pytest.raises(ValueError, match="such as"):
        parse.parse_time(text)
    with pytest.raises(ValueError, match="such as"):
        parse.parse_memory(text + "X")


@given(st.integers(0, 10**9))
def test_times_and_sizes_read_back(number):
    assert parse.parse_time(parse.format_time(number)) == number
    assert parse.parse_memory(parse.format_memory(number)) == number


@pytest.mark.parametrize(
    ("text", "mib"),
    [("2048", 2048), ("2G", 2048), ("2 GiB", 2048), ("2gb", 2048), ("2097152K", 2048), ("0.5T", 2**19), ("1K", 1)],
)
def test_memory_formats(text, mib):
    assert parse.parse_memory(text) == mib


# This sample is composed from each version's format strings. VERSIONS holds only what differs between them.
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
    assert first == records.SlurmJob(
        id="810_2",
        number="812",
        name=name,
        user="ada",
        state="NODE_FAIL",
        reason="NodeDown",
        exit_status=1,
        exit_signal=0,
        end_time=1767003600,
        nodes=["gcn08", "gcn09"],
        failed_node=None if version == "22.05" else "gcn09",
        workdir=Path(path),
        stdout=f"{path}/out",
        stderr=VERSIONS[version]["stderr"] or None,
        command=f"{path}/job.sh",
        requeue=False,
        restarts=2,
        preempted=False,
        excluded=["gcn3"],
        partitions=["gpu"],
        account=None,
        qos=None,
        resources=re.search(r"(?<!Alloc)TRES=(\S+)", VERSIONS[version]["tres"])[1],
        max_parallel=None,
        cancelled_by=None,
        step_states=[],
    )


@given(reason=free_text.map("ReqNodeNotAvail, {}".format))
def test_queue_rows(reason):
    text = "CLUSTER: big\n7_1|9|RUNNING|1-00:00:05|n[1-2]|None\n6+1|7|RUNNING|INVALID|n3|None\n"
    text += f"8|8|PENDING|UNLIMITED||{reason}\n"
    assert records.parse_queue(text) == {
        "7_1": records.QueueEntry("7_1", "9", "RUNNING", "", 86405, ["n1", "n2"], []),
        "8": records.QueueEntry("8", "8", "PENDING", reason, None, [], []),
        "6+1": records.QueueEntry("6+1", "7", "RUNNING", "", None, ["n3"], []),
    }


@pytest.mark.parametrize(
    ("newer_fields", "stdout"), [("", None), ("|/w/%x-%j.out||", "/w/%x-%j.out")], ids=["22.05", "24.05"]
)
def test_accounting_rows(newer_fields, stdout):
    rows = ["5|5|CANCELLED by 1001|0:0|None|1767003600|n[1-2]|ada|train|/w", "5.0|5.0|OUT_OF_MEMORY|0:125||1|n1||x|"]
    text = "".join(f"{row}{newer_fields}\n" for row in rows)
    (job,) = records.parse_accounting(text.replace("|", records.SEPARATOR))
    assert job.state == "CANCELLED"
    assert job.cancelled_by == "1001"
    assert job.step_states == ["OUT_OF_MEMORY"]
    assert job.workdir == Path("/w")
    assert job.stdout == stdout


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
    assert node == records.SlurmNode("g1", ["MIXED", "DRAIN"], "Xid 79 [root@1767000000]", ["a", "b"], 62, 8000, gpus)
    assert not node.usable
