import shutil

import pytest
import torch
import transformers

from rankwise.api import UserError, lens
from rankwise.core import device as devices
from rankwise.model.load import cast_linear_layers, load_model, pick_device
from tests.lens.models import make_model, save_model, sentences
from tests.tiny import write_jsonl


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    return save_model(make_model("qwen3"), tmp_path_factory.mktemp("saved") / "qwen3")


@pytest.fixture
def two_gpus(monkeypatch):
    """Pretend that two GPUs are visible, as far as choosing one goes."""
    monkeypatch.setattr(devices, "count_gpus", lambda: 2)
    monkeypatch.setattr(devices, "check_build", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)


def remove_head(folder):
    make_model("qwen3").model.save_pretrained(folder)


def truncate_weights(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])


def remove_weights(folder):
    (folder / "model.safetensors").unlink()


def remove_config(folder):
    (folder / "config.json").unlink()


def make_encoder_decoder(folder):
    transformers.T5Config().save_pretrained(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (remove_head, "lacks the weight lm_head"),
        (truncate_weights, "did not load"),
        (remove_weights, "model.safetensors"),
        (remove_config, "neither a run"),
        (make_encoder_decoder, "not a decoder"),
    ],
)
def test_generate_and_the_lens_refuse_the_same_models(damage, message, saved_model, tmp_path):
    folder = shutil.copytree(saved_model, tmp_path / "model")
    damage(folder)
    with pytest.raises(UserError, match=message):
        load_model(str(folder), device="cpu")
    corpus = write_jsonl(tmp_path / "text.jsonl", sentences(1))
    with pytest.raises(UserError, match=message):
        lens.fit(folder, corpus, tmp_path / "out", lens.Options(num_prompts=1, device="cpu"))


def test_only_a_run_has_steps(saved_model):
    with pytest.raises(UserError, match="is not a run"):
        load_model(str(saved_model), step=10, device="cpu")


def test_a_model_can_be_loaded_for_one_gpu(saved_model, two_gpus):
    assert load_model(str(saved_model), device="cuda:1").device == torch.device("cuda:1")
    with pytest.raises(UserError, match="The last one is cuda:1"):
        load_model(str(saved_model), device="cuda:2")
    with pytest.raises(UserError, match="not a device"):
        load_model(str(saved_model), device="gpu")


def test_shards_take_the_gpus_in_turn_unless_one_is_named(two_gpus):
    assert [pick_device("auto", shard).index for shard in range(3)] == [0, 1, 0]
    assert pick_device("cuda:1", shard=0).index == 1
    assert pick_device("cpu", shard=1) == torch.device("cpu")


@pytest.mark.parametrize("tied", [False, True])
def test_weights_cast_once_give_the_logits_that_autocast_gives(tied):
    model = make_model("qwen3", tie_word_embeddings=tied).eval().requires_grad_(False)
    ids = torch.arange(12)[None]
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(ids).logits
        cast_linear_layers(model)
        assert torch.equal(model(ids).logits, expected)
    assert model.get_output_embeddings().weight.dtype == torch.bfloat16
    assert model.get_input_embeddings().weight.dtype == torch.float32


def test_the_soft_cap_of_gemma_2s_attention_is_applied(tmp_path):
    model = make_model("gemma2", attn_logit_softcapping=0.5).eval()
    folder = save_model(model, tmp_path / "gemma")
    ids = torch.arange(20)[None]
    model.set_attn_implementation("eager")
    expected = model(ids).logits
    torch.testing.assert_close(load_model(str(folder), device="cpu").model(ids).logits, expected)
