"""Ranks on several nodes: how they find each other, and how they share the check of a checkpoint."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.core import files
from rankwise.store.checkpoints import Part
from rankwise.store.run import RunFolder
from rankwise.train import network, rendezvous
from rankwise.train.checking import Check
from rankwise.train.rendezvous import RendezvousFile, SrunTasks
from tests.tiny import free_port, last_step, rankwise, saved_steps, snapshot, train_words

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
done
wait -n || failed=1
wait -n || failed=1
exit ${failed:-0}
"""
STEP = {"JOB_ID": "7", "STEP_ID": "0", "STEP_NUM_TASKS": "2", "STEP_TASKS_PER_NODE": "1(x2)", "LOCALID": "0"}
STEP = {f"SLURM_{name}": value for name, value in STEP.items()}
# rankwise, with a note of each checkpoint file that this process reads to check it.
NOTING = """
import os, sys
from rankwise import files
from rankwise.cli import main

def noted(path, sha256=files.sha256):
    if path.parent.name.startswith("step-"):
        with open(os.environ["NOTES"], "a") as notes:
            print(os.environ.get("RANK") or os.environ["SLURM_PROCID"], f"{path.parent.name}/{path.stem}", file=notes)
    return sha256(path)

files.sha256 = noted
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_nodes_whose_own_names_are_loopback_train_together(tokens, tmp_path, monkeypatch):
    private = ["unshare", "--net", "--mount"]
    trial = [*private, "ip", "link", "add", "name", "near", "type", "veth", "peer", "name", "far"]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("needs ip, and the right to make network namespaces")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    program = [*private, "bash", "-c", TWO_NODES, "bash", tmp_path, sys.executable, "-m", "rankwise"]
    env = STEP | {"SLURM_STEP_NODELIST": "n[0-1]", "MASTER_ADDR": "n0", "RANKWISE_SCRATCH": str(tmp_path)}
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
    check = Check({f"rank-{number}": "" for number in range(size)})
    shares = [check.share(index, count) for index in range(count)]
    assert [path for share in shares for path in share] == list(check.checksums)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def flip(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """With checkpoints of steps 1 and 2, of two files each, as the first of two tasks sees it."""
    run = RunFolder(tmp_path)
    for step in (1, 2):
        run.checkpoints.partial(step).mkdir(parents=True)
        paths = [run.checkpoints.partial(step) / name for name in "ab"]
        for path in paths:
            path.write_bytes(b"1234")
        run.checkpoints.commit(step, [Part(path.name, 4, files.sha256(path), {}) for path in paths])
    for name, value in (STEP | {"SLURM_PROCID": "0"}).items():
        monkeypatch.setenv(name, value)
    return run


def test_the_share_of_a_task_that_never_answers_is_still_checked(run, monkeypatch):
    monkeypatch.setattr(rendezvous, "LATE_TASK_SECONDS", 0)
    flip(run.checkpoints.path(2) / "b")
    assert run.newest_checkpoint(shared=RendezvousFile(run, SrunTasks(2, 0, 1, 0)).check_together).step == 1


def test_a_task_that_cannot_read_its_share_rolls_nothing_back(run, monkeypatch):
    first = RendezvousFile(run, SrunTasks(2, 0, 1, 0))
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setattr(Check, "_is_whole", lambda check, path: False)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(RendezvousFile(run, SrunTasks(2, 1, 1, 0)).wait)
        try:
            assert run.newest_checkpoint(shared=first.check_together).step == 2
        finally:
            first.call_off(None)
    assert second.result() is None


@pytest.fixture(scope="module")
def two_rank_run(tokens, tmp_path_factory):
    run = tmp_path_factory.mktemp("two") / "run"
    rankwise(*train_words(tokens, run, "train.steps=2", "checkpoint.every=1", "--ranks", 2))
    return run


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["srun", "torchrun"])
def test_each_task_checks_its_share_and_damage_has_its_usual_results(launcher, two_rank_run, tmp_path, start):
    run, notes = shutil.copytree(two_rank_run, tmp_path / "run"), tmp_path / "notes"
    (tmp_path / "noting.py").write_text(NOTING)

    def resume(*statuses):
        """Start two tasks with the variables that this launcher sets. Return the first one's messages."""
        env = {"NOTES": str(notes), "MASTER_ADDR": "127.0.0.1", "RANKWISE_SCRATCH": str(tmp_path)}
        env |= STEP if launcher == "srun" else {"WORLD_SIZE": "2", "MASTER_PORT": str(free_port())}
        index = "SLURM_PROCID" if launcher == "srun" else "RANK"
        program = [sys.executable, tmp_path / "noting.py"]
        tasks = [start("train", "--out", run, program=program, env=env | {index: number}) for number in "01"]
        for task, status in zip(tasks, statuses, strict=True):
            task.finish(status)
        return tasks[0].err

    flip(run / "checkpoints/step-2/rank-00001.safetensors")
    err = resume(0, 0)
    assert "step-2 is damaged: rank-00001.safetensors does not match" in err
    assert "Resuming from step 1" in err
    assert (run / "checkpoints/damaged-step-2").is_dir()
    assert saved_steps(run) == [1, 2]
    shares = [f"{task} step-{step}/rank-0000{task}" for task in (0, 1) for step in (1, 2)]
    assert sorted(notes.read_text().splitlines()) == sorted([*shares, "0 step-2/rank-00001"])

    for step in (1, 2):
        flip(run / f"checkpoints/step-{step}/rank-00001.safetensors")
    before = stored(run)
    assert "No whole checkpoint is left" in resume(2, 1 if launcher == "srun" else 2)
    assert stored(run) == before


def stored(run):
    return {path: content for path, content in snapshot(run).items() if ".live" not in path.parts}
