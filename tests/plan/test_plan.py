import json
import re
import sys
from dataclasses import replace

import pytest

from rankwise import api, cli
from rankwise.core import gpus
from rankwise.core.hardware import Hardware
from rankwise.model.measured import MeasuredModel
from rankwise.plan.layout import best_layout
from rankwise.plan.speed import Machines, gpu_seconds
from rankwise.recipe import load_config, parse_overrides
from tests.data.chat_folders import random_chats, write_chat_folder
from tests.tiny import metrics, rankwise

SMALL_DATA = {"train.batch": 16, "data.seq_len": 32}


@pytest.fixture
def site(tmp_path):
    """Return a function that writes a site file with four GPUs per node, and with any further lines."""

    def write(*lines):
        path = tmp_path / "site.toml"
        path.write_text("\n".join(['partition = "gpu"', "gpus_per_node = 4", *lines]))
        return path

    return write


def advice_of(plan):
    return " ".join(plan.advice)


def test_the_command_prints_json_without_importing_torch(site):
    program = (sys.executable, "-X", "importtime", "-m", "rankwise")
    done = rankwise("plan", "llama3-1b", "--ranks", 4, "--json", "--site", site('gpu = "a100-40gb"'), program=program)
    assert not re.search(r"(?m)\| +torch$", done.err)
    plan = json.loads(done.out)
    assert plan["parameters"] == 1_235_814_400
    assert plan["fits"]
    assert plan["nodes"] == 1
    assert plan["gpu_memory_gib"] == pytest.approx(sum(plan["memory_parts_gib"].values()))


def test_a_billion_parameters_on_80m_words_get_advice_that_solves_the_problem():
    advice = advice_of(api.plan("llama3-1b", SMALL_DATA, site="snellius-a100", ranks=4, data_size="80M words"))
    assert "fits on one node" in advice
    assert "Batch by tokens" in advice
    assert "loader workers will not help" in advice
    assert "about 200 times too small" in advice

    overrides = parse_overrides(re.findall(r"(?:model\.\w+|train\.tokens)=\w+(?:\.\d+e\+\d+)?", advice))
    suggested = api.plan("llama3-1b", overrides, site="snellius-a100", data_size="80M words")
    assert suggested.parameters < 2e7
    assert not re.search("too small|too short|reads its data", advice_of(suggested))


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
def test_a_run_that_does_not_fit_gets_a_change_that_makes_it_fit(recipe, settings, ranks, change):
    plan = api.plan(recipe, settings, site="snellius-a100", ranks=ranks)
    assert not plan.fits
    assert change in plan.advice[0]

    words = plan.advice[0].partition("It fits with")[2].rstrip(".").split()
    if words[0] == "--ranks":
        ranks = int(words[1])
        words = words[2:]
    assert api.plan(recipe, settings | parse_overrides(words), site="snellius-a100", ranks=ranks).fits


def test_the_check_before_a_submission_uses_the_same_estimate(tokens, tmp_path):
    settings = {"data.path": tokens, "data.seq_len": 64, "train.batch": 8}
    with pytest.raises(api.UserError, match="It fits with --ranks"):
        api.submit_training("olmo2-7b", settings, out=tmp_path, queueing=api.Queueing("snellius-a100", dry_run=True))


