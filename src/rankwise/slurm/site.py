"""A site file: what one partition of one cluster offers, and how a job gets its software there."""

import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

import tomli_w
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, ValidationError, model_validator

from rankwise.config import Count, NonNegativeInt, Positive, Real, Section, Text
from rankwise.core import gpus
from rankwise.core.files import read_toml
from rankwise.core.hardware import Hardware
from rankwise.core.validation import describe_problem
from rankwise.errors import UserError, suggest
from rankwise.slurm.parse import format_memory, format_time, parse_memory, parse_time

PACKAGED = Path(__file__).parent.parent / "sites"
MAX_SITE_BYTES = 2**20
MAX_GPUS_PER_NODE = 64
# A size below these was almost certainly meant as GiB.
MIN_GPU_MIB = 1024
MIN_HOST_MIB = 256
UNLIMITED_BYTES = sys.maxsize

# The script sets these options of sbatch itself, and recovery depends on them. Each key is the advice for the user.
RESERVED_OPTIONS = {
    "use the key partition": ("--partition", "-p"),
    "use the key gres": ("--gres", "--gpus", "-G", "--gpus-per-node", "--gpus-per-task"),
    "use the key cpus_per_gpu": ("--cpus-per-task", "-c", "--cpus-per-gpu"),
    "use the key max_time, or --time": ("--time", "-t"),
    "use the key requeue": ("--requeue", "--no-requeue"),
    "use --ranks": ("--nodes", "-N", "--ntasks", "-n", "--ntasks-per-node", "--ntasks-per-gpu"),
    "remove it": (
        "--output", "-o", "--error", "-e", "--open-mode", "--signal", "--chdir", "-D", "--array", "-a", "--wait", "-W",
    ),
}  # fmt: skip


def _must_match(pattern: str, description: str) -> AfterValidator:
    """Build a validator that refuses text which does not match `pattern`."""

    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"should be {description}")
        return value

    return AfterValidator(check)


def _number_to_text(value: Any) -> Any:
    """Accept a number in place of text, because accounts and variables are often numbers."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    return value


def _text_to_list(value: Any) -> Any:
    """Accept a single string in place of a list of strings."""
    if isinstance(value, str):
        return [value]
    return value


def _remove_gpu_count(gres: str) -> str:
    """Remove the count from a value such as gpu:a6000:1, because the count depends on the job."""
    parts = gres.split(":")
    # A large number is a type and not a count, as in gpu:3090.
    is_small_number = parts[-1].isdecimal() and int(parts[-1]) <= MAX_GPUS_PER_NODE
    if len(parts) == 3 or is_small_number:
        return ":".join(parts[:-1])
    return gres


def _refuse_reserved_options(directive: str) -> str:
    without_quoted_text = re.sub(r"\".*?\"|'.*?'", "", directive)
    for option in re.findall(r"(?:^|\s)(--[\w-]+|-\w)", without_quoted_text):
        for advice, reserved in RESERVED_OPTIONS.items():
            if option in reserved:
                raise ValueError(f"has {option}, which rankwise sets itself; {advice}")
    return directive


SlurmName = Annotated[
    str,
    _must_match(r"[\w.:@+/,-]+", "a name without spaces or quotes"),
    BeforeValidator(_number_to_text),
]
ShellText = Annotated[
    str,
    _must_match(r"[^\0\r\ud800-\udfff]*", "plain UTF-8 text"),
    BeforeValidator(_number_to_text),
]
VariableName = Annotated[str, _must_match(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name")]
AbsolutePath = Annotated[ShellText, _must_match(r"(/|~/|\$[A-Za-z_{]).*", "an absolute path, such as /scratch/$USER")]
Gres = Annotated[
    str,
    _must_match(r"gpu(:[\w.+-]+(:[0-9]+)?)?", "gpu or gpu:TYPE"),
    AfterValidator(_remove_gpu_count),
]
Directive = Annotated[
    ShellText,
    _must_match(r"--?\w.*", "one line, such as --constraint=ib"),
    AfterValidator(_refuse_reserved_options),
]
Seconds = Annotated[
    int,
    Field(gt=0, lt=2**31),
    BeforeValidator(lambda value: parse_time(str(value))),
    PlainSerializer(format_time),
]
Mebibytes = Annotated[
    int,
    Field(gt=0),
    BeforeValidator(lambda value: parse_memory(str(value))),
    PlainSerializer(format_memory),
]


class Site(Section):
    """The keys of a site file, which docs/sites.md describes. Without GPUs, the keys named "per GPU" count per rank."""

    partition: SlurmName
    cpu_partition: SlurmName | None = None
    account: SlurmName | None = None
    qos: SlurmName | None = None
    gpu: Text | None = None
    gpu_memory: Mebibytes | None = None
    gpu_tflops: Positive | None = None
    network_gbps: Positive = 200
    gres: Gres | None = None
    gpus_per_node: Annotated[NonNegativeInt, Field(le=MAX_GPUS_PER_NODE)]
    ranks_per_node: Count | None = None
    cpus_per_gpu: Count = 4
    memory_per_gpu: Mebibytes | None = None
    max_time: Seconds | None = None
    requeue: bool = True
    setup: Annotated[list[ShellText], BeforeValidator(_text_to_list)] = Field(default_factory=list)
    scratch: AbsolutePath | None = None
    sbatch: Annotated[list[Directive], BeforeValidator(_text_to_list)] = Field(default_factory=list)
    rendezvous_host: SlurmName | None = None
    cost_per_gpu_hour: Real | None = None
    env: dict[VariableName, ShellText] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_keys_together(self) -> Self:
        if self.gres and not self.gpus_per_node:
            raise ValueError(f"gres={self.gres} asks for GPUs, but gpus_per_node is 0. Change one of them")
        if self.ranks_per_node and self.gpus_per_node:
            raise ValueError(
                f"ranks_per_node={self.ranks_per_node} is only for gpus_per_node=0, because each GPU has one rank. "
                "Remove it"
            )
        if self.gpu_memory and self.gpu_memory < MIN_GPU_MIB:
            raise ValueError(f'gpu_memory is {self.gpu_memory} MiB. Write its unit, as in "24G"')
        if self.memory_per_gpu and self.memory_per_gpu < MIN_HOST_MIB:
            raise ValueError(f'memory_per_gpu is {self.memory_per_gpu} MiB. Write its unit, as in "120G"')
        for name in self.env:
            if name in type(self).model_fields:
                raise ValueError(f"{name} is below [env], which makes it a variable. Move it above that line")
        return self

    def ranks_on_each_node(self, ranks: int) -> int:
        """Return how many of a job's ranks run on one node."""
        capacity = self.gpus_per_node or self.ranks_per_node
        if capacity is None:
            return ranks
        return min(ranks, capacity)

    def known_gpu(self) -> gpus.Gpu | None:
        """Return the site's GPU, or None if the site neither names a known model nor describes one."""
        gpu = gpus.find(self.gpu or self.gres or "")
        if gpu is not None:
            mebibytes = self.gpu_memory or gpu.mebibytes
            bf16_tflops = self.gpu_tflops or gpu.bf16_tflops
            return replace(gpu, mebibytes=mebibytes, bf16_tflops=bf16_tflops)
        if self.gpu_memory and self.gpu_tflops:
            fp32_tflops = self.gpu_tflops / 4
            return gpus.Gpu(self.gpu or "GPU", self.gpu_memory, self.gpu_tflops, fp32_tflops, gpus.PCIE)
        return None

    def hardware(self, ranks: int) -> Hardware:
        """Return the hardware of a job with this many ranks. If the site gives no memory size, assume that it fits."""
        node_ranks = self.ranks_on_each_node(ranks)
        if not self.gpus_per_node:
            return Hardware("cpu", ranks, node_ranks, UNLIMITED_BYTES)
        gpu = self.known_gpu()
        if gpu is not None:
            memory = gpu.mebibytes * 2**20
        elif self.gpu_memory:
            memory = self.gpu_memory * 2**20
        else:
            memory = UNLIMITED_BYTES
        has_bf16 = gpu is None or gpu.bf16_tflops is not None
        return Hardware("cuda", ranks, node_ranks, memory, has_bf16, self.gpus_per_node)

    def to_toml(self) -> str:
        """Write the site as a site file, without its empty keys."""
        keys = self.model_dump()
        if "network_gbps" not in self.model_fields_set:  # its default is a guess, and not a fact about the site
            del keys["network_gbps"]
        return tomli_w.dumps({key: value for key, value in keys.items() if value not in (None, [], {})})


