"""Writing a token folder of chats from given ids and masks, without the product's writer."""

import hashlib
import json

import numpy as np

from rankwise.data.tokenizer import load_tokenizer

# With the tokenizer `bytes`, an answer ends with the id 256.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def random_chats(count, seed=0, longest=60, vocab=256, end_of_turn=256):
    """Return pairs of ids and mask. Each chat has a prompt and then a trained answer."""
    generator = np.random.default_rng(seed)
    chats = []
    for _ in range(count):
        length = generator.integers(3, longest + 1)
        ids = [*generator.integers(0, vocab, length - 1).tolist(), end_of_turn]
        prompt_length = generator.integers(1, length)
        chats.append((ids, [position >= prompt_length for position in range(length)]))
    return chats


def write_chat_folder(folder, train, val=(), tokenizer="bytes", end_of_turn=None, chats_per_shard=1000):
    """Write pairs of ids and mask. A tokenizer that has no template gets TEMPLATE. Returns the folder."""
    tokenizer = load_tokenizer(str(tokenizer))
    tokenizer.settings.setdefault("chat_template", TEMPLATE)
    tokenizer.save(folder)
    identity = {"name": tokenizer.name, "fingerprint": tokenizer.fingerprint, "vocab": tokenizer.vocab}
    manifest = {
        "format": 2,
        "dtype": "uint32",
        "tokenizer": identity | {"eos": tokenizer.eos},
        "inputs": [],
        "text_field": "text",
        "val_fraction": len(val) / (len(train) + len(val)),
        "chats": {"train_on": "assistant", "end_of_turn": end_of_turn or [tokenizer.eos]},
    }
    for side, chats in {"train": train, "val": val}.items():
        manifest[side] = [
            _write_shard(folder / f"{side}-{number:05}.chats", chats[start : start + chats_per_shard])
            for number, start in enumerate(range(0, len(chats), chats_per_shard))
        ]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def _write_shard(path, chats):
    assert all(any(mask) and not mask[0] for _, mask in chats)
    ids = np.concatenate([ids for ids, _ in chats]).astype("<u4")
    trained = np.concatenate([mask for _, mask in chats]).astype("<u4")
    table = np.array([(len(mask), sum(mask)) for _, mask in chats], "<u4")
    content = (ids | trained << 31).tobytes() + table.tobytes()
    path.write_bytes(content)
    return {
        "file": path.name,
        "tokens": len(ids),
        "documents": len(chats),
        "max_id": int(ids.max()),
        "sha256": hashlib.sha256(content).hexdigest(),
        "trained": int(trained.sum()),
    }