def test_time_and_cost_follow_from_the_mfu(site):
    path = site('gpu = "a100-80gb"', "cost_per_gpu_hour = 2", 'max_time = "10h"')
    plan = api.plan("llama3-1b", site=path, ranks=4, mfu=0.5)
    flops_per_token = 6 * plan.parameters + 12 * 16 * 2048 * 4096
    flops_per_second = 4 * 312e12 * 0.5
    assert plan.hours == pytest.approx(plan.tokens * flops_per_token / flops_per_second / 3600, rel=1e-3)
    assert plan.cost == pytest.approx(2 * 4 * plan.hours)
    assert plan.requeues == plan.hours // 10
    assert [scale.ranks for scale in plan.scaling] == [1, 2, 4, 8, 16, 32, 64, 128, 256]
    assert plan.scaling[-1].gpu_hours > plan.scaling[0].gpu_hours


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mfu": 35}, "Write 35% as 0.35"),
        ({"mfu": 1}, "more than this layout could reach"),
        ({"mfu": 0.3, "like": "run"}, "only one of them"),
        ({"data_size": "lots"}, "not an amount"),
        ({"data_size": "0"}, "not an amount"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(api.UserError, match=message):
        api.plan("llama3-1b", site="snellius-h100", **options)


def test_an_earlier_run_gives_the_mfu_and_the_data_gives_the_epochs(finished_run, tokens):
    plan = api.plan(finished_run / "config.toml", site="snellius-h100", like=finished_run)
    measured = [row["mfu"] for row in metrics(finished_run)]
    assert min(measured) <= plan.mfu <= max(measured)
    data_tokens = (tokens / "train-00000.npy").stat().st_size / 2
    assert plan.epochs == pytest.approx(40 * 7 * 16 / data_tokens)


def test_a_site_can_describe_any_gpu(site, capsys):
    with pytest.raises(api.UserError, match="gpu_memory and gpu_tflops"):
        api.plan("olmo2-1b", site=site('gpu = "RTX 4090"'))

    described = site('gpu = "RTX 4090"', 'gpu_memory = "24G"', "gpu_tflops = 165")
    assert cli.main(["plan", "olmo2-1b", "--site", str(described), "--ranks", "4", "--scaling"]) == 0
    text = capsys.readouterr().out
    assert "of 24.0 GiB" in text
    assert "GPU-HOURS" in text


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
    ],
)
def test_gpus_are_known_by_their_usual_names(name, known):
    assert gpus.find(name).name == known


@pytest.mark.parametrize("name", ["gpu:a100_3g.20gb", "NVIDIA A10", "a100-64gb"])
def test_a_similar_name_is_not_taken_for_a_known_gpu(name):
    assert gpus.find(name) is None


def test_a_pcie_card_has_a_slower_link():
    assert gpus.find("a100-pcie-40gb").link_gb_per_s == gpus.PCIE


def test_sharding_across_nodes_prefers_recomputing_to_a_tiny_micro_batch():
    settings = {"train.micro_batch": "auto", "train.parallel": "fsdp"}
    plan = api.plan("olmo2-7b", settings, site="snellius-a100", ranks=16)
    assert plan.activation_checkpointing
    assert plan.micro_batch > 2


def test_a_small_step_is_limited_by_the_host_and_not_by_the_gpu(site):
    def plan(gpu, batch):
        return api.plan("fineweb-135m", {"model.vocab": 32768, "train.batch": batch}, site=site(f'gpu = "{gpu}"'))

    small = plan("h100-80gb", batch=2)
    twice_the_batch = plan("h100-80gb", batch=4)
    slower_gpu = plan("h200-nvl-141gb", batch=2)
    assert twice_the_batch.tokens_per_s == pytest.approx(2 * small.tokens_per_s)
    assert slower_gpu.tokens_per_s == pytest.approx(small.tokens_per_s)
    assert "kernel launches" in advice_of(small)
    assert "kernel launches" not in advice_of(plan("h100-80gb", batch=96))


def test_reducing_in_bf16_is_advised_only_where_the_network_is_the_limit():
    def plan(ranks, precision):
        return api.plan("llama3-1b", {"train.reduce_precision": precision}, site="snellius-h100", ranks=ranks)

    in_fp32 = plan(256, "fp32")
    in_bf16 = plan(256, "bf16")
    assert "reduce_precision=bf16" in advice_of(in_fp32)
    assert "reduce_precision=bf16" not in advice_of(in_bf16)
    assert "reduce_precision=bf16" not in advice_of(plan(4, "fp32"))
    assert in_bf16.tokens_per_s > 1.2 * in_fp32.tokens_per_s


