import os
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.config import DataConfig
from rankwise.data import stream
from rankwise.data.corpus import open_corpus
from rankwise.errors import UserError
from tests.data.folders import all_ids, open_path


def random_ids(vocab, count=2000, seed=0):
    return np.random.default_rng(seed).integers(vocab, size=count)


@given(st.sampled_from(["<u2", "<u4"]), st.integers(2, 2**18), st.integers(1, 500), st.integers(0, 99))
def test_a_headerless_file_is_read_right_or_refused(tmp_path_factory, dtype, vocab, count, seed):
    path = tmp_path_factory.getbasetemp() / "headerless.npy"
    written = random_ids(vocab, count, seed).astype(dtype)
    written.tofile(path)
    try:
        assert all_ids(open_path(path).train) == written.tolist()
    except UserError as error:
        assert "ambiguous" in str(error)
        assert count < 64 or vocab < 60  # anything like text is not refused
    assert all_ids(open_path(path, dtype=np.dtype(dtype).name).train) == written.tolist()


def test_an_ambiguous_dtype_is_refused(tmp_path):
    random_ids(4).astype("<u4").tofile(tmp_path / "dna.npy")
    with pytest.raises(UserError, match=r"dtype of .*dna.npy is ambiguous.*data.dtype=uint32"):
        open_path(tmp_path / "dna.npy")
    random_ids(50_000).astype("<u2").tofile(tmp_path / "a.npy")
    random_ids(50_000).astype("<u4").tofile(tmp_path / "b.npy")
    with pytest.raises(UserError, match=r"a.npy looks like uint16 and .*b.npy like uint32"):
        open_path(tmp_path)


def test_messages_name_the_dtype_as_the_caller_does(tmp_path):
    random_ids(4).astype("<u4").tofile(tmp_path / "dna.npy")
    with pytest.raises(UserError, match="Give --dtype uint16 or --dtype uint32"):
        open_corpus(DataConfig(path=str(tmp_path)), "--data ", "--dtype ")


def test_a_dtype_against_the_evidence_is_obeyed_with_a_warning(tmp_path, caplog):
    random_ids(50_000).astype("<u4").tofile(tmp_path / "a.npy")
    assert len(open_path(tmp_path, dtype="uint16").train) == 4000
    assert "look like uint32" in caplog.text


@pytest.mark.parametrize("dtype", ["uint8", "<u2", ">u4", "int32", "int64"])
def test_a_true_npy_is_read_by_its_header(dtype, tmp_path):
    np.save(tmp_path / "a.npy", random_ids(200).astype(dtype).reshape(20, 100))
    found = open_path(tmp_path / "a.npy")
    assert all_ids(found.train) == random_ids(200).tolist()
    assert found.vocab == 200
    assert found.val is None


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.ones(9), "float64 values"), (np.array([{}]), "no plain array"), (np.array([3, -100]), "the id -100")],
)
def test_an_npy_that_is_not_token_ids_is_refused(array, message, tmp_path):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(UserError, match=message):
        open_path(tmp_path / "a.npy")


def test_a_folder_or_glob_of_shards_is_one_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "MAX_OPEN_FILES", 2)
    folder = tmp_path / "shards [v1]"
    folder.mkdir()
    for number, part in enumerate(np.split(random_ids(100_000), [700, 700, 701, 1500])):
        part.astype("<u4").tofile(folder / f"eval-free-{number}.npy")
    np.arange(5, dtype="<u4").tofile(folder / "val-0.npy")
    for found in (open_path(folder), open_path(folder / "eval*", val=str(folder / "val-0.npy"))):
        assert all_ids(found.train) == random_ids(100_000).tolist()
        assert all_ids(found.val) == [0, 1, 2, 3, 4]


def test_a_nanogpt_folder_brings_its_characters(tmp_path):
    np.array([0, 1, 2] * 50, "<u2").tofile(tmp_path / "train.bin")
    np.array([2, 1, 0], "<u2").tofile(tmp_path / "val.bin")
    assert open_path(tmp_path).vocab == 50257
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 3, "stoi": {"\n": 0, " ": 1, "é": 2}, "itos": {}}))
    found = open_path(tmp_path)
    assert found.vocab == 3
    assert len(found.train) == 150
    assert found.tokenizer.backend.decode(all_ids(found.val)) == "é \n"
    assert found.tokenizer.encode(["é \n"])[0].tolist() == [2, 1, 0]


def test_meta_pkl_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    random_ids(100).astype("<u2").tofile(tmp_path / "train.bin")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": MakesAFolder()}))
    with pytest.raises(UserError, match=r"asks for posix\.mkdir"):
        open_path(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_cut_shard_is_named(tokens, tmp_path):
    copy = shutil.copytree(tokens, tmp_path / "copy")
    os.truncate(copy / "train-00000.npy", 100)
    with pytest.raises(UserError, match=r"train-00000.npy has 100 of its"):
        open_path(copy)


def test_text_is_not_taken_for_tokens(tmp_path):
    (tmp_path / "book.txt").write_text("some text " * 100)
    for path in (tmp_path, tmp_path / "book.txt"):
        with pytest.raises(UserError, match="rankwise tokenize"):
            open_path(path)


def test_a_long_corpus_is_sampled_from_end_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "SURVEY_BLOCK_TOKENS", 10)
    monkeypatch.setattr(stream, "MAX_SURVEY_BLOCKS", 4)
    np.save(tmp_path / "a.npy", np.arange(1000))
    found = open_path(tmp_path / "a.npy")
    assert found.max_id == 999
    assert found.vocab is None  # a sample may have missed a larger id


@pytest.mark.parametrize(
    ("content", "message"), [(random_ids(50_000).tobytes(), "64-bit"), (b"words " * 99, "holds text")], ids=range(2)
)
def test_other_headerless_contents_are_not_misread(content, message, tmp_path):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(UserError, match=message):
        open_path(tmp_path / "a.bin")


def test_a_glob_does_not_train_on_the_validation_shard(tokens, caplog):
    assert open_path(tokens / "*.npy").train_fingerprint == open_path(tokens).train_fingerprint
    open_path(tokens, val=str(tokens / "train-00000.npy"))
    assert "in data.path and in data.val" in caplog.text
