"""LoRA, against PEFT."""

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

from rankwise.errors import UserError
from rankwise.model import lora
from rankwise.train.distributed import join
from rankwise.train.trial.measure import measure
from tests.custom.models import build_trainer, global_batch, resolve, save, save_base, take_step
from tests.tiny import assert_identical, state
from tests.train.forked_ranks import run_on_ranks

STEPS = 6
SETTINGS = {"lora.rank": 3, "lora.alpha": 12, "optim.name": "adamw", "optim.warmup": 0, "optim.schedule": "constant"}
TARGETS = {"qwen2": ["q_proj", "mlp.down_proj"], "gpt2": None}
LAYOUTS = {
    "ddp": {"train.parallel": "ddp"},
    "fsdp": {"train.parallel": "fsdp", "train.activation_checkpointing": True},
    "ddp in bf16": {"train.parallel": "ddp", "train.precision": "bf16"},
    "fsdp in bf16": {"train.parallel": "fsdp", "train.precision": "bf16"},
}


def load_base(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def train_and_resume(runs, other_base, folder):
    join()
    losses = {}
    for name, (config, facts) in runs.items():
        trainer = build_trainer(config, facts)
        first = save(trainer, folder / name / "start", 1)
        losses[name] = [take_step(trainer, step)[0] for step in (1, 2, 3)]
        halfway = save(trainer, folder / name / "straight", 3)
        resumed = build_trainer(config, facts, halfway)
        for step in range(4, STEPS + 1):
            losses[name].append(take_step(trainer, step)[0])
            take_step(resumed, step)
        save(trainer, folder / name / "straight", STEPS)
        save(resumed, folder / name / "resumed", STEPS)
    other = config.model.model_copy(update={"init_from": str(other_base)})
    with pytest.raises(UserError, match="other weights than when this LoRA run started"):
        build_trainer(config.model_copy(update={"model": other}), facts, first)
    dist.destroy_process_group()
    return losses


def train_with_peft(config, first_adapters):
    targets = config.lora.targets or "all-linear"
    is_gpt2 = config.lora.targets is None
    peft_config = peft.LoraConfig(r=3, lora_alpha=12, target_modules=targets, fan_in_fan_out=is_gpt2)
    model = peft.get_peft_model(load_base(config.model.init_from), peft_config)
    adapters = {f"base_model.model.{name}": value for name, value in first_adapters.items()}
    assert adapters.keys() == peft.get_peft_model_state_dict(model).keys()
    peft.set_peft_model_state_dict(model, adapters)
    optimizer = torch.optim.AdamW(model.parameters(), config.optim.lr, betas=(0.9, 0.95), weight_decay=0.1)
    losses = []
    for step in range(1, STEPS + 1):
        ids = torch.from_numpy(global_batch(config, step))
        loss = F.cross_entropy(model(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model.merge_and_unload()


@pytest.mark.slow
def test_lora_trains_as_peft_does_and_saves_only_the_adapters(tmp_path):
    runs = {}
    for family, targets in TARGETS.items():
        settings = SETTINGS | {"model.init_from": save_base(tmp_path / family, family), "lora.targets": targets}
        facts = measure(resolve(settings))
        runs |= {f"{family}, {layout}": (resolve(settings | more), facts) for layout, more in LAYOUTS.items()}
    other_base = save_base(tmp_path / "other", "gpt2", seed=1)
    losses = run_on_ranks(2, train_and_resume, runs, other_base, tmp_path)[0].value

    for name, (config, _) in runs.items():
        saved = state(tmp_path / name / "straight")
        assert_identical(state(tmp_path / name / "resumed"), saved)
        assert all("lora_" in key for key in saved.keys() - {"adamw.updates"})

        first = state(tmp_path / name / "start")
        adapters = {key: value for key, value in first.items() if ".lora_" in key and not key.startswith("adamw.")}
        peft_losses, peft_merged = train_with_peft(config, adapters)
        is_exact = config.train.precision == "fp32"
        assert losses[name] == pytest.approx(peft_losses, rel=1e-5 if is_exact else 1e-2)
        if is_exact:
            merged = load_base(config.model.init_from)
            lora.merge(merged, saved, config.lora)
            torch.testing.assert_close(merged.state_dict(), peft_merged.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"lora.rank": 4}, "Set model.init_from"), ({"lora.alpha": 4}, "do nothing without lora.rank")],
)
def test_settings_that_would_train_nothing_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        resolve(settings)


def test_a_target_that_no_block_has_is_refused(tmp_path):
    config = resolve(SETTINGS | {"model.init_from": save_base(tmp_path, "qwen2"), "lora.targets": "q_proj,vproj"})
    with pytest.raises(UserError, match=r"has vproj, but .* Did you mean v_proj"):
        lora.find_targets(load_base(tmp_path), config.lora)
