"""A small correct model, loss and optimizer as text, so that a test can put one change into them."""

from tests.custom.models import resolve

SOURCE = """\
import torch
import torch.nn.functional as F
from torch import nn


class Experts(nn.Module):
    def __init__(self, width, count, capacity=None, dropout=0.0):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(count))
        self.capacity = capacity
        self.dropout = dropout

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weight, choice = self.router(tokens).softmax(-1).max(-1)
        result = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            rows = (choice == index).nonzero()[:, 0]
            rows = rows[weight[rows].argsort(descending=True)][: self.capacity]
            if len(rows):
                result[rows] = F.dropout(expert(tokens[rows]), self.dropout, self.training) * weight[rows, None]
        return result.view_as(x)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, vocab, seq_len, width=12, layers=2, heads=2):
        super().__init__()
        self.tokens = nn.Embedding(vocab, width)
        self.positions = nn.Embedding(seq_len, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.head = nn.Linear(width, vocab, bias=False)
        pass

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def loss(model, inputs, targets):
    value = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    return value


class Sign(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                each.sub_(group["lr"] * each.grad.sign())
"""
NAMES = {"model.code": "Model", "train.loss": "loss", "optim.code": "Sign"}


def write(folder, changes):
    """Write the source with each key of `changes` replaced by its value."""
    text = SOURCE
    for old, new in changes.items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    file = folder / "mine.py"
    file.write_text(text)
    return file


def name_code(file, keys=("model.code",)):
    return {key: f"{file}:{NAMES[key]}" for key in keys}


def configure(folder, changes, keys=("model.code",), settings=None):
    return resolve(name_code(write(folder, changes), keys) | (settings or {}))


def place_of(file, text):
    """Return FILE:LINE for the first line that holds the text."""
    numbers = [number for number, line in enumerate(file.read_text().splitlines(), 1) if text in line]
    return f"{file}:{numbers[0]}"
