"""The verdicts on stalls and deaths, from built rank states whose stacks point into the scripts in jobs/."""

from dataclasses import replace

import pytest

from rankwise.doctor.causes import verdict
from rankwise.verdict import CauseId
from rankwise.watch import stalls
from rankwise.watch.peers import NodeState, Peers
from rankwise.watch.postmortem import explain_death
from rankwise.watch.ranks import Frame, FreezeReason, LoaderCounts, RankState
from tests.watch.watched import JOBS, line_number, location

PACKAGES = "/venv/lib/python3.11/site-packages"
AUTOGRAD = Frame(f"{PACKAGES}/torch/autograd/graph.py", 1, "_engine_run_backward")
COLLECTIVE = Frame(f"{PACKAGES}/torch/distributed/distributed_c10d.py", 1, "barrier")
DATA_LOADER = Frame(f"{PACKAGES}/torch/utils/data/dataloader.py", 1, "_try_get_data")
INDUCTOR = Frame(f"{PACKAGES}/torch/_inductor/compile_fx.py", 1, "compile_fx")
LIGHTNING = Frame(f"{PACKAGES}/lightning/pytorch/trainer/trainer.py", 1, "fit")


def frame(script, function, text):
    return Frame(str(JOBS / script), line_number(script, text), function)


MAIN = frame("ddp.py", "main", "train(dist.get_rank())")
IN_BACKWARD = [MAIN, frame("ddp.py", "train", "loss.backward()"), AUTOGRAD]
AFTER_EPOCH = [MAIN, frame("ddp.py", "train", "dist.barrier()"), COLLECTIVE]
AFTER_TRAINING = [frame("ddp.py", "main", "destroy_process_group"), COLLECTIVE]
IN_LOADER = [MAIN, frame("ddp.py", "train", "enumerate(loader)"), DATA_LOADER]
IN_EVALUATION = [MAIN, frame("ddp.py", "train", "  plant(own_fault"), frame("ddp.py", "evaluate", "a long evaluation")]
IN_FIT = [frame("lit.py", "<module>", "trainer.fit"), LIGHTNING]
IN_SAVE_HOOK = [*IN_FIT, frame("lit.py", "on_train_batch_end", "save_checkpoint"), COLLECTIVE]
IN_UPLOAD = [*IN_FIT, frame("lit.py", "training_step", "uploading samples")]


def busy(number, stack, **fields):
    """Build a rank that has made no progress for 15 minutes."""
    rank = RankState(number, f"n{number}", pid=number, size=2, joined=True, recorded=True, quiet=900, stack=stack)
    return replace(rank, **fields)


def waiting(number, stack, operation="all_reduce", **fields):
    """Build a rank that has waited that long in its group's collective number 7."""
    pending = {"operation": operation, "channel": "gloo 0", "number": 7, "shapes": "[8]", "point_to_point": False}
    calls = {"gloo 0": [(7, operation, "[8]")]}
    return busy(number, stack, enqueued=7, waited=900, pending=pending, calls=calls, **fields)


def traceback(last_line):
    return f'Traceback (most recent call last):\n  File "train.py", line 1, in main\n{last_line}\n'


def node(*ranks, **fields):
    return NodeState(ranks[0].host, pid=1, ranks=list(ranks), **fields)


def assert_blames(found, cause, rank):
    assert found.cause == cause
    assert found.rank == rank
    assert found.host == f"n{rank}"


@pytest.mark.parametrize(
    ("stack", "script", "line"),
    [
        (IN_EVALUATION, "ddp.py", "a long evaluation"),
        (IN_LOADER, "ddp.py", "enumerate(loader)"),
        (IN_UPLOAD, "lit.py", "uploading samples"),
    ],
)
def test_a_rank_that_is_busy_elsewhere_is_named_with_its_line(stack, script, line):
    found = stalls.explain_stall([waiting(0, IN_BACKWARD), busy(1, stack)])
    assert_blames(found, "rank-stalled", 1)
    assert location(script, line) in found.summary


def test_a_loader_that_ran_out_first_is_named_with_its_counts():
    longer = LoaderCounts(1, batches=10, epochs=0, batches_at_epoch_end=0, epoch_length=0, used_at=1)
    shorter = LoaderCounts(1, batches=9, epochs=1, batches_at_epoch_end=9, epoch_length=9, used_at=1)
    ranks = [waiting(0, IN_BACKWARD, loaders=[longer]), waiting(1, AFTER_EPOCH, "barrier", loaders=[shorter])]
    found = stalls.explain_stall(ranks)
    assert_blames(found, "uneven-batches", 1)
    assert found.evidence[0] == "rank 1: its DataLoader ended pass 1 after 9 batches"
    assert location("ddp.py", "dist.barrier()") in "\n".join(found.evidence)


