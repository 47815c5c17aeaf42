"""Telling a failed network link from mismatched collectives, by what the probe reads in the flight recorders."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from rankwise.jobs import recovery
from rankwise.watch import stalls
from rankwise.watch.probe import collectives, shared_state
from rankwise.watch.ranks import RankState

PROGRAM = """\
for batch in loader:
    step(batch)
    if rank == 0:
        print(loss.item())
dist.barrier()
"""
# Lines of that program.
IN_STEP = 2
LOGGING = 4
AFTER_LOOP = 5


def entries(calls, shapes):
    """Yield a flight recorder's entries. `calls` has words such as `nccl:all_reduce@0`, where 0 is the group.

    The calls after a `|` have not finished.
    """
    numbers = Counter()
    finished = True
    for time, word in enumerate(calls.split()):
        if word == "|":
            finished = False
            continue
        name, _, group = word.partition("@")
        if ":" not in name:
            name = f"nccl:{name}"
        backend = name.partition(":")[0]
        channel = (backend, group)
        is_p2p = name.endswith(("send", "recv"))
        if not is_p2p:
            numbers[channel] += 1
        yield {
            "profiling_name": name,
            "process_group": [group or "0", ""],
            "collective_seq_id": numbers[channel],
            "input_sizes": shapes,
            "is_p2p": is_p2p,
            "retired": finished,
            "state": "completed" if finished else "scheduled",
            "time_created_ns": time,
        }


@pytest.fixture
def waiting(tmp_path, monkeypatch):
    """Return a function that builds the state of a rank which has made these calls and waits at this line."""
    (tmp_path / "train.py").write_text(PROGRAM)

    def waiting(number, calls, line=IN_STEP, shapes=((8,),)):
        def dump(backend, **_):
            return {"entries": [each for each in entries(calls, shapes) if each["profiling_name"].startswith(backend)]}

        monkeypatch.setattr(collectives, "_dump", dump)
        posted = {"rank": number, "host": "n1", "pid": number, "joined": True, "recorded": True, "waited": 900}
        posted |= collectives.examine(("nccl", "gloo")) | {"stack": [(str(tmp_path / "train.py"), line, "<module>")]}
        return RankState.of(json.loads(json.dumps(posted)))

    return waiting


FAILED_LINKS = {
    "one collective": ["| all_reduce", "| all_reduce"],
    "a rank is ahead": ["all_reduce | all_gather", "| all_reduce all_gather"],
    "and its host has gone further": ["all_reduce | all_gather broadcast", "| all_reduce"],
    "far ahead": ["broadcast " * 30 + "| all_reduce", "| broadcast"],
    "ahead in another backend": ["all_reduce | gloo:broadcast", "| all_reduce"],
    "ahead in another group": ["| all_reduce@1 all_gather@3", "| all_reduce@1", "all_reduce@2 | all_gather@3"],
    "a pipeline": ["all_reduce | send", "all_reduce | recv"],
}
MISMATCHES = {
    "two operations at one number": ["| broadcast", "| all_reduce", "| all_reduce"],
    "the odd one has finished": ["broadcast | all_reduce", "| all_reduce", "| all_reduce"],
    "a group that the others never used": ["barrier | all_reduce@1", *["barrier | all_gather"] * 2],
    "a receive that nobody sends to": ["barrier | recv", *["barrier | all_reduce"] * 2],
    "each waits for another": ["all_reduce@1 all_reduce | all_reduce@1", *["all_reduce@1 all_reduce | all_gather"] * 2],
}


@pytest.mark.parametrize("line", [IN_STEP, LOGGING, AFTER_LOOP])
@pytest.mark.parametrize("case", FAILED_LINKS)
def test_a_failed_link_restarts_the_run_at_whichever_line_the_ranks_wait(case, line, waiting):
    first, *others = FAILED_LINKS[case]
    found = stalls.explain_stall([waiting(0, first, line), *(waiting(n, calls) for n, calls in enumerate(others, 1))])
    assert found.cause == "unknown"
    assert found.suspects[0] == "network-interface"
    assert recovery.for_own_job(found, [], can_requeue=True).action == "restart"


@pytest.mark.parametrize("case", MISMATCHES)
def test_a_real_mismatch_names_its_rank(case, waiting):
    found = stalls.explain_stall([waiting(number, calls) for number, calls in enumerate(MISMATCHES[case])])
    assert found.cause == "collective-mismatch"
    assert found.rank == 0


@pytest.mark.parametrize(("called", "cause"), [(2, "unknown"), (1, "collective-mismatch")])
def test_a_rank_that_has_ended_is_at_fault_only_if_it_called_fewer(called, cause, waiting):
    stuck = replace(waiting(0, "all_reduce | barrier", AFTER_LOOP), enqueued=2)
    ended = RankState(1, "n1", 1, joined=True, recorded=True, enqueued=called, gone=True, status=0)
    found = stalls.explain_stall([stuck, ended])
    assert found.cause == cause
    assert "host-oom" not in found.suspects


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        ("all_reduce", "collective-mismatch"),
        ("_all_gather_base", "collective-mismatch"),
        ("_reduce_scatter_base", "collective-mismatch"),
        ("all_gather", "unknown"),
        ("all_to_all", "unknown"),
    ],
)
def test_shapes_must_be_equal_only_where_the_operation_needs_that(operation, cause, waiting):
    ranks = [waiting(0, f"| {operation}", shapes=[[9]]), waiting(1, f"| {operation}")]
    assert stalls.explain_stall(ranks).cause == cause


def test_many_groups_and_long_shapes_fit_into_the_shared_state(waiting):
    calls = " ".join(f"reduce_scatter_tensor_coalesced@{group}" for _ in range(20) for group in range(50))
    rank = waiting(0, f"{calls} | {calls}", shapes=[[4096, 4096]] * 100)
    assert len(json.dumps(rank.calls)) < shared_state.SLOT_BYTES * 0.55
