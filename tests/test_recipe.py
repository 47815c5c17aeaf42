import ast
import inspect
import re
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.config import Config, flatten
from rankwise.errors import UserError
from rankwise.model.shape import resolve_shape
from rankwise.recipe import KEYS, load_config, packaged_recipes, parse_overrides, to_toml, validate
from tests.tiny import REPOSITORY


def configure(*words, recipe="tiny"):
    return load_config(recipe, parse_overrides(words))


@pytest.mark.parametrize(
    ("recipe", "vocab", "parameters"),
    [
        ("tiny", 257, 887_040),
        ("fineweb-135m", 32768, 135_303_936),
        ("llama3-1b", None, 1_235_814_400),  # the last three are the published models' counts
        ("olmo2-1b", None, 1_484_916_736),
        ("olmo2-7b", None, 7_298_617_344),
    ],
)
def test_recipes_have_their_sizes(recipe, vocab, parameters):
    config = load_config(recipe)
    assert resolve_shape(config.model, config.data.seq_len, vocab).parameters == parameters


@pytest.mark.parametrize("recipe", packaged_recipes())
def test_a_written_config_reads_back(recipe, tmp_path):
    config = configure('data.path=a "b"\n\\ $c', recipe=recipe)
    (tmp_path / "config.toml").write_text(to_toml(config))
    assert load_config(tmp_path / "config.toml") == config


def test_values_are_read_by_the_type_of_their_key():
    config = configure(
        "data.path=2024", 'data.val=["a.npy", "b.npy"]', "train.tokens=1e6", "train.compile=False", "optim.lr=3e-4"
    )
    assert config.data.path == "2024"
    assert config.data.val == ["a.npy", "b.npy"]
    assert config.train.compile is False
    assert config.optim.lr == 3e-4
    assert configure("log.wandb=false").log.wandb is None
    assert config.steps == 977  # train.tokens replaces the recipe's train.steps, and rounds up


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("optim.lrr=1", "Did you mean optim.lr?"),
        ("lr=1", "Did you mean optim.lr?"),
        ("model.seq_len=8", "Did you mean data.seq_len?"),
        ("optim.lr=nan", "optim.lr=nan: it should be a finite number"),
        ("train.steps=1.5", "train.steps=1.5: it should be a valid integer"),
        ("train.steps=1e999999999", "train.steps=1e999999999"),
        ("train.batch=0", "greater than 0"),
        ("train.micro_batch=big", "'auto'"),
        ("model.arch=gpt2", "'olmo2', 'llama' or 'qwen3'"),
        ("log.wandb=true", "entity/project"),
        ("optim.lr", "section.key=value"),
    ],
)
def test_a_bad_setting_is_named(word, message):
    with pytest.raises(UserError, match=re.escape(message)):
        configure(word)


def test_an_empty_recipe_is_not_taken_for_the_defaults(tmp_path):
    (tmp_path / "mine.toml").touch()
    with pytest.raises(UserError, match="no settings"):
        load_config(tmp_path / "mine.toml")


def test_all_problems_are_reported_at_once(tmp_path):
    (tmp_path / "mine.toml").write_text("seed = 3\n[train]\nbatch = true\n[optim]\nlr = -1\n")
    with pytest.raises(UserError) as error:
        load_config(tmp_path / "mine.toml")
    assert "Did you mean train.seed?" in str(error.value)
    assert "train.batch=True" in str(error.value)
    assert "optim.lr=-1" in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_saved_on_windows_is_read(encoding, tmp_path):
    (tmp_path / "mine.toml").write_bytes("# café\r\n[train]\r\nbatch = 3\r\n".encode(encoding))
    assert load_config(tmp_path / "mine.toml").train.batch == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.heads=3"], "model.width=128 does not divide by model.heads=3"),
        (["model.kv_heads=3"], "model.heads=4 does not divide by model.kv_heads=3"),
        (["model.width=12"], "need an even number"),
        (["model.arch=llama", "model.heads=3", "model.head_dim=8"], "transformers would not load a llama model"),
    ],
)
def test_impossible_shapes_are_refused(words, message):
    with pytest.raises(UserError, match=message):
        resolve_shape(configure(*words).model, 8, 100)


@given(st.sampled_from(KEYS), st.text() | st.floats().map(str) | st.integers().map(str))
def test_any_override_is_refused_or_can_be_stored(key, text):
    try:
        config = configure(f"{key}={text}")
    except UserError as error:
        assert key in str(error)
    else:
        assert validate(flatten(tomllib.loads(to_toml(config)))) == config


def test_the_manual_lists_every_key():
    manual = (REPOSITORY / "docs/configuration.md").read_text()
    listed = re.findall(r"`((?:model|init|data|train|optim|lora|checkpoint|eval|log)\.\w+)`", manual)
    assert set(listed) == set(KEYS)


@pytest.mark.parametrize("section", Config.model_fields)
def test_every_key_has_a_docstring(section):
    source = inspect.getsource(Config.model_fields[section].annotation)
    statements = ast.parse(source).body[0].body
    for statement, following in zip(statements, [*statements[1:], None], strict=True):
        if isinstance(statement, ast.AnnAssign):
            assert isinstance(following, ast.Expr), f"{section}.{statement.target.id} has no docstring"
