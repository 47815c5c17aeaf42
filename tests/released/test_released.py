"""What each release stored, and the interface that it had."""

import json
import shutil
from pathlib import Path

import pytest

from rankwise import api
from tests.released.interface import describe
from tests.released.record import LENS, readings
from tests.tiny import metrics

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def test_nothing_has_left_the_interface(stored):
    assert set((stored / "interface.txt").read_text().splitlines()) - set(describe()) == set()


def test_a_run_and_its_lens_give_the_numbers_that_they_gave(stored):
    found = readings(stored)
    assert found["sample"] == expected(stored)["sample"]
    assert found["lens"] == pytest.approx(expected(stored)["lens"], abs=1e-3)
    loss = api.evaluate(stored / "run", data=stored / "tokens", device="cpu").loss
    assert loss == pytest.approx(metrics(stored / "run")[-1]["val_loss"], abs=1e-4)


def test_a_run_goes_on_with_its_optimizer_state_and_its_order_of_data(stored):
    before = metrics(stored / "run")
    api.train(None, {"data.path": stored / "tokens", "train.steps": 210}, out=stored / "run")
    *earlier, last = metrics(stored / "run")
    assert (earlier, last["loss"]) == (before, pytest.approx(expected(stored)["continued"], abs=1e-3))


def test_a_fit_goes_on(stored):
    options = api.lens.Options(**LENS | {"num_prompts": 5})
    assert api.lens.fit(stored / "run", stored / "text.jsonl", stored / "lens", options).prompts == 5


def test_a_sweep_takes_a_key_that_its_release_did_not_have(stored, monkeypatch):
    monkeypatch.chdir(stored)
    fixed = json.loads((stored / "sweep" / "sweep.json").read_text())["base"]
    fixed = {key: value for key, value in fixed.items() if value is not None}
    with pytest.raises(api.UserError, match=r"other trials have train\.reduce_precision=fp32"):
        api.sweep("tiny", fixed | {"train.reduce_precision": "bf16"}, grid={"optim.lr": [1e-3]}, out="sweep")
    api.sweep("tiny", fixed, grid={"optim.lr": [1e-4, 1e-2], "train.reduce_precision": ["fp32"]}, out="sweep")
    assert [trial.values["train.reduce_precision"] for trial in api.ranking("sweep").trials] == ["fp32", "fp32"]


def test_all_of_it_is_listed_ranked_and_reported(stored):
    assert [each.state for each in api.status(stored)] == ["finished"] * 4
    assert api.ranking(stored / "sweep").trials[0].values == {"optim.lr": 1e-2}
    assert api.doctor(stored / "run").cause == "healthy"
    assert 'data-title="Loss"' in api.report(stored / "run").read_text()
    assert "Final loss against optim.lr" in api.report(stored / "sweep").read_text()
