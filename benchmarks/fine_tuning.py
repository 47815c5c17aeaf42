"""`rankwise train sft` beside TRL's SFTTrainer, in trained tokens per second.

Both tune all weights of SmolLM2-135M-Instruct on the answers of the same chats, with AdamW, and with about as many
tokens in a step. Each run is a fresh process, and its first steps are not timed. First each of TRL's settings runs
once. Then rankwise and the fastest of them take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from rankwise import api
from rankwise.core import device as devices
from rankwise.core import files

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS_PER_STEP = 2048
WARM_UP_STEPS = 3
ROUNDS = 3


def list_peer_settings(chats_per_step: int) -> dict[str, dict[str, Any]]:
    """Return the arguments of SFTConfig for each way to fill a step."""

    def batches(size: int, count: int) -> dict[str, Any]:
        return {"per_device_train_batch_size": size, "gradient_accumulation_steps": count}

    def packed(length: int) -> dict[str, Any]:
        return {"packing": True, "max_length": length, **batches(TOKENS_PER_STEP // length, 1)}

    by_length = batches(chats_per_step, 1) | {"train_sampling_strategy": "group_by_length"}
    return {
        "padded": batches(chats_per_step, 1),
        "one chat at a time": batches(1, chats_per_step),
        "grouped by length": by_length,
        "grouped by length, compiled": by_length | {"torch_compile": True},
        "packed in rows of 512": packed(512),
        "packed in rows of 512, compiled": packed(512) | {"torch_compile": True, "pad_to_multiple_of": 512},
        "packed in rows of 2048": packed(2048),
    }


def write_chats(source: Path, file: Path) -> None:
    """Write questions and answers in the shape for which TRL trains only the answer."""
    for record in files.read_jsonl(source):
        prompt = [{"role": "user", "content": record["question"]}]
        completion = [{"role": "assistant", "content": record["answer"]}]
        files.append_jsonl(file, {"prompt": prompt, "completion": completion})


def train_with_trl(folder: Path, settings: dict[str, Any]) -> float:
    """Return the trained tokens per second of SFTTrainer."""
    import datasets
    import trl

    marks = []  # the time and the trained tokens so far, after each step

    class CountingTrainer(trl.SFTTrainer):
        trained_tokens = 0

        def training_step(self, model: Any, inputs: Any, *rest: Any) -> Any:
            self.trained_tokens += int((inputs["labels"] != -100).sum())
            return super().training_step(model, inputs, *rest)

        def log(self, logs: Any, *rest: Any) -> None:
            if "loss" in logs:
                marks.append((time.perf_counter(), self.trained_tokens))

    arguments = trl.SFTConfig(
        str(folder / "trl"),
        use_cpu=not torch.cuda.is_available(),
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        model_init_kwargs={"dtype": "float32"},
        **settings,
    )
    chats = datasets.Dataset.from_list(list(files.read_jsonl(folder / "chats.jsonl")))
    CountingTrainer(MODEL, arguments, train_dataset=chats).train()
    (start, before), (end, after) = marks[WARM_UP_STEPS - 1], marks[-1]
    return (after - before) / (end - start)


def time_peer(folder: Path, settings: dict[str, Any]) -> float:
    """Run TRL in a fresh process, with the allocator settings that rankwise gives itself."""
    command = [sys.executable, __file__, "peer", str(folder), json.dumps(settings)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"TRL failed with {settings}:\n{process.stderr}")
    return float(process.stdout.split()[-1])


def time_rankwise(folder: Path, settings: dict[str, Any]) -> float:
    """Return the trained tokens per second of a real run, from its metrics."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        api.train("sft", settings, out=name, ranks=1)
        rows = [row for row in files.read_jsonl(Path(name) / "metrics.jsonl") if "trained_tokens" in row]
    timed = rows[WARM_UP_STEPS:]
    seconds = sum(TOKENS_PER_STEP / row["tokens_per_s"] for row in timed)
    return sum(row["trained_tokens"] for row in timed) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON Lines with `question` and `answer`, such as GSM8K's")
    parser.add_argument("--steps", type=int, default=8, help="the timed steps of each run (default: 8)")
    args = parser.parse_args()
    steps = WARM_UP_STEPS + args.steps
    is_bf16 = devices.has_fast_bf16(devices.default_device())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_chats(args.file, folder / "chats.jsonl")
        tokens = api.tokenize(folder / "chats.jsonl", tokenizer=MODEL, out=folder / "tokens", val_fraction=0)
        chats_per_step = round(TOKENS_PER_STEP * tokens.train_documents / tokens.train_tokens)
        ours = {"data.path": folder / "tokens", "model.init_from": MODEL, "data.seq_len": TOKENS_PER_STEP}
        ours |= {"train.batch": 1, "train.steps": steps, "train.compile": True}

        peers = list_peer_settings(chats_per_step)
        speeds = {}
        for label, settings in peers.items():
            settings |= {"max_steps": steps, "bf16": is_bf16}
            speeds[label] = time_peer(folder, settings)
            print(f"TRL, {label}: {speeds[label]:.0f}", flush=True)
        best = max(speeds, key=speeds.__getitem__)

        ratios = []
        for _ in range(ROUNDS):
            speed = time_rankwise(folder, ours)
            peer_speed = time_peer(folder, peers[best])
            ratios.append(speed / peer_speed)
            print(f"rankwise: {speed:.0f}; TRL, {best}: {peer_speed:.0f}; {ratios[-1]:.2f}x", flush=True)
    print(f"rankwise is {statistics.median(ratios):.2f}x as fast as TRL's best setting, with bf16={is_bf16}.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["peer"]:
        os.environ |= dict.fromkeys(devices.MATMUL_CACHE_VARIABLES, "1024")  # as without rankwise
        devices.tune_allocators()
        print(train_with_trl(Path(sys.argv[2]), json.loads(sys.argv[3])))
    else:
        main()
