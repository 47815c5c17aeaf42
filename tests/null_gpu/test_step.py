"""The training step on CUDA: its budgets, its memory against `plan`, and the kernels that it chooses."""

import pytest
import torch

from rankwise.model.attention import causal_attention
from tests.null_gpu.steps import measure_step, measure_steps
from tests.stored_events import events
from tests.tiny import train_words

pytestmark = pytest.mark.null_gpu

LLAMA_PARAMETERS = 1_235_814_400
UNCOMPILED = {"train.compile": False}
KEEPING_NOTHING = {"train.keep_weights": False, "train.keep_gradients": False}


def assert_as_planned(step):
    assert step["syncs"] == 0, step
    assert step["leaked_bytes"] == 0, step
    assert step["planned_gib"] == pytest.approx(step["peak_gib"], rel=0.05), step
    assert step["planned_launches"] == pytest.approx(step["launches"], rel=0.15), step


@pytest.mark.slow
def test_a_step_of_fineweb_135m_stays_within_its_budgets(null_gpu):
    same_model = {"model.size": "135M", "data.seq_len": 256, "train.batch": 24}
    one, four, auto = null_gpu("a6000").call(
        measure_steps, [["fineweb-135m", 1, {}], ["fineweb-135m", 4, {"train.batch": 96}], ["auto", 1, same_model]]
    )
    assert auto["launches"] <= 1.03 * one["launches"]
    for step in (one, four, auto):
        assert step["compiled"]
        assert step["launches"] <= 800
        assert step["peak_gib"] <= 3.2
        assert_as_planned(step)
    assert four["collectives"] == {"all_reduce of 4": 15, "all_gather of 4": 1}  # 14 buckets, the norm, and Muon


@pytest.mark.slow
def test_llama3_1b_exchanges_weights_and_gradients_once_a_step(null_gpu):
    # Four passes and not the recipe's 32: they are all alike, but for the first and the last.
    in_bf16 = {"train.batch": 512, "train.reduce_precision": "bf16"}
    cases = [
        ["llama3-1b", 4, {"train.batch": 32}],
        ["llama3-1b", 256, {"train.batch": 512}],
        ["llama3-1b", 256, in_bf16],
    ]
    four, many, many_in_bf16 = steps = null_gpu("h100").call(measure_steps, cases)
    for step in steps:
        assert step["compiled"]
        assert_as_planned(step)
    assert four["collectives"] == {"all_gather of 4": 17, "reduce_scatter of 4": 17, "all_reduce of 4": 1}
    assert four["peak_gib"] <= 20
    assert many["ring_bytes"] == pytest.approx((2 + 4) * LLAMA_PARAMETERS, rel=0.01)
    assert many_in_bf16["ring_bytes"] == pytest.approx((2 + 2) * LLAMA_PARAMETERS, rel=0.01)


def test_no_layout_waits_for_the_gpu_and_plan_knows_each(null_gpu):
    def case(ranks, parallel, passes, settings=None):
        sizes = {"train.batch": 8 * ranks * passes, "train.micro_batch": 8, "train.parallel": parallel}
        return ["fineweb-135m", ranks, UNCOMPILED | sizes | (settings or {})]

    cases = [
        case(1, "ddp", 2, {"optim.name": "adamw", "model.arch": "llama", "model.tie_embeddings": True}),
        case(1, "ddp", 1, {"train.activation_checkpointing": True, "model.vocab": 50257}),
        case(4, "ddp", 2, {"train.keep_weights": False, "model.arch": "qwen3"}),
        case(4, "ddp", 1, {"train.reduce_precision": "bf16"}),
        case(4, "ddp", 1, {"train.precision": "fp32"}),
        case(256, "ddp", 1),
        case(4, "fsdp", 2),
        case(4, "fsdp", 2, KEEPING_NOTHING),
        case(256, "fsdp", 1, {"optim.name": "adamw"}),
        case(16, "hsdp", 2),
        case(256, "hsdp", 2, KEEPING_NOTHING),
    ]
    steps = null_gpu("h100").call(measure_steps, cases)
    for step in steps:
        assert_as_planned(step)
    assert steps[7]["collectives"]["all_gather of 4"] == 2 * (2 * 12 + 1)
    assert steps[7]["peak_gib"] < steps[6]["peak_gib"]


@pytest.mark.parametrize(
    ("card", "precisions"),
    [("t4", {"auto": "efficient"}), ("a6000", {"auto": "flash", "fp32": "efficient"}), ("h100", {"auto": "flash"})],
)
def test_attention_with_grouped_keys_gets_a_fused_kernel(card, precisions, null_gpu):
    """The fallback keeps every layer's scores: at this length, several times the memory that `plan` counts."""
    settings = UNCOMPILED | {"model.layers": 2, "model.vocab": 1024, "train.batch": 1, "train.parallel": "ddp"}
    cases = [["llama3-1b", 1, settings | {"train.precision": precision}] for precision in precisions]
    for step, kernel in zip(null_gpu(card).call(measure_steps, cases), precisions.values(), strict=True):
        assert step["attention"] == [kernel]
        assert step["planned_gib"] == pytest.approx(step["peak_gib"], rel=0.1)


def choose_attention():
    """Ask which kernel training gets, without running it: cuDNN's cannot run here."""
    torch.nn.functional.scaled_dot_product_attention = torch._fused_sdp_choice
    qkv = torch.empty(2, 256, 12, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True).transpose(1, 2)
    return torch.nn.attention.SDPBackend(causal_attention(*qkv.split([8, 2, 2], dim=1))).name


def test_training_on_an_h100_leaves_cudnn_attention_on(null_gpu):
    assert null_gpu("h100").call(choose_attention, env={"TORCH_CUDNN_SDPA_DEPRIORITIZED": "0"}) == "CUDNN_ATTENTION"


def test_emulated_bf16_trains_uncompiled_and_says_what_to_use(null_gpu, tokens, tmp_path):
    words = train_words(tokens, tmp_path, "train.device=cuda", "train.precision=bf16", "train.compile=true")
    done = null_gpu("t4").rankwise(*words, "train.steps=2")
    assert "only emulates bf16. train.precision=fp32" in done.err
    assert "finished at step 2" in done.out
    assert [event["compiled"] for event in events(tmp_path) if event["event"] == "ready"] == [False]


def step_deterministically():
    step = measure_step("fineweb-135m", 1, UNCOMPILED | {"train.deterministic": True, "model.layers": 2})
    return step | {"deterministic": torch.are_deterministic_algorithms_enabled()}


def test_every_kernel_of_a_step_has_a_deterministic_form(null_gpu):
    """torch raises an error for a kernel that has none."""
    step = null_gpu("h100").call(step_deterministically, env={"TORCH_CUDNN_SDPA_DEPRIORITIZED": "0"})
    assert (step["deterministic"], step["attention"]) == (True, ["flash"])
