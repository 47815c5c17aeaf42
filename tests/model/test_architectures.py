"""A new dense architecture needs only a row in the table. Mistral, without its sliding window, is the example."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from rankwise import api
from rankwise.core import files
from rankwise.core.architectures import ARCHITECTURES, Architecture, NormPlacement, QkNorm
from rankwise.errors import UserError
from rankwise.model.hf import open_pretrained
from rankwise.model.shape import resolve_shape
from rankwise.model.transformer import Transformer
from rankwise.recipe import load_config
from rankwise.store.checkpoints import Checkpoints, RankFile
from tests.tiny import SETTINGS

MISTRAL = Architecture(
    hf_class="MistralForCausalLM",
    norm=NormPlacement.PRE,
    qk_norm=QkNorm.NONE,
    hf_defaults={"rope_theta": 10_000, "num_key_value_heads": 8, "sliding_window": 4096},
    hf_required={"sliding_window": None},
)


@pytest.fixture
def mistral(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "mistral", MISTRAL)


def build(arch):
    """Return a model with large random weights, so that a wrong or missing norm changes its logits."""
    config = load_config("tiny", SETTINGS | {"model.arch": arch})
    model = Transformer(resolve_shape(config.model, config.data.seq_len, 257))
    torch.manual_seed(0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return model


def save_as_run(model, template, run):
    """Make a run that holds this model. `api.train` would start another process, which does not have the new row."""
    shutil.copytree(template, run)
    manifest = json.loads((run / "run.json").read_text())
    manifest["config"]["model"]["arch"] = model.shape.arch
    (run / "run.json").write_text(json.dumps(manifest))

    checkpoints = Checkpoints(run / "checkpoints")
    step = checkpoints.steps()[-1] + 1
    checkpoints.partial(step).mkdir()
    file = checkpoints.partial(step) / "rank-00000.safetensors"
    save_file(model.weights(), file)
    rows = {name: (0, len(weight)) for name, weight in model.weights().items()}
    checkpoints.commit(step, [RankFile(file.name, file.stat().st_size, files.sha256(file), rows)])


def test_a_name_without_a_row_is_refused():
    with pytest.raises(UserError, match=r"model\.arch=mistral: it should be 'olmo2', 'llama' or 'qwen3'"):
        load_config("tiny", {"model.arch": "mistral"})


@pytest.mark.parametrize("qk_norm", QkNorm)
@pytest.mark.parametrize("norm", NormPlacement)
def test_any_combination_of_norms_builds_and_uses_the_weights_that_its_shape_lists(norm, qk_norm, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "new", Architecture(hf_class="New", norm=norm, qk_norm=qk_norm, hf_defaults={}))
    model = build("new")
    assert {name: tuple(weight.shape) for name, weight in model.weights().items()} == model.shape.tensors()

    tokens = torch.arange(16).view(2, 8)
    objective, _ = model(tokens, tokens)
    objective.backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


def test_a_new_row_is_planned_like_the_architecture_with_the_same_norms(mistral):
    def plan(arch):
        return api.plan("olmo2-1b", {"model.arch": arch, "train.compile": False}, site="snellius-h100", ranks=4)

    assert plan("mistral") == plan("llama")
    assert plan("mistral").gpu_memory_gib < plan("qwen3").gpu_memory_gib


def test_a_new_row_is_exported_and_imported(mistral, finished_run, tmp_path):
    ours = build("mistral")
    save_as_run(ours, finished_run, tmp_path / "run")
    out = api.export(tmp_path / "run", out=tmp_path / "model")

    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert isinstance(theirs, transformers.MistralForCausalLM)
    assert theirs.config.sliding_window is None
    tokens = torch.arange(32).view(2, 16)
    torch.testing.assert_close(theirs(tokens).logits, ours.logits(tokens), rtol=0, atol=1e-4)
    assert resolve_shape(open_pretrained(str(out)).model, seq_len=1) == ours.shape


def test_a_default_that_the_row_turns_off_is_left_to_transformers(mistral, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    assert open_pretrained(str(tmp_path)) is None
