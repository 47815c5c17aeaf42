"""Comparisons of runs with made-up losses in the real formats. test_trials.py compares real runs."""

import csv
import io
import json
import shutil
import sys

import pytest
from scipy import stats

from rankwise import api
from rankwise.cli import main
from rankwise.core import files
from rankwise.store.sweep import SweepManifest
from tests.report.runs import note, short_run, write_rows
from tests.tiny import rankwise

LOSSES = {0.003: (3.21, 3.17, 3.32), 0.006: (2.86, 2.80, 2.93), 0.012: (2.87, 2.76, 2.97)}


def make_sweep(folder, key="optim.lr", losses=LOSSES):
    sweep = SweepManifest()
    for value, of_seeds in losses.items():
        for seed, loss in enumerate(of_seeds, start=1):
            name = f"{value}_seed-{seed}"
            sweep.trials[name] = {key: value, "train.seed": seed}
            short_run(folder / name, loss, sweep.trials[name])
    sweep.write(folder)
    return folder


def shown(capsys, *words, status=0):
    assert main([str(word) for word in words]) == status
    output = capsys.readouterr()
    return output.err if status else output.out


def test_the_best_is_a_setting_and_the_others_have_scipys_paired_interval(tmp_path, capsys):
    make_sweep(tmp_path)
    best, *others = api.compare(tmp_path).candidates
    assert (best.name, best.difference) == ("optim.lr=0.006", None)  # the luckiest run has another rate
    for each in others:
        ours = LOSSES[each.values["optim.lr"]]
        assert each.interval == pytest.approx(stats.ttest_rel(ours, LOSSES[0.006]).confidence_interval())
        assert (each.pairs, each.difference) == (3, pytest.approx(each.mean - best.mean))
    for command in ("status", "compare"):
        text = shown(capsys, command, tmp_path)
        assert "Best: optim.lr=0.006\nThe lead over optim.lr=0.012 may be chance" in text
        assert "{:+.4f} to {:+.4f}".format(*others[-1].interval) in text


def test_only_seeds_that_both_have_finished_are_paired_and_a_copy_is_no_new_seed(tmp_path):
    make_sweep(tmp_path / "sweep")
    shutil.rmtree(tmp_path / "sweep/0.003_seed-1")
    shutil.copytree(tmp_path / "sweep/0.003_seed-2", tmp_path / "copy")
    short_run(tmp_path / "other-seed", 3.5, {"optim.lr": 0.1, "train.seed": 9})
    ranking = api.compare([tmp_path / "sweep", tmp_path / "copy", tmp_path / "other-seed", tmp_path / "copy"])
    *_, paired, unpaired = ranking.candidates
    expected = stats.ttest_rel(LOSSES[0.003][1:], LOSSES[0.006][1:]).confidence_interval()
    assert (paired.finished, paired.pairs, paired.interval) == (2, 2, pytest.approx(expected))
    assert (unpaired.pairs, unpaired.difference, unpaired.interval) == (0, None, None)
    assert "the same seed count as one: sweep/0.003_seed-2, copy." in ranking.warnings[0]


def test_a_trial_that_was_made_longer_is_not_averaged_and_does_not_win(tmp_path, capsys):
    make_sweep(tmp_path)
    shutil.rmtree(tmp_path / "0.012_seed-1")
    short_run(tmp_path / "0.012_seed-1", 2.0, {"optim.lr": 0.012, "train.steps": 120}, first_steps=60)
    for ranking in (api.ranking(tmp_path), api.compare(list(tmp_path.glob("0*")))):
        assert ranking.best == "0.006_seed-2"
        assert [each.finished for each in ranking.candidates] == [3, 2, 3, 1]
        longer = ranking.candidates[-1]
        assert (longer.is_set_apart, longer.values["train.steps"], longer.difference) == (True, 120, None)
        assert ranking.trials[-1].name == "0.012_seed-1"
    assert f"`rankwise sweep train.steps=120 --out {tmp_path}`" in shown(capsys, "status", tmp_path)


def test_a_finished_trial_that_waits_for_its_further_steps_is_not_ranked_yet(tmp_path):
    make_sweep(tmp_path, losses={0.1: [3.0], 0.2: [2.0]})
    (tmp_path / "0.2_seed-1/config.toml").write_text("[train]\nsteps = 120\n")
    ranking = api.ranking(tmp_path)
    assert (ranking.state, ranking.best, ranking.candidates[1].mean) == ("stopped", "0.1_seed-1", None)


