import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.data.batches import PADDING, Batches
from rankwise.data.order import sequence_at
from rankwise.data.rawfiles import open_token_files
from rankwise.data.stream import TokenStream
from rankwise.errors import JobFailed

TOKENS = 403


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """Return a stream of three files, in which token i has the id i."""
    folder = tmp_path_factory.mktemp("counting")
    for number, part in enumerate(np.split(np.arange(TOKENS), [50, 51])):
        np.save(folder / f"{number}.npy", part)
    return TokenStream(open_token_files(sorted(folder.iterdir()), None))


@given(st.integers(1, 700), st.integers(0, 2**40), st.integers(0, 5))
def test_each_epoch_takes_every_sequence_once(sequences, seed, epoch):
    order = [sequence_at(epoch * sequences + index, sequences, seed) for index in range(sequences)]
    assert sorted(order) == list(range(sequences))


def test_epochs_and_seeds_are_shuffled_independently():
    def order(epoch, seed):
        return [sequence_at(epoch * 3000 + index, 3000, seed) for index in range(3000)]

    orders = [order(0, seed=1), order(1, seed=1), order(0, seed=2)]
    correlations = np.corrcoef([*orders, np.roll(orders[0], 1), range(3000)])
    assert np.abs(correlations - np.eye(5)).max() < 0.08


def test_the_order_is_the_one_that_stored_runs_were_trained_in():
    order = [sequence_at(position, 10**12, seed=1) for position in (0, 1, 10**12)]
    assert order == [977373751083, 578352148572, 11566175924]


@given(st.integers(1, 20), st.integers(1, 9), st.integers(1, 6), st.integers(1, 300))
def test_any_number_of_ranks_shares_out_the_same_batch(counting, batch, ranks, micro_batch, step):
    global_batch = Batches(4, batch, batch, TOKENS, 0, 1).train(counting, 7, step)[0]
    slices = [Batches(4, batch, micro_batch, TOKENS, rank, ranks).train(counting, 7, step) for rank in range(ranks)]
    assert len({part.shape for part in slices}) == 1
    assert slices[0].shape[1] <= micro_batch
    rows = [row for row in np.reshape(slices, (-1, 5)).tolist() if row[0] != PADDING]
    assert sorted(rows) == sorted(global_batch.tolist())
    assert all(row == list(range(row[0], row[0] + 5)) for row in rows)


@given(st.integers(1, 500), st.integers(1, 7), st.integers(1, 5))
def test_validation_scores_every_token_once_over_all_ranks(counting, seq_len, ranks, micro_batch):
    parts = [list(Batches(seq_len, 8, micro_batch, TOKENS, r, ranks).validation(counting, 10**6)) for r in range(ranks)]
    targets = np.array(parts)[..., 1:].flatten()  # this also needs all ranks to have equally many micro-batches
    assert sorted(targets[targets != PADDING]) == list(range(1, TOKENS))


def test_a_capped_validation_is_spread_over_the_data(counting):
    (only,) = Batches(10, 4, 4, TOKENS, 0, 1).validation(counting, 40)
    assert only[:, 0].tolist() == [0, 100, 200, 300]


def test_an_id_that_escaped_the_survey_is_named_before_it_reaches_the_model(counting):
    with pytest.raises(JobFailed, match=r"2.npy has the id 400 at token 349"):
        Batches(4, 100, 100, 400, 0, 1).train(counting, 1, 1)
