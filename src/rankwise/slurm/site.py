"""A site file: what one partition of one cluster offers, and how a job gets its software there."""

import re
import shlex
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
# These options of srun would change the job's ranks, or take its output, environment or signals from rankwise.
RESERVED_SRUN_OPTIONS = {
    "use --ranks": RESERVED_OPTIONS["use --ranks"],
    "remove it": ("--output", "-o", "--error", "-e", "--chdir", "-D", "--kill-on-bad-exit", "-K", "--pty"),
}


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


def _must_not_have(options: Mapping[str, tuple[str, ...]]) -> AfterValidator:
    """Build a validator that refuses a line with one of these options. Each key is the advice for its options."""

    def check(line: str) -> str:
        without_quoted_text = re.sub(r"\".*?\"|'.*?'", "", line)
        for option in re.findall(r"(?:^|\s)(--[\w-]+|-\w)", without_quoted_text):
            for advice, reserved in options.items():
                if option in reserved:
                    raise ValueError(f"has {option}, which rankwise sets itself; {advice}")
        return line

    return AfterValidator(check)


def _split_words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        raise ValueError("has a quote that is not closed") from None


def _text_to_words(value: Any) -> Any:
    """Accept a command line in place of a list of its words."""
    if isinstance(value, str):
        return _split_words(value)
    return value


def _check_python(words: list[str]) -> list[str]:
    if words and not re.match(r"[^\s/-][^\s/]*(/|$)|/", words[0]):
        raise ValueError('should start with a program, and have one word in each string, as in ["uv", "run", "python"]')
    return words


def _check_srun(lines: list[str]) -> list[str]:
    words = [word for line in lines for word in _split_words(line)]
    if words and not words[0].startswith("-"):
        raise ValueError('should have only the options, as in ["--cpu-bind=none"]')
    return lines


SlurmName = Annotated[
    str,
    _must_match(r"[\w.:@+/,-]+", "a name without spaces or quotes"),
    BeforeValidator(_number_to_text),
]
NameOrEmpty = Annotated[
    str,
    _must_match(r"[\w.:@+/,-]*", "a name without spaces or quotes"),
    BeforeValidator(_number_to_text),
]
ShellText = Annotated[
    str,
    _must_match(r"[^\0\r\ud800-\udfff]*", "plain UTF-8 text"),
    BeforeValidator(_number_to_text),
]
UnitName = Annotated[ShellText, _must_match(r"[^\x00-\x1f\x7f-\x9f]{1,20}", "a short name, such as EUR")]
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
    _must_not_have(RESERVED_OPTIONS),
]
Directives = Annotated[list[Directive], BeforeValidator(_text_to_list)]
SrunOptions = Annotated[
    list[Annotated[ShellText, _must_not_have(RESERVED_SRUN_OPTIONS)]],
    BeforeValidator(_text_to_list),
    AfterValidator(_check_srun),
]
PythonCommand = Annotated[list[ShellText], BeforeValidator(_text_to_words), AfterValidator(_check_python)]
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


class CpuJobs(Section):
    """The table [cpu]: what differs for jobs without GPUs. An empty value removes the site's value."""

    partition: NameOrEmpty | None = None
    account: NameOrEmpty | None = None
    qos: NameOrEmpty | None = None
    sbatch: Directives | None = None
    max_time: Seconds | None = None
    cpus: Count | None = None
    memory: Mebibytes | None = None


