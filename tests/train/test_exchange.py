"""Every way to exchange weights, gradients and Muon's updates, on four gloo ranks against one rank.

One set of processes runs all the cases, since starting them takes far longer than their steps.
"""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rankwise.plan import memory
from rankwise.train import ddp
from tests.tiny import rankwise, torchrun
from tests.train.trainers import build_trainer

pytestmark = pytest.mark.slow

RANKS, PASSES, STEPS = 4, 3, 3
# Three large matrices for four ranks: equal parts would need much padding, so Muon's owners broadcast.
UNEVEN = {"model.layers": 1, "model.hidden": 600}
CASES = {
    "ddp": {"train.parallel": "ddp"},
    "ddp, uneven owners": {"train.parallel": "ddp"} | UNEVEN,
    "fsdp": {"train.parallel": "fsdp"},
    "fsdp, keeping weights": {"train.parallel": "fsdp", "train.keep_gradients": False},
    "fsdp, keeping gradients": {"train.parallel": "fsdp", "train.keep_weights": False},
    "fsdp, keeping nothing": {"train.parallel": "fsdp", "train.keep_weights": False, "train.keep_gradients": False},
    "hsdp": {"train.parallel": "hsdp"},
    "hsdp, keeping nothing": {"train.parallel": "hsdp", "train.keep_weights": False, "train.keep_gradients": False},
    "hsdp, uneven owners": {"train.parallel": "hsdp"} | UNEVEN,
    "ddp, reducing in bf16": {"train.parallel": "ddp", "train.reduce_precision": "bf16"},
    "fsdp, reducing in bf16": {"train.parallel": "fsdp", "train.reduce_precision": "bf16"},
    "hsdp, reducing in bf16": {"train.parallel": "hsdp", "train.reduce_precision": "bf16"},
}


def train(settings):
    """Take some steps with a validation after each. Return their results, and this rank's rows of the state."""
    trainer = build_trainer(settings | {"train.batch": RANKS * PASSES})
    results = []
    for step in range(1, STEPS + 1):
        whole = np.random.default_rng(step).integers(40, size=(PASSES, RANKS, 17))
        ours = whole[:, dist.get_rank() :: dist.get_world_size()].copy()
        results += [*trainer.step(step, ours).tolist(), trainer.evaluate(ours)]
    return results, {name: (rows.start, rows.local) for name, rows in trainer.state().items()}


@pytest.fixture(scope="module")
def on_four_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exchange")
    rankwise(folder, program=torchrun(RANKS, "-m", __name__))
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


def on_one_rank(settings):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        return train({key: value for key, value in settings.items() if key.startswith("model.")})
    finally:
        dist.destroy_process_group()


def test_four_ranks_compute_what_one_does(on_four_ranks):
    for case, settings in CASES.items():
        expected_results, expected_state = on_one_rank(settings)
        tolerance = 0.05 if "train.reduce_precision" in settings else 1e-4
        for results, state in (rank[case] for rank in on_four_ranks):
            assert results == pytest.approx(expected_results, rel=tolerance / 5), case
            for name, (start, rows) in state.items():
                whole = expected_state[name][1]
                assert (rows - whole[start : start + len(rows)]).norm() <= tolerance * whole.norm(), (case, name)
        if "train.reduce_precision" in settings:  # the key has an effect
            assert on_four_ranks[0][case][0] != on_four_ranks[0][settings["train.parallel"]][0]


if __name__ == "__main__":
    # Even this model then has several buckets, and several batches in each optimizer.
    ddp.BUCKET_ELEMENTS = 2000
    memory.UPDATE_ELEMENTS["cpu"] = 1500
    dist.init_process_group("gloo")
    torch.save({case: train(settings) for case, settings in CASES.items()}, Path(sys.argv[1], f"{dist.get_rank()}.pt"))
    dist.destroy_process_group()
