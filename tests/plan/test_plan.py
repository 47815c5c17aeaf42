import json
import re
import sys

import pytest

from rankwise import api
from rankwise.core import gpus
from rankwise.recipe import parse_overrides
from tests.tiny import metrics, rankwise


@pytest.fixture
def site(tmp_path):
    def write(*lines):
        (tmp_path / "site.toml").write_text("\n".join(['partition = "gpu"', "gpus_per_node = 4", *lines]))
        return tmp_path / "site.toml"

    return write


def test_a_billion_parameters_on_80m_words_and_four_a100s(site):
    words = ["llama3-1b", "train.batch=16", "data.seq_len=32", "--data-size", "80M words", "--ranks", 4, "--json"]
    program = (sys.executable, "-X", "importtime", "-m", "rankwise")
    done = rankwise("plan", *words, "--site", site('gpu = "a100-40gb"', "cpus_per_gpu = 16"), program=program)
    assert not re.search(r"(?m)\| +torch$", done.err)
    plan = json.loads(done.out)
    advice = " ".join(plan["advice"])
    assert (plan["parameters"], plan["fits"], plan["nodes"]) == (1_235_814_400, True, 1)
    assert plan["gpu_memory_gib"] == pytest.approx(sum(plan["memory_parts_gib"].values()))
    for said in ("fits on one node", "Batch by tokens", "loader workers will not help", "about 200 times too small"):
        assert said in advice
    smaller = parse_overrides([*re.findall(r"(?:model\.\w+|train\.tokens)=\w+(?:\.\d+e\+\d+)?", advice)])
    suggested = api.plan("llama3-1b", smaller, site="snellius-a100", data_size="80M words")
    assert suggested.parameters < 2e7
    assert not re.search("too small|too short|reads its data", " ".join(suggested.advice))


@pytest.mark.parametrize(
    ("recipe", "settings", "ranks", "change"),
    [
        ("olmo2-1b", {"train.micro_batch": 64}, 4, "train.micro_batch="),
        ("olmo2-7b", {"train.parallel": "ddp"}, 16, "train.parallel="),
        ("olmo2-7b", {"train.activation_checkpointing": False, "data.seq_len": 16384}, 32, "checkpointing=true"),
        ("olmo2-7b", {}, 1, "--ranks 4 "),
        ("olmo2-1b", {"data.seq_len": 2**20}, 4, "data.seq_len="),
    ],
)
def test_what_does_not_fit_gets_a_change_that_does(recipe, settings, ranks, change):
    plan = api.plan(recipe, settings, site="snellius-a100", ranks=ranks)
    assert (plan.fits, change in plan.advice[0]) == (False, True)
    words = plan.advice[0].partition("It fits with")[2].rstrip(".").split()
    ranks = int(words[1]) if words[0] == "--ranks" else ranks
    changed = settings | parse_overrides(word for word in words if "=" in word)
    assert api.plan(recipe, changed, site="snellius-a100", ranks=ranks).fits


def test_the_check_before_the_queue_uses_the_same_estimate(tokens, tmp_path):
    settings = {"data.path": tokens, "data.seq_len": 64, "train.batch": 8}
    with pytest.raises(api.UserError, match="It fits with --ranks"):
        api.submit_training("olmo2-7b", settings, out=tmp_path, queueing=api.Queueing("snellius-a100", dry_run=True))


def test_time_and_cost_follow_from_the_mfu(site):
    where = site('gpu = "a100-80gb"', "cost_per_gpu_hour = 2", 'max_time = "10h"')
    plan = api.plan("llama3-1b", site=where, ranks=4, mfu=0.5)
    flops = 6 * plan.parameters + 12 * 16 * 2048 * 4096
    assert plan.hours == pytest.approx(plan.tokens * flops / (4 * 312e12 * 0.5) / 3600, rel=1e-3)
    assert (plan.cost, plan.requeues) == (pytest.approx(8 * plan.hours), plan.hours // 10)
    assert [scale.ranks for scale in plan.scaling] == [2**power for power in range(9)]
    assert plan.scaling[-1].gpu_hours > plan.scaling[0].gpu_hours


def test_an_earlier_run_gives_the_mfu_and_the_data_the_epochs(finished_run, tokens):
    plan = api.plan(finished_run / "config.toml", site="snellius-h100", like=finished_run)
    measured = [row["mfu"] for row in metrics(finished_run)]
    assert min(measured) <= plan.mfu <= max(measured)
    assert plan.epochs == pytest.approx(40 * 7 * 16 / ((tokens / "train-00000.npy").stat().st_size / 2))


def test_a_site_can_describe_any_gpu(site):
    with pytest.raises(api.UserError, match="gpu_memory and gpu_tflops"):
        api.plan("olmo2-1b", site=site('gpu = "RTX 4090"'))
    described = site('gpu = "RTX 4090"', 'gpu_memory = "24G"', "gpu_tflops = 165")
    text = rankwise("plan", "olmo2-1b", "--site", described, "--ranks", 4, "--scaling").out
    assert ("of 24.0 GiB" in text, "nothing was measured" in text) == (True, True)


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("A100", "a100-40gb"),
        ("gpu:a100_80", "a100-80gb"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("gpu:rtxa6000", "a6000-48gb"),
        ("H100 94GB", "h100-94gb"),
        ("NVIDIA H100 80GB HBM3", "h100-80gb"),
        ("NVIDIA H100 PCIe", "h100-pcie-80gb"),
        ("Tesla V100-SXM2-32GB", "v100-32gb"),
        ("NVIDIA L40S", "l40s-48gb"),
        ("h200", "h200-141gb"),
        ("gpu:a100_3g.20gb", None),
        ("NVIDIA A10", None),
        ("a100-64gb", None),
    ],
)
def test_gpus_are_known_by_their_usual_names(name, known):
    assert getattr(gpus.find(name), "name", None) == known


def test_sharding_across_nodes_recomputes_rather_than_gather_for_every_sequence():
    settings = {"train.micro_batch": "auto", "train.parallel": "fsdp"}
    plan = api.plan("olmo2-7b", settings, site="snellius-a100", ranks=16)
    assert (plan.activation_checkpointing, plan.micro_batch > 2) == (True, True)


def test_a_small_step_is_limited_by_the_host_and_not_by_the_gpu(site):
    def plan(gpu, batch):
        return api.plan("fineweb-135m", {"model.vocab": 32768, "train.batch": batch}, site=site(f'gpu = "{gpu}"'))

    small, twice, large = (plan("h100-80gb", batch) for batch in (2, 4, 96))
    assert twice.tokens_per_s == pytest.approx(2 * small.tokens_per_s)  # the step takes as long
    assert plan("h200-nvl-141gb", 2).tokens_per_s == pytest.approx(small.tokens_per_s)  # on a slower GPU too
    assert "kernel launches" in " ".join(small.advice)
    assert "kernel launches" not in " ".join(large.advice)


def test_reducing_in_bf16_is_advised_only_where_the_network_is_the_limit():
    def plan(ranks, precision):
        return api.plan("llama3-1b", {"train.reduce_precision": precision}, site="snellius-h100", ranks=ranks)

    assert "reduce_precision=bf16" in " ".join(plan(256, "fp32").advice)
    assert "reduce_precision=bf16" not in " ".join(plan(4, "fp32").advice + plan(256, "bf16").advice)
    assert plan(256, "bf16").tokens_per_s > 1.2 * plan(256, "fp32").tokens_per_s
