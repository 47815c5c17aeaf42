"""No kind of tokenizer loses text without a warning, and a long text gets the ids that it has in one piece."""

import random
from functools import cache

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from rankwise import api
from rankwise.data import long_texts
from rankwise.data.loss import changes
from rankwise.data.tokenizer import Tokenizer
from rankwise.tokenize.engine import Engine
from tests.data.folders import shards
from tests.tiny import write_jsonl

LINES = [f"day {day} the river stood at {day * 37 % 101} inches by the mill aaaaaaaa" for day in range(100)]
SPECIAL = {"special_tokens": ["</s>", "<unk>"], "show_progress": False}
BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False)
SENTENCEPIECE = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])


@cache
def definition(kind):
    all_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    bpe = trainers.BpeTrainer(**SPECIAL)
    words = pre_tokenizers.Whitespace()
    marked = pre_tokenizers.Metaspace()
    with_bytes = trainers.BpeTrainer(vocab_size=330, special_tokens=all_bytes, show_progress=False)
    model, pre_tokenizer, trainer = {
        "bytes": (models.BPE(), BYTE_LEVEL, trainers.BpeTrainer(initial_alphabet=BYTE_LEVEL.alphabet(), **SPECIAL)),
        "some bytes": (models.BPE(), BYTE_LEVEL, bpe),
        "characters": (models.BPE(), None, trainers.BpeTrainer(vocab_size=60, **SPECIAL)),
        "suffix": (models.BPE(), words, trainers.BpeTrainer(end_of_word_suffix="_", **SPECIAL)),
        "fallback": (models.BPE(byte_fallback=True), None, with_bytes),
        "unknown": (models.BPE(unk_token="<unk>"), marked, bpe),
        "unigram": (models.Unigram(), marked, trainers.UnigramTrainer(unk_token="<unk>", **SPECIAL)),
        "pieces": (models.WordPiece(unk_token="<unk>"), words, trainers.WordPieceTrainer(**SPECIAL)),
        "words": (models.WordLevel(unk_token="<unk>"), words, trainers.WordLevelTrainer(**SPECIAL)),
    }[kind]
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizer
    backend.normalizer = SENTENCEPIECE if kind == "fallback" else None
    backend.train_from_iterator(LINES, trainer)
    return backend.to_str()


def trained(kind):
    return tokenizers.Tokenizer.from_str(definition(kind))


def engine_for(backend):
    engine = Engine(Tokenizer("mine", backend, eos=0), workers=2)
    engine.try_fastokens()
    return engine


@pytest.mark.parametrize(
    ("kind", "text", "losses", "example"),
    [
        ("bytes", "the 河水\x04\n", {}, None),
        ("fallback", " the 河水\x04\n", {}, None),
        ("some bytes", "the 河 river 河!", {"dropped_characters": 3}, "'河', '!'"),
        ("characters", "the 河 river 河!", {"dropped_characters": 3}, "'河', '!'"),
        ("suffix", "riv river", {"dropped_characters": 1}, "'v'"),
        ("unknown", "the 河 river", {"unknown_tokens": 1}, "'河'"),
        ("unigram", "the 河水 river", {"unknown_tokens": 1}, "'河水'"),
        ("pieces", "the " + "a" * 101, {"unknown_tokens": 1}, "'aaaa"),
        ("words", "the rivers stood", {"unknown_tokens": 1}, "'rivers'"),
    ],
)
def test_lost_text_is_counted_and_shown_once(kind, text, losses, example, caplog):
    engine = engine_for(trained(kind))
    assert engine.encode(LINES, 0).losses == {}
    assert "The tokenizer mine" not in caplog.text
    for _ in range(2):
        assert engine.encode([*LINES, text], 0).losses == losses
    assert caplog.text.count("The tokenizer mine") == len(losses)
    assert example is None or f"such as {example}" in caplog.text


