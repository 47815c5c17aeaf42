"""Adds this version's further kinds of folder under kinds/: python -m tests.released.record_kinds

These are chats, fine-tuned runs, runs with own code, `auto`, branches and lenses of a few tokens.
Never change an earlier version's folder.
"""

import json
import os
import re
import shutil
import socket
import tempfile
from contextlib import chdir
from pathlib import Path

import rankwise
from rankwise import api
from tests.custom.models import write_hf_config
from tests.data.chat_folders import TEMPLATE
from tests.released.packing import local_paths, pack
from tests.released.record import LENS
from tests.tiny import SETTINGS, WORDS, metrics, write_corpus

COMMON = {key: value for key, value in SETTINGS.items() if not key.startswith("model.")}
COMMON |= {"data.path": "tokens", "data.seq_len": 48, "train.steps": 4, "train.precision": "fp32"}
COMMON |= {"optim.schedule": "constant", "optim.z_loss": 0.0, "checkpoint.keep": 1}
SHAPE = {"model.layers": 2, "model.width": 8, "model.heads": 2, "model.hidden": 12, "model.tie_embeddings": True}
QWEN = {"vocab_size": 257, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
QWEN |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True, "eos_token_id": 256}
RUNS = ["auto", "branch", "branches/lr-0.01", "chat", "lora", "own", "transformers"]
CONTINUED_STEPS = 10
OWN_CODE = """\
from torch import nn


def Model(vocab, seq_len, width):
    return nn.Sequential(nn.Embedding(vocab, width), nn.Tanh(), nn.Linear(width, vocab))
"""


def write_data():
    api.tokenize(write_corpus(Path("text.jsonl"), 12), tokenizer="bytes", out="tokens", val_fraction=0.1)
    chats = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question in WORDS[:8]
        for answer in WORDS[:5]
    ]
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    Path("template.jinja").write_text(TEMPLATE)
    api.tokenize("chats.jsonl", tokenizer="bytes", chat_template="template.jinja", out="chats", val_fraction=0.2)


def train_each_kind():
    api.train("auto", COMMON | SHAPE | {"model.size": "100k", "checkpoint.keep_every": 2}, out="auto")
    api.train(None, {"train.steps": 6, "train.batch": 5}, from_run="auto", from_step=2, out="branch")
    api.sweep(None, {"train.steps": 6}, grid={"optim.lr": [1e-4, 1e-2]}, from_run="auto", out="branches")

    on_chats = COMMON | {"data.path": "chats", "optim.name": "adamw"}
    api.train("tiny", on_chats | {"model.init_from": "auto"}, out="chat")
    api.export("auto", out="exported")
    api.train("tiny", on_chats | {"model.init_from": "exported", "lora.rank": 2}, out="lora")

    Path("mine.py").write_text(OWN_CODE)
    own = {"model.code": "mine.py:Model", "model.args.width": 4, "optim.code": "torch.optim:AdamW"}
    api.train("tiny", COMMON | own, out="own")
    Path("mine.py").unlink()  # the run has its own copy
    api.train("tiny", COMMON | {"model.hf_config": write_hf_config(Path("qwen"), "qwen2", **QWEN)}, out="transformers")
    api.lens.fit("exported", "text.jsonl", "words", api.lens.Options(**LENS, tokens="a,t"))


def continued_loss(run):
    api.train(None, {"train.steps": CONTINUED_STEPS}, out=run, trust_code=True)
    return metrics(Path(run))[-1]["loss"]


def steered_logprobs():
    lens = api.lens.load("words", "exported", device="cpu")
    steered = api.lens.steer(lens, "the cat", "a", strength=1, layers=[0], max_tokens=1)
    return [token.logprob for token in steered.after.top]


def placeholders(home):
    swaps = {re.escape(str(path)): stand_in for path, stand_in in local_paths(home).items()}
    return swaps | {rf"\b{re.escape(socket.gethostname())}\b": "node1"}


def record(out):
    out.mkdir(parents=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as state, chdir(work):
        os.environ["XDG_STATE_HOME"] = state  # for the key that signs a run's code
        write_data()
        train_each_kind()
        for cache in list(Path.cwd().rglob("__pycache__")):
            shutil.rmtree(cache)
        pack(Path.cwd(), out, placeholders(Path.cwd()))
        expected = {"steered": steered_logprobs(), "continued": {run: continued_loss(run) for run in RUNS}}
    (out / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(__file__).resolve().with_name("kinds") / rankwise.__version__)
