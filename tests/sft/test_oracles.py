"""Packed chats give the loss, the gradients and the steps that other ways of computing them give."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

from rankwise.model.shape import resolve_shape
from rankwise.model.transformer import Transformer
from rankwise.train.distributed import join
from rankwise.train.trial.measure import measure
from tests.custom.models import FAMILIES, OWN, SMALL, build_trainer, resolve, write_hf_config
from tests.custom.test_plain_loop import build_plainly
from tests.data.chat_folders import random_chats, write_chat_folder
from tests.sft.steps import chat_numbers, open_chats, read_batch
from tests.train.forked_ranks import run_on_ranks

pytestmark = pytest.mark.slow

CHATS = random_chats(60, longest=20)
DECODER = {"model.layers": 2, "model.width": 20, "model.heads": 2, "model.kv_heads": 1, "model.hidden": 50}
# With these, a step subtracts exactly the gradient from the weights.
GRADIENT_STEP = {"optim.code": "torch.optim:SGD", "optim.lr": 1, "optim.clip": 0, "optim.warmup": 0}
GRADIENT_STEP |= {"optim.schedule": "constant"}
PLAIN_LOSS = {"train.loss": f"{__name__}:plain_loss"}


def plain_loss(model, inputs, targets):
    return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return {"data.path": write_chat_folder(tmp_path_factory.mktemp("chats"), CHATS), "data.seq_len": 32}


def prepare(settings, **changed_facts):
    config = resolve(settings)
    return config, replace(measure(config), **changed_facts)


def train_on_one_rank(cases, steps):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return train_all(cases, steps)


def train_as_a_rank(cases, steps):
    join()
    return train_all(cases, steps)


def train_all(cases, steps):
    """Return each case's results, and its weights before and after the steps. Then leave the process group."""
    trained = {}
    for case, (config, facts) in cases.items():
        trainer = build_trainer(config, facts)
        chats = open_chats(config, facts)
        before = {name: rows.local.clone() for name, rows in trainer.weights().items()}
        results = [trainer.step(step, read_batch(trainer, chats, step)).tolist() for step in range(1, steps + 1)]
        trained[case] = results, before, trainer.weights()
    dist.destroy_process_group()
    return trained


def run_alone(config, weights, chats):
    """Return [loss, gradient norm, trained tokens] and the gradients, from one forward pass for each chat."""
    if config.model.is_builtin:
        model = Transformer(resolve_shape(config.model, config.data.seq_len))
        for name, weight in model.weights().items():
            weight.copy_(weights[name])
    else:
        model = build_plainly(config)
    total = 0
    for ids, mask in chats:
        ids, mask = torch.tensor(ids), torch.tensor(mask)
        output = model(ids[None, :-1])
        logits = output[0] if config.model.is_builtin else output[0][0]
        total += F.cross_entropy(logits[mask[1:]], ids[mask], reduction="sum")
    tokens = sum(sum(mask) for _, mask in chats)
    (total / tokens).backward()
    grads = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    if config.model.is_builtin:
        grads = {name: grads[parameter][rows] for name, parameter, rows, _ in model.stored_weights()}
    norm = torch.nn.utils.get_total_norm(grads.values())
    return [total.item() / tokens, norm.item(), tokens], grads


def test_packed_loss_and_gradients_equal_those_of_the_chats_alone(data, tmp_path):
    common = data | GRADIENT_STEP | {"train.micro_batch": 3}

    def family(name, **config):
        return common | {"model.hf_config": write_hf_config(tmp_path / name, name, **config)}

    cases = {name: prepare(family(name), has_plain_head=False) for name in FAMILIES}
    cases |= {name: prepare(common | DECODER | {"model.arch": name}) for name in ("olmo2", "llama", "qwen3")}
    cases |= {
        "plain head": prepare(family("qwen2") | {"train.activation_checkpointing": True}, has_plain_head=True),
        "one chat in a row": prepare(family("mistral"), separates_chats=False),
        "dropout": prepare(family("olmo3") | {"model.args.attention_dropout": 1e-12}),
        "its own mask": prepare(family("gemma2", **SMALL, head_dim=6, sliding_window=5)),
        "own class": prepare(common | {"model.code": f"{OWN}:Model"}),
        "own loss": prepare(common | DECODER | PLAIN_LOSS),
        "own loss, transformers": prepare(family("smollm3") | PLAIN_LOSS),
    }
    unpacked = [case for case, (_, facts) in cases.items() if not facts.separates_chats]
    assert unpacked == ["one chat in a row", "own class"]

    for case, ([result], before, after) in train_on_one_rank(cases, 1).items():
        config, facts = cases[case]
        numbers = chat_numbers(open_chats(config, facts), config.train.batch, config.train.seed, 1)
        assert (len(numbers) > 2 * config.train.batch) == facts.separates_chats
        expected, grads = run_alone(config, before, [CHATS[number] for number in numbers])
        explain = f"{case}: {{}}".format
        assert result == pytest.approx(expected, rel=1e-5), case
        steps = {name: (before[name] - after[name].local).reshape(grad.shape) for name, grad in grads.items()}
        torch.testing.assert_close(steps, grads, rtol=1e-5, atol=1e-6, msg=explain)


