import json
import shutil

import pytest
import transformers

from rankwise import api
from rankwise.api import UserError, lens
from rankwise.lens.fingerprint import template_fingerprint, tokenizer_fingerprint
from rankwise.lens.source import ModelSource
from tests.lens.fits import fit
from tests.lens.models import FAST, GENERAL, TEMPLATE, make_model, save_model, sentences, write_records

NESTED_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


def with_config(folder, copy, **changes):
    """Copy a model's folder, and change its config."""
    config = shutil.copytree(folder, copy) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return copy


def fingerprint(folder):
    return ModelSource(str(folder)).fingerprint


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma3_text", {"rope_parameters": NESTED_ROPE}),
        ("gemma3_text", {"hidden_activation": "relu"}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": 3.0}),
        ("gemma2", {"query_pre_attn_scalar": 8}),
        ("gpt_neox", {"layer_norm_eps": 0.1}),
        ("gpt_neox", {"use_parallel_residual": False}),
        ("gpt2", {"layer_norm_epsilon": 0.1}),
        ("granite", {"residual_multiplier": 0.25}),
        ("qwen2", {"max_position_embeddings": 512}),
    ],
)
def test_a_setting_that_changes_the_function_changes_the_fingerprint(family, change, tmp_path):
    folder = save_model(make_model(family), tmp_path / "model")
    assert fingerprint(with_config(folder, tmp_path / "changed", **change)) != fingerprint(folder)


@pytest.mark.parametrize("family", [*FAST, *GENERAL, "gemma3_text"])
def test_the_same_model_saved_again_keeps_its_fingerprint(family, tmp_path):
    folder = save_model(make_model(family), tmp_path / "model")
    edited = with_config(folder, tmp_path / "edited", use_cache=False, attention_dropout=0.25, eos_token_id=1, note="a")
    again = save_model(transformers.AutoModelForCausalLM.from_pretrained(edited, dtype="bfloat16"), tmp_path / "again")
    assert fingerprint(folder) == fingerprint(edited) == fingerprint(again)


def test_the_old_format_of_rotary_settings_is_the_same_model(tmp_path):
    folder = save_model(make_model("qwen2"), tmp_path / "model")
    old = {"rope_parameters": None, "rope_scaling": {"type": "yarn", "factor": 4}, "rope_theta": 100}
    config = with_config(folder, tmp_path / "old", **old) / "config.json"
    config.write_text(config.read_text().replace('"rope_parameters": null,', ""))
    assert fingerprint(config.parent) == fingerprint(folder)


def test_another_chat_template_is_refused_except_on_plain_text(model, corpus, fitted, tmp_path):
    other = save_model(make_model("qwen3"), tmp_path / "other", template="Hello. " + TEMPLATE)
    chats = write_records(tmp_path / "a.jsonl", [{"prompt": text, "response": text} for text in sentences(2)])
    fit(model, chats, tmp_path / "a", num_prompts=1)
    fit(other, chats, tmp_path / "b", num_prompts=1)
    with pytest.raises(UserError, match="fitted with the chat template"):
        lens.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "lens.pt")
    with pytest.raises(UserError, match="asks for the chat template"):
        fit(other, chats, tmp_path / "a", num_prompts=2)
    fit(other, corpus, tmp_path / "text", num_prompts=1, offset=12)
    assert lens.merge([fitted, tmp_path / "text"], tmp_path / "lens.pt").prompts == 13


def test_another_tokenizer_is_refused_in_a_merge_and_reported_in_a_reading(model, corpus, fitted, tmp_path, notices):
    file = shutil.copytree(model, tmp_path / "other") / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"normalizer": {"type": "Lowercase"}}))
    fit(model, corpus, tmp_path / "out", num_prompts=1, offset=12, tokenizer=file.parent)
    with pytest.raises(UserError, match="fitted with the tokenizer"):
        lens.merge([fitted, tmp_path / "out"], tmp_path / "lens.pt")
    lens.load(fitted, model, device="cpu")
    assert "another tokenizer" not in notices()
    lens.load(tmp_path / "out", model, device="cpu")
    assert "another tokenizer" in notices()


def test_a_tokenizer_saved_again_or_exported_is_the_same(model, finished_run, tmp_path):
    again = shutil.copytree(model, tmp_path / "again")
    ModelSource(str(model)).tokenizer.save_pretrained(again)
    exported = api.export(finished_run, out=tmp_path / "exported")
    for original, copy in [(model, again), (finished_run, exported)]:
        one = ModelSource(str(original)).tokenizer
        other = ModelSource(str(copy)).tokenizer
        one("A call leaves its settings in the tokenizer.", truncation=True, max_length=3)
        assert tokenizer_fingerprint(one) == tokenizer_fingerprint(other)
        assert template_fingerprint(one) == template_fingerprint(other)
