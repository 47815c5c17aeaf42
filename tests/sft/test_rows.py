"""The packing of chats, their order, and each rank's share of a batch."""

import pickle
from bisect import bisect_left, insort
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.config import DataConfig
from rankwise.data.batches import PADDING, Batches
from rankwise.data.chat_batches import ChatBatches
from rankwise.data.corpus import arrange_chats, open_corpus
from rankwise.data.packing import count_rows, pack
from rankwise.errors import JobFailed, UserError
from rankwise.model.packed_kernels import group_chats
from tests.data.chat_folders import random_chats, write_chat_folder
from tests.sft.steps import chat_numbers

CHATS = random_chats(70, longest=30)
VAL_CHATS = random_chats(25, seed=1, longest=30)
SEQ_LEN = 40


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_folder(tmp_path_factory.mktemp("chats"), CHATS, VAL_CHATS, chats_per_shard=30)


def open_data(path, may_pack=True, **settings):
    paths = [str(each) for each in path] if isinstance(path, list) else str(path)
    return arrange_chats(open_corpus(DataConfig(path=paths, **{"seq_len": SEQ_LEN} | settings)), may_pack=may_pack)


def reader(batch, micro_batch, rank=0, ranks=1, vocab=257):
    return ChatBatches(Batches(SEQ_LEN, batch, micro_batch, vocab, rank, ranks))


def pieces_of(micro_batches):
    """Cut the rows where the positions restart. Return each piece's inputs and targets, up to its last target."""
    pieces = []
    for rows in micro_batches:
        for inputs, targets, positions in zip(*rows, strict=True):
            for start, end in pairwise([*np.flatnonzero(positions == 0), SEQ_LEN]):
                assert positions[start:end].tolist() == list(range(end - start))
                for last in np.flatnonzero(targets[start:end] != PADDING)[-1:]:
                    piece = slice(start, start + last + 1)
                    pieces.append((inputs[piece].tolist(), targets[piece].tolist()))
    return sorted(pieces)


def expected_pieces(chats):
    return sorted((ids[:-1], np.where(mask, ids, PADDING)[1:].tolist()) for ids, mask in chats)


def best_fit_decreasing(lengths, capacity):
    spaces = []
    for length in sorted(lengths, reverse=True):
        index = bisect_left(spaces, length)
        insort(spaces, (spaces.pop(index) if index < len(spaces) else capacity) - length)
    return len(spaces)


@given(st.lists(st.integers(1, 150), max_size=200), st.integers(150, 400))
def test_packing_places_every_chat_and_overfills_no_row(lengths, capacity):
    placed = Counter()
    for pattern in pack(Counter(lengths), capacity):
        assert sum(pattern.lengths.elements()) <= capacity
        placed.update(list(pattern.lengths.elements()) * pattern.rows)
    assert placed == Counter(lengths)


@pytest.mark.parametrize(("median", "spread", "capacity"), [(200, 0.3, 512), (340, 0.1, 1024), (1000, 0.5, 4096)])
def test_rows_are_95_percent_full_and_no_more_than_by_best_fit_decreasing(median, spread, capacity):
    lengths = np.random.default_rng(0).lognormal(np.log(median), spread, 1000).astype(int).clip(max=capacity).tolist()
    rows = count_rows(pack(Counter(lengths), capacity))
    assert sum(lengths) >= 0.95 * rows * capacity
    assert rows <= best_fit_decreasing(lengths, capacity)


def test_the_rows_are_those_that_stored_runs_were_trained_on(tmp_path):
    lengths = [3 + number * 7 % 23 for number in range(40)]
    write_chat_folder(tmp_path, [([1] * length, [False] + [True] * (length - 1)) for length in lengths])
    data = open_data(tmp_path).train
    assert [chat_numbers(data, 2, seed=1, step=step) for step in (1, 9)] == [[26, 35, 36, 25], [36, 25, 16, 22]]


@given(st.integers(1, 90), st.integers(0, 2**40), st.booleans())
def test_each_epoch_has_every_chat_once_in_a_new_order(folder, batch, seed, may_pack):
    data = open_data(folder, may_pack).train
    steps = data.count_epoch_steps(batch)
    epochs = []
    for first in (1, steps + 1):
        sizes = [len(data.positions_of(step, batch)) for step in range(first, first + steps)]
        assert max(sizes) <= min(batch, min(sizes) + 1)
        epochs.append([each for step in range(first, first + steps) for each in chat_numbers(data, batch, seed, step)])
        assert sorted(epochs[-1]) == list(range(len(CHATS)))
    assert epochs[0] != epochs[1]


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 6), st.integers(1, 30))
def test_any_number_of_ranks_shares_out_the_same_chats(folder, batch, ranks, micro_batch, step):
    data = open_data(folder).train
    sent = pickle.loads(pickle.dumps(data))
    shares = [reader(batch, micro_batch, rank, ranks).train(sent, 7, step) for rank in range(ranks)]
    assert len({np.shape(share) for share in shares}) == 1
    chats = [CHATS[number] for number in chat_numbers(data, batch, 7, step)]
    assert pieces_of(rows for share in shares for rows in share) == expected_pieces(chats)