def packaged_sites() -> list[str]:
    """Return the names of the sites that come with rankwise."""
    return sorted(path.stem for path in PACKAGED.glob("*.toml"))


def load_site(site: str | Path) -> Site:
    """Load a site from a file, or by the name of a packaged site."""
    name = str(site)
    if Path(site).is_file():
        path = Path(site)
    elif name in packaged_sites():
        path = PACKAGED / f"{name}.toml"
    else:
        raise UserError(
            f"{name} is neither a file nor a packaged site. {suggest(name, packaged_sites())} "
            "`rankwise site init` writes a site file for any cluster."
        )
    return validate_site(_read_keys(path), name)


def validate_site(keys: Mapping[str, Any], source: str) -> Site:
    """Build a Site, or report all problems with the keys at once."""
    try:
        return Site.model_validate(keys)
    except ValidationError as error:
        lines = [f"{source}: {_format_problem(problem)}" for problem in error.errors()]
        raise UserError("\n".join(lines)) from None


def _read_keys(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_SITE_BYTES:
        raise UserError(f"{path} is over 1 MiB, which is too large for a site file. Check the path.")
    try:
        return read_toml(path)
    except ValueError as error:
        raise UserError(
            f'{path} is not valid TOML: {error}. A site file has key = "value" lines, with times and sizes in quotes.'
        ) from None


def _format_problem(problem: Mapping[str, Any]) -> str:
    """Write one of pydantic's errors as a sentence."""
    # The location also holds list indices, and "[key]" if the problem is with the name of a variable.
    key = ".".join(part for part in problem["loc"] if isinstance(part, str) and part != "[key]")
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key}. {suggest(key, Site.model_fields)}"
    if problem["type"] == "missing":
        return f"{key} is missing. Add it, or let `rankwise site init` find its value."
    if not key:  # the problem is with several keys together
        return f"{describe_problem(problem)}."
    return f"{key}={problem['input']!r:.200}: it {describe_problem(problem)}."
