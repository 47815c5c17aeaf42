"""Ladders with the settings that `auto` derives, and with losses from a known law."""

import json
from dataclasses import asdict

import pytest

from rankwise import api
from rankwise.cli import main
from rankwise.model.shape import resolve_shape
from rankwise.plan.auto import derive
from rankwise.recipe import load_config
from rankwise.store.sweep import SweepManifest
from tests.report.runs import short_run

SIZES = (10**6, 2 * 10**6, 4 * 10**6)


def derive_run(size, overrides=None, data_tokens=None):
    """Return the settings that a run of `auto` stores, and the loss that the law gives it."""
    config = derive(load_config("auto", {"model.size": size} | (overrides or {})), 257, data_tokens).config
    shape = resolve_shape(config.model, config.data.seq_len, 257)
    settings = config.flat() | {f"model.{key}": value for key, value in asdict(shape).items()}
    settings |= {"data.path": "/tokens", "train.steps": config.steps, "train.tokens": None}
    compute = shape.flops_per_token(config.data.seq_len) * config.steps * config.tokens_per_step
    return settings, 1.2 + 300 * compute**-0.17


def make_ladder(folder, sizes=SIZES, overrides=None, data_tokens=None):
    sweep = SweepManifest()
    for size in sizes:
        settings, loss = derive_run(size, overrides, data_tokens)
        short_run(folder / f"size-{size}", loss, settings)
        sweep.trials[f"size-{size}"] = {"model.size": size}
    sweep.write(folder)


@pytest.mark.parametrize("overrides", [{}, {"model.layers": 3, "optim.lr": 0.03}])
def test_a_ladder_predicts_the_next_size_and_has_no_best(overrides, tmp_path, capsys):
    make_ladder(tmp_path, overrides=overrides)
    for ranking in (api.ranking(tmp_path), api.compare(sorted(tmp_path.glob("size-*")))):
        assert (ranking.best, ranking.unlike) == (None, [])
        assert [list(trial.values) for trial in ranking.trials] == [["model.size"]] * 3
        law = ranking.ladder
        assert (law.floor, law.scale, law.exponent) == pytest.approx((1.2, 300, 0.17), rel=1e-4)
        (predicted,) = law.predicted
        assert (predicted.size, predicted.loss) == (8 * 10**6, pytest.approx(derive_run("8M", overrides)[1]))
        assert predicted.interval[0] < predicted.loss < predicted.interval[1]
    assert main(["status", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert "three runs cannot test it" in text
    assert not any(word in text for word in ("Best", "edge", "tokens per parameter"))
    page = api.report(tmp_path).read_text()
    assert 'data-title="Final loss against compute"' in page
    assert f"8M: {predicted.loss:.4f}" in page


def test_any_size_can_be_predicted_but_a_far_one_gets_a_warning(tmp_path, capsys):
    make_ladder(tmp_path / "ladder")
    assert main(["compare", str(tmp_path / "ladder"), "--predict", "135M,6M", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    losses = [point["loss"] for point in result["ladder"]["predicted"]]
    assert losses == pytest.approx([derive_run(size)[1] for size in ("6M", "135M")], rel=1e-5)
    assert [text.split()[0] for text in result["warnings"] if "only a guess" in text] == ["135M"]
    for folder, size in (("ladder", "huge"), ("ladder/size-1000000", "8M")):
        assert main(["compare", str(tmp_path / folder), "--predict", size]) == 2
        assert capsys.readouterr().err.count("\n") == 1


def test_a_ladder_that_is_too_short_or_short_of_data_says_so(tmp_path):
    make_ladder(tmp_path / "two", SIZES[:2])
    two = api.ranking(tmp_path / "two")
    assert (two.best, two.ladder.exponent, two.ladder.predicted) == (None, None, [])
    assert two.warnings == ["A law needs 3 finished sizes or more, and this ladder has 2."]

    make_ladder(tmp_path / "short", data_tokens=6 * 10**6)
    short = api.ranking(tmp_path / "short")
    assert list(short.trials[0].values) == ["model.size"]
    assert short.ladder.predicted[0].tokens == pytest.approx(24e6, rel=0.001)
    assert "tokens per parameter" in short.warnings[-1]


def test_a_chosen_setting_is_listed_and_competes_only_within_its_size(tmp_path):
    make_ladder(tmp_path / "ladder")
    settings, loss = derive_run(SIZES[0], {"optim.lr": 0.5})
    short_run(tmp_path / "high-rate", loss + 0.25, settings)
    ranking = api.compare(tmp_path)
    worst = ranking.candidates[-1]
    assert (worst.values, worst.difference) == ({"model.size": SIZES[0], "optim.lr": 0.5}, pytest.approx(0.25))
    assert ranking.ladder.exponent == pytest.approx(0.17, rel=1e-4)