@pytest.mark.parametrize(
    "early",
    [waiting(1, AFTER_EPOCH, "barrier"), busy(1, AFTER_TRAINING), busy(1, [], gone=True, status=0)],
    ids=["in its next collective", "after the loop", "exited"],
)
def test_a_rank_that_left_the_loop_early_is_found_without_a_loader(early):
    assert_blames(stalls.explain_stall([waiting(0, IN_BACKWARD), early]), "uneven-batches", 1)


@pytest.mark.parametrize("other_stack", [[*IN_FIT, AUTOGRAD], [*IN_FIT, COLLECTIVE]], ids=["backward", "framework"])
def test_a_collective_that_a_lightning_hook_calls_on_one_rank_is_the_wrong_one(other_stack):
    found = stalls.explain_stall([waiting(0, IN_SAVE_HOOK, "barrier"), waiting(1, other_stack)])
    assert_blames(found, "collective-mismatch", 0)
    assert location("lit.py", "save_checkpoint") in found.summary


def test_a_collective_under_a_condition_on_the_rank_is_the_wrong_one():
    logging = [MAIN, frame("ddp.py", "train", "loss.item()"), COLLECTIVE]
    ranks = [waiting(0, logging, "broadcast"), waiting(1, AFTER_EPOCH, "barrier")]
    assert_blames(stalls.explain_stall(ranks), "collective-mismatch", 0)


def test_an_exception_whose_cleanup_hangs_is_the_cause():
    cleaning_up = busy(1, AFTER_TRAINING, handling=traceback("KeyError: 'text'"))
    assert_blames(stalls.explain_stall([waiting(0, IN_BACKWARD), cleaning_up]), "user-exception", 1)


@pytest.mark.parametrize(("size", "cause"), [(2, "rendezvous-failed"), (4, "task-count-mismatch")])
def test_ranks_that_never_join_are_counted(size, cause):
    ranks = [busy(number, [MAIN], joined=False, joining=True, waited=900, size=size) for number in range(2)]
    assert stalls.explain_stall(ranks).cause == cause


def test_slow_work_on_all_ranks_is_no_stall():
    assert not stalls.is_stalled([busy(0, IN_LOADER), busy(1, IN_LOADER)], 600)


def test_a_rank_that_compiles_gets_two_hours_unless_it_is_stopped():
    compiling = busy(1, [MAIN, INDUCTOR])
    assert stalls.is_stalled([waiting(0, IN_BACKWARD), busy(1, [MAIN])], 600)
    assert not stalls.is_stalled([waiting(0, IN_BACKWARD), compiling], 600)
    assert stalls.is_stalled([waiting(0, IN_BACKWARD), replace(compiling, frozen=FreezeReason.STOPPED)], 600)

    hours = 3 * 3600
    still_waiting = busy(0, IN_BACKWARD, quiet=hours, waited=hours)
    assert stalls.is_stalled([still_waiting, replace(compiling, quiet=hours)], 600)


def test_an_exception_is_the_cause_and_not_the_connection_that_it_closed():
    closed = traceback("RuntimeError: Connection closed by peer [127.0.0.1]:1234")
    effect = busy(0, IN_BACKWARD, gone=True, status=1, error=closed, error_time=1)
    raising = [*IN_FIT, frame("lit.py", "training_step", "too long")]
    cause = busy(1, raising, gone=True, status=1, error=traceback("ValueError: too long"), error_time=2)
    found = explain_death([node(effect), node(cause)])
    assert_blames(found, "user-exception", 1)
    assert location("lit.py", "too long") in found.evidence[-1]


def test_a_silent_node_is_the_cause():
    found = explain_death([node(waiting(0, IN_BACKWARD)), node(busy(1, IN_BACKWARD), silent=True)])
    assert found.cause == "node-failure"
    assert found.host == "n1"


def test_the_tasks_of_a_step_share_their_states_and_the_first_verdict(tmp_path, monkeypatch):
    def start_task(number):
        for name, value in {"JOB_ID": 7, "STEP_ID": 0, "STEP_NUM_TASKS": 2, "PROCID": number}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        peers = Peers(tmp_path, node(busy(number, IN_LOADER), findings=[verdict(CauseId.DISK_FULL)]))
        peers.post()
        return peers

    first = start_task(0)
    assert not first.have_all_started()
    second = start_task(1)
    assert first.have_all_started()
    assert first.is_leader
    assert not second.is_leader
    assert first.read_others() == [second.node]

    assert second.declare(verdict(CauseId.HOST_OOM))
    assert not first.declare(verdict(CauseId.UNKNOWN))
    assert first.read_verdict() == verdict(CauseId.HOST_OOM)
