"""The table of optimizers, Muon's owners and the schedules. test_step.py compares the updates with torch's."""

import pytest

from rankwise.config import Config, OptimConfig
from rankwise.train.optim import OPTIMIZERS, muon
from rankwise.train.schedule import schedule


def test_every_optimizer_in_the_settings_can_be_built_and_names_real_settings():
    assert set(OPTIMIZERS) == set(OptimConfig.model_json_schema()["properties"]["name"]["enum"])
    for kind in OPTIMIZERS.values():
        assert set(kind.lr_keys) <= Config().flat().keys()


def test_muon_spreads_its_work_evenly():
    shapes = [(768, 768)] * 48 + [(2048, 768), (2048, 768), (768, 2048)] * 12
    owners = muon.assign_owners(shapes, 4)
    assert [owners.count(rank) for rank in range(4)] == [21] * 4
    assert len(set(muon.assign_owners(shapes, 256))) == len(shapes)


@pytest.mark.parametrize(
    ("name", "rates"),
    [("cosine", [0.1, 1, 0.55, 0.1]), ("wsd", [0.1, 1, 1, 0.1]), ("constant", [0.1, 1, 1, 1])],
)
def test_schedules(name, rates):
    optim = OptimConfig(schedule=name, warmup=10, min_lr_ratio=0.1)
    assert [schedule(optim, step, 110) for step in (1, 10, 60, 110)] == pytest.approx(rates)


def test_wsd_decays_linearly_over_the_last_fifth():
    optim = OptimConfig(schedule="wsd", warmup=0, min_lr_ratio=0)
    assert [schedule(optim, step, 100) for step in (80, 85, 90)] == pytest.approx([1, 0.75, 0.5])
