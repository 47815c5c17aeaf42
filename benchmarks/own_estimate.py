"""The memory estimate for models that are not stock, against the peak of the real step.

python -m benchmarks.own_estimate [--compile] [MODEL ...]

It uses a GPU if there is one, also the null GPU. One process plays the first of its ranks, as in estimate.py.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from rankwise.config import Config, LoraConfig
from rankwise.core import device
from rankwise.core.console import log
from rankwise.train.trial.measure import measure
from tests.custom.models import resolve
from tests.train.peak import compare
from tests.trial.code import name_code, write

LAYOUTS = {
    "one rank": (1, {"train.parallel": "ddp"}),
    "ddp": (4, {"train.parallel": "ddp", "passes": 2}),
    "ddp, recompute": (4, {"train.parallel": "ddp", "train.activation_checkpointing": True}),
    "fsdp": (4, {"train.parallel": "fsdp", "passes": 2}),
    "fsdp, recompute": (8, {"train.parallel": "fsdp", "train.activation_checkpointing": True, "keep": False}),
}


def list_models(folder: Path, scale: int) -> dict[str, dict[str, object]]:
    def family(model_type: str, **changes: object) -> dict[str, object]:
        sizes = {"hidden_size": 64 * scale, "num_hidden_layers": 6, "num_attention_heads": 2 * scale}
        if model_type != "gpt2":
            sizes |= {"intermediate_size": 192 * scale, "num_key_value_heads": scale, "head_dim": 32}
        (folder / model_type).mkdir(exist_ok=True)
        stored = {"model_type": model_type, "vocab_size": 2000 * scale, "pad_token_id": None, **sizes, **changes}
        (folder / model_type / "config.json").write_text(json.dumps(stored))
        return {"model.hf_config": folder / model_type}

    file = write(folder, {})
    own = name_code(file) | {"model.vocab": 1000 * scale, "model.args.width": 64 * scale, "model.args.layers": 6}
    own["model.args.heads"] = 2 * scale
    decoder = {"model.vocab": 1000 * scale, "model.width": 64 * scale, "model.heads": 2 * scale, "model.layers": 6}
    return {
        "own": own,
        "own+loss+AdamW": own | name_code(file, ["train.loss"]) | {"optim.code": "torch.optim:AdamW"},
        "decoder+loss": decoder | name_code(file, ["train.loss"]),
        "decoder+Adafactor": decoder | {"optim.code": "torch.optim:Adafactor"},
        "qwen2": family("qwen2", tie_word_embeddings=True) | {"optim.name": "adamw"},
        "qwen2+lora": family("qwen2", tie_word_embeddings=True) | {"optim.name": "adamw", "lora.rank": 2 * scale},
        "gpt2": family("gpt2"),
        "gemma3": family("gemma3_text", sliding_window=32 * scale, final_logit_softcapping=30.0),
    }


def configure(settings: dict[str, object]) -> Config:
    """Resolve the settings. LoRA is added afterwards, so that it needs no stored weights."""
    others = dict(settings)
    lora = LoraConfig(rank=others.pop("lora.rank", None))
    return resolve(others).model_copy(update={"lora": lora})


def main(names: list[str], *, compiled: bool) -> None:
    kind = device.default_device().type
    scale = 16 if kind == "cuda" else 1
    log.disabled = True
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        models = list_models(Path(folder), scale)
        for name in names or models:
            precision = "bf16" if kind == "cuda" else "fp32"
            common = {"train.device": kind, "train.precision": precision, "data.seq_len": 64 * scale, **models[name]}
            facts = measure(configure(common))
            for layout, (ranks, settings) in LAYOUTS.items():
                settings = {"train.activation_checkpointing": False, "train.compile": compiled, **settings}
                settings |= {"train.micro_batch": 4, "train.batch": 4 * ranks * settings.pop("passes", 1)}
                settings |= dict.fromkeys(["train.keep_weights", "train.keep_gradients"], settings.pop("keep", True))
                torch.compiler.reset()
                dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
                estimated, measured = compare(configure(common | settings), facts, kind)
                dist.destroy_process_group()
                ratios.append(estimated / measured)
                print(f"{ratios[-1]:.3f}  {measured / 2**20:7.1f} MiB  {name}; {layout}", flush=True)
    print(f"estimate / measured: {min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} cases")


if __name__ == "__main__":
    main([word for word in sys.argv[1:] if word != "--compile"], compiled="--compile" in sys.argv)
