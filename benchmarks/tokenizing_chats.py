"""The whole `rankwise tokenize` command on chats, beside `apply_chat_template` under `datasets.map`.

The chats have 1 to 3 exchanges, and are cut from the sources of Python's standard library. Each contender is a fresh
process with two workers. Their ids must be identical. The peer makes no masks, and its time is that of `map` alone,
without its imports and without loading the file.
"""

import argparse
import compileall
import hashlib
import json
import os
import random
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKERS = 2


def write_chats(path: Path, megabytes: int) -> int:
    """Write chats until the file has that size. Returns their number."""
    library = Path(sysconfig.get_path("stdlib"))
    sources = sorted(file for file in library.rglob("*.py") if "site-packages" not in file.parts)
    text = "".join(file.read_text("utf-8", errors="ignore") for file in sources)
    text = re.sub(r"<([\w|]+)>", r"\1", text)  # only rankwise would keep a marker such as <filename> as text
    generator = random.Random(0)

    def message(role: str, longest: int) -> dict[str, str]:
        start = generator.randrange(len(text) - longest)
        return {"role": role, "content": text[start : start + generator.randint(20, longest)].strip() or "Yes."}

    chats = 0
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            messages = [message("system", 200)] if generator.random() < 0.3 else []
            for _ in range(generator.randint(1, 3)):
                messages += [message("user", 300), message("assistant", 700)]
            file.write(json.dumps({"messages": messages}) + "\n")
            chats += 1
    return chats


def peer(folder: Path) -> None:
    """Tokenize as a usual script does, and store the time and a hash of the ids."""
    import datasets
    from transformers import AutoTokenizer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    chats = datasets.Dataset.from_json(str(folder / "chats.jsonl"), cache_dir=str(folder / "cache"))

    def encode(batch: dict[str, Any]) -> dict[str, Any]:
        return {"ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}

    started, cpu_started = time.perf_counter(), sum(os.times()[:4])
    encoded = chats.map(encode, batched=True, num_proc=WORKERS, remove_columns="messages")
    result = {"seconds": time.perf_counter() - started, "cpu": sum(os.times()[:4]) - cpu_started}
    ids = np.concatenate([chunk.flatten().to_numpy() for chunk in encoded.data["ids"].chunks])
    (folder / "peer.json").write_text(json.dumps(result | {"sha256": hashlib.sha256(ids.astype("<u4")).hexdigest()}))


def run(*words: object) -> dict[str, Any]:
    """Run Python, and return its time and its peak memory."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{words} failed.")
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "cpu": usage.ru_utime + usage.ru_stime, "peak": usage.ru_maxrss / 1000}


def hash_ids(tokens: Path) -> str:
    digest = hashlib.sha256()
    for shard in json.loads((tokens / "manifest.json").read_text())["train"]:
        digest.update(np.fromfile(tokens / shard["file"], "<u4", shard["tokens"]) % 2**31)
    return digest.hexdigest()


def show(name: str, result: dict[str, Any], chats: int) -> None:
    seconds = result["seconds"]
    print(f"| {name} | {seconds:.1f} | {chats / seconds:,.0f} | {result['cpu']:.1f} | {result['peak']:.0f} |")


def main() -> None:
    import rankwise
    from rankwise.data.tokenizer import load_tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=60, help="the size of the input (default: 60)")
    parser.add_argument("--chat-template", type=Path, help="a Jinja file with ChatML's markers (default: SmolLM2's)")
    parser.add_argument("--no-peer", action="store_true", help="measure only rankwise")
    args = parser.parse_args()
    compileall.compile_dir(rankwise.__path__[0], quiet=1)  # as pip leaves an installed package
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer = load_tokenizer(MODEL)
        if args.chat_template:
            tokenizer.settings["chat_template"] = args.chat_template.read_text()
        tokenizer.save(folder / "tokenizer")
        chats = write_chats(folder / "chats.jsonl", args.megabytes)
        print(f"{chats:,} chats, {args.megabytes} MB, load {os.getloadavg()[0]:.1f}\n")
        print("| Program | Seconds | Chats/s | CPU seconds | Peak MB of one process |\n" + "|---" * 5 + "|")

        options = [f"--tokenizer={folder}/tokenizer", f"--out={folder}/out", "--val-fraction=0", f"--workers={WORKERS}"]
        ours = run("-m", "rankwise", "tokenize", folder / "chats.jsonl", *options)
        show("rankwise", ours, chats)
        if args.no_peer:
            return
        whole = run(__file__, "peer", folder)
        theirs = whole | json.loads((folder / "peer.json").read_text())
        show("`datasets.map` alone", theirs, chats)
        show("The peer's whole script", whole, chats)
        if hash_ids(folder / "out") != theirs["sha256"]:
            sys.exit("The ids differ.")
        speed, cpu = theirs["seconds"] / ours["seconds"], theirs["cpu"] / ours["cpu"]
        print(f"\nrankwise is {speed:.1f}x as fast as `datasets.map` alone, and {cpu:.1f}x by CPU time.")


if __name__ == "__main__":
    peer(Path(sys.argv[2])) if sys.argv[1:2] == ["peer"] else main()
