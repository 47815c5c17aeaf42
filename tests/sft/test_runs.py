"""Whole runs on chats, through the command line."""

import pytest

from rankwise import api
from rankwise.config import DataConfig
from rankwise.core.console import log
from rankwise.data.corpus import open_corpus
from rankwise.errors import UserError
from rankwise.recipe import load_config
from rankwise.store.run import RunFolder
from rankwise.train import validation
from rankwise.train.job import TrainRequest
from rankwise.train.validation import check_request
from tests.custom.models import try_out_here
from tests.data.chat_folders import random_chats, write_chat_folder
from tests.tiny import assert_identical, curve, last_step, metrics, state
from tests.train.forked_ranks import rankwise_on_ranks

CHATS = random_chats(50, vocab=20)
VAL_CHATS = random_chats(12, seed=1, vocab=20)
MODEL = ["model.layers=2", "model.width=20", "model.heads=2", "model.hidden=50", "train.device=cpu"]
MODEL += ["train.precision=fp32"]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write_chat_folder(tmp_path_factory.mktemp("chats"), CHATS, VAL_CHATS)


def count_trained(chats):
    return sum(sum(mask) for _, mask in chats)


def steps_of(tmp_path, recipe, settings):
    return check_request(RunFolder(tmp_path), TrainRequest(tmp_path, recipe, settings, 1)).manifest.config.steps


def test_the_recipe_works_with_fewer_rows_than_a_batch(chats, tmp_path):
    done = rankwise_on_ranks(1, "train", "sft", *MODEL, f"data.path={chats}", "--out", tmp_path)
    assert "50 chats" in done.err
    assert "trains from scratch" in done.err
    assert "only 12 chats" in done.err
    assert "each step takes all the data" in done.err
    first, second = metrics(tmp_path)
    assert first["trained_tokens"] == second["trained_tokens"] == count_trained(CHATS)
    assert first["lr"] == load_config("sft").optim.lr
    assert second["loss"] < first["loss"]

    measured = api.evaluate(tmp_path, data=chats, device="cpu")
    assert measured.tokens == count_trained(VAL_CHATS)
    assert measured.loss == pytest.approx(second["val_loss"], rel=1e-5)
    with pytest.raises(UserError, match=r"of the 12 validation chats .* longer than --seq-len 5"):
        api.evaluate(tmp_path, seq_len=5, device="cpu")


def test_a_run_with_raised_epochs_equals_one_that_was_never_stopped(chats, tokens, tmp_path):
    settings = [*MODEL, "data.seq_len=64", "train.batch=7", "optim.schedule=constant", "optim.warmup=2"]
    words = ["train", "sft", *settings, f"data.path={chats}", f'data.val=["{chats}", "{tokens}"]', "eval.tokens=700"]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    assert "Lower train.batch to take more steps" in rankwise_on_ranks(2, *words, "train.epochs=2", "--out", whole).err
    rankwise_on_ranks(2, *words, "train.epochs=0.7", "--out", resumed)
    rankwise_on_ranks(2, "train", "train.epochs=2", "--out", resumed)
    assert_identical(state(resumed), state(whole))
    assert curve(resumed)[-1] == curve(whole)[-1]
    assert sum(row["trained_tokens"] for row in metrics(resumed)) == 2 * count_trained(CHATS)
    assert api.evaluate(whole, device="cpu").loss == pytest.approx(metrics(whole)[-1]["val_loss"], rel=1e-5)

    with pytest.raises(UserError, match=f"was started with train.steps={last_step(whole)}, not"):
        steps_of(whole, None, {"train.epochs": 1})
    other_masks = write_chat_folder(tmp_path / "other", [(ids, [False] + [True] * len(ids[1:])) for ids, _ in CHATS])
    with pytest.raises(UserError, match="other training data"):
        steps_of(whole, None, {"data.path": other_masks})


def test_epochs_become_steps(chats, tokens, tmp_path):
    sequences = (api.inspect(tokens).train_tokens - 1) // 64
    text = {"data.path": tokens, "train.batch": 1}
    assert steps_of(tmp_path, "tiny", text | {"train.epochs": 3}) == 3 * sequences
    assert steps_of(tmp_path, "tiny", text | {"train.epochs": 1.5, "train.batch": sequences}) == 2
    assert steps_of(tmp_path, "sft", text | {"train.steps": 5}) == 5
    with pytest.raises(UserError, match=r"both steps=5 and epochs=1.0"):
        load_config("sft", {"train.steps": 5, "train.epochs": 1})

    settings = {"data.path": chats, "data.seq_len": 64, "train.epochs": 2.5}
    planned = api.plan("sft", settings, site="snellius-h100")
    assert (planned.steps, planned.epochs) == (steps_of(tmp_path, "sft", settings), 2.5)
    with pytest.raises(UserError, match="needs the size of the data"):
        api.plan("sft", {"model.vocab": 100}, site="snellius-h100")


@pytest.mark.parametrize(("warmup", "steps"), [("0.05", 3), ("0", 0), ("1", 1), ("1e2", 100)])
def test_a_warm_up_below_one_is_a_fraction_of_the_run(warmup, steps):
    assert load_config("sft", {"optim.warmup": warmup}).optim.warmup_steps(60) == steps


def test_a_loss_that_fails_on_untrained_targets_is_refused_only_for_chats(chats, tokens, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "try_out", try_out_here)
    file = tmp_path / "loss.py"
    file.write_text(
        "def loss(model, inputs, targets):\n    return model(inputs).gather(2, targets[..., None]).mean()\n"
    )
    settings = {"train.loss": f"{file}:loss", "model.layers": 1, "train.steps": 3, "train.device": "cpu"}
    assert steps_of(tmp_path / "run", "tiny", settings | {"data.path": tokens}) == 3
    with pytest.raises(UserError, match=r"(?s)loss.py:2: .* not trained is -100"):
        steps_of(tmp_path / "run", "tiny", settings | {"data.path": chats})


@pytest.mark.parametrize("key", ["path", "val"])
def test_chats_in_two_templates_get_a_warning(key, chats, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    other = write_chat_folder(tmp_path / "other", CHATS, VAL_CHATS)
    data = DataConfig.model_validate({"path": str(chats), key: [str(chats), str(other)]})
    open_corpus(data)
    assert "chat template" not in caplog.text
    file = other / "tokenizer_config.json"
    file.write_text(file.read_text().replace("assistant: ", "Assistant: "))
    open_corpus(data)
    assert f"{other} was tokenized with another chat template than {chats}" in caplog.text
