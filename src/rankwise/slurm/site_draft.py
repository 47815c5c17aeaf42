"""Writing the text of a first site file. This asks Slurm nothing: site_init.py tries the drafts."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

from rankwise import slurm
from rankwise.slurm.limits import JobLimits
from rankwise.slurm.site import MIN_HOST_MIB
from rankwise.slurm.survey import NodeType, PartitionWithNodes, Survey

ROUND_ABOVE_MIB = 4096  # a larger size is rounded down to whole GiB


@dataclass(frozen=True)
class Access:
    """How a job gets into a partition. None means the user's default."""

    account: str | None = None
    qos: str | None = None


@dataclass(frozen=True)
class Route:
    """Where a job goes, and how it gets there."""

    partition: PartitionWithNodes
    names_partition: bool = True
    account: str | None = None  # None for the first one that the partition allows
    qos: str | None = None  # likewise

    def access(self, survey: Survey) -> Access:
        """Return the account and the QOS that the job must name, where the user's default ones will not do."""
        accounts = survey.accounts
        partition = self.partition.partition
        account = self.account
        allowed_accounts = accounts.accounts_for(partition)
        if account is None and allowed_accounts and accounts.default_account not in allowed_accounts:
            account = allowed_accounts[0]
        qos = self.qos
        allowed_qos = accounts.qos_for(partition, account)
        if qos is None and allowed_qos and accounts.default_qos(partition, account) not in allowed_qos:
            qos = allowed_qos[0]
        return Access(account, qos)

    def why_barred(self, survey: Survey) -> str | None:
        """Say why a job on this route would never start."""
        access = self.access(survey)
        return survey.accounts.why_barred(self.partition.partition, access.account, access.qos)

    def limits(self, survey: Survey) -> JobLimits:
        """Return the most that a job may ask for."""
        access = self.access(survey)
        return survey.accounts.limits(self.partition.partition, access.account, access.qos)


@dataclass(frozen=True)
class Choices(Route):
    """What a draft asks for. By default it asks for all that the nodes and the user's limits allow."""

    asks_for_memory: bool = True
    names_gpu_type: bool = True
    requeue: bool = True
    max_cores: int | None = None  # for each GPU
    max_seconds: int | None = None
    whole_nodes: bool = False  # the cluster refuses a job on part of a node
    cpu_route: Route | None = None  # None if jobs without GPUs need nothing else


def draft(survey: Survey, choices: Choices, notes: Sequence[str] = ()) -> str:
    """Return the text of a site file. The notes become comments at its top."""
    node_type = choices.partition.usual_node()
    limits = choices.limits(survey)
    lines = [
        *_header_lines(survey, choices.partition, notes),
        "",
        *_route_lines(survey, choices),
        *_node_lines(survey, choices, node_type, limits),
        *_job_lines(choices, node_type, limits),
        *_cpu_lines(survey, choices),
        "",
        *_software_lines(),
    ]
    return "\n".join(lines) + "\n"


def _header_lines(survey: Survey, chosen: PartitionWithNodes, notes: Sequence[str]) -> list[str]:
    cluster = survey.settings.get("ClusterName", "this cluster")
    lines = [f"# A draft for {cluster}, from Slurm's own description. Fill in setup, and run `rankwise site check`."]
    others = [other.name for other in survey.ranked_partitions() if other.gpus and other.name != chosen.name]
    if others:
        lines.append(f"# Other partitions with GPUs, for --partition: {', '.join(others)}")
    node_types = chosen.count_node_types()
    if len(node_types) > 1:
        difference = "The partition's nodes differ"
        if chosen.gpus:
            descriptions = {f"{node_type.gpus} x {node_type.gpu_type or 'GPU'}" for node_type in node_types}
            difference += f" ({', '.join(sorted(descriptions))})"
        lines.append(f"# {difference}. This file describes {max(node_types.values())} of {len(chosen.nodes)} nodes.")
    return lines + [f"# {note}" for note in notes]


def _route_lines(survey: Survey, choices: Choices) -> list[str]:
    partition = choices.partition.partition
    access = choices.access(survey)
    if choices.names_partition:
        partition_line = _key_line("partition", partition.name)
    else:
        partition_line = _key_line("partition", example=partition.name, comment="the cluster chooses it itself")
    accounts = _describe_allowed(survey.accounts.accounts_for(partition), partition.accounts)
    qos = _describe_allowed(survey.accounts.qos_for(partition, access.account), partition.qos)
    return [
        partition_line,
        _key_line("account", access.account, example="my-project", comment=accounts),
        _key_line("qos", access.qos, example="normal", comment=qos),
    ]


