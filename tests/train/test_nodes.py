"""Ranks on several nodes: how they find each other, and how they share the check of a checkpoint."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.core import files
from rankwise.store.checkpoints import RankFile
from rankwise.store.run import RunFolder
from rankwise.train import network, rendezvous
from rankwise.train.checksums import ChecksumRequest
from rankwise.train.rendezvous import RendezvousFile, SrunTasks
from tests.tiny import last_step, rankwise, saved_steps, snapshot, train_words
from tests.train.forked_ranks import call_main, rankwise_on_ranks, run_on_ranks
from tests.train.trainers import flip_last_bit

# Two network namespaces that reach only each other. Each node knows its own name as loopback, as on Debian.
TWO_NODES = """
set -e
folder=$1; shift
mount -t tmpfs tmpfs /run
for node in 0 1; do ip netns add n$node; done
ip link add name fabric netns n0 type veth peer name fabric netns n1
for node in 0 1; do
    ip -n n$node address add 192.0.2.1$node/24 dev fabric
    ip -n n$node link set fabric up
    ip -n n$node link set lo up
    printf '127.0.1.1 n%s %s\\n192.0.2.1%s n%s\\n' $node $(hostname) $((1 - node)) $((1 - node)) >$folder/hosts$node
    SLURM_PROCID=$node SLURMD_NODENAME=n$node ip netns exec n$node \\
        sh -c 'mount --bind "$0" /etc/hosts && exec "$@"' $folder/hosts$node "$@" &
    tasks+=($!)
done
for task in "${tasks[@]}"; do wait $task || failed=$?; done
exit ${failed:-0}
"""
SRUN_STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    "SLURM_LOCALID": "0",
}


@pytest.mark.slow
def test_nodes_whose_own_names_are_loopback_train_together(tokens, tmp_path, monkeypatch):
    private = ["unshare", "--net", "--mount"]
    trial = [*private, "ip", "link", "add", "name", "near", "type", "veth", "peer", "name", "far"]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("needs ip, and the right to make network namespaces")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    program = [*private, "bash", "-c", TWO_NODES, "bash", tmp_path, sys.executable, "-m", "rankwise"]
    env = SRUN_STEP | {"SLURM_STEP_NODELIST": "n[0-1]", "MASTER_ADDR": "n0", "RANKWISE_SCRATCH": str(tmp_path)}
    rankwise(*train_words(tokens, tmp_path / "run", "train.steps=2"), program=program, env=env)
    assert last_step(tmp_path / "run") == 2
    assert RunFolder(tmp_path / "run").history().last.ready.hosts == ["n0", "n1"]


def test_gloo_is_left_alone_if_the_user_chose_or_all_routes_are_loopback(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    assert network.gloo_settings("127.0.0.1") == {}
    monkeypatch.setattr(network, "_interface_towards", lambda host: "ib0")
    assert network.gloo_settings("127.0.0.1") == {"GLOO_SOCKET_IFNAME": "ib0"}
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "mine")
    assert network.gloo_settings("127.0.0.1") == {}


@given(st.integers(1, 40), st.integers(1, 40))
def test_every_file_is_in_one_share_and_the_shares_are_even(size, count):
    request = ChecksumRequest({f"rank-{number}": "" for number in range(size)})
    shares = [request.share(index, count) for index in range(count)]
    assert [path for share in shares for path in share] == list(request.checksums)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Return a run with checkpoints of steps 1 and 2, of two files each, as the first of two tasks sees it."""
    run = RunFolder(tmp_path)
    for step in (1, 2):
        run.checkpoints.partial(step).mkdir(parents=True)
        paths = [run.checkpoints.partial(step) / name for name in "ab"]
        for path in paths:
            path.write_bytes(b"1234")
        run.checkpoints.commit(step, [RankFile(path.name, 4, files.sha256(path), {}) for path in paths])
    for name, value in (SRUN_STEP | {"SLURM_PROCID": "0"}).items():
        monkeypatch.setenv(name, value)
    return run