def test_the_update_is_the_same_on_one_and_three_ranks(data, tmp_path):
    """The batches have 5 or 6 rows, so in some micro-steps a rank has no chat."""
    models = {
        "built-in": DECODER | {"optim.muon_lr": 0.002},
        "own loss": DECODER | PLAIN_LOSS | {"optim.name": "adamw"},
        "gemma": {"model.hf_config": write_hf_config(tmp_path, "gemma3_text"), "optim.name": "adamw"},
    }
    layouts = {
        "ddp": {"train.parallel": "ddp", "train.micro_batch": 1},
        "fsdp": {"train.parallel": "fsdp", "train.micro_batch": 1, "train.activation_checkpointing": True},
    }
    alone = {model: prepare(data | settings | {"optim.lr": 0.001}) for model, settings in models.items()}
    spread = {
        (model, layout): (resolve(data | settings | {"optim.lr": 0.001} | layouts[layout]), alone[model][1])
        for model, settings in models.items()
        for layout in layouts
    }
    single = train_on_one_rank(alone, 4)
    for rank in run_on_ranks(3, train_as_a_rank, spread, 4):
        for (model, layout), (results, _, weights) in rank.value.items():
            expected_results, _, expected = single[model]
            explain = f"{model}, {layout}: {{}}".format
            torch.testing.assert_close(results, expected_results, rtol=1e-5, atol=0, msg=explain)
            for name, rows in weights.items():
                wanted = expected[name].local[rows.start : rows.stop]
                torch.testing.assert_close(rows.local, wanted, rtol=0, atol=1e-5, msg=explain)


def train_with_trl(config, batches, folder):
    """Return the losses and the weights of SFTTrainer, which pads each batch's chats and does not pack them."""
    import datasets
    import trl

    def collate(examples):
        (example,) = examples
        chats = [CHATS[number] for number in batches[example["input_ids"][0]]]
        ids = [torch.tensor(ids) for ids, _ in chats]
        labels = [each.masked_fill(~torch.tensor(mask), -100) for each, (_, mask) in zip(ids, chats, strict=True)]
        pad = torch.nn.utils.rnn.pad_sequence
        return {
            "input_ids": pad(ids, batch_first=True),
            "attention_mask": pad([torch.ones_like(each) for each in ids], batch_first=True),
            "labels": pad(labels, batch_first=True, padding_value=-100),
        }

    arguments = trl.SFTConfig(
        folder,
        max_steps=len(batches),
        per_device_train_batch_size=1,  # an example stands for a whole batch
        train_sampling_strategy="sequential",
        dataset_kwargs={"skip_prepare_dataset": True},
        learning_rate=config.optim.lr,
        lr_scheduler_type="constant",
        adam_beta2=config.optim.beta2,
        max_grad_norm=config.optim.clip,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = build_plainly(config)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(config.data.path)
    numbers = datasets.Dataset.from_dict({"input_ids": [[index] for index in range(len(batches))]})
    trainer = trl.SFTTrainer(model, arguments, collate, numbers, processing_class=tokenizer)
    trainer.train()
    return [[row["loss"], row["grad_norm"]] for row in trainer.state.log_history[:-1]], model.state_dict()


def test_ten_steps_equal_those_of_trl(data, tmp_path):
    settings = {"optim.name": "adamw", "optim.lr": 0.003, "optim.weight_decay": 0, "optim.clip": 0.5}
    settings |= {"optim.warmup": 0, "optim.schedule": "constant", "train.micro_batch": 2}
    config, facts = prepare(data | settings | {"model.hf_config": write_hf_config(tmp_path, "qwen2")})
    chats = open_chats(config, facts)
    batches = [chat_numbers(chats, config.train.batch, config.train.seed, step) for step in range(1, 11)]
    expected_results, expected_weights = train_with_trl(config, batches, tmp_path / "trl")

    results, _, weights = train_on_one_rank({"qwen2": (config, facts)}, 10)["qwen2"]
    torch.testing.assert_close([result[:2] for result in results], expected_results, rtol=0, atol=1e-4)
    ours = {name: rows.local for name, rows in weights.items()}
    torch.testing.assert_close(ours, {name: expected_weights[name] for name in ours}, rtol=0, atol=1e-4)
