"""Taking apart a command of torchrun, `accelerate launch` or deepspeed."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from rankwise.doctor.script_text import read_start


class Launcher(StrEnum):
    TORCHRUN = "torchrun"
    ACCELERATE = "accelerate"
    DEEPSPEED = "deepspeed"


# The programs and the modules that are launchers. `accelerate` is one only with the word `launch` after it.
LAUNCHERS = {
    "torchrun": Launcher.TORCHRUN,
    "torch.distributed.run": Launcher.TORCHRUN,
    "torch.distributed.launch": Launcher.TORCHRUN,
    "accelerate-launch": Launcher.ACCELERATE,
    "accelerate.commands.launch": Launcher.ACCELERATE,
    "deepspeed": Launcher.DEEPSPEED,
    "deepspeed.launcher.runner": Launcher.DEEPSPEED,
}
FLAG_WITHOUT_VALUE = re.compile(
    r"m|module|no-python|standalone|run-path|use-env|virtual-local-rank"
    r"|q|quiet|cpu|multi-gpu|tpu|tpu-cluster|no-tpu-cluster|tpu-use-sudo|downcast-bf16|same-network|debug"
    r"|use-(deepspeed|fsdp|parallelism-config|megatron-lm)|enable-cpu-affinity|dynamo-use-.*|fp8-use-autocast-.*"
    r"|no-local-rank|no-ssh|no-ssh-check|force-multi|elastic-training|save-pid|bind-cores-to-rank"
)
ALIASES = {"nproc": "nproc-per-node", "num-accelerators": "num-gpus", "i": "include", "e": "exclude", "H": "hostfile"}


@dataclass(frozen=True)
class Flag:
    name: str  # with hyphens in place of underscores
    value: str
    words: list[str]


@dataclass(frozen=True)
class LaunchCommand:
    launcher: Launcher
    start: list[str]  # the words before the launcher's flags
    flags: list[Flag]
    program: list[str]  # the script or module, and its own arguments

    def value(self, name: str) -> str | None:
        """Return the last value of one of the launcher's flags, or None if it is not given."""
        return {flag.name: flag.value for flag in self.flags}.get(name)

    def has(self, *names: str) -> bool:
        return any(flag.name in names for flag in self.flags)

    def setting(self, name: str, folder: Path = Path()) -> str | None:
        """Return a value for accelerate from its flag, or else from its config file, which is YAML or JSON."""
        if self.has(name):
            return self.value(name)
        config = read_start(folder / (self.value("config-file") or _default_accelerate_config()))
        match = re.search(rf"""(?:^|"){name.replace("-", "_")}"?: *["']?(\w+)""", config, re.MULTILINE)
        return match[1] if match else None

    def count_ranks(self, folder: Path = Path()) -> int | None:
        """Return the ranks on all nodes together, if the command gives plain numbers. It runs in `folder`."""
        if self.launcher is Launcher.ACCELERATE:
            return _to_count(self.setting("num-processes", folder))
        per_node = self.count_ranks_per_node()
        nodes = _to_count(self.value("nnodes") or self.value("num-nodes") or "1")
        if per_node and nodes:
            return per_node * nodes
        return None

    def count_ranks_per_node(self) -> int | None:
        """Return the ranks that torchrun or deepspeed starts on a node, if the command gives a plain number."""
        slots = re.fullmatch(r"[\w.-]+:([\d,]+)", self.value("include") or "")
        if slots:
            return len(slots[1].split(","))
        return _to_count(self.value("nproc-per-node") or self.value("num-gpus"))


def parse_launch(command: Sequence[str]) -> LaunchCommand | None:
    """Split a launcher's command, or return None. `env A=1`, `uv run` or an interpreter may come first."""
    for index, word in enumerate(command):
        name = Path(word).name
        if name == "accelerate" and "launch" in command[index + 1 : index + 2]:
            return _split(Launcher.ACCELERATE, command, index + 2)
        is_value = index > 0 and command[index - 1] in ("-n", "--name", "--with", "--extra", "--strategy", "--launcher")
        if name in LAUNCHERS and not is_value:
            return _split(LAUNCHERS[name], command, index + 1)
        is_module = index > 0 and command[index - 1] == "-m"
        if word.endswith((".py", ".sh")) or is_module:  # the remaining words are this program's own arguments
            break
    return None


def _split(launcher: Launcher, command: Sequence[str], first_flag: int) -> LaunchCommand:
    flags = []
    index = first_flag
    while index < len(command) and command[index].startswith("-"):  # the launcher's own flags end at the script's name
        name, has_value, value = command[index].lstrip("-").partition("=")
        name = name.replace("_", "-")
        if has_value or not name or FLAG_WITHOUT_VALUE.fullmatch(name):
            words = command[index : index + 1]
        else:
            words = command[index : index + 2]
            value = words[-1]
        flags.append(Flag(ALIASES.get(name, name), value, list(words)))
        index += len(words)
    return LaunchCommand(launcher, list(command[:first_flag]), flags, list(command[index:]))


def _to_count(text: str | None) -> int | None:
    if text and re.fullmatch(r"[0-9]{1,6}", text):
        return int(text)
    return None


def _default_accelerate_config() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    return Path(os.environ.get("HF_HOME", cache / "huggingface"), "accelerate/default_config.yaml")
