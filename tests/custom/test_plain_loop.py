"""Ten steps through the trainer equal ten steps of a plain torch loop, on the same batches."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

from rankwise.core import user_code
from rankwise.train.distributed import join
from rankwise.train.schedule import schedule
from rankwise.train.trial.measure import measure
from tests.custom.models import (
    FAMILIES,
    OPTIMIZERS,
    OWN,
    VOCAB,
    build_trainer,
    global_batch,
    resolve,
    take_step,
    write_hf_config,
)
from tests.train.forked_ranks import run_on_ranks

STEPS = 10
LAYOUTS = {
    "ddp": {"train.parallel": "ddp", "train.micro_batch": 3},  # rank 1's second micro-batch is partly padding
    "fsdp": {"train.parallel": "fsdp", "train.activation_checkpointing": True},
}
ADAMW = {"optim.name": "adamw", "optim.lr": 0.003}
CASES = {
    **{family: ADAMW | {"model.hf_config": family} for family in FAMILIES},
    "own": ADAMW | {"model.code": f"{OWN}:Model"},
    "own loss": ADAMW | {"model.code": f"{OWN}:Model", "train.loss": f"{OWN}:smoothed_loss"},
    "SGD": {"model.code": f"{OWN}:Model", "optim.code": "torch.optim:SGD", "optim.args.momentum": 0.9},
    "AdamW": {"model.hf_config": "qwen2", "optim.code": "torch.optim:AdamW", "optim.args.betas": [0.8, 0.9]},
    "own optimizer": {"model.code": f"{OWN}:Model", "optim.code": f"{OPTIMIZERS}:Normalised", "optim.lr": 0.1},
}


def build_plainly(config):
    torch.manual_seed(config.train.seed)
    if config.model.code:
        return user_code.load(config.model.code)(VOCAB, config.data.seq_len)
    hf_config = transformers.AutoConfig.from_pretrained(config.model.hf_config)
    return transformers.AutoModelForCausalLM.from_config(hf_config)


def build_optimizer(config, model):
    if config.optim.code:
        return user_code.load(config.optim.code)(model.parameters(), lr=config.optim.lr, **config.optim.args)
    embeddings = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    groups = [
        {"params": [each], "weight_decay": 0.1 if each.ndim > 1 and each not in embeddings else 0}
        for each in model.parameters()
    ]
    return torch.optim.AdamW(groups, config.optim.lr, betas=(0.9, 0.95))


def train_plainly(config):
    """Return each step's [loss, gradient norm, *figures], and the final weights."""
    model = build_plainly(config)
    optimizer = build_optimizer(config, model)
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: schedule(config.optim, done + 1, config.steps))
    results = []
    for step in range(1, STEPS + 1):
        ids = torch.from_numpy(global_batch(config, step))
        inputs, targets = ids[:, :-1], ids[:, 1:]
        if config.train.loss:
            loss, *figures = user_code.load(config.train.loss)(model, inputs, targets).values()
        else:
            loss, figures = F.cross_entropy(model(inputs)[0].flatten(0, 1), targets.flatten()), []
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip)
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
        results.append([value.item() for value in (loss, norm, *figures)])
    return results, model.state_dict()


def train_all(configs):
    join()
    trained = {}
    for key, (config, facts) in configs.items():
        trainer = build_trainer(config, facts)
        trained[key] = [take_step(trainer, step) for step in range(1, STEPS + 1)], trainer.weights()
    dist.destroy_process_group()
    return trained


@pytest.mark.slow
def test_ten_steps_equal_a_plain_loop(tmp_path):
    configs = {}
    expected = {}
    for case, settings in CASES.items():
        if "model.hf_config" in settings:
            settings = settings | {"model.hf_config": write_hf_config(tmp_path / case, settings["model.hf_config"])}
        facts = measure(resolve(settings))
        expected[case] = train_plainly(resolve(settings))
        for layout, layout_settings in LAYOUTS.items():
            configs[case, layout] = resolve(settings | layout_settings), facts

    for rank in run_on_ranks(2, train_all, configs):
        for (case, layout), (results, weights) in rank.value.items():
            plain_results, plain_weights = expected[case]
            explain = f"{case}, {layout}: {{}}".format
            torch.testing.assert_close(results, plain_results, rtol=1e-4, atol=1e-6, msg=explain)
            for name, rows in weights.items():
                plain = torch.atleast_1d(plain_weights[name])[rows.start : rows.stop]
                torch.testing.assert_close({name: rows.local}, {name: plain}, rtol=0, atol=1e-4, msg=explain)
