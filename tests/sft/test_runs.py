"""Whole runs on chats, through the command line."""

import pytest

from rankwise import api
from rankwise.errors import UserError
from rankwise.recipe import load_config
from rankwise.store.run import RunFolder
from rankwise.train.job import TrainRequest
from rankwise.train.validation import check_request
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
    rankwise_on_ranks(2, *words, "train.epochs=2", "--out", whole)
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
