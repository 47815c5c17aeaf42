"""A large model is never built whole on each rank's host."""

import resource

import psutil
import pytest
import torch.distributed as dist

from rankwise.train.distributed import join
from rankwise.train.trial.measure import measure
from tests.custom.models import OWN, build_trainer, resolve
from tests.train.forked_ranks import run_on_ranks

RANKS = 4
SETTINGS = {"model.code": f"{OWN}:Model", "optim.code": "torch.optim:SGD", "train.parallel": "fsdp"}
WIDE = {"model.args.width": 1000, "model.args.layers": 24}


def measure_growth(config, facts):
    """Return by how many bytes building the trainer raises this process's peak memory."""
    join()
    before = psutil.Process().memory_info().rss
    build_trainer(config, facts)
    dist.destroy_process_group()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


@pytest.mark.slow
def test_only_rank_0_ever_holds_all_initial_weights():
    config = resolve(SETTINGS | WIDE)
    facts = measure(config)
    first, *others = [
        rank.value / (4 * facts.parameters) for rank in run_on_ranks(RANKS, measure_growth, config, facts)
    ]
    assert first > 1
    assert max(others) < 0.75
