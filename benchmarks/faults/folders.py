"""Reading what a job has saved, as docs/formats.md describes it and without rankwise's own readers."""

import hashlib
import json
import zipfile
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load_file

CURVE_KEYS = ("step", "loss", "lr", "grad_norm", "tokens", "val_loss")  # the metrics that do not depend on the clock
ALL_DONE = 10**9
ROUNDING = {"sums": 1e-6, "lens": 2**-7}  # in fp32 and bf16, as a share of a matrix's largest number


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_json(path: Path) -> dict:
    return json.loads(path.read_bytes())


def digest_files(folder: Path, pattern: str) -> dict[str, str]:
    paths = [path for path in folder.glob(pattern) if path.is_file()]
    return {str(path.relative_to(folder)): digest(path.read_bytes()) for path in paths}


class Reader(ABC):
    @abstractmethod
    def saved(self, folder: Path) -> int:
        """Measure the work that is committed and intact."""

    @abstractmethod
    def result(self, folder: Path) -> dict | None:
        """Return the parts of the job's result by name, or None if it is not complete."""

    def compare(self, result: dict, undisturbed: dict) -> list[str]:
        """Name the parts that differ."""
        return sorted(key for key in result | undisturbed if result.get(key) != undisturbed.get(key))

    def is_exact(self, result: dict, undisturbed: dict) -> bool:
        """Tell whether `compare` asks for the same bits."""
        return True


class Run(Reader):
    """Its work is the step of the newest intact checkpoint."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def saved(self, folder: Path) -> int:
        steps = [int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*")]
        for step in sorted(steps, reverse=True):
            with suppress(Exception):  # a damaged file can raise nearly anything
                if self._is_intact(folder / f"checkpoints/step-{step}"):
                    return step
        return 0

    def result(self, folder: Path) -> dict | None:
        if self.saved(folder) < self._steps:
            return None
        result = digest_files(folder, "tokenizer/*") | digest_files(folder, "code/**/*.py")
        for path in folder.glob(f"checkpoints/step-{self._steps}/*.safetensors"):
            result |= {
                f"{name} in {path.name}": digest(rows.numpy().tobytes()) for name, rows in load_file(path).items()
            }
        result["metrics.jsonl"] = self._read_curve(folder / "metrics.jsonl")
        return result

    def _is_intact(self, checkpoint: Path) -> bool:
        manifest = read_json(checkpoint / "manifest.json")
        if manifest.pop("sha256") != digest(json.dumps(manifest, sort_keys=True).encode()):
            return False
        files = manifest["files"].items()
        return all(digest((checkpoint / name).read_bytes()) == entry["sha256"] for name, entry in files)

    def _read_curve(self, path: Path) -> list[list]:
        curve = []
        with suppress(FileNotFoundError):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError):  # a line may be cut short
                    row = json.loads(line)
                    curve.append([row.get(key) for key in CURVE_KEYS])
        return curve


class Tokens(Reader):
    """Its work is the number of tokens in intact shards that a receipt lists."""

    def saved(self, folder: Path) -> int:
        work = folder / "tokenize.unfinished"
        tokens = 0
        for receipt in sorted(work.glob("part-*/receipt.json")):
            with suppress(Exception):
                sides = read_json(receipt)["shards"]
                shards = sides["train"] + sides["val"]
                if all(digest((receipt.parent / shard["file"]).read_bytes()) == shard["sha256"] for shard in shards):
                    tokens += sum(shard["tokens"] for shard in shards)
        if (work / "ending.json").exists() or (folder / "manifest.json").exists():  # the shards are being renamed
            return ALL_DONE
        return tokens

    def result(self, folder: Path) -> dict | None:
        if not (folder / "manifest.json").exists():
            return None
        manifest = read_json(folder / "manifest.json")
        result = digest_files(folder, "*-[0-9]*") | digest_files(folder, "tokenizer*.json")
        return result | {f"{key} in manifest.json": value for key, value in manifest.items()}


class Lens(Reader):
    """Its work is the number of prompts in intact checkpoints.

    A resumed fit shares the prompts that are left among its shards anew. Only then may its rounding differ.
    """

    def __init__(self, *, has_shards: bool = False) -> None:
        self._has_shards = has_shards

    def saved(self, folder: Path) -> int:
        prompts = set()
        for path in folder.glob("**/fit-checkpoint-fp32.pt"):
            with suppress(Exception):
                prompts.update(prompt["id"] for prompt in self._load(path)["prompts"])
        return len(prompts)

    def result(self, folder: Path) -> dict | None:
        if not (folder / "lens-bf16.pt").exists():
            return None
        lens = self._load(folder / "lens-bf16.pt")
        sums = self._load(folder / "fit-checkpoint-fp32.pt")["jacobian_sum"]
        order = [prompt["id"] for prompt in lens["prompts"]]  # shard after shard
        return {"prompts": sorted(order), "order": order, "lens": lens["J"], "sums": sums}

    def compare(self, result: dict, undisturbed: dict) -> list[str]:
        different = []
        if result["prompts"] != undisturbed["prompts"]:
            different.append("its prompts")
        for name, rounding in ROUNDING.items():
            allowed = 0 if self.is_exact(result, undisturbed) else rounding
            for layer, expected in undisturbed[name].items():
                if not (result[name][layer] - expected).abs().max() <= allowed * expected.abs().max():
                    different.append(f"layer {layer} of the {name}")
        return different

    def is_exact(self, result: dict, undisturbed: dict) -> bool:
        return not self._has_shards or result["order"] == undisturbed["order"]

    def _load(self, path: Path) -> dict:
        with path.open("rb") as file:
            if zipfile.ZipFile(file).testzip():
                raise ValueError(f"{path} is damaged.")
            file.seek(0)
            return torch.load(file, weights_only=True)
