"""What the loop and the probe do only on CUDA."""

import os
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from rankwise.train import loop, metrics
from rankwise.train.distributed import join
from rankwise.train.job import TrainRequest
from rankwise.train.prepare import prepare
from rankwise.train.step import Trainer
from rankwise.watch import stalls
from rankwise.watch.probe import collectives, reporter, shared_state
from rankwise.watch.ranks import RankState
from tests.null_gpu import counters
from tests.null_gpu.child import play_rank_zero
from tests.tiny import SETTINGS

pytestmark = pytest.mark.null_gpu


def count_between_steps(tokens, folder):
    """Return the launches, collectives and host syncs that follow each step but the last."""
    real_step, ends, between = Trainer.step, [], []

    def step(trainer, number, batch):
        if ends:
            counts = counters.read() - ends[-1]
            between.append([counts.launches, counts.collectives, counts.sync])
        result = real_step(trainer, number, batch)
        ends.append(counters.read())
        return result

    Trainer.step = step
    metrics.UNREAD_SECONDS = 1e9  # so the results are read every ten steps
    settings = {"train.device": "cuda", "train.compile": False, "train.steps": 13, "train.max_skips": 99}
    settings |= {"data.path": tokens, "log.every": 99, "checkpoint.every": 99, "eval.every": 0}
    with prepare(TrainRequest(Path(folder, "run"), "tiny", SETTINGS | settings, 1)) as job:
        loop.train(job, join(f"file://{folder}/ranks"), lambda: False)
    return between


def test_the_loop_leaves_the_gpu_alone_between_readings(null_gpu, tokens, tmp_path):
    env = {"RANK": "0", "WORLD_SIZE": "1"}
    between = null_gpu("a6000").call(count_between_steps, str(tokens), str(tmp_path), env=env)
    reading = [2, 0, 1]  # joining the losses, and their copy to the host
    assert between == [reading, *[[0, 0, 0]] * 9, reading, [0, 0, 0]]


class SeenError(Exception):
    pass


def patience_while_backward_compiles(folder):
    import torch._inductor.config

    def read_post():
        return shared_state.read(shared_state.path(folder, os.getpid()))

    def look_from_inside_inductor(graph):
        if threading.current_thread() is not threading.main_thread():
            samples = read_post()["samples"]
            while read_post()["samples"] < samples + 3:
                time.sleep(0.1)
            posts.append(read_post())
            raise SeenError  # the rest of the compilation would only take time

    posts = []
    reporter.Reporter(folder, (0, 0))
    torch._inductor.config.post_grad_custom_pre_pass = look_from_inside_inductor
    loss = torch.compile(torch.sin)(torch.ones((), device="cuda", requires_grad=True))
    with pytest.raises(Exception, match="SeenError"):
        loss.backward()
    return stalls.min_patience_seconds(RankState.of(posts[0] | {"host": "n1", "pid": 1}))


def test_compiling_the_backward_pass_in_autograds_thread_is_no_hang(null_gpu, tmp_path):
    env = {reporter.PATIENCE: "30"}
    assert null_gpu("a6000").call(patience_while_backward_compiles, str(tmp_path), env=env) == stalls.COMPILING_SECONDS


def examine_a_hung_gpu():
    play_rank_zero(2)
    values = torch.ones(8, device="cuda")
    dist.broadcast(values, src=0)
    while collectives.count().open_in:  # until NCCL's watchdog has seen it end
        time.sleep(0.1)
    Path(os.environ["NULL_GPU_FAULTS"], "hang-0").touch()
    dist.all_reduce(values)
    dist.broadcast(values[:2], src=0)
    return collectives.examine(collectives.count().open_in)


def test_nccls_recorder_gives_the_calls_around_the_one_that_hangs(null_gpu):
    found = null_gpu("a6000").call(examine_a_hung_gpu)
    assert found["calls"] == {"nccl 0": [[1, "broadcast", "[8]"], [2, "all_reduce", "[8]"], [3, "broadcast", "[2]"]]}
    pending = found["pending"]
    assert (pending["channel"], pending["number"], pending["point_to_point"]) == ("nccl 0", 2, False)
