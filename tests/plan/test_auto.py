"""The recipe auto: what it derives, what overrides it, and what a run stores of it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise import api
from rankwise.cli import main
from rankwise.errors import UserError
from rankwise.model.shape import resolve_shape
from rankwise.plan import auto
from rankwise.plan.layout import MAX_TOKENS
from rankwise.recipe import DERIVED_KEYS, load_config, parse_overrides, to_toml
from rankwise.store.run import RunFolder
from rankwise.sweep import start
from rankwise.train.job import TrainRequest
from rankwise.train.validation import check_request

SMALL = {"model.size": "40k", "data.seq_len": 16, "train.steps": 4, "train.device": "cpu", "eval.tokens": 64}


def derive(*words, vocab=32_768, data_tokens=None, recipe="auto"):
    return auto.derive(load_config(recipe, parse_overrides(words)), vocab, data_tokens)


def count_parameters(config, vocab=32_768):
    return resolve_shape(config.model, 1, vocab).parameters


@pytest.mark.parametrize("text", ["1.2B", "1200m", "1.2 b", "1.2e9", "1_200_000k", "1200000000"])
def test_a_size_may_have_a_suffix(text):
    assert load_config("auto", {"model.size": text}).model.size == 1_200_000_000


@pytest.mark.parametrize("text", ["135", "M", "big", "-1M", "1e30", "nanM", "1e999999999B", "135MB", ""])
def test_a_bad_size_is_refused(text):
    with pytest.raises(UserError, match="from 10k to 100B, such as 135M"):
        load_config("auto", {"model.size": text})


def test_135m_has_the_shape_and_the_length_of_fineweb_135m():
    config = derive("model.size=135M").config
    known = load_config("fineweb-135m")
    assert resolve_shape(config.model, 1, 32_768) == resolve_shape(known.model, 1, 32_768)
    assert config.steps * config.tokens_per_step == pytest.approx(known.steps * known.tokens_per_step, rel=0.01)
    assert config.tokens_per_step <= MAX_TOKENS["cuda"]  # a second pass would exceed the budget of 800 launches


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.floats(5, 11), st.sampled_from([257, 4096, 50_257, 128_256]))
def test_the_model_has_about_the_size_that_was_asked_for(exponent, vocab):
    size = min(10**11, round(10**exponent) + 100 * vocab)
    config = derive(f"model.size={size}", vocab=vocab).config
    assert count_parameters(config, vocab) == pytest.approx(size, rel=0.1)
    assert config.steps * config.tokens_per_step == pytest.approx(20 * count_parameters(config, vocab), rel=0.01)


def test_each_derived_key_can_be_overridden():
    derived = derive("model.size=135M").values
    assert list(derived) == DERIVED_KEYS
    for key, value in derived.items():
        other = not value if isinstance(value, bool) else value * 2
        derivation = derive("model.size=135M", f"{key}={other}")
        assert derivation.config.flat()[key] == other
        assert derivation.values.keys() == derived.keys() - {key}


@pytest.mark.parametrize(
    "word", ["model.width=512", "model.layers=30", "model.heads=10", "model.kv_heads=4", "model.tie_embeddings=true"]
)
def test_the_rest_of_the_shape_makes_up_for_a_given_key(word):
    assert count_parameters(derive("model.size=135M", word).config) == pytest.approx(135e6, rel=0.02)


@pytest.mark.parametrize(
    "words", [("train.steps=2000", "train.batch=2"), ("train.tokens=2048000", "train.batch=2"), ("train.epochs=2",)]
)
def test_the_warm_up_follows_a_given_length(words):
    config = derive("model.size=135M", "train.batch=2", *words, data_tokens=1_024_000).config
    assert config.optim.warmup == derive("model.size=10M", "train.steps=2000").config.optim.warmup == 20


def test_little_data_shortens_the_run_with_a_warning():
    short = derive("model.size=135M", data_tokens=10**6)
    assert short.config.steps * short.config.tokens_per_step == pytest.approx(4 * 10**6, rel=0.01)
    assert "ends after 4 epochs" in short.warning
    assert derive("model.size=135M", data_tokens=10**9).warning is None
    assert derive("model.size=135M", "train.steps=9", data_tokens=10**6).warning is None


def test_a_large_vocabulary_ties_the_embeddings_and_then_limits_the_size():
    assert not derive("model.size=135M", vocab=50_257).config.model.tie_embeddings
    tied = derive("model.size=10M", vocab=50_257).config
    assert tied.model.tie_embeddings
    assert tied.init.embedding_std < 0.2  # it makes the logits
    with pytest.raises(UserError, match=r"vocabulary of 50,257, the smallest model has 1\.63M"):
        derive("model.size=1M", vocab=50_257)


@pytest.mark.parametrize(
    ("recipe", "words", "message"),
    [
        ("auto", ["model.code=mine.py:Model"], "mine.py:Model brings its own shape"),
        ("auto", ["model.hf_config=gpt2"], "gpt2 brings its own shape"),
        ("auto", ["model.init_from=run"], "run brings its own shape"),
        ("sft", ["model.init_from=run", "model.size=1M"], "run brings its own shape"),
        ("auto", ["model.size=none"], "Give one"),
        ("tiny", ["model.size=9M"], "rankwise train auto model.size=9M"),
        ("tiny", ["model.hf_config=gpt2", "init.head_std=0"], "takes its weights from gpt2"),
        ("auto", ["model.size=9M", "model.width=100", "model.heads=3"], "does not divide"),
        ("auto", ["model.size=9M", "model.heads=3", "model.kv_heads=2"], "model.kv_heads=2"),
    ],
)
def test_settings_that_contradict_the_size_are_refused(recipe, words, message):
    with pytest.raises(UserError, match=message):
        derive(*words, recipe=recipe)


def test_stored_settings_leave_nothing_to_derive(tmp_path):
    config = derive("model.size=135M").config
    stored = tmp_path / "config.toml"
    stored.write_text(to_toml(config))
    assert derive(recipe=stored, vocab=257, data_tokens=1) == auto.Derivation(config)
    assert derive("model.init_from=run", recipe=stored).config.init == load_config("tiny").init


def test_a_run_prints_its_values_and_keeps_them_when_the_formulas_change(tokens, tmp_path, capfd, monkeypatch):
    overrides = SMALL | {"data.path": tokens}
    assert main(["train", "auto", *(f"{key}={value}" for key, value in overrides.items()), f"--out={tmp_path}"]) == 0
    run = RunFolder(tmp_path)
    stored = run.manifest().config
    printed = parse_overrides(word for word in capfd.readouterr().err.split() if word.split("=")[0] in DERIVED_KEYS)
    assert printed.keys() == set(DERIVED_KEYS) - {"train.steps"}
    assert load_config(run.config_file, printed) == stored

    monkeypatch.setattr(auto, "BASE_WIDTH", 64)
    for recipe in ("auto", None):
        longer = check_request(run, TrainRequest(tmp_path, recipe, overrides | {"train.steps": 900}, None))
        assert longer.manifest.config == stored.with_train(steps=900)
        with pytest.raises(UserError, match=r"model\.size"):
            check_request(run, TrainRequest(tmp_path, recipe, overrides | {"model.size": "80k"}, None))


def test_a_sweep_of_sizes_is_a_ladder_that_can_grow(tokens, tmp_path, monkeypatch):
    due = []
    monkeypatch.setattr(start, "run_trials", lambda _sweep, runs, *_: due.extend(runs))
    words = ["auto", f"data.path={tokens}", "train.device=cpu", "--out", str(tmp_path)]
    assert main(["sweep", *words[:-2], "model.size=50k,200k", *words[-2:]]) == 0
    sizes = {run.path.name: count_parameters(run.manifest().config) for run in due}
    assert sizes == pytest.approx({"size-50k": 50e3, "size-200k": 200e3}, rel=0.05)

    rate = due[0].manifest().config.optim.lr
    due.clear()
    assert main(["sweep", f"optim.lr={rate},0.5", *words[-2:]]) == 0
    assert len(due) == 4
    assert set(sizes) < {run.path.name for run in due}  # the old trials are known to have the derived rate


def test_a_plan_needs_only_the_size():
    plan = api.plan("auto", {"model.size": "1.2B"}, site="snellius-h100", ranks=4)
    assert plan.parameters == pytest.approx(1.2e9, rel=0.01)
    assert plan.tokens_per_parameter == pytest.approx(20, rel=0.01)
    short = api.plan("auto", {"model.size": "1.2B"}, site="snellius-h100", ranks=4, data_size="1B")
    assert short.epochs == pytest.approx(4, rel=0.01)
