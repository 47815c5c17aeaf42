"""Tokens that change under a job, or that fail their checksum, are never trained on."""

import os
import pickle
import shutil

import numpy as np
import pytest

from rankwise import api
from rankwise.data import checksums
from rankwise.data.chat_folder import open_chat_folder
from rankwise.data.stream import TokenStream
from rankwise.errors import JobFailed, UserError
from tests.data.chat_folders import random_chats, write_chat_folder
from tests.data.folders import open_path, use_small_parts
from tests.tiny import SETTINGS, write_corpus

SHARD = "train-00000.npy"


def flip(path):
    np.memmap(path, "u1")[8] ^= 1
    os.utime(path, ns=(0, 10**9))  # the clock may not have ticked since the file was written


def append(path):
    with path.open("ab") as file:
        file.write(bytes(8))


def cut(path):
    os.truncate(path, 1000)


def replace(path):
    flip(shutil.copyfile(path, path.with_name("new")))
    path.with_name("new").replace(path)


CHANGES = [(flip, "rewritten"), (append, "rewritten"), (cut, "shorter"), (replace, "rewritten"), (os.unlink, "deleted")]


@pytest.fixture
def copy(tokens, tmp_path):
    return shutil.copytree(tokens, tmp_path / "tokens")


def in_a_rank(data):
    return pickle.loads(pickle.dumps(data))


@pytest.mark.parametrize("name", ["", SHARD], ids=["token folder", "bare file"])
@pytest.mark.parametrize(("change", "message"), CHANGES)
def test_a_rank_reads_nothing_of_a_file_that_changed_after_the_start(name, change, message, copy):
    stream = open_path(copy / name).train
    change(copy / SHARD)
    with pytest.raises(JobFailed, match=rf"{SHARD} has .*{message}") as failure:
        in_a_rank(stream).read(0, 10)
    assert failure.value.verdict.cause == "data-changed"


def test_a_change_between_two_reads_of_chats_is_noticed(tmp_path):
    chats = in_a_rank(open_chat_folder(write_chat_folder(tmp_path, random_chats(5))).train)
    chats.read(0)
    flip(tmp_path / "train-00000.chats")
    with pytest.raises(JobFailed, match="rewritten"):
        chats.read(0)


def test_a_shard_that_was_only_touched_is_read_on(copy):
    stream = in_a_rank(open_path(copy).train)
    before = stream.read(0, 100)
    os.utime(copy / SHARD, ns=(0, 10**9))
    assert (stream.read(0, 100) == before).all()


def test_every_shard_may_be_touched_again_and_again(tmp_path, monkeypatch):
    use_small_parts(monkeypatch)
    api.tokenize(write_corpus(tmp_path / "in.jsonl", 200), tokenizer="bytes", out=tmp_path / "out")
    stream = open_path(tmp_path / "out").train
    before = stream.read(0, len(stream))
    for seconds in (2, 3):
        for shard in stream.files:
            os.utime(shard.path, (seconds, seconds))
        assert (stream.read(0, len(stream)) == before).all()
    flip(stream.files[-1].path)
    with pytest.raises(JobFailed, match="rewritten"):
        stream.read(0, len(stream))


def test_a_touch_of_a_file_without_a_checksum_asks_only_for_a_resume(copy):
    stream = open_path(copy / SHARD).train
    os.utime(copy / SHARD, ns=(0, 10**9))
    with pytest.raises(JobFailed) as failure:
        stream.read(0, 10)
    assert failure.value.verdict.fix.startswith("If it was only touched, run the same command to resume.")


def test_a_run_ends_with_one_sentence_when_its_tokens_are_cut(copy, tmp_path, monkeypatch):
    pickle_for_rank = TokenStream.__reduce__

    def cut_as_the_rank_starts(stream):
        cut(copy / SHARD)
        return pickle_for_rank(stream)

    monkeypatch.setattr(TokenStream, "__reduce__", cut_as_the_rank_starts)
    with pytest.raises(JobFailed, match=rf"{SHARD}\s+has\s+become\s+shorter") as failure:
        api.train("tiny", SETTINGS | {"data.path": copy}, out=tmp_path / "run")
    assert "raceback" not in str(failure.value)
    assert api.status(tmp_path / "run")[0].attempts == ["data-changed"]


@pytest.mark.parametrize("shard", [SHARD, "val-00000.npy"])
def test_no_command_uses_a_shard_that_fails_its_checksum(shard, copy, tokens, finished_run, tmp_path):
    flip(copy / shard)
    settings = SETTINGS | {"data.path": copy}
    out = tmp_path / "out"
    commands = [
        lambda: api.train("tiny", settings, out=out),
        lambda: api.train("tiny", settings | {"data.path": [tokens, copy], "data.weights": [1, 1]}, out=out),
        lambda: api.sweep("tiny", settings, grid={"train.seed": [1, 2]}, out=out),
        lambda: api.evaluate(finished_run, data=copy),
        lambda: api.tokenize(tokens.parent / "text.jsonl", tokenizer="bytes", out=copy, val_fraction=0.1),
    ]
    for command in commands:
        with pytest.raises(UserError, match=f"{shard} is damaged"):
            command()
        assert not out.exists()


def test_a_damaged_chat_is_refused(tmp_path):
    flip(write_chat_folder(tmp_path / "chats", random_chats(50)) / "train-00000.chats")
    with pytest.raises(UserError, match=r"train-00000\.chats is damaged"):
        api.train("tiny", SETTINGS | {"data.path": tmp_path / "chats", "data.seq_len": 512}, out=tmp_path / "run")


def test_of_a_large_folder_the_shard_that_changed_last_is_checked(tmp_path, monkeypatch):
    use_small_parts(monkeypatch)
    api.tokenize(write_corpus(tmp_path / "in.jsonl", 200), tokenizer="bytes", out=tmp_path / "out")
    shards = open_path(tmp_path / "out").train.files
    monkeypatch.setattr(checksums, "QUICK_CHECK_BYTES", max(shard.stamp.size for shard in shards))
    middle = shards[len(shards) // 2]
    flip(middle.path)
    assert len(checksums.choose_for_quick_check(shards)) < len(shards) / 2
    with pytest.raises(UserError, match=f"{middle.path.name} is damaged"):
        checksums.refuse_damaged(shards)