def test_a_gpu_takes_the_place_of_a_site(site, capsys):
    plan = api.plan("llama3-1b", gpu="A100 80GB", ranks=4)
    on_site = api.plan("llama3-1b", site=site('gpu = "a100-80gb"'), ranks=4)
    assert (plan.gpu, plan.hours, plan.settings) == ("a100-80gb", on_site.hours, on_site.settings)
    assert (plan.cost, plan.requeues) == (None, None)
    assert cli.main(["plan", "llama3-1b", "--gpu", "h100", "--gpus", "16"]) == 0
    text = capsys.readouterr().out
    assert "16 x h100-80gb on 2 nodes" in text
    assert "assumes nodes of 8 GPUs" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs --site, or --gpu with one of v100-16gb"),
        ({"gpu": "h100", "site": "snellius-h100"}, "only one of them"),
        ({"gpu": "a100-64gb"}, "is not known. Did you mean a100-"),
        ({"gpu": ""}, "is not known"),
        ({"gpu": "4"}, "number of GPUs with --ranks"),
        ({"gpu": "h100", "ranks": 12}, "multiple of 8"),
    ],
)
def test_a_bad_choice_of_gpu_is_refused(options, message):
    with pytest.raises(api.UserError, match=message):
        api.plan("llama3-1b", **options)


def test_too_many_gpus_get_a_warning_whose_advice_ends_the_waste():
    wasteful = api.plan("llama3-1b", site="snellius-h100", ranks=256)
    (warning,) = [text for text in wasteful.advice if "wastes" in text]
    ranks, *settings = warning.partition("--ranks ")[2].rstrip(".").split()
    better = api.plan("llama3-1b", parse_overrides(settings), site="snellius-h100", ranks=int(ranks))
    assert better.ranks == 64
    assert f"costs {wasteful.cost / better.cost:.1f} times as much" in warning
    assert f"({wasteful.cost - better.cost:,.0f} SBU)" in warning
    assert "wastes" not in advice_of(better)


def test_every_cost_has_its_unit(site, capsys):
    def show(*lines):
        path = site('gpu = "h100"', "cost_per_gpu_hour = 0.005", *lines)
        assert cli.main(["plan", "llama3-1b", "--site", str(path), "--scaling"]) == 0
        return capsys.readouterr().out

    assert re.search(r"(?s)costing 0\.[1-9]\d €\n.*COST is in €", show('cost_unit = "€"'))
    assert show().count("units of the site's cost_per_gpu_hour") == 2


def test_the_epochs_are_the_same_number_everywhere(tokens, tmp_path, caplog):
    assert "reads its data 14.6 times" in advice_of(api.plan("llama3-1b", gpu="h100", data_size="685M"))

    chats = write_chat_folder(tmp_path / "chats", random_chats(20))
    mix = {"data.path": [tokens, chats], "data.weights": [1, 1], "train.epochs": 2}
    queueing = api.Queueing("snellius-h100", dry_run=True)
    for settings, start in (
        ({"data.path": chats, "train.epochs": 7}, "The run reads its data 7 times"),
        (mix, f"The run reads {chats} "),
    ):
        settings["data.seq_len"] = 64
        (warning,) = [text for text in api.plan("tiny", settings, gpu="h100").advice if "memorise" in text]
        assert warning.startswith(start)
        api.submit_training("tiny", settings, out=tmp_path / "run", queueing=queueing)
        assert warning in caplog.messages

    caplog.clear()
    api.submit_training("tiny", {"data.path": tokens, "train.epochs": 4}, out=tmp_path / "run", queueing=queueing)
    assert "memorise" not in caplog.text


def test_a_model_that_gathers_fp32_waits_twice_as_long_for_its_weights():
    settings = {"model.code": "own.py:Model", "train.batch": 8, "train.parallel": "fsdp", "train.keep_weights": True}
    config = load_config("tiny", settings)
    gpu = gpus.find("a6000")
    machines = Machines(gpu, node_ranks=8, network_bytes_per_s=1e9, bf16=True)
    model = MeasuredModel(arch="own", vocab=257, context=256, parameters=10**9, trained_parameters=10**9, flops=1)
    layout = best_layout(config, model, Hardware("cuda", 8, 8, 2**40, bf16=True))
    in_bf16 = gpu_seconds(config, model, layout, machines)
    in_fp32 = gpu_seconds(config, replace(model, works_in_bf16=False), layout, machines)
    assert in_fp32 - in_bf16 == pytest.approx(2 * 10**9 * 7 / 8 / gpu.link_bytes_per_s)
