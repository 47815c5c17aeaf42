"""What is refused before any work, and what a resume may change."""

import json
import shutil

import numpy as np
import pytest
import torch

from rankwise import api
from rankwise.core.hardware import Hardware
from rankwise.data.tokenizer import character_tokenizer
from rankwise.errors import UserError
from rankwise.model.shape import resolve_shape
from rankwise.plan.layout import choose_layout
from rankwise.recipe import load_config
from rankwise.train.job import TrainRequest
from rankwise.train.prepare import prepare
from tests.tiny import SETTINGS, snapshot, write_corpus


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def prepared(out, overrides, recipe="tiny"):
    with prepare(TrainRequest(out, recipe, overrides, ranks=None)) as plan:
        return plan


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data.path": None}, "No data was given"),
        ({"data.path": "nowhere/*.npy"}, "matches no file"),
        ({"optim.lrr": 1}, "Unknown setting optim.lrr"),
        ({"model.heads": 3}, "does not divide"),
        ({"model.vocab": 200}, r"token id 256 in .*train-00000.npy .* beyond the vocabulary of 200"),
        ({"train.batch": 10_000}, "Too little data"),
        ({"model.width": 65_536, "model.layers": 100}, "Choose a smaller model"),
        ({"train.parallel": "hsdp", "train.shard_ranks": 2}, "1 ranks do not divide"),
        pytest.param(
            {"train.device": "cuda"},
            "train.device=cuda, but there is no GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_a_refused_run_leaves_no_folder(change, message, tokens, tmp_path):
    with pytest.raises(UserError, match=message):
        api.train("tiny", SETTINGS | {"data.path": tokens} | change, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [("optim.lr", 0.5), ("train.seed", 2), ("train.batch", 8), ("model.layers", 3), ("train.steps", 35)],
)
def test_a_resume_with_other_settings_is_refused(key, value, run, tokens):
    before = snapshot(run)
    with pytest.raises(UserError, match=rf"started with {key}=\S+, not {value}"):
        api.train("tiny", SETTINGS | {"data.path": tokens, key: value}, out=run)
    assert snapshot(run) == before


def test_editing_config_toml_does_not_avoid_that_refusal(run):
    (run / "config.toml").write_text((run / "config.toml").read_text().replace("seed = 1", "seed = 2"))
    with pytest.raises(UserError, match=r"train\.seed=1, not 2"):
        api.train(out=run)


def test_a_resume_with_one_other_token_is_refused(run, tokens, tmp_path):
    copy = shutil.copytree(tokens, tmp_path / "copy")
    np.memmap(copy / "train-00000.npy", "<u2")[5000] ^= 1
    with pytest.raises(UserError, match="other training data"):
        api.train(None, {"data.path": copy}, out=run)


def test_a_resume_with_another_tokenizer_is_refused(run, tmp_path):
    character_tokenizer({chr(256 - index): index for index in range(257)}).save(tmp_path / "reversed")
    api.tokenize(write_corpus(tmp_path / "in.jsonl"), tokenizer=tmp_path / "reversed", eos=256, out=tmp_path / "other")
    with pytest.raises(UserError, match="another tokenizer"):
        api.train(None, {"data.path": tmp_path / "other"}, out=run)


def test_a_resume_may_move_its_data_train_further_and_change_intervals(run, tokens, tmp_path):
    moved = shutil.copytree(tokens, tmp_path / "moved")
    changes = {"data.path": moved, "train.steps": 60, "log.every": 7, "checkpoint.every": 3, "train.micro_batch": 1}
    plan = prepared(run, changes, recipe=None)
    assert plan.resume.step == 40
    assert plan.config.steps == 60
    assert plan.config.model.width == SETTINGS["model.width"]
    assert load_config(run / "config.toml") == plan.config


def test_a_finished_run_does_nothing(run, tokens):
    before = snapshot(run)
    assert api.train("tiny", SETTINGS | {"data.path": tokens}, out=run) == api.Trained(state="finished", step=40)
    assert snapshot(run) == before


def test_a_run_that_never_took_a_step_may_start_again_differently(tokens, tmp_path):
    prepared(tmp_path, {"data.path": tokens, "model.layers": 9})
    assert prepared(tmp_path, {"data.path": tokens}).shape.layers == 4


def test_such_a_run_keeps_its_settings_if_none_are_given(tokens, tmp_path):
    prepared(tmp_path, {"data.path": tokens, "model.layers": 9})
    assert prepared(tmp_path, {}, recipe=None).shape.layers == 9


def test_a_mistyped_extension_can_be_taken_back(run):
    prepared(run, {"train.steps": 4_000_000}, recipe=None)
    assert prepared(run, {"train.steps": 50}, recipe=None).config.steps == 50


def test_a_run_whose_checkpoints_are_gone_is_not_restarted(run):
    shutil.rmtree(run / "checkpoints")
    before = snapshot(run)
    with pytest.raises(UserError, match=r"saved step 40, but .* holds no checkpoint"):
        api.train(out=run)
    assert snapshot(run) == before


def test_somebody_elses_folder_is_left_alone(tokens, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(UserError, match="not a rankwise run"):
        prepared(tmp_path, {"data.path": tokens})
    assert snapshot(tmp_path) == {tmp_path / "metrics.jsonl": b"mine"}


@pytest.mark.parametrize(
    ("recipe", "ranks", "node_ranks", "expected"),
    [
        ("tiny", 4, 4, ("ddp", 1, False)),
        ("fineweb-135m", 8, 4, ("ddp", 1, True)),
        ("olmo2-7b", 8, 8, ("fsdp", 8, True)),
        ("olmo2-7b", 32, 8, ("hsdp", 8, True)),
        ("olmo2-7b", 32, 1, ("fsdp", 32, True)),
        ("olmo2-1b", 8, 4, ("ddp", 1, True)),
    ],
)
def test_the_automatic_layout_on_80_gb_gpus(recipe, ranks, node_ranks, expected):
    config = load_config(recipe)
    shape = resolve_shape(config.model, config.data.seq_len, 50257)
    layout = choose_layout(config, shape, Hardware("cuda", ranks, node_ranks, 80 * 10**9, bf16=True))
    assert (layout.parallel, layout.shards, layout.compile) == expected


@pytest.mark.parametrize(
    ("gib", "settings", "expected"),
    [
        (40, {}, (True, True)),
        (26, {}, (True, False)),
        (24, {}, (False, False)),
        (24, {"train.keep_weights": True, "train.keep_gradients": True}, (True, True)),
        (80, {"train.keep_gradients": False}, (True, False)),
    ],
)
def test_weights_and_gradients_are_kept_only_in_spare_memory(gib, settings, expected):
    config = load_config("llama3-1b", settings)
    shape = resolve_shape(config.model, config.data.seq_len)
    layout = choose_layout(config, shape, Hardware("cuda", 4, 4, gib * 2**30, bf16=True))
    assert (layout.keep_weights, layout.keep_gradients) == expected


def test_a_resume_keeps_the_automatic_choice_unless_the_ranks_or_the_settings_change(run):
    events = [json.loads(line) for line in (run / "attempts.jsonl").read_text().splitlines()]
    events[0]["layout"]["micro_batch"] = 3  # as on a machine with less memory
    (run / "attempts.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    assert prepared(run, {"train.steps": 50}, recipe=None).layout.micro_batch == 3
    assert prepared(run, {"train.compile": False}, recipe=None).layout.micro_batch == 7
