"""The lens on a user's own class."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from rankwise.errors import UserError
from rankwise.lens import changes
from rankwise.lens.estimator import Estimator
from rankwise.lens.experiment import Arm, Experiment, ExperimentPlan
from rankwise.lens.own_decoder import OwnDecoder, find_config
from rankwise.lens.window import Layers, ScoredWindow, ignore_progress
from rankwise.model.custom.inference import OwnModel

VOCAB = 11
LENGTH = 9
WIDTH = 6
TOKENS = [3, 1, 4, 1, 5, 9]
START = 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.mix(x.cumsum(1)).tanh()


class Model(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style = style
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.ModuleList(Block() for _ in range(3))
        self.final = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB))

    def forward(self, ids):
        length = LENGTH if self.style == "one length" else ids.shape[1]
        x = first = self.embed(ids) + self.positions[:length].view(length, WIDTH)
        for block in [*self.layers] * (2 if self.style == "looped" else 1):
            x = x + block(x) if self.style == "adds outside" else block(x)
            if self.style == "in place":
                x *= 0.5
        if self.style == "skip to the head":
            x = x + first
        if self.style == "mixes positions at the end":
            x = x.cumsum(1)
        logits = self.final(x).view(len(ids), length, VOCAB)
        if self.style == "padded logits":
            return nn.functional.pad(logits, (0, 5), value=-torch.inf)
        return logits


def wrap(style):
    torch.manual_seed(0)
    return OwnModel(Model(style), {"arguments": {"vocab": VOCAB, "seq_len": LENGTH}}, stops=[])


@pytest.mark.parametrize("style", ["plain", "one length", "in place", "padded logits"])
def test_the_jacobian_and_the_readout_are_those_of_the_definition(style):
    model = wrap(style)
    decoder = OwnDecoder(model, find_config("run", model))
    module = model.module
    scale = 0.5 if style == "in place" else 1
    first_output = module.layers[0](module.embed(torch.tensor([TOKENS])) + module.positions[: len(TOKENS)])

    def last_output(x):
        return module.layers[2](module.layers[1](x * scale) * scale)

    pairs = torch.autograd.functional.jacobian(lambda x: last_output(x)[0, START:-1].sum(0), first_output)
    found = Estimator(decoder, Layers([0, 1], 2), budget=2**24)(ScoredWindow(TOKENS, START), ignore_progress)
    torch.testing.assert_close(found[0], pairs[:, 0, START:-1].mean(1))

    residuals = torch.randn(2, 7, WIDTH)  # more than fit in one sequence
    torch.testing.assert_close(decoder.unembed(residuals)[..., :VOCAB], module.final(residuals * scale))
    torch.testing.assert_close(
        model(torch.tensor([TOKENS])).logits[..., :VOCAB], module.final(last_output(first_output) * scale)
    )

    assert decoder.head is module.final[1].weight
    assert not any(weight.requires_grad for weight in module.parameters())

    torch.manual_seed(0)
    sampled = decoder.sample(TOKENS, 3, on_token=lambda: None)
    assert sampled[:-3] == TOKENS
    assert max(sampled) < VOCAB


@pytest.mark.parametrize("style", ["plain", "one length", "in place", "padded logits"])
def test_steering_is_that_of_a_plain_hook_up_to_the_end_of_the_context(style):
    model = wrap(style)
    vector = torch.randn(WIDTH)

    def steer(_block, _inputs, output):
        norms = output.norm(dim=-1, keepdim=True)
        norms[:, : len(TOKENS)] = norms[:, : len(TOKENS)].median()
        return output + 0.5 * norms * vector / vector.norm()

    tokens = list(TOKENS)
    with model.module.layers[1].register_forward_hook(steer):
        expected = model(torch.tensor([tokens])).logits[0, -1, :VOCAB]
        while len(tokens) <= LENGTH:
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))

    digits = SimpleNamespace(decode=lambda ids, **_: "".join(f"{token:x}" for token in ids))
    decoder = OwnDecoder(model, find_config("run", model))
    lens = SimpleNamespace(decoder=decoder, tokenizer=digits, token_text=str, vocab=VOCAB, context=LENGTH, stops=[])
    plan = ExperimentPlan(TOKENS, {1: changes.steer(vector, 0.5)}, named_tokens=[], seed=0)
    after = Experiment(lens, plan).continuation(Arm.AFTER, max_tokens=100)
    torch.testing.assert_close(after.logits, expected)
    assert after.text == digits.decode(tokens[len(TOKENS) :])


@pytest.mark.parametrize(
    ("style", "reason"),
    [
        ("looped", "do not each run once"),
        ("adds outside", "do not follow from the output of layers.2 alone"),
        ("skip to the head", "do not follow"),
        ("mixes positions at the end", "do not follow"),
    ],
)
def test_a_model_whose_layers_would_be_misread_is_refused(style, reason):
    with pytest.raises(UserError, match=rf"{reason}.*x = block\(x\)"):
        find_config("run", wrap(style))
