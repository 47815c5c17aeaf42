"""The watcher's arithmetic, on made-up readings."""

import os
import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.errors import UserError
from rankwise.watch import stalls
from rankwise.watch.limits import count_oom_kills, find_limit
from rankwise.watch.options import check_options
from rankwise.watch.probe import board
from rankwise.watch.ranks import STOPPED, Frame, RankState
from rankwise.watch.trends import MemoryTrend, Stragglers

GIB = 2**30


@pytest.mark.parametrize("version", [1, 2])
def test_the_lowest_cgroup_limit_around_the_job_applies(version, tmp_path, monkeypatch):
    proc, top = tmp_path / "proc", tmp_path / "cgroup"
    (proc / "self").mkdir(parents=True)
    (top / "job_7/step_0").mkdir(parents=True)
    kind = "cgroup cgroup rw,memory" if version == 1 else "cgroup2 cgroup2 rw"
    (proc / "self/mountinfo").write_text(f"30 24 0:26 / {top} rw shared:4 - {kind}\n")
    (proc / "self/cgroup").write_text("5:memory:/job_7/step_0\n" if version == 1 else "0::/job_7/step_0\n")
    name, events = [("memory.limit_in_bytes", "memory.oom_control"), ("memory.max", "memory.events")][version - 1]
    (top / "job_7" / name).write_text(f"{GIB}\n")
    (top / "job_7/step_0" / name).write_text(f"{2**63 - 4096}\n" if version == 1 else "max\n")
    (top / "job_7/step_0" / events).write_text("oom_kill 2\n")
    stat = "total_rss 5\ntotal_shmem 2\ntotal_cache 99\n" if version == 1 else "anon 5\nshmem 2\nfile 99\n"
    (top / "job_7/memory.stat").write_text(stat)
    limit = find_limit(None, proc)
    assert (limit.size, limit.charged(), count_oom_kills(proc)) == (GIB, 7, 2)
    assert find_limit(GIB // 2, proc).enforced_here
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    assert find_limit(GIB // 2, proc).size == 100 * 2**20


def first_warning(workers_at):
    trend, noise = MemoryTrend(), random.Random(0)
    for second in range(0, 6 * 3600, 30):
        parts = {(2, True): int((workers_at(second / 3600) + noise.uniform(0, 0.05)) * GIB), (2, False): 4 * GIB}
        if warning := trend.add(second, sum(parts.values()), parts, 16 * GIB):
            return second / 3600, warning
    return None


def test_a_leak_is_announced_hours_ahead():
    hours, warning = first_warning(lambda hours: 2 + 1.9 * hours)
    assert hours < 0.5
    assert warning.endswith(" GiB/h, in rank 2's loader workers; limit in about 5 h")
    assert float(warning.split()[3]) == pytest.approx(1.9, abs=0.2)


@pytest.mark.parametrize(
    "shape",
    [lambda h: 3, lambda h: 3 + 4 * (h % 0.5 < 0.02), lambda h: 3 + 3 * (h > 1), lambda h: 3 + min(h * 60, 1)],
    ids=["flat", "a spike at each save", "one step up", "a cache that fills"],
)
def test_other_shapes_are_no_leak(shape):
    assert first_warning(shape) is None


@pytest.mark.parametrize(("shares", "slowest"), [((0.5, 0.05, 0.5), 1), ((0.3, 0.3, 0.3), None)])
def test_a_straggler_is_the_rank_that_never_waits(shares, slowest):
    stragglers, chance = Stragglers(), random.Random(0)
    ranks, named = [RankState(number, "host", number) for number in range(3)], set()
    for _ in range(2000):
        for rank, share in zip(ranks, shares, strict=True):
            rank.samples, rank.enqueued = rank.samples + 16, rank.enqueued + 20
            rank.waiting += sum(chance.random() < share for _ in range(16))
        named.add((stragglers.add(ranks) or [None])[0])
    assert named == {None, slowest}


def test_a_rank_that_compiles_is_not_stalled():
    waiting = RankState(0, "host", 1, joined=True, recorded=True, quiet=900, waited=900)
    busy = RankState(1, "host", 2, joined=True, recorded=True, quiet=900, stack=[Frame("/home/me/train.py", 1, "main")])
    assert stalls.is_stalled([waiting, busy], 600)
    busy.stack.append(Frame("/venv/site-packages/torch/_inductor/compile_fx.py", 1, "compile_fx"))
    assert not stalls.is_stalled([waiting, busy], 600)
    assert stalls.is_stalled([waiting, replace(busy, frozen=STOPPED)], 600)
    waiting.quiet = waiting.waited = busy.quiet = 3 * 3600
    assert stalls.is_stalled([waiting, busy], 600)


@given(st.sets(st.integers(0, 20), min_size=1), st.integers(0, 20), st.sampled_from([",", ", "]))
def test_a_node_collects_only_if_its_whole_index_is_listed(listed, index, comma):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPU_METRICS_NODES", comma.join(map(str, listed)))
        patch.setenv("SLURM_NODEID", str(index))
        assert check_options().collects_here() == (index in listed)


@given(
    st.sampled_from(["memory_limit", "gpu_metrics_nodes", "profile_steps"]), st.text("0123456789,-:. GM²", max_size=8)
)
def test_an_option_is_refused_or_survives_the_way_through_a_job_script(name, text):
    try:
        options = check_options(profile="nsys", **{name: text})
    except UserError:
        return
    flags = dict(
        flag[2:].replace("-", "_", flag.partition("=")[0].count("-") - 2).split("=") for flag in options.flags()
    )
    assert check_options(**flags).flags() == options.flags()


def test_a_post_that_a_kill_has_torn_leaves_the_one_before(tmp_path):
    posts = board.Board(str(tmp_path))
    posts.post({"enqueued": 1})
    posts.post({"enqueued": 2})
    path = tmp_path / f"{os.getpid()}.board"
    path.write_bytes(path.read_bytes().replace(b'"enqueued": 2', b'"enqueued": 9'))
    assert board.read(str(path))["enqueued"] == 1
