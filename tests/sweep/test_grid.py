import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise import api
from rankwise.report.sweep import ranking_csv
from rankwise.store.sweep import Rungs, SweepManifest
from rankwise.sweep.grid import add_trials, expand, parse_grid
from tests.tiny import rankwise


def names(sweep, *words):
    return add_trials(sweep, expand("tiny", *parse_grid(words)))


def test_a_trial_is_known_by_its_values_however_they_are_spelled_or_extended():
    sweep = SweepManifest()
    assert names(sweep, "optim.lr=7e-4,1e-3,0.001") == ["lr-0.001", "lr-0.0007"]
    assert set(names(sweep, "optim.lr=[0.0007, 1e-3]", "train.seed=1,2")) == {
        *("lr-0.001", "lr-0.0007"),
        *("lr-0.001_seed-2", "lr-0.0007_seed-2"),
    }
    assert sweep.trials["lr-0.001"] == {"optim.lr": 0.001, "train.seed": 1}
    assert names(sweep, "optim.lr=1e-3", "train.seed=1,3") == ["lr-0.001", "lr-0.001_seed-3"]


def test_commas_in_a_list_of_files_or_in_a_name_are_no_sweep(tmp_path):
    (tmp_path / "a,b").mkdir()
    fixed, grid = parse_grid([f"data.val={tmp_path}/a,b", 'data.path=["x", "y"]', "optim.name=muon,adamw"])
    assert (fixed["data.path"], fixed["data.val"], list(grid)) == (["x", "y"], f"{tmp_path}/a,b", ["optim.name"])


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("optim.args.betas=[0.9,0.95]", [[0.9, 0.95]]),
        ("optim.args.betas=[0.9,0.95],(0.8, 0.9)", [[0.9, 0.95], (0.8, 0.9)]),
        ("model.args.sizes=[[1,2],[3]],none", [[[1, 2], [3]], None]),
        ("model.args.rope={base=1,scale=2},{base=3}", [{"base": 1, "scale": 2}, {"base": 3}]),
        ('model.args.pattern="a,b",c', ["a,b", "c"]),
        ("data.weights=0.9,0.1", [["0.9", "0.1"]]),
        ("data.weights=[0.9,0.1]", [["0.9", "0.1"]]),
        ("data.weights=[0.9,0.1],[1,1]", [["0.9", "0.1"], ["1", "1"]]),
        ("lora.targets=q_proj,v_proj", ["q_proj,v_proj"]),
        ("lora.targets=[q_proj,v_proj],[o_proj]", ["[q_proj,v_proj]", "[o_proj]"]),
    ],
)
def test_a_list_is_one_value_of_an_argument(word, values):
    fixed, grid = parse_grid([word])
    assert [*fixed.values(), *(value for swept in grid.values() for value in swept)] == values


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            "model.code=none,a/my.py:Net model.args.shift=-1,0.5 model.width=64",
            {"model-builtin", "model-my.Net_shift--1", "model-my.Net_shift-0.5"},
        ),
        (
            "optim.code=none,torch.optim:Adam optim.args.betas=[0.9,0.95],[0.8,0.9] optim.muon_lr=0.01",
            {"optim-builtin", "optim-Adam_betas-0.9-0.95", "optim-Adam_betas-0.8-0.9"},
        ),
        ("model.code=my.py:Net model.args.rope={base=1},{base=2}", {"rope-base-1", "rope-base-2"}),
        ("train.loss=none,my.py:focal", {"loss-builtin", "loss-my.focal"}),
        (
            "lora.rank=none,4 lora.alpha=8,16 model.init_from=model",
            {"lora.rank-none", "lora.rank-4_lora.alpha-8", "lora.rank-4_lora.alpha-16"},
        ),
    ],
)
def test_each_trial_gets_only_the_settings_that_apply_to_it(words, expected):
    sweep = SweepManifest()
    assert set(names(sweep, *words.split())) == expected
    assert set(names(sweep, *words.split())) == set(sweep.trials) == expected


@given(st.lists(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), min_size=1), min_size=1))
def test_any_values_give_distinct_plain_folder_names(values):
    found = add_trials(SweepManifest(), expand("tiny", {}, {"data.path": values}))
    assert len(set(found)) == len(set(values))
    assert all(re.fullmatch(r"[a-z][\w.+-]{0,160}", name, re.ASCII) for name in found)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["optim.lr=1e-3"], "nothing to sweep"),
        (["optim.lr=1e-3,"], "empty value"),
        (["optim.lr=1e-3,fast"], "optim.lr=fast"),
        (["optim.rl=1,2"], "Did you mean"),
        (["model.heads=4,5"], "Trial heads-5: model.width=128 does not divide"),
        (["optim.code=none,torch.optim:SGD", "model.args.width=3"], "the built-in decoder takes no arguments"),
        (["optim.lr=1,2", "optim.lr=3"], "given twice"),
        ([f"{key}={','.join(map(str, range(1, 101)))}" for key in ("optim.lr", "train.seed")], "= 10,000 trials"),
    ],
)
def test_a_bad_grid_is_refused_before_any_trial(words, said, tokens, tmp_path):
    assert said in rankwise("sweep", f"data.path={tokens}", *words, "--out", tmp_path / "sweep", status=2).err
    assert not (tmp_path / "sweep").exists()


def test_only_a_clear_loser_among_enough_rivals_is_pruned(tmp_path):
    sweep = SweepManifest(
        trials={f"{lr}-{seed}": {"optim.lr": lr, "train.seed": seed} for lr in "abcde" for seed in (1, 2)}
    )

    def has_lost(trial, loss, step=100, steps=800):
        return Rungs(tmp_path / trial, sweep, steps, 64, 150).has_lost(step, loss)

    assert Rungs(tmp_path, sweep, 800, 64, 150).steps == {200, 400}
    assert not has_lost("a-1", 3.0)
    assert not has_lost("b-1", 9.0)  # there are too few to judge by
    assert not has_lost("c-1", 3.01)
    assert not has_lost("d-1", 3.05)  # it is in the worse half, but close
    assert has_lost("e-1", float("nan"))
    assert has_lost("b-2", 3.0)  # by the mean of its seeds
    assert not has_lost("e-2", 9.0, step=200)
    assert not has_lost("e-2", 9.0, steps=400)


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    unknown = dict.fromkeys(["job_id", "seconds_left", "job_seconds_left"])
    status = {"state": "finished", "reason": "", "step": 1, "steps": 1, "loss": 2.0, "val_loss": 2.5, "attempts": []}
    values = {"data.path": '=SUM(1,"a")\r', "optim.lr": -1.0}
    trial = api.Trial(path=tmp_path, name="data-x", values=values, **status, **unknown)
    candidate = api.Candidate(values={}, trials=["data-x"], finished=1, mean=2.5, spread=None)
    ranking = api.Ranking(state="finished", trials=[trial], candidates=[candidate], best="data-x", warnings=[])
    (row,) = csv.DictReader(io.StringIO(ranking_csv(ranking)))
    assert (row["data.path"], row["optim.lr"], row["val_loss"]) == ('\'=SUM(1,"a") ', "-1.0", "2.5")
