import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise import api
from rankwise.config import DataConfig
from rankwise.data.batches import PADDING, Batches
from rankwise.data.corpus import open_corpus
from rankwise.data.mixture import assign_corpus
from rankwise.data.tokenizer import character_tokenizer
from rankwise.errors import UserError
from rankwise.recipe import load_config, parse_overrides
from tests.tiny import SETTINGS, curve, write_corpus, write_jsonl


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Write three corpora of 10, 25 and 3 sequences of 4 tokens. The ids of corpus k count up from 1000 * k."""
    folder = tmp_path_factory.mktemp("mixed")
    for number, tokens in enumerate((43, 101, 14)):
        np.save(folder / f"{number}.npy", 1000 * number + np.arange(tokens))
    return [str(path) for path in sorted(folder.iterdir())]


@pytest.fixture(scope="module")
def mixed(paths):
    return open_corpus(DataConfig(path=paths, weights=[0.5, 0.2, 0.3], seq_len=4)).train


@given(st.lists(st.integers(1, 50), min_size=1, max_size=6))
def test_every_corpus_stays_near_its_share_and_misses_no_turn(weights):
    turns = Counter()
    for position in range(2 * sum(weights)):
        corpus, turn = assign_corpus(position, weights)
        assert turn == turns[corpus]
        assert abs(turn - position * weights[corpus] / sum(weights)) <= len(weights)
        turns[corpus] += 1
    assert [turns[corpus] for corpus in range(len(weights))] == [2 * weight for weight in weights]


def test_the_mix_is_the_one_that_stored_runs_were_trained_in():
    assert [assign_corpus(position, [5, 2, 3])[0] for position in range(10)] == [2, 0, 2, 0, 1, 0, 2, 0, 1, 0]


@settings(max_examples=10)
@given(st.integers(0, 2**40))
def test_each_corpus_goes_through_complete_epochs_of_its_own(mixed, seed):
    rows = Batches(4, 500, 500, 3000, 0, 1).train(mixed, seed, 1)[0]
    assert (np.diff(rows) == 1).all()
    expected = {}
    for corpus, sequences, epochs in [(0, 10, 25), (1, 25, 4), (2, 3, 50)]:
        for sequence in range(sequences):
            expected[1000 * corpus + 4 * sequence] = epochs
    assert Counter(rows[:, 0].tolist()) == expected


@given(st.integers(1, 20), st.integers(1, 9), st.integers(1, 10**9))
def test_any_number_of_ranks_shares_out_the_same_mixed_batch(mixed, batch, ranks, step):
    global_batch = Batches(4, batch, batch, 3000, 0, 1).train(mixed, 7, step)[0]
    sent = pickle.loads(pickle.dumps(mixed))  # as it reaches a rank
    slices = [Batches(4, batch, 2, 3000, rank, ranks).train(sent, 7, step) for rank in range(ranks)]
    rows = [row for row in np.reshape(slices, (-1, 5)).tolist() if row[0] != PADDING]
    assert sorted(rows) == sorted(global_batch.tolist())


def test_bad_mixtures_are_refused(paths, tokens, tmp_path):
    character_tokenizer({"a": 0}).save(tmp_path)
    api.tokenize(write_jsonl(tmp_path / "a.jsonl", ["a" * 300]), tokenizer=tmp_path, out=tmp_path / "other", eos=0)
    for keys, message in [
        ({"path": paths, "weights": [1, 2]}, "2 numbers, but data.path has 3 paths"),
        ({"path": paths, "weights": [1, 2, 3], "seq_len": 14}, "2.npy has 14 training tokens"),
        ({"path": [str(tokens), str(tmp_path / "other")]}, "Use one tokenizer"),
    ]:
        with pytest.raises(UserError, match=message):
            open_corpus(DataConfig(**keys))
    for text in ("[1, 0]", "a,b", "nan", ""):
        with pytest.raises(UserError, match=r"data\.weights"):
            load_config("tiny", parse_overrides([f"data.weights={text}"]))
    assert load_config("tiny", parse_overrides(["data.weights=[.7, 3]"])).data.weights == [0.7, 3]


@pytest.mark.slow
def test_a_run_trains_on_a_mixture_and_keeps_its_weights(tokens, tmp_path):
    api.tokenize(write_corpus(tmp_path / "b.jsonl", seed=1), tokenizer="bytes", out=tmp_path / "b")
    overrides = SETTINGS | {"data.path": [tokens, tmp_path / "b"], "data.weights": [3, 1], "train.steps": 3}
    api.train("tiny", overrides, out=tmp_path / "run")
    assert "val_loss" in curve(tmp_path / "run")[2]
    assert api.train(out=tmp_path / "run").step == 3
    with pytest.raises(UserError, match=r"data.weights=\[3.0, 1.0\], not \[1.0, 1.0\]"):
        api.train("tiny", overrides | {"data.weights": [1, 1]}, out=tmp_path / "run")
