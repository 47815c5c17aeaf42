"""A site file: what one partition of one cluster offers, and how a job gets its software there."""

import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

import tomli_w
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, ValidationError, model_validator

from rankwise import slurm
from rankwise.config import Count, Positive, Real, Section, Text, Whole
from rankwise.core import gpus
from rankwise.core.files import read_toml
from rankwise.core.hardware import Hardware
from rankwise.errors import UserError, suggest

PACKAGED = Path(__file__).parent.parent / "sites"
MAX_SITE_BYTES = 2**20
MAX_GPUS_PER_NODE = 64
# Options that the script sets itself, and that recovery depends on.
OUR_OPTIONS = {
    "the key partition": ("--partition", "-p"),
    "the key gres": ("--gres", "--gpus", "-G", "--gpus-per-node", "--gpus-per-task"),
    "the key cpus_per_gpu": ("--cpus-per-task", "-c", "--cpus-per-gpu"),
    "the key max_time, or --time": ("--time", "-t"),
    "the key requeue": ("--requeue", "--no-requeue"),
    "--ranks": ("--nodes", "-N", "--ntasks", "-n", "--ntasks-per-node", "--ntasks-per-gpu"),
    "": (
        "--output",
        "-o",
        "--error",
        "-e",
        "--open-mode",
        "--signal",
        "--chdir",
        "-D",
        "--array",
        "-a",
        "--wait",
        "-W",
    ),
}


def _matching(pattern: str, wanted: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"should be {wanted}")
        return value

    return AfterValidator(check)


def _as_text(value: Any) -> Any:
    """Accounts and variables are often numbers."""
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _gres(value: str) -> str:
    """Without its count, which depends on the job. A type may be a number too, as in gpu:3090."""
    parts = value.split(":")
    counted = len(parts) == 3 or (parts[-1].isdecimal() and int(parts[-1]) <= MAX_GPUS_PER_NODE)
    return ":".join(parts[:-1] if counted else parts)


def _extra_option(value: str) -> str:
    for option in re.findall(r"(?:^|\s)(--[\w-]+|-\w)", re.sub(r"\".*?\"|'.*?'", "", value)):
        for way_out, options in OUR_OPTIONS.items():
            if option in options:
                raise ValueError(f"has {option}, which rankwise decides; {f'use {way_out}' if way_out else 'drop it'}")
    return value


