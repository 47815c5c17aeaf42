"""Tiny decoders in which attention and every norm weight matter, and the lens's definition by brute force."""

import json
import random

import torch
import transformers

from rankwise.data.tokenizer import load_tokenizer
from tests.tiny import WORDS

FAST = ["llama", "qwen2", "qwen3", "olmo2", "mistral", "olmo3", "gemma3_text"]
GENERAL = ["gpt2", "gpt_neox", "gemma", "gemma2", "opt", "granite", "bloom"]
SHAPE = {
    "vocab_size": 260,
    "hidden_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": 256,
    "pad_token_id": None,
}
GATED = {"intermediate_size": 40, "num_key_value_heads": 2, "attention_dropout": 0.5}
SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention"] * 2 + ["full_attention", "sliding_attention"]}
QUIRKS = {
    "llama": GATED | {"attention_bias": True, "mlp_bias": True},
    "qwen2": GATED | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}},
    "qwen3": GATED | {"head_dim": 10},
    "olmo2": GATED,
    "gemma": GATED | {"head_dim": 8},
    "olmo3": GATED | SLIDING,
    "gemma3_text": GATED | SLIDING | {"head_dim": 8, "query_pre_attn_scalar": 6},
    "gemma2": GATED | {"head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 5},
    "mistral": GATED | {"sliding_window": 5},
    "granite": GATED | {"logits_scaling": 3.0, "residual_multiplier": 0.5},
    "gpt_neox": {"intermediate_size": 40},
    "opt": {"ffn_dim": 40, "word_embed_proj_dim": 16},
}
QWEN3_4B = {"num_hidden_layers": 36, "hidden_size": 2560, "intermediate_size": 9728, "head_dim": 128}
QWEN3_4B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151936, "tie_word_embeddings": True}
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def make_model(family, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SHAPE | QUIRKS.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1 and name.endswith("weight"):
                weight.uniform_(0.5, 1.5)
            elif "embed" in name or "wte" in name:
                weight.normal_(0, 1)
            else:
                weight.normal_(0, 1.2 / config.hidden_size**0.5)
    return model


def save_model(model, folder, template=TEMPLATE):
    model.save_pretrained(folder)
    tokenizer = load_tokenizer("bytes")
    tokenizer.settings = {"chat_template": template} if template else {}
    tokenizer.save(folder)
    return folder


def brute_force_jacobian(model, blocks, tokens, start, source, target):
    """Differentiate between all pairs of positions, then sum over scored targets and average over scored sources."""
    outputs = {}

    def sum_of_targets(shift):
        def shift_source(_block, _inputs, output):
            if torch.is_tensor(output):
                return output + shift
            return (output[0] + shift, *output[1:])

        def keep_target(_block, _inputs, output):
            outputs["target"] = output if torch.is_tensor(output) else output[0]

        with blocks[source].register_forward_hook(shift_source), blocks[target].register_forward_hook(keep_target):
            model.eval()(torch.tensor([tokens]))
        return outputs["target"][0, start:-1].sum(0)

    no_shift = torch.zeros(len(tokens), model.config.hidden_size)
    jacobian = torch.autograd.functional.jacobian(sum_of_targets, no_shift, vectorize=True)
    return jacobian[:, start:-1].mean(1)


def distance(actual, expected):
    """Return the relative Frobenius distance."""
    return float((actual.float() - expected).norm() / expected.norm())


def sentences(count, seed=0):
    """Return distinct texts of three lengths."""
    generator = random.Random(seed)
    return [f"{number} " + " ".join(generator.choices(WORDS, k=8 + number % 3)) for number in range(count)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
