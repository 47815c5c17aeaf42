"""A run whose weights come from a seed. What a trained model writes depends on how the CPU rounds; this does not."""

import zlib

import numpy as np
from safetensors.numpy import load_file, save_file

from rankwise import api
from tests.tiny import SETTINGS

NO_LEARNING = {"train.steps": 1, "optim.lr": 0, "optim.muon_lr": 0}
ALPHABET = list(b" acdeghimnorst")
SEED = 48  # gives varied text, and no near tie in any choice that the tests ask for


def make_seeded_run(template_run, tokens, folder):
    """Make a run with the shape of `template_run` that writes only ALPHABET, and never ends its text."""
    model = api.export(template_run, out=folder / "model")
    weights = {name: draw(name, weight.shape) for name, weight in load_file(model / "model.safetensors").items()}
    unused = np.setdiff1d(np.arange(len(weights["lm_head.weight"])), ALPHABET)
    weights["lm_head.weight"][unused] = 0
    save_file(weights, model / "model.safetensors")
    api.train("tiny", SETTINGS | NO_LEARNING | {"data.path": tokens, "model.init_from": model}, out=folder / "run")
    return folder / "run"


def draw(name, shape):
    """Draw weights that are large enough for every layer to change the prediction."""
    if len(shape) == 1:
        return np.ones(shape, np.float32)
    random = np.random.default_rng([SEED, zlib.crc32(name.encode())])
    return random.standard_normal(shape, np.float32) * 0.5
