"""A model and a loss as a researcher might write them, with what makes such code hard to shard and to resume."""

import torch
import torch.nn.functional as F
from layers import Block
from torch import nn


class Model(nn.Module):
    def __init__(self, vocab, seq_len, width=12, layers=2, dropout=0.0, drifts=False):
        super().__init__()
        print("layers:", layers)  # as nanoGPT prints its size
        self.tokens = nn.Embedding(vocab, width)
        self.positions = nn.Parameter(torch.randn(1, seq_len, width) * 0.02)
        self.positions.is_slow = True
        self.blocks = nn.ModuleList(Block(width, seq_len, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.norm.bias.requires_grad_(False)
        self.head = nn.Linear(width, vocab, bias=False)
        self.tokens.weight = self.head.weight
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.drifts = drifts
        self.register_buffer("running_mean", torch.rand(width) * 0.1)
        for name, parameter in self.named_parameters():
            if name.endswith("down.weight"):
                nn.init.normal_(parameter, std=0.05)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions[:, : ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        features = self.norm(x - self.running_mean)
        if self.drifts and self.training:
            self.running_mean = self.running_mean.lerp(x.detach().float().mean((0, 1)), 0.1)
        return self.head(features) * self.temperature, None


def smoothed_loss(model, inputs, targets):
    output = model(inputs)
    logits = (output[0] if isinstance(output, tuple) else output).flatten(0, 1)
    loss = F.cross_entropy(logits, targets.flatten(), label_smoothing=0.1)
    return {"loss": loss, "accuracy": (logits.argmax(1) == targets.flatten()).float().mean()}