def test_the_share_of_a_task_that_never_answers_is_still_checked(run, monkeypatch):
    monkeypatch.setattr(rendezvous, "LATE_TASK_SECONDS", 0)
    flip_last_bit(run.checkpoints.path(2) / "b")
    assert run.newest_checkpoint(shared=RendezvousFile(run, SrunTasks(2, 0, 1, 0)).check_together).step == 1


def test_a_task_that_cannot_read_its_share_rolls_nothing_back(run, monkeypatch):
    first = RendezvousFile(run, SrunTasks(2, 0, 1, 0))
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setattr(ChecksumRequest, "_is_intact", lambda request, path: False)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(RendezvousFile(run, SrunTasks(2, 1, 1, 0)).wait)
        try:
            assert run.newest_checkpoint(shared=first.check_together).step == 2
        finally:
            first.post_refused()
    assert second.result() is None


@pytest.fixture(scope="module")
def two_rank_run(tokens, tmp_path_factory):
    run = tmp_path_factory.mktemp("two") / "run"
    rankwise_on_ranks(2, *train_words(tokens, run, "train.steps=2", "checkpoint.every=1"))
    return run


@dataclass(frozen=True)
class Resumed:
    status: int
    checked_files: list[str]


def resume_as_task(launcher, run):
    """Resume as one of two tasks of this launcher, and record each checkpoint file that this process checks."""
    if launcher == "srun":
        os.environ.update(SRUN_STEP, SLURM_PROCID=os.environ["RANK"], RANKWISE_SCRATCH=str(run.parent))
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"):
            del os.environ[name]
    checked_files = []
    real_sha256 = files.sha256

    def sha256(path):
        if path.parent.name.startswith("step-"):
            checked_files.append(f"{path.parent.name}/{path.stem}")
        return real_sha256(path)

    files.sha256 = sha256
    status = call_main(["train", "--out", run])
    return Resumed(status, sorted(checked_files))


def stored_files(run):
    return {path: content for path, content in snapshot(run).items() if ".live" not in path.parts}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["srun", "torchrun"])
def test_each_task_checks_its_share_and_the_first_checks_a_damaged_file_again(launcher, two_rank_run, tmp_path):
    run = shutil.copytree(two_rank_run, tmp_path / "run")
    flip_last_bit(run / "checkpoints/step-2/rank-00001.safetensors")
    first, second = run_on_ranks(2, resume_as_task, launcher, run)
    assert first.value == Resumed(0, ["step-1/rank-00000", "step-2/rank-00000", "step-2/rank-00001"]), first.err
    assert second.value == Resumed(0, ["step-1/rank-00001", "step-2/rank-00001"]), second.err
    assert "step-2 is damaged: rank-00001.safetensors does not match" in first.err
    assert "Resuming from step 1" in first.err
    assert (run / "checkpoints/damaged-step-2").is_dir()
    assert saved_steps(run) == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "second_status"), [("srun", 1), ("torchrun", 2)])
def test_all_tasks_end_if_no_checkpoint_is_intact(launcher, second_status, two_rank_run, tmp_path):
    run = shutil.copytree(two_rank_run, tmp_path / "run")
    for step in (1, 2):
        flip_last_bit(run / f"checkpoints/step-{step}/rank-00001.safetensors")
    before = stored_files(run)
    first, second = run_on_ranks(2, resume_as_task, launcher, run)
    assert first.value.status == 2
    assert second.value.status == second_status
    assert "checkpoint is left" in first.err
    assert stored_files(run) == before


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["srun", "torchrun"])
def test_all_tasks_succeed_if_the_run_has_finished(launcher, two_rank_run, tmp_path):
    run = shutil.copytree(two_rank_run, tmp_path / "run")
    first, second = run_on_ranks(2, resume_as_task, launcher, run)
    assert first.value.status == 0
    assert second.value.status == 0
    assert "has already taken 2 steps" in first.err
