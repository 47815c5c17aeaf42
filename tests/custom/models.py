"""Small models that are not the built-in decoder, and a way to train them inside a test's own ranks."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from rankwise.core.hardware import Hardware
from rankwise.data.batches import PADDING, plan_micro_steps
from rankwise.model.choice import choose_model
from rankwise.model.measured import TrialResult
from rankwise.model.parent import start_from
from rankwise.own_code.kept import point_at_copy
from rankwise.plan.layout import choose_layout
from rankwise.recipe import load_config
from rankwise.store.run import RunFolder
from rankwise.train.checkpointer import Checkpointer
from rankwise.train.distributed import Communicator
from rankwise.train.initial_weights import fill_from_checkpoint, fill_initial_weights
from rankwise.train.step import Trainer
from rankwise.train.trial.measure import measure
from tests import tiny

VOCAB = 257
OWN = Path(__file__).parent / "code/own.py"
OPTIMIZERS = OWN.with_name("optimizers.py")
SETTINGS = {
    key: value for key, value in tiny.SETTINGS.items() if not key.startswith(("model.", "optim.z", "optim.muon"))
}
SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 20,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 256,
}
FAMILIES = {
    "qwen2": SMALL | {"tie_word_embeddings": True},
    "mistral": SMALL | {"sliding_window": 5},
    "gemma3_text": SMALL | {"head_dim": 6, "sliding_window": 5, "final_logit_softcapping": 2.0},
    "smollm3": SMALL | {"no_rope_layer_interval": 2},
    "olmo3": SMALL | {"sliding_window": 5},
    "gpt2": {
        **{"vocab_size": VOCAB, "n_embd": 20, "n_layer": 2, "n_head": 2, "n_positions": 64},
        **{"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 256, "eos_token_id": 256},
    },
}


PUBLISHED = SMALL | {"bos_token_id": 1, "pad_token_id": 2, "max_position_embeddings": 96}
SOURCES = FAMILIES | {"llama": PUBLISHED, "mixtral": PUBLISHED | {"num_local_experts": 3, "intermediate_size": 48}}


def write_hf_config(folder, family, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": family, **(config or SOURCES[family])}))
    return folder


def save_base(folder, family, seed=0):
    """Write a model with random weights, for model.init_from."""
    import transformers  # the ranks of many tests do not need it

    torch.manual_seed(seed)
    config = transformers.AutoConfig.from_pretrained(write_hf_config(folder, family))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def resolve(settings):
    """Return the config of the tiny recipe with these settings, as a run would store it."""
    config = load_config("tiny", SETTINGS | settings)
    return config.model_copy(update={"model": choose_model(config, VOCAB).settings})


@contextmanager
def copy_of(config, code):
    """Yield the settings that name a temporary copy of a run's code."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "code"
        code.write(folder)
        yield point_at_copy(config, code.describe(), folder)


def try_out_here(config, code, stored=None, weights=None):
    """Run a trial without a process of its own, which would take seconds to import torch."""
    with copy_of(config, code) as copied:
        return TrialResult("", measure(start_from(copied, weights)))


def build_trainer(config, facts=None, checkpoint=None):
    """Build a trainer with its initial weights, as one rank of the process group that the caller has joined."""
    facts = facts or measure(config)
    world = Communicator(dist.get_rank(), dist.get_world_size(), local_rank=0)
    layout = choose_layout(config, facts, Hardware("cpu", world.size, world.size, 2**34, bf16=True))
    trainer = Trainer(config, facts, layout, torch.device("cpu"))
    if checkpoint:
        fill_from_checkpoint(trainer, checkpoint.tensors, world)
    else:
        fill_initial_weights(trainer, None, world)
    trainer.make_bf16_copies()
    return trainer


def save(trainer, folder, step):
    """Write a checkpoint as a run does, and return it."""
    run = RunFolder(folder)
    world = Communicator(dist.get_rank(), dist.get_world_size(), local_rank=0)
    with Checkpointer(run, 2, trainer.model.mesh, world) as checkpointer:
        checkpointer.save(step, trainer.state())
    return run.checkpoints.at(step)


def global_batch(config, step):
    return np.random.default_rng(step).integers(40, size=(config.train.batch, config.data.seq_len + 1))


def take_step(trainer, step):
    """Train on this rank's share of `global_batch`, and return the step's results as a list."""
    config, layout = trainer.config, trainer.layout
    rows = global_batch(config, step)[dist.get_rank() :: layout.ranks]
    micro_steps, size = plan_micro_steps(config.train.batch, layout.ranks, layout.micro_batch)
    padded = np.full((micro_steps * size, rows.shape[1]), PADDING)
    padded[: len(rows)] = rows
    return trainer.step(step, padded.reshape(micro_steps, size, -1)).tolist()
