"""Adding to a sweep without typing its grid again. The trials are checked and written, but not trained."""

import json

import pytest

from rankwise.cli import main
from rankwise.store.sweep import SweepManifest
from rankwise.sweep import extend, start
from rankwise.sweep.grid import add_trials, expand, parse_grid
from tests.tiny import sweep_words


@pytest.fixture
def sweep(tokens, tmp_path, monkeypatch):
    """Run a sweep's command, and return the settings of the trials that it would train, by name."""
    due = []
    monkeypatch.setattr(start, "run_trials", lambda _sweep, runs, *_: due.extend(runs))

    def sweep(*words, whole=False):
        due.clear()
        command = sweep_words(tokens, tmp_path, *words) if whole else ["sweep", *words, "--out", tmp_path]
        assert main([str(word) for word in command]) == 0
        return {run.path.name: run.manifest().config.flat() for run in due}

    return sweep


def test_one_more_value_gets_the_sweeps_settings_and_seeds(sweep):
    first = sweep("optim.lr=0.01,0.02", "train.seed=1,2", whole=True)
    added = sweep("optim.lr=4e-2")
    assert added == {f"lr-0.04_seed-{seed}": first[f"lr-0.01_seed-{seed}"] | {"optim.lr": 0.04} for seed in (1, 2)}
    assert set(sweep("train.seed=3")) == {"lr-0.01_seed-3", "lr-0.02_seed-3", "lr-0.04_seed-3"}
    assert set(sweep("optim.lr=0.08", "train.seed=1", whole=True)) == {"lr-0.08_seed-1"}

    longer = sweep("train.tokens=11200")
    assert [settings["train.steps"] for settings in longer.values()] == [100] * 10  # 0.08 still has one seed
    assert sweep() == longer


def test_a_sweep_of_an_older_version_is_extended_too(sweep, tmp_path):
    first = sweep("optim.lr=0.01,0.02", whole=True)
    stored = json.loads((tmp_path / "sweep.json").read_text())
    del stored["recipe"], stored["overrides"]
    (tmp_path / "sweep.json").write_text(json.dumps(stored))
    for lr in (0.04, 0.08):
        assert sweep(f"optim.lr={lr}") == {f"lr-{lr}": first["lr-0.01"] | {"optim.lr": lr}}


def test_an_added_baseline_leaves_out_the_arguments_of_the_other_models():
    fixed, grid = parse_grid(["model.code=my.py:A,my.py:B", "model.args.shift=1,2", "model.args.gate=true"])
    sweep = SweepManifest()
    add_trials(sweep, expand("tiny", fixed, grid))
    extend.remember(sweep, SweepManifest(), "tiny", fixed)

    def overrides(word):
        recipe, fixed, grid, keys = extend.complete(sweep, None, *parse_grid([word]))
        return [each.overrides for each in extend.keep_tried(expand(recipe, fixed, grid), sweep, keys)]

    assert overrides("model.code=none") == [{"model.code": None}]
    common = {"model.code": "my.py:C", "model.args.gate": True}
    assert overrides("model.code=my.py:C") == [common | {"model.args.shift": shift} for shift in (1, 2)]
