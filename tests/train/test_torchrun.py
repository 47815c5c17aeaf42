"""Training under torchrun, where no launcher of ours starts the ranks."""

import shutil

import pytest

from tests.tiny import assert_identical, last_step, saved_steps, state, torchrun, train_words
from tests.train.forked_ranks import call_main, rankwise_on_ranks, run_on_ranks
from tests.train.trainers import ENDLESS

pytestmark = pytest.mark.slow


def test_sigterm_to_torchrun_saves_what_an_undisturbed_run_has(tokens, tmp_path, start):
    run = tmp_path / "run"
    command = start(*train_words(tokens, run, *ENDLESS), program=torchrun(2, "-m", "rankwise"))
    command.until(lambda: last_step(run) >= 3)
    command.process.terminate()
    command.process.wait(60)
    assert saved_steps(run) == [last_step(run)]

    undisturbed = tmp_path / "undisturbed"
    rankwise_on_ranks(2, *train_words(tokens, undisturbed, *ENDLESS, f"train.steps={last_step(run)}"))
    assert_identical(state(run), state(undisturbed))


def test_only_rank_0_reports_the_outcome(tokens, tmp_path):
    first, second = run_on_ranks(2, call_main, train_words(tokens, tmp_path, "train.steps=2"))
    assert [first.value, second.value] == [0, 0]
    assert "finished at step 2" in first.out
    assert second.out == ""


def test_all_ranks_refuse_and_only_rank_0_says_why(finished_run, tokens, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    first, second = run_on_ranks(2, call_main, train_words(tokens, run, "train.seed=5"))
    assert [first.value, second.value] == [2, 2]
    assert "was started with train.seed=1, not 5" in first.err
    assert "train.seed" not in second.err
