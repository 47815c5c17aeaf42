"""Memory limits, leaks, stragglers and options, on made-up measurements."""

import os
import random
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.errors import UserError
from rankwise.watch import host
from rankwise.watch.leaks import LeakDetector, MemoryOwner
from rankwise.watch.limits import count_oom_kills, find_limit
from rankwise.watch.options import check_options
from rankwise.watch.pace import Pace
from rankwise.watch.peers import NodeState, Peers
from rankwise.watch.probe import shared_state
from rankwise.watch.ranks import Frame, LoaderCounts, RankState
from rankwise.watch.stragglers import StragglerDetector

GIB = 2**30


CGROUP_V1 = {
    "proc/self/mountinfo": "30 24 0:26 / {top} rw shared:4 - cgroup cgroup rw,memory",
    "proc/self/cgroup": "5:memory:/job_7/step_0",
    "cgroup/job_7/memory.limit_in_bytes": str(GIB),
    "cgroup/job_7/memory.stat": "total_rss 5\ntotal_shmem 2\ntotal_cache 99",
    "cgroup/job_7/step_0/memory.limit_in_bytes": str(2**63 - 4096),
    "cgroup/job_7/step_0/memory.oom_control": "oom_kill 2",
}
CGROUP_V2 = {
    "proc/self/mountinfo": "30 24 0:26 / {top} rw shared:4 - cgroup2 cgroup2 rw",
    "proc/self/cgroup": "0::/job_7/step_0",
    "cgroup/job_7/memory.max": str(GIB),
    "cgroup/job_7/memory.stat": "anon 5\nshmem 2\nfile 99",
    "cgroup/job_7/step_0/memory.max": "max",
    "cgroup/job_7/step_0/memory.events": "oom_kill 2",
}