@pytest.mark.parametrize(
    ("part", "step", "text", "shown"),
    [
        ("normalizer", normalizers.Lowercase(), "the Town", "(Lowercase), as from 'the Town' to 'the town'"),
        ("normalizer", normalizers.NFC(), "e\u0301", r"'e\u0301' to '\xe9'"),
        ("normalizer", normalizers.NFKC(), "x²", r"'x\xb2' to 'x2'"),
        ("normalizer", normalizers.Replace("#", ""), "a#b", "'a#b' to 'ab'"),
        ("pre_tokenizer", pre_tokenizers.WhitespaceSplit(), "a\nb", r"words, such as '\n'"),
        ("pre_tokenizer", pre_tokenizers.Punctuation("removed"), "a, b", "words, such as ','"),
        ("pre_tokenizer", pre_tokenizers.Split(tokenizers.Regex(r"\w+"), "removed", invert=True), "a+b", "as '+'"),
    ],
)
def test_changed_text_is_shown_however_late_it_comes(part, step, text, shown, caplog, monkeypatch):
    monkeypatch.setattr(changes, "FULLY_CHECKED_CHARS", 100)
    backend = trained("bytes")
    backend.add_tokens([tokenizers.AddedToken("[Marker]", normalized=False)])
    setattr(backend, part, step if part == "normalizer" else pre_tokenizers.Sequence([step, BYTE_LEVEL]))
    engine = engine_for(backend)
    engine.encode([*LINES, "a[Marker]"], None)
    assert "The tokenizer mine" not in caplog.text
    engine.encode([text], None)
    assert shown in caplog.text


def test_dropout_is_switched_off(tmp_path, caplog):
    source = write_jsonl(tmp_path / "in.jsonl", LINES)
    backend = trained("bytes")
    for name, dropout in (("plain", None), ("dropout", 0.5)):
        backend.model.dropout = dropout
        backend.save(str(tmp_path / f"{name}.json"))
        api.tokenize(source, tokenizer=tmp_path / f"{name}.json", out=tmp_path / name)
    assert shards(tmp_path / "dropout") == shards(tmp_path / "plain")
    assert "BPE dropout" in caplog.text
    assert "fastokens" not in caplog.text


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(long_texts, "WINDOW_CHARS", 1500)
    monkeypatch.setattr(long_texts, "OVERLAP_CHARS", 300)


@pytest.mark.parametrize("kind", ["bytes", "characters", "suffix", "fallback", "unknown", "unigram", "pieces", "words"])
def test_a_long_text_gets_the_ids_that_it_has_in_one_piece(kind, small_windows, monkeypatch, caplog):
    backend = trained(kind)
    words = [*" ".join(LINES[:9]).split(), " ", "  ", "\n\n", "河水", "😀", "." * 40]
    draw = random.Random(0)
    texts = ["short", " ".join(draw.choices(words, k=5000)), "", "".join(draw.choices(words, k=5000))]
    engine = engine_for(backend)
    lengths = []
    encode_short = engine._encode_short
    monkeypatch.setattr(engine, "_encode_short", lambda texts: lengths.extend(map(len, texts)) or encode_short(texts))
    encoded = engine.encode(texts, None)
    assert [encoded.ids_of(index).tolist() for index in range(4)] == [backend.encode(text).ids for text in texts]
    assert max(lengths) < 2000
    assert "in pieces" not in caplog.text


def test_a_long_run_of_one_character_is_cut_where_its_tokens_are(small_windows):
    backend = trained("bytes")
    text = "the" + "a" * 9001
    assert engine_for(backend).encode([text], None).ids.tolist() == backend.encode(text).ids


def test_a_text_that_cannot_be_cut_exactly_is_still_complete(small_windows, caplog):
    backend = trained("bytes")
    from_the_right = pre_tokenizers.Split(tokenizers.Regex("a{3}(?=(a{3})*$)"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([from_the_right, BYTE_LEVEL])
    ids = Engine(Tokenizer("mine", backend, eos=0), workers=2).encode(["a" * 2000], None).ids
    assert "".join(map(backend.id_to_token, ids.tolist())) == "a" * 2000
    assert "encoded in pieces" in caplog.text