@pytest.mark.parametrize(
    ("settings", "stored", "unlike", "best"),
    [
        ({"train.steps": 120}, {}, ["length"], "b"),
        ({"train.batch": 32}, {}, ["length"], "b"),
        ({"train.batch": 7, "train.steps": 138}, {}, [], "b"),  # the same tokens, rounded up to a step
        ({"data.seq_len": 512, "train.batch": 8}, {}, ["sequence length"], "b"),
        ({"eval.tokens": 500}, {}, ["validation tokens"], "b"),
        ({}, {"train_data": "other"}, ["training data"], "b"),
        ({}, {"val_data": "other"}, ["validation data"], None),
        ({}, {"val_data": None}, ["validation data"], None),
        ({}, {"tokenizer": "other"}, ["tokenizer"], None),
        ({"data.path": "/moved", "optim.lr": 0.5}, {}, [], "b"),
    ],
)
def test_unlike_runs_are_never_averaged_or_ranked_silently(settings, stored, unlike, best, tmp_path, capsys):
    short_run(tmp_path / "a", 3.0, {})
    short_run(tmp_path / "b", 2.0, settings | {"train.seed": 2}, **stored)
    ranking = api.compare(tmp_path)
    assert (ranking.unlike, ranking.best, len(ranking.candidates)) == (unlike, best, 2)
    text = shown(capsys, "compare", tmp_path)
    assert ("Best: b" in text) == (not unlike)
    assert all(f"The runs differ in their {condition}" in text for condition in unlike)
    assert "/moved" not in text


def test_only_settings_that_somebody_chose_and_that_matter_are_listed(tmp_path):
    def values(first, second, **stored):
        shutil.rmtree(tmp_path)
        short_run(tmp_path / "a", 2.0, first)
        short_run(tmp_path / "b", 3.0, second, **stored)
        ranking = api.compare(tmp_path)
        assert not any("edge" in warning for warning in ranking.warnings)
        return ranking.trials[1].values

    assert values({"checkpoint.keep": 100}, {"optim.lr": 0.5, "train.micro_batch": 2}) == {"optim.lr": 0.5}
    assert values({"checkpoint.keep": 100}, {}) == {"checkpoint.keep": 2}
    assert values({"model.head_dim": 32}, {"model.width": 64, "model.head_dim": 16}) == {"model.width": 64}
    assert values({"model.context": 256}, {"optim.lr": 0.5}) == {"optim.lr": 0.5}  # own code leaves the context unset
    assert values({"model.context": 2048}, {}) == {"model.context": None}
    assert values({}, {}, train_data="edited") == {"data.path": "/tokens (version 2)"}


def test_code_is_told_apart_by_its_content_and_is_not_run(tmp_path):
    for seed, (name, digest) in enumerate([("my", "1"), ("renamed", "1"), ("my", "2")]):
        code = {"model.code": {"folder": "model", "entry": f"{name}.py", "files": {f"{name}.py": digest}}}
        settings = {"model.code": f"{tmp_path}/{name}.py:Model", "train.seed": seed}
        run = short_run(tmp_path / f"run-{seed}", 2.0 + seed, settings, code=code)
        (run.code / "model").mkdir(parents=True)
        for folder in (tmp_path, run.code / "model"):
            (folder / f"{name}.py").write_text("raise SystemExit('it ran')")
    program = (
        "import sys; from rankwise.cli import main; main(['compare', '.', '--json', '--csv', 'curves.csv']); "
        "assert not {'torch', 'transformers', 'scipy', 'my'} & set(sys.modules)"
    )
    result = json.loads(rankwise(program=[sys.executable, "-c", program], cwd=tmp_path).out)
    assert [each["trials"] for each in result["candidates"]] == [["run-0", "run-1"], ["run-2"]]
    assert result["candidates"][1]["values"] == {"model.code": f"{tmp_path}/my.py:Model (version 2)"}


@pytest.mark.parametrize(
    ("key", "best", "other", "advice"),
    [
        ("optim.lr", 0.2, 0.1, True),
        ("optim.warmup", 10, 20, True),
        ("optim.decay_fraction", 1.0, 0.5, False),  # there is no value above it
        ("train.batch", 1, 2, False),
        ("train.steps", 120, 60, False),
        ("checkpoint.keep", 100, 2, False),
    ],
)
def test_the_edge_of_the_grid_matters_only_for_a_value_that_can_be_tuned_further(key, best, other, advice, tmp_path):
    make_sweep(tmp_path, key, {best: [2.0], other: [3.0]})
    assert any("edge of the grid" in text for text in api.ranking(tmp_path).warnings) == advice


