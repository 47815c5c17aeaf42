import json
import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from rankwise import api
from rankwise.cli import main
from rankwise.data.tokenizer import load_tokenizer
from rankwise.errors import UserError
from rankwise.evaluation.token_bytes import measure_token_bytes
from tests.tiny import WORDS, metrics, write_corpus


def test_a_run_is_scored_as_its_training_validated_it(finished_run, capsys):
    assert main(["eval", str(finished_run), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["step"] == 40
    assert result["loss"] == pytest.approx(metrics(finished_run)[-1]["val_loss"], abs=1e-5)
    assert api.evaluate(finished_run, step=30).loss != result["loss"]


@pytest.mark.parametrize(("seq_len", "batch"), [(16, None), (7, 3)])
def test_every_token_but_the_first_is_scored_as_transformers_would(exported, tokens, seq_len, batch):
    ids = torch.from_numpy(np.fromfile(tokens / "val-00000.npy", "<u2").astype(np.int64))
    model = transformers.AutoModelForCausalLM.from_pretrained(exported)
    nats = 0.0
    for first in range(0, len(ids) - 1, seq_len):
        window = ids[first : first + seq_len + 1]
        logits = model(window[None, :-1]).logits[0]
        nats += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    result = api.evaluate(exported, data=tokens, max_tokens=0, seq_len=seq_len, batch=batch)
    size = int((ids[1:] < 256).sum())  # EOS stands for no text
    assert result.tokens == len(ids) - 1
    assert result.bytes == size
    assert result.loss == pytest.approx(nats / result.tokens, rel=1e-5)
    assert result.perplexity == pytest.approx(math.exp(nats / result.tokens), rel=1e-5)
    assert result.bits_per_byte == pytest.approx(nats / math.log(2) / size, rel=1e-5)


def train_tokenizer(kind, folder):
    if kind == "sentencepiece":
        pieces = [f"<0x{byte:02X}>" for byte in range(256)]
        alphabet = []
        tokenizer = Tokenizer(models.BPE(byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    else:
        pieces = []
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=["</s>", *pieces], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([" ".join(WORDS)], trainer)
    definition = json.loads(tokenizer.to_str())
    del definition["added_tokens"][1:]  # the byte pieces become ordinary tokens
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    return load_tokenizer(str(folder))


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_tokens_count_for_the_bytes_of_their_text(kind, tmp_path):
    tokenizer = train_tokenizer(kind, tmp_path)
    token_bytes = measure_token_bytes(tokenizer, tokenizer.vocab)

    @given(st.lists(st.sampled_from([*WORDS, " ", "\n", "日本", "🙂"])).map("".join))
    def check(rest):
        ids = np.array([tokenizer.eos, *tokenizer.backend.encode(f"a{rest}").ids, tokenizer.eos])
        assert token_bytes.count(ids[:-1], ids[1:]) == len(f"a{rest}".encode())

    check()


def test_tokens_of_another_tokenizer_are_refused(finished_run, tmp_path):
    train_tokenizer("byte-level", tmp_path)
    api.tokenize(write_corpus(tmp_path / "text.jsonl"), tokenizer=tmp_path, out=tmp_path / "tokens", workers=1)
    with pytest.raises(UserError, match=f"Tokenize the text again, with --tokenizer {finished_run}/tokenizer"):
        api.evaluate(finished_run, data=tmp_path / "tokens")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--step 7", "[30, 40]"),
        ("--data nowhere", "nowhere"),
        ("--batch 0", "--batch 0 should be a whole number, 1 or more"),
        ("--limit 3", "--limit 3 does nothing without --tasks"),
        ("--tasks nowhere.yaml", "no task file or folder nowhere.yaml"),
    ],
)
def test_bad_input_gets_one_line(finished_run, words, message, capsys):
    assert main(["eval", str(finished_run), *words.split()]) == 2
    output = capsys.readouterr()
    assert output.out == ""
    assert message in output.err
    assert output.err.count("\n") == 1
