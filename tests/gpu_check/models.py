"""Checks that chats, LoRA and other people's models give the same losses on the GPU as on the CPU."""

from tests.custom.models import OWN, SETTINGS, write_hf_config
from tests.data.chat_folders import random_chats, write_chat_folder
from tests.gpu_check.runner import Finding
from tests.gpu_check.train import largest_difference, make_tokens
from tests.tiny import metrics

COMMON = SETTINGS | {"data.seq_len": 64, "train.steps": 12, "optim.name": "adamw", "optim.lr": 3e-3}
DECODER = {"model.layers": 2, "model.width": 128, "model.heads": 4, "model.kv_heads": 2}
TOLERANCES = {"fp32": 0.002, "bf16": 0.03}


def make_chats(workspace):
    chats = workspace.folder / "chats"
    if not chats.exists():
        write_chat_folder(chats, random_chats(400, vocab=16), random_chats(20, seed=1, vocab=16))
    return chats


def train(workspace, name, settings):
    run = workspace.folder / name
    words = [f"{key}={value}" for key, value in (COMMON | settings).items()]
    workspace.rankwise("train", "tiny", *words, "--ranks", 1, "--out", run)
    return metrics(run)


def follows_the_cpu(workspace, name, settings):
    """Train in fp32 on the CPU, and then on the GPU in eager fp32 and in compiled bf16."""
    expected = train(workspace, f"{name}-cpu", settings)
    differences = {}
    for precision in TOLERANCES:
        on_gpu = {
            "train.device": workspace.machine.device,
            "train.precision": precision,
            "train.compile": precision == "bf16" and workspace.machine.gpus > 0,
        }
        found = train(workspace, f"{name}-{precision}", settings | on_gpu)
        differences[precision] = largest_difference(found, expected, "loss")
    figure = ", ".join(f"{difference:.3%} in {precision}" for precision, difference in differences.items())
    target = ", ".join(f"{tolerance:.1%}" for tolerance in TOLERANCES.values())
    passed = all(differences[precision] <= TOLERANCES[precision] for precision in TOLERANCES)
    return Finding(f"off the CPU by {figure}", target, passed)


def packed_chats(workspace):
    return follows_the_cpu(workspace, "chats", DECODER | {"data.path": make_chats(workspace)})


def lora(workspace):
    chats = make_chats(workspace)
    train(workspace, "base", DECODER | {"data.path": chats, "train.steps": 5})
    settings = {"data.path": chats, "model.init_from": workspace.folder / "base", "lora.rank": 4}
    return follows_the_cpu(workspace, "lora", settings)


def transformers_model(workspace):
    config = write_hf_config(workspace.folder / "qwen2-config", "qwen2")
    return follows_the_cpu(workspace, "qwen2", {"data.path": make_chats(workspace), "model.hf_config": config})


def own_code(workspace):
    settings = {"model.code": f"{OWN}:Model", "train.loss": f"{OWN}:smoothed_loss", "optim.code": "torch.optim:AdamW"}
    return follows_the_cpu(workspace, "own", settings | {"data.path": make_tokens(workspace, 200)})
