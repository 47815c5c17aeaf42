"""Finished runs of every kind of model. One process trains them all, because importing transformers takes seconds."""

import json
import shutil

import pytest

from rankwise import api
from rankwise.data.tokenizer import load_tokenizer
from rankwise.store.run import RunFolder
from rankwise.train import validation
from rankwise.train.job import TrainRequest
from tests.custom.models import OWN, SETTINGS, save_base, try_out_here, write_hf_config
from tests.train.forked_ranks import run_on_ranks

SHORT = SETTINGS | {"train.steps": 2, "checkpoint.every": 1, "eval.every": 2, "optim.name": "adamw", "optim.warmup": 0}
FROZEN = {"train.steps": 1, "optim.lr": 0}
GENERATION = {"eos_token_id": [256, 7], "bos_token_id": 1, "pad_token_id": 2, "do_sample": True, "temperature": 0.6}
TOKENIZER = {"model_max_length": 96, "model_input_names": ["input_ids"], "chat_template": "{{ messages[0].content }}"}
KINDS = ["own", "gpt2", "mixtral", "llama", "lora", "lora on a run", "lora on own"]


def save_source(folder, family):
    """Write a published model, with all the settings that an export has to keep."""
    save_base(folder, family)
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    tokenizer = load_tokenizer("bytes")
    tokenizer.settings = TOKENIZER
    tokenizer.save(folder)
    return folder


def train_all(folder, tokens, builtin_run):
    validation.try_out = try_out_here

    def train(name, settings):
        api.train("tiny", SHORT | {"data.path": tokens} | settings, out=folder / name)

    def queue_and_train(name, parent, settings):
        """Submit a child, and delete its parent before the job starts."""
        parent = shutil.copytree(parent, folder / "parent")
        run = RunFolder(folder / name)
        request = TrainRequest(run.path, "tiny", SHORT | {"data.path": tokens, "model.init_from": parent} | settings, 1)
        validated = validation.check_request(run, request)
        run.path.mkdir()
        validated.write()
        shutil.rmtree(parent)
        api.train(out=run.path)

    train("own", {"model.code": f"{OWN}:Model", "model.args.dropout": 0.1, "model.args.drifts": True})
    train("gpt2", {"model.hf_config": write_hf_config(folder / "gone", "gpt2"), "train.loss": f"{OWN}:smoothed_loss"})
    for family in ("mixtral", "llama"):
        shutil.rmtree(folder / "gone")
        train(family, {"model.init_from": save_source(folder / "gone", family)})
    shutil.rmtree(folder / "gone")
    train("lora", {"model.init_from": save_source(folder / "base", "gpt2"), "lora.rank": 2, "lora.alpha": 40})
    queue_and_train("lora on a run", builtin_run, {"lora.rank": 2, "lora.targets": "q_proj"})
    queue_and_train("lora on own", folder / "own", {"lora.rank": 2})
    for kind in KINDS:
        is_own = "own" in kind
        queue_and_train(f"child of {kind}", folder / kind, FROZEN | ({"model.args.drifts": False} if is_own else {}))


@pytest.fixture(scope="session")
def runs(tokens, finished_run, tmp_path_factory):
    """A folder with a run for each of KINDS, and a child of each that has not changed the weights."""
    folder = tmp_path_factory.mktemp("kinds")
    run_on_ranks(1, train_all, folder, tokens, finished_run)
    return folder