Name = Annotated[str, _matching(r"[\w.:@+/,-]+", "a name without spaces or quotes"), BeforeValidator(_as_text)]
Shell = Annotated[str, _matching(r"[^\0\r\ud800-\udfff]*", "plain UTF-8 text"), BeforeValidator(_as_text)]
Variable = Annotated[str, _matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name")]
Folder = Annotated[Shell, _matching(r"(/|~/|\$[A-Za-z_{]).*", "an absolute path, such as /scratch/$USER")]
Gres = Annotated[str, _matching(r"gpu(:[\w.+-]+(:[0-9]+)?)?", "gpu or gpu:TYPE"), AfterValidator(_gres)]
Option = Annotated[Shell, _matching(r"--?\w.*", "one line, such as --constraint=ib"), AfterValidator(_extra_option)]
Seconds = Annotated[
    int,
    Field(gt=0, lt=2**31),
    BeforeValidator(lambda value: slurm.parse_time(str(value))),
    PlainSerializer(slurm.format_time),
]
Mebibytes = Annotated[
    int,
    Field(gt=0),
    BeforeValidator(lambda value: slurm.parse_memory(str(value))),
    PlainSerializer(slurm.format_memory),
]


class Site(Section):
    """The keys are described in docs/sites.md. Without GPUs, those named per GPU count per rank."""

    partition: Name
    cpu_partition: Name | None = None
    account: Name | None = None
    qos: Name | None = None
    gpu: Text | None = None
    gpu_memory: Mebibytes | None = None
    gpu_tflops: Positive | None = None
    network_gbps: Positive = 200
    gres: Gres | None = None
    gpus_per_node: Annotated[Whole, Field(le=MAX_GPUS_PER_NODE)]
    ranks_per_node: Count | None = None
    cpus_per_gpu: Count = 4
    memory_per_gpu: Mebibytes | None = None
    max_time: Seconds | None = None
    requeue: bool = True
    setup: Annotated[list[Shell], BeforeValidator(_as_list)] = Field(default_factory=list)
    scratch: Folder | None = None
    sbatch: Annotated[list[Option], BeforeValidator(_as_list)] = Field(default_factory=list)
    rendezvous_host: Name | None = None
    cost_per_gpu_hour: Real | None = None
    env: dict[Variable, Shell] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.gres and not self.gpus_per_node:
            raise ValueError(f"gres={self.gres} asks for GPUs, and gpus_per_node=0 for none. Change one of them")
        if self.ranks_per_node and self.gpus_per_node:
            raise ValueError(
                f"ranks_per_node={self.ranks_per_node} is for gpus_per_node=0; a GPU has one rank. Drop it"
            )
        if self.gpu_memory and self.gpu_memory < 1024:
            raise ValueError(f'gpu_memory is {self.gpu_memory} MiB. Write its unit, as in "24G"')
        if self.memory_per_gpu and self.memory_per_gpu < 256:
            raise ValueError(f'memory_per_gpu is {self.memory_per_gpu} MiB. Write its unit, as in "120G"')
        if misplaced := [key for key in self.env if key in type(self).model_fields]:
            raise ValueError(f"{misplaced[0]} stands below [env], which makes it a variable. Move it above that line")
        return self

    def known_gpu(self) -> gpus.Gpu | None:
        gpu = gpus.find(self.gpu or self.gres or "")
        if gpu is None and self.gpu_memory and self.gpu_tflops:
            return gpus.Gpu(self.gpu or "GPU", self.gpu_memory, self.gpu_tflops, self.gpu_tflops / 4, gpus.PCIE)
        if gpu is None:
            return None
        return replace(gpu, mebibytes=self.gpu_memory or gpu.mebibytes, bf16_tflops=self.gpu_tflops or gpu.bf16_tflops)

    def hardware(self, ranks: int) -> Hardware:
        """Memory that the site does not describe counts as enough."""
        gpu, here = self.known_gpu(), min(ranks, self.gpus_per_node or self.ranks_per_node or ranks)
        if not self.gpus_per_node:
            return Hardware("cpu", ranks, here, sys.maxsize)
        mebibytes = gpu.mebibytes if gpu else self.gpu_memory
        bf16 = gpu is None or gpu.bf16_tflops is not None
        return Hardware("cuda", ranks, here, mebibytes * 2**20 if mebibytes else sys.maxsize, bf16, self.gpus_per_node)

    def to_toml(self) -> str:
        given = self.model_dump(exclude={"network_gbps"} - self.model_fields_set)
        return tomli_w.dumps({key: value for key, value in given.items() if value not in (None, [], {})})


def packaged_sites() -> list[str]:
    return sorted(path.stem for path in PACKAGED.glob("*.toml"))


def load_site(site: str | Path) -> Site:
    """From a file, or the name of a packaged one."""
    if Path(site).is_file():
        return validate_site(_read(Path(site)), str(site))
    if str(site) in packaged_sites():
        return validate_site(_read(PACKAGED / f"{site}.toml"), str(site))
    raise UserError(
        f"{site} is neither a file nor a packaged site. {suggest(str(site), packaged_sites())} "
        "`rankwise site init` drafts a file for any cluster."
    )


def validate_site(keys: Mapping[str, Any], source: str) -> Site:
    """Build a Site, or report everything that is wrong with the keys at once."""
    try:
        return Site.model_validate(keys)
    except ValidationError as error:
        raise UserError("\n".join(f"{source}: {_describe(problem)}" for problem in error.errors())) from None


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_SITE_BYTES:
        raise UserError(f"{path} is over 1 MiB, too large for a site file. Check the path.")
    try:
        return read_toml(path)
    except ValueError as error:
        raise UserError(
            f'{path} is not valid TOML: {error}. A site file has key = "value" lines, with times and sizes in quotes.'
        ) from None


def _describe(problem: Mapping[str, Any]) -> str:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str) and part != "[key]")
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable to")[0]
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key}. {suggest(key, Site.model_fields)}"
    if problem["type"] == "missing":
        return f"{key} is missing. Add it; `rankwise site init` finds it out."
    return f"{key}={problem['input']!r:.200}: it {reason[0].lower()}{reason[1:]}." if key else f"{reason}."
