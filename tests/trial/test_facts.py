"""What the trial says about a model is true."""

import json

import pytest

from rankwise.core.hardware import Hardware
from rankwise.errors import UserError
from rankwise.model.shape import resolve_shape
from rankwise.plan.layout import Layout, choose_layout, explain_unsharded
from rankwise.train.trial.measure import measure
from tests.custom.models import FAMILIES, SMALL, resolve
from tests.trial.code import configure, place_of
from tests.trial.test_mistakes import MLP, NOT_CAUSAL, RETURN, add, before_return

GPU = Hardware("cuda", 2, 2, 2**34, bf16=True)
SHARDED = Layout("cuda", 2, "fsdp", shards=2, micro_batch=1, compile=False, recompute=False)
PENALTY = {"return value": "return value + sum(each.norm() for each in model.parameters())"}


def measure_family(folder, model_type, stored, settings=None):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **stored}))
    return measure(resolve({"model.hf_config": folder} | (settings or {})))


@pytest.mark.parametrize(
    ("changes", "builds_empty"),
    [
        (add("self.register_buffer('table', torch.arange(3.0), persistent=False)"), True),
        (add("self.head.weight.data /= self.head.weight.std().item()"), False),
        (add("self.register_buffer('first', self.head.weight.detach().clone())"), False),
        (add("self.first = [self.head.weight.detach().clone()]"), False),
        (add("self.register_buffer('features', torch.randn(3), persistent=False)"), False),
    ],
)
def test_a_model_builds_empty_only_if_it_is_the_same_then(changes, builds_empty, tmp_path):
    assert measure(configure(tmp_path, changes)).builds_empty == builds_empty


@pytest.mark.parametrize(
    ("changes", "blocks", "reason"),
    [
        ({"x = block(x)": "x = block(block(x))"}, ("blocks.0", "blocks.1"), None),
        ({"x = block(x)": "x = block(x.to(block.out.weight.dtype))"}, ("blocks.0", "blocks.1"), None),
        ({"x = block(x)": "x = block.forward(x)"}, (), "never called"),
        (add("self.blocks[1].out = self.blocks[0].out"), (), "shares parameters"),
        (before_return("x = x @ self.blocks[1].out.weight.data"), ("blocks.0",), None),
        (PENALTY, (), "read outside its forward, at .*mine.py:60"),
        (
            add("self.mix = Experts(width, 2)") | {RETURN: "return self.head(self.mix(x))"},
            ("blocks.0", "blocks.1"),
            None,
        ),
    ],
)
def test_only_blocks_that_fsdp_can_gather_are_kept(changes, blocks, reason, tmp_path):
    facts = measure(configure(tmp_path, changes, ["model.code", "train.loss"]))
    assert facts.blocks == blocks
    if reason:
        assert pytest.RaisesExc(match=reason).matches(Exception(explain_unsharded(facts, SHARDED)))


def test_the_decoders_flops_are_those_of_its_formula_and_a_penalty_keeps_its_layers_gathered(tmp_path):
    config = configure(tmp_path, PENALTY, ["train.loss"], {"model.layers": 2})
    facts = measure(config)
    shape = resolve_shape(config.model, config.data.seq_len)
    assert facts.parameters == shape.parameters
    assert facts.flops == pytest.approx(shape.flops_per_token(config.data.seq_len), rel=0.01)
    assert facts.blocks == ()


EXPERTS = SMALL | {"num_local_experts": 8, "hidden_size": 16, "intermediate_size": 32}


@pytest.mark.parametrize(
    ("model_type", "stored", "has_plain_head", "separates_chats"),
    [
        ("qwen2", FAMILIES["qwen2"], True, True),
        ("gemma3_text", FAMILIES["gemma3_text"] | {"final_logit_softcapping": 1e6}, False, True),
        ("granite", SMALL | {"logits_scaling": 1.000001}, False, True),
        ("phi", SMALL | {"partial_rotary_factor": 0.4}, False, True),  # its head has a bias of zeros
        ("mixtral", EXPERTS, True, True),
        ("mixtral", EXPERTS | {"output_router_logits": True}, False, True),
        ("mamba", {"vocab_size": 257, "hidden_size": 8, "num_hidden_layers": 1, "state_size": 2}, True, False),
    ],
)
def test_the_head_and_the_packing_of_transformers_models(model_type, stored, has_plain_head, separates_chats, tmp_path):
    facts = measure_family(tmp_path, model_type, stored)
    assert (facts.has_plain_head, facts.separates_chats, facts.warnings) == (has_plain_head, separates_chats, ())


def test_a_transformers_model_has_its_own_positions(tmp_path):
    assert measure_family(tmp_path, "gpt2", FAMILIES["gpt2"]).context == 64
    for seq_len in (65, 1024):
        with pytest.raises(UserError, match="only 64 positions"):
            measure_family(tmp_path, "gpt2", FAMILIES["gpt2"], {"data.seq_len": seq_len})


def test_a_model_that_decides_by_values_gets_a_careful_micro_batch(tmp_path):
    config = configure(tmp_path, {MLP: "Experts(width, 4)"}, settings={"train.batch": 1024})
    facts = measure(config)
    assert place_of(tmp_path / "mine.py", "nonzero") in facts.why_memory_is_unknown
    assert choose_layout(config, facts, GPU).micro_batch * config.data.seq_len == 1024


def test_code_that_names_cuda_is_checked_on_the_cpu(tmp_path):
    on_gpu = {"device=ids.device": "device='cuda'", RETURN: "return self.head(x.cuda())"}
    config = configure(tmp_path, on_gpu, settings={"train.device": "auto"})
    facts = measure(config)
    assert facts.has_run
    assert facts.profiles
    choose_layout(config, facts, GPU)
    with pytest.raises(UserError, match=f"{place_of(tmp_path / 'mine.py', 'cuda')} asks for a GPU"):
        choose_layout(config, facts, Hardware("cpu", 1, 1, 2**34))
    with pytest.raises(UserError, match="later tokens"):
        measure(configure(tmp_path, on_gpu | NOT_CAUSAL))


@pytest.mark.parametrize(
    ("changes", "is_built"),
    [
        (before_return("assert x.is_cuda"), True),
        ({"import torch\n": "import torch\ntorch.cuda.set_device(0)\n"}, False),
    ],
)
def test_code_that_cannot_run_without_a_gpu_is_not_refused(changes, is_built, tmp_path):
    config = configure(tmp_path, changes)
    facts = measure(config)
    assert not facts.has_run
    assert (facts.parameters > 0) == is_built
    assert "could not check" in facts.warnings[0]
    assert choose_layout(config, facts, GPU).micro_batch == 4
