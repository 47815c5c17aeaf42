"""Of the folders that real tools leave, only the training documents are read, and the user is told of the rest."""

import gzip
import json
import shutil
from contextlib import suppress
from pathlib import PurePosixPath
from unittest.mock import Mock

import datasets
import pytest

from rankwise import api
from rankwise.data.selection import find_held_out
from rankwise.errors import JobFailed, UserError
from rankwise.tokenize import pipeline
from tests.data.folders import columnar_file, texts_in
from tests.tiny import write_jsonl

TRAIN = ["one", "two", "three"]


@pytest.fixture
def read(tmp_path_factory, caplog):
    caplog.set_level("INFO", "rankwise")

    def read(*inputs):
        out = tmp_path_factory.mktemp("out")
        api.tokenize(inputs, tokenizer="bytes", out=out, val_fraction=0)
        return texts_in(out)

    return read


def splits(**texts):
    return datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": each}) for name, each in texts.items()})


def fill(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def test_a_saved_data_set_gives_its_training_split_once(tmp_path, read, caplog):
    splits(train=["old", "older"], extra=["gone"]).save_to_disk(tmp_path, num_shards={"train": 2, "extra": 1})
    splits(train=TRAIN, test=["held out"], validation=["tuned on"]).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": row["text"].upper()}).shuffle(seed=0)
    assert len(list(tmp_path.glob("train/*.arrow"))) == 5

    assert read(tmp_path) == TRAIN
    assert "as test or validation data: test/data-00000-of-00001.arrow, validation/data-" in caplog.text
    assert "another version of the data set: extra/data-00000-of-00001.arrow, train/data-00000-of-00002" in caplog.text
    assert read(tmp_path / "**") == read(tmp_path / "train") == TRAIN
    assert read(tmp_path / "test") == ["held out"]
    assert "read with the others" not in caplog.text
    assert read(tmp_path / "test", tmp_path / "train") == ["held out", *TRAIN]
    assert "read with the others" in caplog.text


def test_a_missing_shard_is_named(tmp_path, read, caplog):
    splits(train=TRAIN).save_to_disk(tmp_path, num_shards={"train": 3})
    (tmp_path / "train/data-00001-of-00003.arrow").unlink()
    assert read(tmp_path) == ["one", "three"]
    assert "lacks data-00001-of-00003.arrow" in caplog.text


def test_the_cache_of_datasets_gives_its_training_split_once(tmp_path, read):
    raw = write_jsonl(tmp_path / "a.jsonl", TRAIN)
    files = {"train": str(raw), "test": str(write_jsonl(tmp_path / "b.jsonl", ["held out"]))}
    datasets.DatasetDict.from_json(files, cache_dir=str(tmp_path / "cache")).filter(lambda row: row["text"] != "two")
    fill(tmp_path / "cache", {"downloads/0a1b": raw.read_bytes()})
    assert read(tmp_path / "cache") == TRAIN


DOWNLOAD = {
    "README.md": b"about",
    "corpus.py": b"import datasets",
    "data/train-00000-of-00001.parquet": columnar_file({"text": TRAIN}),
    "data/test-00000-of-00001.parquet": columnar_file({"text": ["held out"]}),
    "raw/all.jsonl": lines(*TRAIN, "held out"),
}


def test_a_download_is_read_as_on_the_hub_and_its_neighbours_are_kept(tmp_path, read, caplog):
    fill(tmp_path / "a", DOWNLOAD)
    fill(tmp_path / "b", {"book.txt": b"mine"})
    assert read(tmp_path) == [*TRAIN, "mine"]
    assert "from its Parquet files: a/raw/all.jsonl" in caplog.text


def test_the_hubs_cache_gives_one_version(tmp_path, read):
    fill(tmp_path, {"blobs/1f": lines(*TRAIN), "blobs/2e": lines("old"), "refs/main": b"bb"})
    for commit, blob in (("aa", "2e"), ("bb", "1f")):
        (tmp_path / "snapshots" / commit).mkdir(parents=True)
        (tmp_path / "snapshots" / commit / "a.jsonl").symlink_to(f"../../blobs/{blob}")
    assert read(tmp_path) == TRAIN
    shutil.rmtree(tmp_path / "refs")
    with pytest.raises(UserError, match="holds 2 versions"):
        read(tmp_path)


def test_sparks_markers_and_unfinished_files_are_not_read(tmp_path, read, caplog):
    junk = ["_SUCCESS", "_committed_12", "_temporary/0/part-00001.json", "_delta_log/0.json", "b.json.part", "get.sh"]
    fill(tmp_path, {"split=train/part-00000.json": lines(*TRAIN), "split=test/part-00000.json": lines("held out")})
    assert read(fill(tmp_path, dict.fromkeys(junk, lines("junk")))) == TRAIN
    assert all(name in caplog.text for name in junk)


def test_a_copy_is_read_once_but_a_namesake_is_no_copy(tmp_path, read, caplog):
    data = datasets.Dataset.from_dict({"id": [1, 2, 3], "text": TRAIN})
    data.to_csv(tmp_path / "a.csv")
    data.to_json(tmp_path / "a.jsonl")
    fill(tmp_path, {"a.jsonl.gz": gzip.compress(lines(*TRAIN)), "b.csv": b"text\nfour", "b.jsonl": lines("five")})
    fill(tmp_path, {"c.parquet": columnar_file({"text": ["six"]})})
    assert read(tmp_path) == [*TRAIN, "four", "five", "six"]
    assert "as copies of files that are read: a.csv, a.jsonl.gz." in caplog.text


def test_code_is_a_corpus_but_a_token_folder_is_not(tmp_path, read):
    fill(tmp_path, {"a.py": b"a", "b.py": b"b", "c.json": b'["c"]'})
    api.tokenize(tmp_path, tokenizer="bytes", out=tmp_path / "tokens", val_fraction=0)
    assert read(tmp_path) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("kept", "held_out"),
    [
        ("wiki.train.raw", "wiki.test.raw wiki.valid.raw"),
        ("input.txt", "val.txt TEST_01.txt dev/a.txt"),
        ("all.jsonl latest.jsonl", "my_test.jsonl holdout.csv.gz"),
        ("my-eval-set-train.arrow", "my-eval-set-test.arrow"),
        ("train/test-tube.txt", "test/train-station.txt"),
        ("emma.txt the-acid-test.txt", ""),
        ("dev/a.jsonl dev/b.jsonl", "dev/test.jsonl"),
        ("test.jsonl validation.jsonl", ""),
    ],
)
def test_splits_are_known_by_their_names(kept, held_out):
    names = [PurePosixPath(name) for name in f"{kept} {held_out}".split()]
    assert [str(name) for name in find_held_out(names)] == held_out.split()


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_token_folder_that_was_started_with_a_test_split_keeps_it(is_finished, tmp_path, caplog, monkeypatch):
    data = fill(tmp_path / "data", {"test/a.jsonl": lines("two"), "train/a.jsonl": lines("one")})
    options = {"tokenizer": "bytes", "out": tmp_path / "old", "val_fraction": 0}
    with monkeypatch.context() as patch, suppress(JobFailed, KeyboardInterrupt):
        if not is_finished:
            patch.setattr(pipeline, "_merge_receipts", Mock(side_effect=KeyboardInterrupt))
        api.tokenize(sorted(data.glob("*/a.jsonl")), **options)  # earlier versions read these files of the folder
    assert (tmp_path / "old" / "manifest.json").exists() == is_finished
    api.tokenize(data, **options)
    assert texts_in(tmp_path / "old") == ["two", "one"]
    assert "so it keeps them: test/a.jsonl. For tokens without them, give another --out." in caplog.text
    with pytest.raises(UserError, match=r"2 files, not 1 \(this command does not read a.jsonl\)"):
        api.tokenize(data / "train", **options)

    for _ in range(2):  # the skipped file has the name and the size of one that is read
        api.tokenize(data, **options | {"out": tmp_path / "new"})
        assert texts_in(tmp_path / "new") == ["one"]


def test_the_name_of_a_skipped_file_stays_on_one_line(tmp_path, read, caplog):
    read(fill(tmp_path, {"a.jsonl": lines("one"), "b\nError: c.bak": b"two"}))
    assert r"b\u000aError: c.bak" in caplog.text


def test_the_name_of_a_broken_file_stays_on_one_line(tmp_path, read):
    with pytest.raises(UserError, match=r"b\\u000aError: c\.jsonl"):
        read(fill(tmp_path, {"b\nError: c.jsonl": lines("one") + b"{broken\n"}))
