"""Each mistake gets one message that names the user's line, and code that is right gets none."""

import pytest

from rankwise.errors import UserError
from rankwise.train.trial import building
from rankwise.train.trial.measure import measure
from tests.trial.code import NAMES, configure, place_of

END_OF_INIT = "        pass"
RETURN = "return self.head(x)"
ATTENTION = "scaled_dot_product_attention"
MLP = "nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))"
ZEROS = "        for name, each in self.named_parameters():\n            if 'out' in name or 'head' in name:\n"
ZEROS += "                nn.init.zeros_(each)"
NOT_CAUSAL = {"is_causal=True": "is_causal=False"}
LONG = {"data.seq_len": 512}


def add(*lines):
    return {END_OF_INIT: "\n".join(f"        {line}" for line in lines)}


# Each has the changes, a text in the line that the message must name, a text in the message, and further settings.
MODEL_MISTAKES = {
    "syntax": ({"class Block(nn.Module):": "class Block(nn.Module)"}, "class Block", "SyntaxError"),
    "import": ({"import torch\n": "import torch, nowhere\n"}, "nowhere", "No module named 'nowhere'"),
    "exit": ({"import torch\n": "import torch, sys\nsys.exit(3)\n"}, "sys.exit", "sys.exit(3)"),
    "required flag": (
        {
            "import torch\n": "import torch, argparse\np = argparse.ArgumentParser()\n"
            "p.add_argument('x')\np.parse_args()\n"
        },
        "parse_args",
        "__main__",
    ),
    "constructor": ({"vocab, seq_len, width=12": "config, width=12"}, "config,", "Model(vocab=..., seq_len=...)"),
    "missing argument": ({"width=12": "width"}, "vocab, seq_len", "model.args.NAME=VALUE"),
    "unknown argument": ({}, "vocab, seq_len", "Did you mean width?", {"model.args.widht": 8}),
    "forward": ({"forward(self, ids)": "forward(self, ids, targets)"}, "ids, targets)", "'targets'"),
    "exception": ({"x + self.mlp(x)": "x + self.mlp(y)"}, "mlp(y)", "NameError"),
    "in place": ({"x + self.mlp(x)": "x.add_(self.mlp(x))"}, "x.add_", "inplace operation"),
    "nan gradient": ({"x + self.mlp(x)": "x + self.mlp((x - x).sqrt())"}, "sqrt", "A gradient is not finite"),
    "dict": ({RETURN: "return {'logits': self.head(x)}"}, "'logits'", "type dict"),
    "loss first": ({RETURN: "return None, self.head(x)"}, "return None", "returns None"),
    "last position": ({RETURN: "return self.head(x[:, [-1], :]), None"}, "[-1]", "all positions"),
    "small vocabulary": ({"Linear(width, vocab,": "Linear(width, 200,"}, RETURN, "[2, 16, 257]"),
    "flat": ({RETURN: f"{RETURN}.flatten(0, 1)"}, RETURN, "[32, 257]"),
    "squeezed": ({RETURN: f"{RETURN}.squeeze()"}, RETURN, "[1, 16, 257]"),
    "detached": ({RETURN: f"{RETURN}.detach()"}, "forward(self, ids)", "no gradient"),
    "nan": ({"x + self.mlp(x)": "x + self.mlp(x).log()"}, ".log()", "not finite"),
    "no mask": (NOT_CAUSAL, ATTENTION, "later tokens"),
    "no mask, zeros": (NOT_CAUSAL | {END_OF_INIT: ZEROS}, ATTENTION, "later tokens"),
    "no mask, experts": (NOT_CAUSAL | {MLP: "Experts(width, 4)"}, ATTENTION, "later tokens"),
    "no mask in training": ({"is_causal=True": "is_causal=not self.training"}, ATTENTION, "later tokens"),
    "mask off by one": (
        {"is_causal=True": "torch.ones(x.shape[1], x.shape[1]).tril(1).bool()"},
        ATTENTION,
        "later tokens",
    ),
    "shifted ids": ({"self.tokens(ids)": "self.tokens(ids.roll(-1, 1))"}, "roll", "later tokens"),
    "mean": ({"x + self.mlp(x)": "x + self.mlp(x - x.mean(1, keepdim=True))"}, "x.mean", "later tokens"),
    "unused": (add("self.spare = nn.Linear(3, 3)"), "spare", "spare.weight"),
    "unused block": ({"in self.blocks:": "in self.blocks[:1]:"}, "self.norm =", "blocks.1.norm.weight"),
    "unused, experts": (add("self.spare = nn.Linear(3, 3)") | {MLP: "Experts(width, 4)"}, "spare", "spare.weight"),
    "plain list": ({"nn.ModuleList(Block": "list(Block"}, "self.norm =", "nn.ModuleList"),
    "integers": (add("self.count = nn.Parameter(torch.tensor(0), False)"), "self.count", "torch.int64"),
    "positions": ({"Embedding(seq_len": "Embedding(8"}, "self.positions(", "data.seq_len=16"),
    "positions, long": ({"Embedding(seq_len": "Embedding(300"}, "self.positions(", "data.seq_len=512", LONG),
    "positions, experts": (
        {"Embedding(seq_len": "Embedding(300", MLP: "Experts(width, 4)"},
        "self.positions(",
        "data.seq_len=512",
        LONG,
    ),
}
OTHER_MISTAKES = {
    "loss signature": (
        {"loss(model, inputs, targets)": "loss(logits, targets)"},
        "def loss",
        "(model, inputs, targets)",
    ),
    "not a scalar": ({"targets.flatten())": "targets.flatten(), reduction='none')"}, "return value", "shape [32]"),
    "number": ({"return value": "return value.item()"}, "return value", "no gradient"),
    "no gradient": ({"return value": "return value.detach()"}, "return value", "no gradient"),
    "infinite": ({"return value": "return value / 0"}, "return value", "is inf"),
    "tuple": ({"return value": "return value, 1"}, "return value", "type tuple"),
    "no key": ({"return value": "return {'total': value}"}, "'total'", '"loss"'),
    "key of chats": ({"return value": "return {'loss': value, 'trained_tokens': 1}"}, "'trained_", "metrics.jsonl"),
    "taken key": ({"return value": "return {'loss': value, 'lr': 1}"}, "'lr': 1", "metrics.jsonl"),
    "large figure": ({"return value": "return {'loss': value, 'ids': inputs}"}, "'ids'", "single numbers"),
    "optimizer signature": ({"parameters, lr):": "parameters, rate):"}, "rate):", "Sign(parameters, lr=...)"),
    "optimizer step": ({"each.grad.sign()": "each.grad.sing()"}, "sing()", "AttributeError"),
    "optimizer nan": ({"each.grad.sign()": "each.grad.sqrt()"}, "def step", "NaN"),
}