def test_the_table_of_curves_has_each_steps_tokens_and_gpu_hours(tmp_path, capsys):
    short_run(tmp_path / "runs/=plain", 3.0, {})
    run = short_run(tmp_path / "runs/resumed", 2.0, {"optim.lr": 0.5})
    run.attempts_file.unlink()
    for start, ranks in ((0, 2), (40, 100), (20, 8)):  # the second attempt's steps were lost
        note(run, "start", 0, step=start, layout={"ranks": ranks})
    note(run, "end", 0, state="finished", step=60)
    rows = [{"step": step, "loss": 2.5, "tokens": 3600 * step, "tokens_per_s": 10} for step in (1, 20, 50, 60)]
    write_rows(run.metrics_file, rows)

    ranking = api.compare(tmp_path / "runs", csv=tmp_path / "new/curves.csv")
    assert (ranking.trials[0].tokens, ranking.trials[0].gpu_hours) == (216_000, pytest.approx(36))
    text = (tmp_path / "new/curves.csv").read_bytes().decode("utf-8-sig")
    assert shown(capsys, "compare", tmp_path / "runs", "--csv", "-") == text
    table = list(csv.DictReader(io.StringIO(text)))
    assert [float(row["gpu_hours"]) for row in table[:4]] == pytest.approx([0.2, 4, 28, 36])
    columns = ("run", "optim.lr", "train.seed", "step", "val_loss")
    assert [table[0][name] for name in columns] == ["resumed", "0.5", "1", "1", ""]
    assert [table[-1][name] for name in columns] == ["'=plain", "0.001", "1", "60", "3.0"]


def test_bad_input_gets_one_line_and_overwrites_nothing(tmp_path, capsys):
    run = short_run(tmp_path / "run", 2.0, {})
    before = run.metrics_file.read_bytes()
    for words in (
        [tmp_path / "missing"],
        [run.path, run.logs],
        [run.metrics_file],
        [run.path, "--csv", run.metrics_file],
        [run.path, "--csv", run.path],
        [run.path, "--csv", run.metrics_file / "a.csv"],
        [run.path, "--csv", "-", "--json"],
    ):
        assert shown(capsys, "compare", *words, status=2).count("\n") == 1
    assert run.metrics_file.read_bytes() == before


def test_a_damaged_trial_does_not_hide_the_others(tmp_path, capsys):
    make_sweep(tmp_path)
    files.write_json(tmp_path / "0.003_seed-1/run.json", {"format": 1})
    assert api.ranking(tmp_path).candidates[0].name == "optim.lr=0.006"
    assert "0.003_seed-1 are not compared" in capsys.readouterr().err


def test_status_and_stop_take_several_folders_and_wait_takes_a_sweep(tmp_path, capsys):
    sweep = make_sweep(tmp_path / "sweep", losses={0.1: [2.0, 2.1]})
    run = short_run(tmp_path / "run", 2.0, {}).path
    result = json.loads(shown(capsys, "status", run, sweep, run, "--json"))
    assert [each["path"] for each in result["runs"]] == [str(run), f"{sweep}/0.1_seed-1", f"{sweep}/0.1_seed-2"]
    assert "compare --csv" in shown(capsys, "status", run, sweep, "--csv", "-", status=2)
    assert "Mean loss of 2 seeds: 2.0500" in shown(capsys, "status", sweep)
    assert shown(capsys, "stop", run, sweep) == f"{run}: not running\n{sweep}: not running\n"
    status = api.wait(sweep)
    assert (status.kind, status.state, status.path) == ("sweep", "finished", sweep)


def test_many_differences_get_a_line_for_each_candidate_with_short_paths_and_no_secret(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, number in (("a", 1), ("b", 2)):
        settings = {f"optim.{key}": number for key in ("lr", "warmup", "clip")}
        settings |= {"model.code": f"{tmp_path}/{name}.py:Net", "model.args.api_key": f"hunter-{number}-secret"}
        for seed in (1, 2):
            short_run(tmp_path / f"{name}{seed}", number + seed / 10, settings | {"train.seed": seed})
    text = shown(capsys, "compare", ".", "--csv", "curves.csv")
    assert "b1 and 1 more: model.code=b.py:Net" in text
    assert "hunter" not in text + (tmp_path / "curves.csv").read_text()
