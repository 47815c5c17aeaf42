import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise import api
from rankwise.data.tokenizer import load_tokenizer
from rankwise.tokenize import engine
from rankwise.tokenize.engine import Engine, EngineName
from tests.data.folders import manifest, shards, use_small_parts
from tests.tiny import write_corpus

PIECES = [
    *"\x04 \t\r\n\u00a0\u3000aZé東😀1٣½'.<",
    "  ",
    "\u180e",
    "\U00011de0",
    "'s",
    "'LL",
    "<|endoftext|>",
    "<|im_start|>",
]


@pytest.fixture(scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def fast(request, published):
    fast = Engine(load_tokenizer(published(request.param)), workers=2)
    fast.try_fastokens()
    return fast


@pytest.mark.slow
@pytest.mark.hub
@settings(max_examples=100)
@given(st.lists(st.text() | st.lists(st.sampled_from(PIECES)).map("".join), min_size=1, max_size=12))
def test_fastokens_is_used_and_gives_the_ids_of_the_reference(fast, texts):
    encoded = fast.encode(texts, None)
    assert fast.name is EngineName.FASTOKENS
    for index, expected in enumerate(fast.tokenizer.encode(texts)):
        assert encoded.ids_of(index).tolist() == expected.tolist()


@pytest.fixture
def tokenize(tmp_path, monkeypatch):
    """Return a function that tokenizes a corpus with a tokenizer that fastokens can load."""
    use_small_parts(monkeypatch)
    load_tokenizer("bytes").save(tmp_path / "tokenizer")
    source = write_corpus(tmp_path / "in.jsonl", 150)
    with source.open("a") as file:
        file.writelines(json.dumps({"text": f"late trouble {number} " * 40}) + "\n" for number in range(80))

    def tokenize(name):
        api.tokenize(source, tokenizer=tmp_path / "tokenizer", out=tmp_path / name)
        return tmp_path / name

    return tokenize


@pytest.mark.parametrize("trigger", ["東京", "trouble"], ids=["in the probes", "late in the corpus"])
def test_after_a_disagreement_nothing_of_the_fast_engine_is_kept(tokenize, trigger, monkeypatch, caplog):
    expected = tokenize("expected")
    load = engine._load_fastokens

    class Faulty:
        def __init__(self, *arguments):
            self.real = load(*arguments)

        def encode_batch_flat(self, texts, **options):
            # One document of each earlier batch is wrong as well, which few samples will show.
            texts = [text.replace(trigger, "?") for text in texts]
            return self.real.encode_batch_flat([*texts[:-1], texts[-1].replace("cat", "cot")], **options)

    monkeypatch.setattr(engine, "_load_fastokens", Faulty)
    out = tokenize("out")
    assert manifest(expected)["engines"] == ["fastokens"]
    assert manifest(out)["engines"] == ["tokenizers"]
    assert shards(out) == shards(expected)
    assert "Hugging Face's tokenizers does the work" in caplog.text
    assert ("tokenized again" in caplog.text) == (trigger == "trouble")


def test_a_tokenizer_that_fastokens_refuses_is_used_with_a_notice(tmp_path, caplog):
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "hi": 1}, "?")).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "in.txt").write_text("hi")
    api.tokenize(tmp_path / "in.txt", tokenizer=tmp_path, out=tmp_path / "out", eos="?", val_fraction=0)
    assert np.fromfile(tmp_path / "out/train-00000.npy", "<u2").tolist() == [1, 0]
    assert "fastokens cannot load" in caplog.text