def _node_lines(survey: Survey, choices: Choices, node_type: NodeType, limits: JobLimits) -> list[str]:
    gpu_limit = ""
    if limits.gpus is not None:
        gpu_limit = f"your limits allow a job {limits.gpus} GPUs"
    lines = [_key_line("gpus_per_node", node_type.gpus, comment=gpu_limit)]
    if node_type.gpus:
        model = node_type.gpu_type.upper().replace("_", " ") or None
        gres = "gpu"
        if node_type.gpu_type and choices.names_gpu_type:
            gres += f":{node_type.gpu_type}"
        lines.append(_key_line("gpu", model, example="A100", comment="the model, for its memory and peak FLOP/s"))
        lines.append(_key_line("gres", gres))
        ranks = min(node_type.gpus, limits.gpus or node_type.gpus)
    else:
        cores = min(node.cores for node in choices.partition.nodes)
        ranks = max(min(cores, _allowed_cores(choices, limits) or cores) // node_type.cores_per_rank, 1)
        lines.append(_key_line("ranks_per_node", ranks))
    cores_per_rank = _cores_per_rank(choices, node_type, limits, ranks)
    memory = _memory_per_rank(survey, choices, cores_per_rank, limits, ranks)
    lines.append(_key_line("cpus_per_gpu", cores_per_rank))
    lines.append(_key_line("memory_per_gpu", memory, example="64G", comment="host memory"))
    return lines


def _allowed_cores(choices: Choices, limits: JobLimits) -> int | None:
    """Return the most cores that a job may have. Slurm charges a core with all its hardware threads."""
    if limits.cpus is None:
        return None
    return limits.cpus // max(node.cpus_per_core for node in choices.partition.nodes)


def _cores_per_rank(choices: Choices, node_type: NodeType, limits: JobLimits, ranks: int) -> int:
    cores = min(node_type.cores_per_rank, choices.max_cores or node_type.cores_per_rank)
    allowed = _allowed_cores(choices, limits)
    if allowed is not None:
        cores = min(cores, allowed // ranks)
    return max(cores, 1)


def _memory_per_rank(survey: Survey, choices: Choices, cores: int, limits: JobLimits, ranks: int) -> str | None:
    """Return the host memory to ask for, or None if the cluster does not schedule memory."""
    partition = choices.partition.partition
    mib = choices.partition.usual_node().mib_per_rank
    if partition.max_memory_per_cpu_mib:
        mib = min(mib, cores * partition.max_memory_per_cpu_mib)
    if limits.mib:
        mib = min(mib, limits.mib // ranks)
    if mib > ROUND_ABOVE_MIB:
        mib -= mib % 1024
    # A cluster that does not schedule memory leaves RealMemory at 1, and refuses requests for more.
    schedules_memory = "MEMORY" in survey.settings.get("SelectTypeParameters", "").upper()
    if not choices.asks_for_memory or not schedules_memory or mib < MIN_HOST_MIB:
        return None
    return slurm.format_memory(mib)


def _job_lines(choices: Choices, node_type: NodeType, limits: JobLimits) -> list[str]:
    max_time = None
    reason = "Slurm shows no limit, so a job gets the partition's default time"
    if choices.max_seconds and choices.max_seconds < (limits.seconds or math.inf):
        max_time = slurm.format_time(choices.max_seconds)
        reason = "the longest time that sbatch accepted"
    elif limits.seconds:
        max_time = slurm.format_time(limits.seconds)
        reason = f"the limit of {limits.seconds_source}"

    if node_type.has_threads:
        sbatch = _key_line("sbatch", ["--hint=nomultithread"], comment="count cores, and not their hardware threads")
    else:
        sbatch = _key_line("sbatch", example=["--constraint=ib"], comment="more options for sbatch")
    return [
        _key_line("max_time", max_time, example="2-00:00:00", comment=reason),
        _key_line("max_jobs", limits.queued_jobs or None, example=20, comment="the most jobs that you may queue"),
        _key_line("requeue", choices.requeue, comment="if false, a job submits a new job in order to resume"),
        sbatch,
    ]


def _cpu_lines(survey: Survey, choices: Choices) -> list[str]:
    """Return the keys in which jobs without GPUs differ."""
    route = choices.cpu_route
    if route is None:
        return [_key_line("cpu_partition", example="cpu", comment="for work without GPUs")]
    lines = []
    if route.names_partition:
        lines.append(_key_line("cpu_partition", route.partition.name, comment="for work without GPUs"))
    elif choices.names_partition:
        lines.append(_key_line("cpu.partition", "", comment="the cluster chooses it for work without GPUs"))
    access = route.access(survey)
    gpu_access = choices.access(survey)
    if access.account != gpu_access.account:
        lines.append(_key_line("cpu.account", access.account or ""))
    if access.qos != gpu_access.qos:
        lines.append(_key_line("cpu.qos", access.qos or ""))
    limits = route.limits(survey)
    gpu_seconds = choices.max_seconds or choices.limits(survey).seconds
    if limits.seconds and limits.seconds < (gpu_seconds or math.inf):
        max_time = slurm.format_time(limits.seconds)
        lines.append(_key_line("cpu.max_time", max_time, comment=f"the limit of {limits.seconds_source}"))
    return lines


def _software_lines() -> list[str]:
    container = ["apptainer", "exec", "--nv", "~/torch.sif", "python"]
    return [
        _key_line("setup", example=["module load python"], comment="shell commands that run first in each job"),
        _key_line("python", example=container, comment="if jobs need another Python than this one"),
        _key_line("scratch", example="/local/$USER", comment="for compile caches, in place of the temporary folder"),
        "",
        "# [env]",
        '# NCCL_SOCKET_IFNAME = "ib0"',
    ]


def _key_line(key: str, value: object = None, *, example: object = None, comment: str = "") -> str:
    """Write a line of the site file. If the value is not known, the line is commented out and shows the example."""
    if value is None:
        line = f"# {key} = {json.dumps(example)}"
    else:
        line = f"{key} = {json.dumps(value, ensure_ascii=False)}"
    if comment:
        line += f"  # {comment}"
    return line


def _describe_allowed(for_user: list[str], for_partition: list[str]) -> str:
    if for_user:
        return f"you may use: {', '.join(for_user)}"
    if for_partition:
        return f"the partition allows: {', '.join(for_partition)}"
    return "if the site requires one"