@given(st.integers(1, 7), st.integers(1, 5), st.booleans())
def test_validation_has_every_chat_once_over_all_ranks(folder, ranks, micro_batch, may_pack):
    data = open_data(folder, may_pack).val
    shares = [list(reader(8, micro_batch, rank, ranks).validation(data, 10**6)) for rank in range(ranks)]
    assert len({len(share) for share in shares}) == 1
    assert pieces_of(rows for share in shares for rows in share) == expected_pieces(VAL_CHATS)


def test_chats_are_mixed_with_plain_text(folder, tokens):
    chat_pieces = expected_pieces(CHATS)
    sequences = (len(open_data(tokens).train) - 1) // SEQ_LEN
    corpus = open_data([tokens, folder])
    assert "chat_template" in corpus.tokenizer.settings
    pieces = pieces_of(reader(10**4, 50).train(corpus.train, 1, 1))
    assert [piece for piece in pieces if piece in chat_pieces] == chat_pieces
    texts = [piece for piece in pieces if piece not in chat_pieces]
    assert len({tuple(inputs) for inputs, _ in texts}) == len(texts) == sequences
    assert all(len(inputs) == SEQ_LEN and inputs[1:] == targets[:-1] for inputs, targets in texts)

    chat_rows = open_data(folder).train.count_rows()
    weighted = open_data([tokens, folder], weights=[1, 2]).train
    pieces = pieces_of(reader(3 * chat_rows, 50).train(weighted, 1, 1))
    assert [piece for piece in pieces if piece in chat_pieces] == sorted(2 * chat_pieces)
    assert len(pieces) == 2 * len(CHATS) + chat_rows


def test_another_mask_is_other_data(tmp_path):
    ids, mask = [1, 2, 3, 256], [False, False, True, True]
    one = open_data(write_chat_folder(tmp_path / "one", [(ids, mask)], [(ids, mask)]))
    moved = open_data(write_chat_folder(tmp_path / "moved", [(ids, mask)], [(ids, mask)]))
    changed = (ids, [False, True, False, True])
    other = open_data(write_chat_folder(tmp_path / "other", [changed], [changed]))
    assert one.train_fingerprint == moved.train_fingerprint != other.train_fingerprint
    assert one.val_fingerprint == moved.val_fingerprint != other.val_fingerprint


def test_long_chats_are_counted_and_too_many_are_refused(tmp_path, caplog):
    chats = [([1] * length, [False] + [True] * (length - 1)) for length in (11, 21, 31, 41)]
    write_chat_folder(tmp_path, chats, val=chats[2:])
    corpus = open_data(tmp_path, seq_len=20)
    assert sorted(chat_numbers(corpus.train, 8, 1, 1)) == [0, 1]
    assert corpus.val is None
    assert f"2 of the 4 training chats in {tmp_path} are longer than data.seq_len=20, and are left out" in caplog.text
    assert "70.0% of the trained tokens. With data.seq_len=40 all of them fit" in caplog.text
    assert "2 of the 2 validation chats" in caplog.text
    with pytest.raises(UserError, match=r"3 of the 4 .* with data.seq_len=20 half of them do"):
        open_data(tmp_path, seq_len=19)


def test_an_id_outside_the_vocabulary_never_reaches_the_model(folder):
    with pytest.raises(JobFailed, match="has the id 256, outside the vocabulary of 256"):
        reader(4, 4, vocab=256).train(open_data(folder).train, 1, 1)


@given(st.lists(st.sampled_from([1, 2, 5, 300]), min_size=1))
def test_the_calls_of_the_efficient_kernel_cover_all_chats_in_bounded_memory(lengths):
    groups = list(group_chats([0, *np.cumsum(lengths).tolist()]))
    assert [chat for first, stop, _ in groups for chat in range(first, stop)] == list(range(len(lengths)))
    for first, stop, longest in groups:
        assert longest == max(lengths[first:stop])
        assert (stop - first) * longest <= 2 * sum(lengths)
