"""Compares import and export with the real transformers, for every architecture."""

import json

import pytest
import torch
import transformers

from rankwise import api
from rankwise.core.architectures import ARCHITECTURES
from rankwise.errors import JobFailed, UserError
from rankwise.model import convert, weights
from rankwise.model.hf import hf_name, open_pretrained
from rankwise.model.shape import resolve_shape
from rankwise.model.trained import open_run
from rankwise.model.transformer import Transformer
from tests.tiny import SETTINGS, metrics, snapshot, write_jsonl

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES = {
    "olmo2": {"model_type": "olmo2", "num_key_value_heads": 4},
    "olmo2-grouped-tied": {"model_type": "olmo2", "tie_word_embeddings": True},
    "llama": {"model_type": "llama"},
    "llama3": {"model_type": "llama", "rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 12},
}
INPUTS = torch.randint(257, (2, 90), generator=torch.Generator().manual_seed(0))


def save_reference(folder, **options):
    """Save and return a model with sharp attention and uneven norm weights, so that no mistake cancels out."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 257, "eos_token_id": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(**(sizes | heads | options))
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for weight in model.parameters():
        is_norm = weight.ndim == 1
        torch.nn.init.normal_(weight, mean=1.0 if is_norm else 0.0, std=0.3)
    model.save_pretrained(folder, max_shard_size="40KB")
    return model


def import_model(name):
    source = open_pretrained(str(name))
    model = Transformer(resolve_shape(source.model, 1))
    rows = {key: weights.Rows(weight, 0) for key, weight in model.weights().items()}
    weights.load(rows, source.tensors, hf_name)
    return model


def test_every_architecture_is_compared_with_transformers():
    assert {options["model_type"] for options in FAMILIES.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("family", FAMILIES)
def test_import_matches_transformers(family, tmp_path):
    theirs = save_reference(tmp_path, **FAMILIES[family])
    ours = import_model(tmp_path)
    torch.testing.assert_close(ours.logits(INPUTS), theirs(INPUTS).logits, rtol=0, atol=1e-4)
    assert {name: tuple(weight.shape) for name, weight in ours.weights().items()} == ours.shape.tensors()


@pytest.mark.slow
@pytest.mark.parametrize(("family", "ranks", "parallel"), [("llama3", 1, "ddp"), ("qwen3", 2, "fsdp")])
def test_init_from_then_export_gives_the_model_back(family, ranks, parallel, tokens, tmp_path):
    theirs = save_reference(tmp_path / "source", **FAMILIES[family])
    frozen = {"train.steps": 1, "optim.lr": 0, "optim.muon_lr": 0, "train.device": "cpu", "train.parallel": parallel}
    settings = frozen | {"data.path": tokens, "model.init_from": tmp_path / "source"}
    api.train("tiny", settings, out=tmp_path / "run", ranks=ranks)
    (tmp_path / "source").rename(tmp_path / "gone")  # a resume needs only the run folder
    assert api.train("tiny", settings, out=tmp_path / "run").state == "finished"
    again = transformers.AutoModelForCausalLM.from_pretrained(api.export(tmp_path / "run", out=tmp_path / "model"))
    torch.testing.assert_close(again(INPUTS).logits, theirs(INPUTS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "change", [{"model_type": "gpt2"}, {"attention_bias": True}, {"rope_scaling": {"type": "yarn", "factor": 4}}]
)
def test_a_model_that_ours_would_compute_differently_is_left_to_transformers(change, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | change))
    assert open_pretrained(str(tmp_path)) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"bits": 4}}, "is quantized"),
        ({"intermediate_size": 64}, r"down_proj.weight is \(32, 48\)"),
        ({"num_hidden_layers": 1}, "no such weight"),
        ({"num_hidden_layers": 3}, "is missing"),
    ],
)
def test_weights_that_do_not_match_their_config_are_refused(change, message, tmp_path):
    save_reference(tmp_path, model_type="llama")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(UserError, match=message):
        open_pretrained(str(tmp_path))


def test_a_shape_that_contradicts_init_from_is_refused(tokens, tmp_path):
    save_reference(tmp_path / "source", model_type="llama")
    settings = {"data.path": tokens, "model.init_from": tmp_path / "source", "model.width": 64}
    with pytest.raises(UserError, match=r"model.width=64, but .* has 32"):
        api.train("tiny", settings, out=tmp_path)


def test_an_export_loads_with_the_auto_classes(finished_run, tmp_path):
    out = api.export(finished_run, out=tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    ids = tokenizer("the naïve cat", return_tensors="pt").input_ids
    assert ids[0].tolist() == list("the naïve cat".encode())
    assert model.config.eos_token_id == tokenizer.eos_token_id == 256
    torch.testing.assert_close(model(ids).logits, open_run(finished_run).model.logits(ids), rtol=0, atol=1e-4)
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1  # colleagues can read the weights too


def test_an_export_overwrites_nothing(finished_run, tmp_path):
    api.export(finished_run, out=tmp_path, step=30)
    before = snapshot(tmp_path)
    api.export(finished_run, out=tmp_path, step=30)
    with pytest.raises(UserError, match="not empty"):
        api.export(finished_run, out=tmp_path)
    assert snapshot(tmp_path) == before


def test_an_export_that_disagrees_with_transformers_is_not_kept(finished_run, tmp_path, monkeypatch):
    original = convert.to_hf_config
    monkeypatch.setattr(convert, "to_hf_config", lambda *args: original(*args) | {"rope_theta": 10.0})
    with pytest.raises(JobFailed, match="logits differ"):
        api.export(finished_run, out=tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_is_imported_continued_and_exported(published, tokens, tmp_path):
    name = published("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        torch.testing.assert_close(import_model(name).logits(INPUTS), theirs(INPUTS).logits, rtol=0, atol=1e-4)

    settings = {key: value for key, value in SETTINGS.items() if not key.startswith("model.")}
    settings |= {"model.init_from": name, "train.steps": 1, "train.batch": 2, "optim.name": "adamw", "optim.lr": 1e-4}
    with pytest.raises(UserError, match="giving that model as --tokenizer"):
        api.train("tiny", settings | {"data.path": tokens}, out=tmp_path / "run")
    text = write_jsonl(tmp_path / "in.jsonl", ["The capital of France is Paris, and the capital of Italy is Rome."] * 9)
    api.tokenize(text, tokenizer=name, out=tmp_path / "tokens", val_fraction=0)
    api.train("tiny", settings | {"data.path": tmp_path / "tokens"}, out=tmp_path / "run")
    assert metrics(tmp_path / "run")[0]["loss"] < 5  # a fresh model starts at 10.8

    out = api.export(tmp_path / "run", out=tmp_path / "model")
    assert "Paris" in api.generate(out, "The capital of France is", temperature=0, max_tokens=5)
    chat = [{"role": "user", "content": "Hi"}]
    ours = transformers.AutoTokenizer.from_pretrained(out)
    original = transformers.AutoTokenizer.from_pretrained(name)
    assert ours.apply_chat_template(chat) == original.apply_chat_template(chat)