def check_message(tmp_path, keys, changes, line, text, settings=None):
    config = configure(tmp_path, changes, keys, settings)
    with pytest.raises(UserError) as refusal:
        measure(config)
    message = str(refusal.value)
    assert message.startswith(f"{place_of(tmp_path / 'mine.py', line)}: "), message
    assert text in message


@pytest.mark.parametrize("name", MODEL_MISTAKES)
def test_a_mistake_in_the_model_names_its_line(name, tmp_path):
    check_message(tmp_path, ["model.code"], *MODEL_MISTAKES[name])


@pytest.mark.parametrize("name", OTHER_MISTAKES)
def test_a_mistake_in_the_loss_or_the_optimizer_names_its_line(name, tmp_path):
    check_message(tmp_path, NAMES, *OTHER_MISTAKES[name])


@pytest.mark.parametrize("name", ["no mask", "unused", "last position", "positions, long"])
def test_a_large_model_shows_its_mistakes_with_stand_in_weights(name, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "MAX_REAL_PARAMETERS", 0)
    monkeypatch.setattr(building, "MAX_OWN_VALUES", 0)
    monkeypatch.setattr(building, "MIN_RANDOM_VALUES", 2**18)
    changes, *expected = MODEL_MISTAKES[name]
    check_message(tmp_path, ["model.code"], changes | {"width=12": "width=160"}, *expected)


