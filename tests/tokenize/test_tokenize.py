import hashlib
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from rankwise import api
from rankwise.core import hub
from rankwise.data.tokenizer import LEGACY_FILES, character_tokenizer, load_tokenizer
from rankwise.errors import UserError
from rankwise.tokenize import plan
from tests.data.folders import stored_ids
from tests.tiny import snapshot, write_corpus, write_jsonl

AWKWARD = ["  spaces kept \n\n", "naïve 東京 😀\r\n\t", "a literal <|endoftext|> stays text", "word " * 300]


def test_shards_hold_each_document_unaltered_with_its_eos(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "SHARD_TOKENS", 10)
    source = write_jsonl(tmp_path / "in.jsonl", [*AWKWARD, ""])
    made = api.tokenize(source, tokenizer="bytes", out=tmp_path / "out", val_fraction=0)
    assert stored_ids(tmp_path / "out") == [token for text in AWKWARD for token in (*text.encode(), 256)]
    assert made.train_documents == 4
    assert made.val_tokens == 0
    assert made.empty_documents == 1
    shards = json.loads((tmp_path / "out/manifest.json").read_text())["train"]
    assert [shard["file"] for shard in shards] == [f"train-0000{number}.npy" for number in range(4)]
    for shard in shards:
        content = (tmp_path / "out" / shard["file"]).read_bytes()
        assert len(content) == 2 * shard["tokens"]
        assert hashlib.sha256(content).hexdigest() == shard["sha256"]


@pytest.fixture(scope="module")
def saved_bytes(tokens):
    return AutoTokenizer.from_pretrained(tokens)


@given(st.text())
def test_the_saved_byte_tokenizer_gives_bytes_in_transformers(saved_bytes, text):
    assert saved_bytes.encode(text) == list(text.encode())
    assert saved_bytes.decode(list(text.encode())) == text
    assert saved_bytes.eos_token_id == 256


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "eos"),
    [
        ("openai-community/gpt2", 50256),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 2),
        ("google-t5/t5-small", 1),
        ("sentence-transformers/all-MiniLM-L6-v2", 102),  # its tokenizer.json pads and truncates to 128
    ],
)
def test_ids_are_those_of_transformers(name, eos, published, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", AWKWARD)
    api.tokenize(source, tokenizer=published(name), out=tmp_path / "out", val_fraction=0)
    for reference in (AutoTokenizer.from_pretrained(name), AutoTokenizer.from_pretrained(tmp_path / "out")):
        encoded = reference(AWKWARD, add_special_tokens=False, split_special_tokens=True).input_ids
        assert stored_ids(tmp_path / "out") == [token for ids in encoded for token in (*ids, eos)]


@pytest.mark.hub
def test_a_tokenizer_without_tokenizer_json_is_converted(published, tmp_path):
    original = hub.fetch(published("openai-community/gpt2"), ["config.json", *LEGACY_FILES])
    for name in ("config.json", "vocab.json", "merges.txt"):
        shutil.copy(original / name, tmp_path)
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.encode(["Hello world"])[0].tolist() == [15496, 995]
    assert tokenizer.eos == 50256


def test_a_large_vocabulary_is_stored_as_uint32_and_an_eos_of_0_is_an_eos(tmp_path):
    character_tokenizer({"a": 0, "z": 69_999}).save(tmp_path / "wide")
    source = write_jsonl(tmp_path / "in.jsonl", ["z"])
    with pytest.raises(UserError, match="--eos"):
        api.tokenize(source, tokenizer=tmp_path / "wide", out=tmp_path / "out")
    api.tokenize(source, tokenizer=tmp_path / "wide", out=tmp_path / "out", eos=0, val_fraction=0)
    assert np.fromfile(tmp_path / "out/train-00000.npy", "<u4").tolist() == [69_999, 0]


def test_a_single_text_file_still_gets_validation_data(tmp_path):
    text = "".join(f"line {number}\n" for number in range(1000))
    (tmp_path / "book.txt").write_text(text)
    api.tokenize(tmp_path / "book.txt", tokenizer="bytes", out=tmp_path / "out")
    train = bytes(stored_ids(tmp_path / "out", "train")[:-1]).decode()
    val = bytes(stored_ids(tmp_path / "out", "val")[:-1]).decode()
    assert train + val == text
    assert val.startswith("line ")
    assert 0.01 <= len(val) / len(text) <= 0.02


def test_a_finished_folder_is_accepted_only_for_the_same_command(tmp_path):
    source = write_corpus(tmp_path / "in.jsonl")
    out = tmp_path / "out"
    first = api.tokenize(source, tokenizer="bytes", out=out)
    before = snapshot(out)
    assert api.tokenize(source, tokenizer="bytes", out=out) == first
    with pytest.raises(UserError, match="made with --eos 256"):
        api.tokenize(source, tokenizer="bytes", out=out, eos=0)
    with pytest.raises(UserError, match="made with other input"):
        api.tokenize(write_corpus(tmp_path / "other.jsonl", seed=1), tokenizer="bytes", out=out)
    assert snapshot(out) == before
    (out / "val-00000.npy").unlink()
    with pytest.raises(UserError, match=r"val-00000.npy has 0 of its"):
        api.tokenize(source, tokenizer="bytes", out=out)


def test_other_peoples_files_are_not_overwritten(tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    with pytest.raises(UserError, match="not a token folder"):
        api.tokenize(write_corpus(tmp_path / "in.jsonl"), tokenizer="bytes", out=tmp_path)
    assert (tmp_path / "tokenizer.json").read_text() == "mine"


@pytest.mark.parametrize(("content", "message"), [('{"text": "a b"}\n{"te', "line 2"), ("", "no text")])
def test_a_refusal_leaves_no_folder(content, message, tmp_path):
    (tmp_path / "in.jsonl").write_text(content)
    with pytest.raises(UserError, match=message):
        api.tokenize(tmp_path / "in.jsonl", tokenizer="bytes", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