class Site(Section):
    """The keys of a site file, which docs/sites.md describes. Without GPUs, the keys named "per GPU" count per rank."""

    partition: SlurmName | None = None
    cpu_partition: SlurmName | None = None  # short for cpu.partition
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
    max_jobs: Count | None = None  # the most jobs that the user may have in the queue, running or waiting
    requeue: bool = True
    setup: Annotated[list[ShellText], BeforeValidator(_text_to_list)] = Field(default_factory=list)
    scratch: AbsolutePath | None = None
    sbatch: Directives = Field(default_factory=list)
    srun: SrunOptions = Field(default_factory=list)
    python: PythonCommand = Field(default_factory=list)
    rendezvous_host: SlurmName | None = None
    cost_per_gpu_hour: Real | None = None
    cost_unit: UnitName | None = None
    cpu: CpuJobs | None = None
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
        if self.cpu and self.cpu.memory and self.cpu.memory < MIN_HOST_MIB:
            raise ValueError(f'cpu.memory is {self.cpu.memory} MiB. Write its unit, as in "16G"')
        for name in self.env:
            if name in type(self).model_fields:
                raise ValueError(f"{name} is below [env], which makes it a variable. Move it above that line")
        return self

    @property
    def describes_cpu_jobs(self) -> bool:
        """Whether the site says where jobs without GPUs go."""
        return self.cpu is not None or self.cpu_partition is not None

    def for_cpu_jobs(self) -> Self:
        """Return the site as a job without GPUs sees it. Such a job has one node."""
        cpu = self.cpu or CpuJobs()
        changes: dict[str, Any] = {"gpus_per_node": 0, "ranks_per_node": None, "gres": None}
        changes |= {"cpu": None, "cpu_partition": None}
        if self.cpu_partition:
            changes["partition"] = self.cpu_partition
        for key in ("partition", "account", "qos"):
            name = getattr(cpu, key)
            if name is not None:
                changes[key] = name or None
        if cpu.sbatch is not None:
            changes["sbatch"] = cpu.sbatch
        if cpu.max_time:
            changes["max_time"] = cpu.max_time
        if cpu.cpus:
            changes["cpus_per_gpu"] = cpu.cpus
        # memory_per_gpu describes the GPU nodes, and may be more than the nodes of another partition have.
        if cpu.memory or "partition" in changes:
            changes["memory_per_gpu"] = cpu.memory
        return self.model_copy(update=changes)

    def srun_words(self) -> list[str]:
        """Return the site's options for srun, word by word."""
        return [word for line in self.srun for word in shlex.split(line)]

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
        keys = self.model_dump(exclude_none=True)
        if "network_gbps" not in self.model_fields_set:  # its default is a guess, and not a fact about the site
            del keys["network_gbps"]
        cpu_keys = keys.pop("cpu", {})
        variables = keys.pop("env")
        text = tomli_w.dumps({key: value for key, value in keys.items() if value != []})
        # Below a line [cpu], an account that the user adds at the end of the file would count only for CPU jobs.
        for key, value in cpu_keys.items():
            text += "cpu." + tomli_w.dumps({key: value})
        if variables:
            text += "\n" + tomli_w.dumps({"env": variables})
        return text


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


def _describe_unknown_key(key: str) -> str:
    if not key.startswith("cpu."):
        return f"unknown key {key}. {suggest(key, Site.model_fields)}"
    name = key.removeprefix("cpu.")
    if name in Site.model_fields:
        return f"{name} is below [cpu], which has only {', '.join(CpuJobs.model_fields)}. Move it above that line."
    return f"unknown key {key}. {suggest(name, CpuJobs.model_fields)}"


def _format_problem(problem: Mapping[str, Any]) -> str:
    """Write one of pydantic's errors as a sentence."""
    # The location also holds list indices, and "[key]" if the problem is with the name of a variable.
    key = ".".join(part for part in problem["loc"] if isinstance(part, str) and part != "[key]")
    if problem["type"] == "extra_forbidden":
        return _describe_unknown_key(key)
    if problem["type"] == "model_type":
        return f"{key} should be a table: write the line [{key}], and its keys below it."
    if problem["type"] == "missing":
        return f"{key} is missing. Add it, or let `rankwise site init` find its value."
    if not key:  # the problem is with several keys together
        return f"{describe_problem(problem)}."
    return f"{key}={problem['input']!r:.200}: it {describe_problem(problem)}."