RIGHT = {
    "padded vocabulary": {"Linear(width, vocab,": "Linear(width, 320,"},
    "masked padding": {RETURN: "return F.pad(self.head(x), (0, 3), value=-torch.inf)"},
    "zeros": {END_OF_INIT: ZEROS},
    "dropout": {"is_causal=True": "is_causal=True, dropout_p=0.5", "nn.GELU()": "nn.Dropout(0.5)"},
    "idle experts with dropout": {MLP: "Experts(width, 64, dropout=0.5)"},
    "rounding": {
        "x + self.mlp(x)": "x + self.mlp(torch.fft.irfft(torch.fft.rfft(x, dim=1), x.shape[1], dim=1))",
    },
    "only the full length": {"self.positions(torch.arange(ids.shape[1], device=ids.device))": "self.positions.weight"},
    "kept for the loss": {"x + self.mlp(x)": "self.__dict__.update(size=x.norm()) or x + self.mlp(x)"},
    "frozen": add("self.spare = nn.Linear(3, 3).requires_grad_(False)"),
    "on purpose": NOT_CAUSAL | add("self.sees_later_tokens = True"),
    "optional flag": {"import torch\n": "import torch, argparse\nargparse.ArgumentParser().parse_args()\n"},
    "distributed": add("assert torch.distributed.get_rank() == 0"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_model_gets_no_message(name, tmp_path):
    settings = {"data.seq_len": 260} if name == "only the full length" else {}
    facts = measure(configure(tmp_path, RIGHT[name], settings=settings))
    assert facts.warnings == ()
    assert facts.blocks == ("blocks.0", "blocks.1")


def before_return(line):
    return {RETURN: f"{line}\n        {RETURN}"}


WARNINGS = {
    "counter": (add("self.calls = 0") | before_return("self.calls += 1"), "changes calls"),
    "buffer": (
        add("self.register_buffer('mean', torch.zeros(()), persistent=False)")
        | before_return("self.mean.lerp_(x.detach().mean(), 0.1)"),
        "changes mean",
    ),
    "global": (
        {"import torch\n": "import torch\nCALLS = []\n"} | before_return("x = x * len(CALLS); CALLS.append(1)"),
        "global counter",
    ),
    "extra state": ({END_OF_INIT: "    def get_extra_state(self):\n        return 1"}, "get_extra_state"),
    "full experts": ({MLP: "Experts(width, 2, capacity=3)"}, "routed"),
}


@pytest.mark.parametrize("name", WARNINGS)
def test_a_doubt_gets_a_warning(name, tmp_path):
    changes, text = WARNINGS[name]
    (warning,) = measure(configure(tmp_path, changes)).warnings
    assert text in warning


CROSS_ENTROPY = "F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())"
LOG_PROBS = "model(inputs).flatten(0, 1).log_softmax(1)"
# Each has the loss, and a text in the refusal and in the warning that it gets on chats.
LOSSES_ON_CHATS = {
    "right": (CROSS_ENTROPY, None, None),
    "gather": (f"-{LOG_PROBS}.gather(1, targets.reshape(-1, 1)).mean()", "-100 is out of bounds", None),
    "log": (f"{CROSS_ENTROPY} + (targets + 1.0).log().mean()", "The loss is nan", None),
    "index": (f"-{LOG_PROBS}[range(targets.numel()), targets.flatten()].mean()", None, "also counts"),
    "diluted": (f"F.nll_loss({LOG_PROBS}, targets.flatten(), reduction='none').mean()", None, "shrinks"),
}


@pytest.mark.parametrize("name", LOSSES_ON_CHATS)
def test_a_loss_is_tried_on_targets_that_are_not_trained(name, tmp_path):
    loss, *texts = LOSSES_ON_CHATS[name]
    changes = {CROSS_ENTROPY: loss, "x + self.mlp(x)": "x + F.dropout(self.mlp(x), 0.3, self.training)"}
    facts = measure(configure(tmp_path, changes, ("model.code", "train.loss")))
    assert facts.warnings == ()
    for message, text in zip((facts.why_not_on_chats, facts.warning_on_chats), texts, strict=True):
        if text is None:
            assert message is None
        else:
            assert text in message
            assert message.startswith(str(tmp_path / "mine.py"))


def test_a_loss_that_cuts_the_inputs_does_not_fit_packed_chats(tmp_path):
    cut = "F.cross_entropy(model(inputs[:1])[0], targets[0])"
    facts = measure(configure(tmp_path, {CROSS_ENTROPY: cut}, ("train.loss",), {"model.layers": 1}))
    assert facts.why_not_on_chats.startswith(place_of(tmp_path / "mine.py", cut))
    assert "all of `inputs`" in facts.why_not_on_chats
