"""Helpers for the tests of chats: small tokenizers of the usual kinds, messages, and reading the result."""

import importlib.util
import json
from itertools import groupby
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, trainers

from rankwise import api
from rankwise.data.chat_folder import open_chat_folder
from rankwise.data.tokenizer import Tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>"]
SPECIAL += ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
SPECIAL += ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
NOT_SPECIAL = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
# From this text a tokenizer learns tokens that reach across the start of an answer, such as "\n\n" and " yes".
TEXT = ["user\n\nyes yes\n\n\nassistant\n\n  no: yes", "model\n\n[INST] it is [/INST] it is\n\n"]


def trl_template(name):
    """Return one of the real templates that TRL ships. Importing TRL would take seconds."""
    package = Path(importlib.util.find_spec("trl").origin).parent
    return (package / "chat_templates" / f"{name}.jinja").read_text()


def make_tokenizer(folder, template=CHATML, kind="byte-level", special=SPECIAL, not_special=NOT_SPECIAL):
    """Save a tokenizer like Qwen's ("byte-level"), Mistral's ("metaspace") or Phi-3's ("stripping")."""
    backend = tokenizers.Tokenizer(models.BPE())
    if kind == "byte-level":
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        backend.train_from_iterator(TEXT, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always")
        backend.train_from_iterator(TEXT, trainers.BpeTrainer(show_progress=False))
        model = json.loads(backend.to_str())["model"]
        vocab = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
        backend.model = models.BPE(vocab, [tuple(pair) for pair in model["merges"]], byte_fallback=True)
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens([AddedToken(text, rstrip=kind == "stripping", normalized=False) for text in special])
    backend.add_tokens([AddedToken(text, normalized=False) for text in not_special])
    settings = {"bos_token": "<s>", "chat_template": template}
    Tokenizer(kind, backend, backend.token_to_id("</s>"), settings).save(folder)
    return folder


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def system(content):
    return {"role": "system", "content": content}


def call(arguments):
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}}


def write_records(path, records):
    """Write JSON Lines. A list stands for a record with these messages."""
    records = [{"messages": record} if isinstance(record, list) else record for record in records]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def tokenize_chats(tmp_path, records, tokenizer, **options):
    """Tokenize records into a new folder, and open it."""
    out = tmp_path / f"out-{len(list(tmp_path.glob('out-*')))}"
    path = records if isinstance(records, Path) else write_records(tmp_path / "chats.jsonl", records)
    api.tokenize(path, tokenizer=tokenizer, out=out, **{"val_fraction": 0} | options)
    return open_chat_folder(out)


def read_all(chats):
    return [tuple(part.tolist() for part in chats.read(index)) for index in range(len(chats))]


def trained_texts(folder):
    """Return the text of each trained stretch, for each chat."""
    decode = folder.tokenizer.backend.decode
    texts = []
    for ids, mask in read_all(folder.train):
        stretches = groupby(zip(ids, mask, strict=True), key=lambda token: token[1])
        trained = [[token for token, _ in stretch] for is_trained, stretch in stretches if is_trained]
        texts.append([decode(stretch, skip_special_tokens=False) for stretch in trained])
    return texts
