"""Our shards in other tools, their shards in ours, and `inspect` on both."""

import json
import os
import shutil
import struct
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise import api
from rankwise.cli import main
from rankwise.errors import UserError
from tests.data.folders import all_ids, manifest, open_path, use_small_parts
from tests.tiny import REPOSITORY, rankwise, write_corpus, write_jsonl

OLMO_CORE = REPOSITORY / ".venv/olmo-core"
READ_WITH_OLMO_CORE = """
import json, sys
from olmo_core.data import NumpyFSLDatasetConfig, TokenizerConfig

tokenizer = TokenizerConfig(vocab_size=257, eos_token_id=256, pad_token_id=256)
config = NumpyFSLDatasetConfig.glob(sys.argv[1], sequence_length=64, tokenizer=tokenizer, work_dir=sys.argv[2],
                                    dtype="uint16")
dataset = config.build()
dataset.prepare()
print(json.dumps([dataset[index]["input_ids"].tolist() for index in range(len(dataset))]))
"""
DOCUMENTS = st.lists(st.lists(st.integers(0, 127), max_size=9), min_size=1, max_size=5)


@pytest.mark.slow
def test_olmo_core_reads_the_same_tokens(tmp_path, monkeypatch):
    if not OLMO_CORE.exists():
        if os.environ.get("CI"):
            pytest.fail("needs `make .venv/olmo-core/ready`")
        pytest.skip("needs `make .venv/olmo-core/ready`")
    use_small_parts(monkeypatch)
    api.tokenize(write_corpus(tmp_path / "in.jsonl"), tokenizer="bytes", out=tmp_path / "out")
    program = [sys.executable, "-c", READ_WITH_OLMO_CORE]
    env = {"PYTHONPATH": str(OLMO_CORE)}
    theirs = json.loads(rankwise(tmp_path / "out/train-*.npy", tmp_path / "work", program=program, env=env).out)
    ours = open_path(tmp_path / "out").train
    expected = []
    first = 0
    for file in ours.files:  # OLMo-core drops what is left of each file after its last complete sequence
        expected += ours.read(first, file.tokens // 64 * 64).reshape(-1, 64).tolist()
        first += file.tokens
    assert len(ours.files) > 2
    assert theirs == expected


def write_llmc(path, ids, magic=20240520, version=1, dtype="<u2"):
    path.write_bytes(struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + np.array(ids, dtype).tobytes())
    return path


def write_megatron(stem, documents, code=8, dtype="<u2"):
    lengths = np.array([len(ids) for ids in documents], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(documents), len(documents) + 1)
    starts = np.arange(len(documents) + 1, dtype="<i8")
    stem.with_name(f"{stem.name}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + starts.tobytes())
    np.array([token for ids in documents for token in ids], dtype).tofile(f"{stem}.bin")


@settings(max_examples=25)
@given(DOCUMENTS, st.sampled_from([(20240520, 1, "<u2"), (20240801, 7, "<u4")]))
def test_llmc_shards_are_read_by_their_headers(tmp_path_factory, parts, kind):
    folder = tmp_path_factory.mktemp("llmc")
    for number, ids in enumerate(parts):
        write_llmc(folder / f"fineweb_train_{number:06}.bin", ids, *kind)
    write_llmc(folder / "fineweb_val_000000.bin", [5, 6], *kind)
    found = open_path(folder)
    assert all_ids(found.train) == [token for ids in parts for token in ids]
    assert all_ids(found.val) == [5, 6]


@settings(max_examples=25)
@given(DOCUMENTS, st.sampled_from([(8, "<u2"), (4, "<i4"), (1, "u1")]), st.sampled_from(["", ".bin", ".idx", "*"]))
def test_a_megatron_pair_is_read_by_any_of_its_names(tmp_path_factory, documents, kind, ending):
    folder = tmp_path_factory.mktemp("megatron")
    write_megatron(folder / "web.v1_text_document", documents, *kind)
    for path in (folder, folder / f"web.v1_text_document{ending}"):
        assert all_ids(open_path(path).train) == [token for ids in documents for token in ids]


def test_cut_or_foreign_shards_are_refused(tmp_path):
    os.truncate(write_llmc(tmp_path / "cut.bin", range(9)), 1030)
    write_llmc(tmp_path / "new.bin", range(9), version=9)
    for stem, code in (("short", 8), ("index", 8), ("floats", 7)):
        write_megatron(tmp_path / stem, [[1, 2, 3], [4]], code)
    os.truncate(tmp_path / "short.bin", 6)
    os.truncate(tmp_path / "index.idx", 40)
    for name, message in [
        ("cut.bin", "according to its llm.c header it has 9 uint16 ids"),
        ("new.bin", "unknown version 9"),
        ("short", "according to short.idx it has 4 uint16 ids"),
        ("index", "too short for its 2 sequences"),
        ("floats", "not a Megatron index of token ids"),
    ]:
        with pytest.raises(UserError, match=message):
            open_path(tmp_path / name)


def test_inspect_shows_the_contents_and_keeps_escapes_from_the_terminal(tmp_path, capsys):
    source = write_jsonl(tmp_path / "in.jsonl", ["é \x1b[2J[red]", "", "b"])
    api.tokenize(source, tokenizer="bytes", out=tmp_path / "out", val_fraction=0)
    assert main(["inspect", str(tmp_path / "out")]) == 0
    shown = capsys.readouterr().out
    for part in ("15 tokens in 2 documents", "1 empty", "uint16", "bytes, 257 ids, EOS 256", "checksums verified"):
        assert part in shown
    assert r"'é \x1b[2J[red]<|endoftext|>b<|endoftext|>'" in shown
    assert main(["inspect", str(write_llmc(tmp_path / "a.bin", [*b"hi"])), "--tokenizer", "bytes", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["sample"] == "hi"
    assert report["verified"] is False


def test_inspect_finds_one_changed_bit(tokens, tmp_path):
    shard = shutil.copytree(tokens, tmp_path / "copy") / manifest(tokens)["val"][0]["file"]
    shard.write_bytes(bytes([shard.read_bytes()[0] ^ 1]) + shard.read_bytes()[1:])
    with pytest.raises(UserError, match=r"1 of its 2 shards fail their checksum \(val-00000.npy\)"):
        api.inspect(tmp_path / "copy")


def test_inspect_counts_and_verifies_each_folder_of_a_glob(tokens, tmp_path):
    for name in "ab":
        shard = shutil.copytree(tokens, tmp_path / name) / "val-00000.npy"
    both = api.inspect(tmp_path / "*")
    assert both.verified
    assert both.counts.train_documents == 2 * api.inspect(tokens).counts.train_documents
    shard.write_bytes(shard.read_bytes()[2:4] + bytes(shard.stat().st_size - 2))
    with pytest.raises(UserError, match="/b is damaged"):
        api.inspect(tmp_path / "*")


def test_inspect_refuses_a_tokenizer_that_lacks_the_ids_and_a_path_that_is_not_there(tmp_path):
    np.save(tmp_path / "a.npy", np.array([3, 2**40]))
    with pytest.raises(UserError, match="outside the 257 ids of bytes"):
        api.inspect(tmp_path / "a.npy", tokenizer="bytes")
    with pytest.raises(UserError, match="matches no file"):
        api.inspect("~no-such-user/tokens")
