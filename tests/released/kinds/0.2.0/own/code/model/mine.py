from torch import nn


def Model(vocab, seq_len, width):
    return nn.Sequential(nn.Embedding(vocab, width), nn.Tanh(), nn.Linear(width, vocab))
