"""Reading a token folder of chats."""

import pickle

import pytest

from rankwise.data.chat_folder import is_chat_folder, open_chat_folder
from rankwise.errors import UserError
from tests.data.chat_folders import TEMPLATE, random_chats, write_chat_folder


def test_chats_are_read_back_across_shards_and_after_pickling(tmp_path):
    written = random_chats(25)
    assert not is_chat_folder(tmp_path)
    folder = open_chat_folder(write_chat_folder(tmp_path, written, chats_per_shard=7))
    assert is_chat_folder(tmp_path)
    assert folder.tokenizer.settings["chat_template"] == TEMPLATE
    assert len(folder.val) == len(folder.val.lengths) == 0
    folder.train.read(0)
    chats = pickle.loads(pickle.dumps(folder)).train
    assert chats.lengths.tolist() == [len(ids) for ids, _ in written]
    assert chats.trained_counts.tolist() == [sum(mask) for _, mask in written]
    assert [tuple(part.tolist() for part in chats.read(index)) for index in range(len(chats))] == written


def test_a_short_shard_and_a_damaged_table_are_refused(tmp_path):
    shard = write_chat_folder(tmp_path, random_chats(5)) / "train-00000.chats"
    content = shard.read_bytes()
    shard.write_bytes(content[:-8] + bytes(8))
    with pytest.raises(UserError, match="is damaged"):
        open_chat_folder(tmp_path).train.read(0)
    shard.write_bytes(content[:-8])
    with pytest.raises(UserError, match="of its"):
        open_chat_folder(tmp_path)