@pytest.mark.parametrize("files", [CGROUP_V1, CGROUP_V2], ids=["version 1", "version 2"])
def test_the_lowest_cgroup_limit_around_the_job_applies(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.format(top=tmp_path / "cgroup") + "\n")
    proc = tmp_path / "proc"

    limit = find_limit(None, proc)
    assert limit.size == GIB
    assert limit.charged() == 7
    assert count_oom_kills(proc) == 2
    assert find_limit(GIB // 2, proc).enforced_by_watcher
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    assert find_limit(GIB // 2, proc).size == 100 * 2**20


def first_warning(worker_gib_at, *, is_training=True):
    """Return the hour and the text of the first warning. The argument gives the workers' memory at each hour."""
    leaks = LeakDetector()
    noise = random.Random(0)
    for second in range(0, 6 * 3600, 30):
        worker_gib = worker_gib_at(second / 3600) + noise.uniform(0, 0.05)
        by_owner = {MemoryOwner(2, is_workers=True): int(worker_gib * GIB), MemoryOwner(2, is_workers=False): 4 * GIB}
        warning = leaks.add(second, second * is_training, sum(by_owner.values()), by_owner, 16 * GIB)
        if warning:
            return second / 3600, warning
    return None


def test_a_leak_is_announced_hours_ahead():
    hours, warning = first_warning(lambda hours: 2 + 1.9 * hours)
    assert hours < 0.5
    assert " GiB/h, in rank 2's loader workers; limit in about 5 h. This looks like a leak" in warning
    assert "Dataset" in warning
    assert float(warning.split()[3]) == pytest.approx(1.9, abs=0.2)


@pytest.mark.parametrize(
    "shape",
    [
        lambda hour: 3,
        lambda hour: 7 if hour % 0.5 < 0.02 else 3,
        lambda hour: 6 if hour > 1 else 3,
        lambda hour: 3 + min(hour * 60, 1),
    ],
    ids=["flat", "a spike at each save", "one step up", "a cache that fills"],
)
def test_other_shapes_are_no_leak(shape):
    assert first_warning(shape) is None


def test_memory_that_grows_while_no_step_is_taken_is_no_leak():
    assert first_warning(lambda hours: 2 + 1.9 * hours, is_training=False) is None


LOADING = [Frame("model.py", 1, "from_pretrained")]
FORWARD = [Frame("model.py", 1, "forward")]
CUSTOM_FUNCTION = [*FORWARD, Frame("/torch/autograd/function.py", 1, "apply")]
BACKWARD = [Frame("/torch/autograd/graph.py", 1, "_engine_run_backward")]


@pytest.mark.parametrize(
    ("polls", "is_our_trainer", "is_training"),
    [
        ([LOADING] * 100, False, False),
        ([FORWARD] * 100, True, False),
        (([FORWARD] * 9 + [BACKWARD] * 20) * 2, False, False),
        ([FORWARD, CUSTOM_FUNCTION] * 50, True, False),
        ([FORWARD, BACKWARD] * 8, True, True),
        ([FORWARD] * 20, False, True),
    ],
    ids=["weights are sent", "our trainer sets up", "two slow steps", "one long forward", "many steps", "collectives"],
)
def test_only_repeated_work_counts_as_progress(polls, is_our_trainer, is_training):
    pace = Pace(has_backward=is_our_trainer)
    for number, stack in enumerate(polls):
        pace.update([RankState(0, "host", 1, enqueued=number, stack=stack)])
    assert bool(pace.progress) == is_training


@pytest.mark.parametrize(
    ("megabytes", "available_gib", "minutes_to_fill"),
    [("16384", 999, 24), ("", 4, 12)],
    ids=["a request to Slurm", "a node that others use too"],
)
def test_two_tasks_on_a_node_get_one_forecast_for_both(
    megabytes, available_gib, minutes_to_fill, tmp_path, monkeypatch
):
    """Each task starts with 2 GiB, and leaks a quarter of a GiB a minute."""
    second = 0

    def task_bytes(_pid=None):
        return int(GIB * (2 + second / 240))

    def read_machine():
        return SimpleNamespace(total=999 * GIB, available=(available_gib + 6) * GIB - 2 * task_bytes())

    monkeypatch.setattr(host, "time", SimpleNamespace(monotonic=lambda: second, thread_time=lambda: 0))
    monkeypatch.setattr(host, "proportional_memory", task_bytes)
    monkeypatch.setattr("psutil.virtual_memory", read_machine)
    monkeypatch.setattr("rankwise.watch.limits._find_cgroups", lambda _: [])
    for name, value in {"MEM_PER_NODE": megabytes, "JOB_ID": "1", "STEP_ID": "0", "GTIDS": "0,1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    processes = SimpleNamespace(refresh=lambda: {os.getpid(): 0}, resident_memory=task_bytes)
    tasks = []
    for number in range(2):
        monkeypatch.setenv("SLURM_PROCID", str(number))
        peers = Peers(tmp_path, NodeState("node", number, ranks=[RankState(number, "node", os.getpid())]))
        tasks.append((peers, host.HostMonitor("node", processes, None, Pace(), peers.read_neighbours)))

    warned = []
    while not warned and second < 60 * minutes_to_fill:
        second += 2
        for peers, monitor in tasks:
            peers.node.ranks[0].loaders = [LoaderCounts(1, second, 0, 0, 0, 0)]
            monitor.sample(peers.node.ranks)
            peers.post()
            warned += [text for subject, text in monitor.warnings.items() if subject != "shm"]
    (warning,) = warned
    assert "the ranks' own processes" in warning
    minutes = int(re.search(r"about (\d+) min", warning)[1])
    assert minutes == pytest.approx(minutes_to_fill - second / 60, abs=1)


@pytest.mark.parametrize(("waiting_shares", "expected"), [((0.5, 0.05, 0.5), {1}), ((0.3, 0.3, 0.3), set())])
def test_a_straggler_is_the_rank_that_never_waits(waiting_shares, expected):
    stragglers = StragglerDetector()
    chance = random.Random(0)
    ranks = [RankState(number, "host", number) for number in range(3)]
    named = set()
    for _ in range(2000):
        for rank, share in zip(ranks, waiting_shares, strict=True):
            rank.samples += 16
            rank.enqueued += 20
            rank.waiting += sum(1 for _ in range(16) if chance.random() < share)
        warning = stragglers.add(ranks)
        if warning:
            named.add(warning.rank)
    assert named == expected


@given(st.sets(st.integers(0, 20), min_size=1), st.integers(0, 20), st.sampled_from([",", ", "]))
def test_a_node_collects_only_if_its_whole_index_is_listed(listed, index, comma):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPU_METRICS_NODES", comma.join(map(str, listed)))
        patch.setenv("SLURM_NODEID", str(index))
        assert check_options().node_collects_gpu_metrics() == (index in listed)


@given(
    st.sampled_from(["memory_limit", "gpu_metrics_nodes", "profile_steps"]), st.text("0123456789,-:. GM²", max_size=8)
)
def test_an_option_is_refused_or_survives_the_way_through_a_job_script(name, text):
    try:
        options = check_options(profile="nsys", **{name: text})
    except UserError:
        return
    flags = {}
    for flag in options.flags():
        flag_name, value = flag.removeprefix("--").split("=")
        flags[flag_name.replace("-", "_")] = value
    assert check_options(**flags).flags() == options.flags()


def test_a_post_that_a_kill_has_interrupted_leaves_the_one_before(tmp_path):
    posts = shared_state.SharedState(str(tmp_path))
    posts.post({"enqueued": 1})
    posts.post({"enqueued": 2})
    path = tmp_path / f"{os.getpid()}.state"
    path.write_bytes(path.read_bytes().replace(b'"enqueued": 2', b'"enqueued": 9'))
    assert shared_state.read(str(path))["enqueued"] == 1
