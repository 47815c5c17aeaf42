"""The module that own.py imports from beside it."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width, seq_len, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 25)
        self.down = nn.Linear(25, width)
        self.dropout = nn.Dropout(dropout)
        self.register_buffer("mask", torch.full((seq_len, seq_len), -torch.inf).triu(1))
        self.register_buffer("scale", torch.tensor(width**-0.5), persistent=False)

    def forward(self, x):
        length = x.shape[1]
        normed = self.norm(x)
        scores = self.query(normed) @ self.key(normed).mT * self.scale + self.mask[:length, :length]
        x = x + scores.softmax(-1) @ normed
        return x + self.dropout(self.down(F.gelu(self.up(x))))
