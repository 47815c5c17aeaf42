"""The files that `rankwise new` writes compute what they say."""

import shlex
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F

from rankwise import api
from rankwise.cli import main
from rankwise.core import user_code
from rankwise.model import weights
from rankwise.model.shape import resolve_shape
from rankwise.model.transformer import Transformer
from rankwise.recipe import load_config, parse_overrides

VOCAB = 257


def load_new(kind, folder):
    (spec,) = api.new(kind, folder / "my.py").values()
    return user_code.load(spec)


def test_the_model_is_the_builtin_decoder_of_the_tiny_recipe(tmp_path):
    torch.manual_seed(0)
    builtin = Transformer(resolve_shape(load_config("tiny").model, 64, VOCAB))
    weights.initialise({name: weights.Rows(weight, 0) for name, weight in builtin.weights().items()}, seed=1)
    model = load_new("model", tmp_path)(vocab=VOCAB, seq_len=64)
    parameters = dict(model.named_parameters())
    assert parameters.keys() == builtin.weights().keys()
    with torch.no_grad():
        for name, weight in builtin.weights().items():
            torch.testing.assert_close(torch.std_mean(parameters[name]), torch.std_mean(weight), rtol=0, atol=1e-3)
            parameters[name].copy_(weight.mul_(1 + torch.randn_like(weight) / 4))
        ids = torch.randint(VOCAB, (2, 64))
        torch.testing.assert_close(model(ids), builtin(ids), rtol=0, atol=1e-4)


def test_the_optimizer_is_adamw(tmp_path):
    torch.manual_seed(0)
    ours = torch.nn.Linear(5, 3)
    theirs = deepcopy(ours)
    groups = [{"params": [theirs.weight], "weight_decay": 0.1}, {"params": [theirs.bias], "weight_decay": 0}]
    optimizers = [
        load_new("optimizer", tmp_path)(ours.parameters(), lr=0.1),
        torch.optim.AdamW(groups, lr=0.1, betas=(0.9, 0.95)),
    ]
    for x in torch.randn(5, 4, 5):
        for layer, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            layer(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_loss_leaves_out_ignored_targets(tmp_path):
    loss = load_new("loss", tmp_path)
    logits = torch.tensor([[[2.0, 0], [0, 1], [3, 0]]])
    expected = {"loss": F.cross_entropy(logits[0, :2], torch.tensor([0, 0])), "accuracy": torch.tensor(0.5)}
    for output in (logits, (logits, None)):
        torch.testing.assert_close(loss(lambda _, output=output: output, None, torch.tensor([[0, 0, -100]])), expected)


def test_the_command_prints_a_setting_that_works_and_never_overwrites(tmp_path, capsys):
    file = tmp_path / "new folder/it's mine.py"
    assert main(["new", "loss", str(file)]) == 0
    _, _, recipe, *settings, _, _ = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert callable(user_code.load(load_config(recipe, parse_overrides(settings)).train.loss))
    file.write_text("edited")
    assert main(["new", "model", str(file)]) == 2
    assert file.read_text() == "edited"
    with pytest.raises(api.UserError, match=r"ends in \.py"):
        api.new("model", tmp_path / "model")
