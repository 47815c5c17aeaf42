"""Every way to exchange weights, gradients and Muon's updates, on four gloo ranks against one rank.

One group of ranks runs all the cases.
"""

import numpy as np
import pytest
import torch.distributed as dist

from rankwise.plan import memory
from rankwise.train import ddp
from tests.train.forked_ranks import run_on_ranks
from tests.train.trainers import build_trainer

pytestmark = pytest.mark.slow

RANKS = 4
MICRO_STEPS = 3
STEPS = 3
# With three large matrices for four ranks, equal parts would need much padding, so Muon's owners broadcast.
UNEVEN = {"model.layers": 1, "model.hidden": 600}
KEEPING_NOTHING = {"train.keep_weights": False, "train.keep_gradients": False}
IN_BF16 = {"train.reduce_precision": "bf16"}
AS_IN_AUTO = {"optim.embedding_lr_scale": 3, "optim.matrix_lr_scale": 0.4, "optim.muon_momentum_warmup": 2}
CASES = {
    "ddp": {"train.parallel": "ddp"},
    "ddp, uneven owners": {"train.parallel": "ddp"} | UNEVEN,
    "fsdp": {"train.parallel": "fsdp"},
    "fsdp, keeping weights": {"train.parallel": "fsdp", "train.keep_gradients": False},
    "fsdp, keeping gradients": {"train.parallel": "fsdp", "train.keep_weights": False},
    "fsdp, keeping nothing": {"train.parallel": "fsdp"} | KEEPING_NOTHING,
    "hsdp": {"train.parallel": "hsdp"},
    "hsdp, keeping nothing": {"train.parallel": "hsdp"} | KEEPING_NOTHING,
    "hsdp, uneven owners": {"train.parallel": "hsdp"} | UNEVEN,
    **{f"{parallel}, as in auto": {"train.parallel": parallel} | AS_IN_AUTO for parallel in ("ddp", "fsdp")},
    "ddp, reducing in bf16": {"train.parallel": "ddp"} | IN_BF16,
    "fsdp, reducing in bf16": {"train.parallel": "fsdp"} | IN_BF16,
    "hsdp, reducing in bf16": {"train.parallel": "hsdp"} | IN_BF16,
}


def train(settings):
    """Take some steps with a validation after each. Return their results, and this rank's rows of the state."""
    trainer = build_trainer(settings | {"train.batch": RANKS * MICRO_STEPS})
    results = []
    for step in range(1, STEPS + 1):
        batch = np.random.default_rng(step).integers(40, size=(MICRO_STEPS, RANKS, 17))
        ours = batch[:, dist.get_rank() :: dist.get_world_size()].copy()
        results += trainer.step(step, ours).tolist()
        results.append(trainer.evaluate(ours))
    return results, trainer.state()


def train_all_cases():
    # Even the tiny model then has several buckets, and several batches in each optimizer.
    ddp.BUCKET_ELEMENTS = 2000
    memory.UPDATE_ELEMENTS["cpu"] = 1500
    dist.init_process_group("gloo")
    by_case = {case: train(settings) for case, settings in CASES.items()}
    dist.barrier()
    return by_case


def assert_close(actual, expected, tolerance, case):
    results, state = actual
    expected_results, expected_state = expected
    assert results == pytest.approx(expected_results, rel=tolerance / 5), case
    for name, rows in state.items():
        complete = expected_state[name].local
        error = rows.local - complete[rows.start : rows.stop]
        assert error.norm() <= tolerance * complete.norm(), (case, name)


def test_four_ranks_compute_what_one_does():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        on_one_rank = train({})
        on_one_rank_uneven = train(UNEVEN)
        on_one_rank_as_in_auto = train(AS_IN_AUTO)
    finally:
        dist.destroy_process_group()

    ranks = [result.value for result in run_on_ranks(RANKS, train_all_cases)]
    for case in CASES:
        expected = on_one_rank_uneven if "uneven" in case else on_one_rank
        if "auto" in case:
            expected = on_one_rank_as_in_auto
        tolerance = 0.05 if "bf16" in case else 1e-4
        for by_case in ranks:
            assert_close(by_case[case], expected, tolerance, case)
    for parallel in ("ddp", "fsdp", "hsdp"):
        fp32_results, _ = ranks[0][parallel]
        bf16_results, _ = ranks[0][f"{parallel}, reducing in bf16"]
        assert bf16_results != fp32_results, "train.reduce_precision has no effect"
