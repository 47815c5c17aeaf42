"""Memory limits, leaks, stragglers and options, on made-up measurements."""

import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.errors import UserError
from rankwise.watch.leaks import LeakDetector, MemoryOwner
from rankwise.watch.limits import count_oom_kills, find_limit
from rankwise.watch.options import check_options
from rankwise.watch.probe import shared_state
from rankwise.watch.ranks import RankState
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


def first_warning(worker_gib_at):
    """Return the hour and the text of the first warning. The argument gives the workers' memory at each hour."""
    leaks = LeakDetector()
    noise = random.Random(0)
    for second in range(0, 6 * 3600, 30):
        worker_gib = worker_gib_at(second / 3600) + noise.uniform(0, 0.05)
        by_owner = {MemoryOwner(2, is_workers=True): int(worker_gib * GIB), MemoryOwner(2, is_workers=False): 4 * GIB}
        warning = leaks.add(second, sum(by_owner.values()), by_owner, 16 * GIB)
        if warning:
            return second / 3600, warning
    return None


def test_a_leak_is_announced_hours_ahead():
    hours, warning = first_warning(lambda hours: 2 + 1.9 * hours)
    assert hours < 0.5
    assert warning.endswith(" GiB/h, in rank 2's loader workers; limit in about 5 h")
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
