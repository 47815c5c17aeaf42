"""`rankwise site init`: a first site file for this cluster, from what Slurm says about its partitions and nodes."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rankwise import slurm
from rankwise.core import files
from rankwise.errors import UserError, suggest
from rankwise.slurm.site import MIN_HOST_MIB

CPUS_PER_RANK = 4  # on a partition without GPUs
ROUND_ABOVE_MIB = 4096  # a larger size is rounded down to whole GiB


@dataclass(frozen=True)
class NodeType:
    """What a node offers to a job that uses one type of its GPUs."""

    gpu_type: str
    gpus: int
    cpus_per_rank: int
    mib_per_rank: int


@dataclass(frozen=True)
class PartitionWithNodes:
    """A partition, and the nodes that belong to it."""

    partition: slurm.Partition
    nodes: list[slurm.SlurmNode]

    @property
    def name(self) -> str:
        return self.partition.name

    @property
    def gpus(self) -> int:
        return sum(sum(node.gpus.values()) for node in self.nodes)


def write_draft(out: Path, partition: str | None = None) -> None:
    """Ask Slurm about this cluster, and write a site file for it. An existing file is never overwritten."""
    if out.exists() or out.is_symlink():
        raise UserError(f"{out} already exists. Give another --out, or remove the file first.")
    files.write_atomic(out, draft(slurm.partitions(), slurm.nodes(), slurm.settings(), partition))


def draft(
    partitions: Mapping[str, slurm.Partition],
    nodes: Mapping[str, slurm.SlurmNode],
    settings: Mapping[str, str],
    name: str | None = None,
) -> str:
    """Return a site file for the partition `name`.

    Without a name, take the default partition if it has GPUs, and otherwise the one with the most GPUs.
    """
    candidates = _rank_partitions(partitions, nodes)
    chosen = _choose_partition(candidates, name)
    others = [candidate for candidate in candidates if candidate is not chosen]
    node_types = _count_node_types(chosen)
    node_type, _ = node_types.most_common(1)[0]
    lines = [
        *_header_lines(chosen, others, node_types, settings),
        "",
        *_partition_lines(chosen.partition, others),
        *_node_lines(chosen, node_type, settings),
        *_job_lines(chosen.partition, settings),
    ]
    return "\n".join(lines) + "\n"


def _rank_partitions(
    partitions: Mapping[str, slurm.Partition], nodes: Mapping[str, slurm.SlurmNode]
) -> list[PartitionWithNodes]:
    """Return the partitions that have nodes, with the best one for training first."""
    candidates = []
    for partition in partitions.values():
        members = [node for node in nodes.values() if partition.name in node.partitions]
        if members:
            candidates.append(PartitionWithNodes(partition, members))

    def preference(candidate: PartitionWithNodes) -> tuple[bool, bool, bool, int]:
        return candidate.partition.up, candidate.gpus > 0, candidate.partition.default, candidate.gpus

    return sorted(candidates, key=preference, reverse=True)


def _choose_partition(candidates: list[PartitionWithNodes], name: str | None) -> PartitionWithNodes:
    if not candidates:
        raise UserError("Slurm shows no partition with nodes. Ask the administrators whether your account is set up.")
    if not name:
        return candidates[0]
    by_name = {candidate.name: candidate for candidate in candidates}
    if name not in by_name:
        raise UserError(f"This cluster has no partition {name} with nodes in it. {suggest(name, by_name)}")
    return by_name[name]


def _count_node_types(chosen: PartitionWithNodes) -> Counter[NodeType]:
    """Count the partition's nodes by type. In a partition with GPUs, the nodes without GPUs do not count."""
    has_gpus = chosen.gpus > 0
    counts: Counter[NodeType] = Counter()
    for node in chosen.nodes:
        for node_type in _types_of(node):
            if node_type.gpus or not has_gpus:
                counts[node_type] += 1
    return counts


def _types_of(node: slurm.SlurmNode) -> list[NodeType]:
    """Return one NodeType for each type of GPU in the node, or a single one if it has no GPU."""
    ranks = sum(node.gpus.values())
    if ranks == 0:
        ranks = max(node.cpus // CPUS_PER_RANK, 1)
    cpus_per_rank = max(node.cpus // ranks, 1)
    mib_per_rank = node.memory_mib // ranks
    if not node.gpus:
        return [NodeType("", 0, cpus_per_rank, mib_per_rank)]
    return [NodeType(gpu_type, count, cpus_per_rank, mib_per_rank) for gpu_type, count in node.gpus.items()]


def _header_lines(
    chosen: PartitionWithNodes,
    others: list[PartitionWithNodes],
    node_types: Counter[NodeType],
    settings: Mapping[str, str],
) -> list[str]:
    cluster = settings.get("ClusterName", "this cluster")
    lines = [f"# A draft for {cluster}, from Slurm's own description. Check it, and fill in setup."]
    gpu_partitions = [other.name for other in others if other.gpus]
    if gpu_partitions:
        lines.append(f"# Other partitions with GPUs, for --partition: {', '.join(gpu_partitions)}")
    if len(node_types) > 1:
        difference = "The partition's nodes differ"
        if chosen.gpus:
            descriptions = {f"{node_type.gpus} x {node_type.gpu_type or 'GPU'}" for node_type in node_types}
            difference += f" ({', '.join(sorted(descriptions))})"
        lines.append(f"# {difference}. This file describes {max(node_types.values())} of {len(chosen.nodes)} nodes.")
    return lines


def _partition_lines(partition: slurm.Partition, others: list[PartitionWithNodes]) -> list[str]:
    cpu_partitions = [other.name for other in others if other.partition.up and not other.gpus]
    cpu_partition = cpu_partitions[0] if cpu_partitions else None
    return [
        _key_line("partition", partition.name),
        _key_line("cpu_partition", cpu_partition, example="cpu", comment="for work without GPUs"),
        _key_line("account", example="my-project", comment=_describe_allowed(partition.accounts)),
        _key_line("qos", example="normal", comment=_describe_allowed(partition.qos)),
    ]


def _node_lines(chosen: PartitionWithNodes, node_type: NodeType, settings: Mapping[str, str]) -> list[str]:
    lines = [_key_line("gpus_per_node", node_type.gpus)]
    if node_type.gpus:
        model = node_type.gpu_type.upper().replace("_", " ") or None
        lines.append(_key_line("gpu", model, example="A100", comment="the model, for its memory and peak FLOP/s"))
        lines.append(_key_line("gres", f"gpu:{node_type.gpu_type}".rstrip(":")))
    else:
        min_cpus = min(node.cpus for node in chosen.nodes)
        lines.append(_key_line("ranks_per_node", max(min_cpus // node_type.cpus_per_rank, 1)))
    lines.append(_key_line("cpus_per_gpu", node_type.cpus_per_rank))
    memory = _memory_per_rank(chosen.partition, node_type, settings)
    lines.append(_key_line("memory_per_gpu", memory, example="64G", comment="host memory"))
    return lines


def _memory_per_rank(partition: slurm.Partition, node_type: NodeType, settings: Mapping[str, str]) -> str | None:
    """Return the host memory to ask for, or None if the cluster does not schedule memory."""
    mib = node_type.mib_per_rank
    if partition.max_memory_per_cpu_mib:
        mib = min(mib, node_type.cpus_per_rank * partition.max_memory_per_cpu_mib)
    if mib > ROUND_ABOVE_MIB:
        mib -= mib % 1024
    # A cluster that does not schedule memory leaves RealMemory at 1, and refuses requests for more.
    schedules_memory = "MEMORY" in settings.get("SelectTypeParameters", "").upper()
    if not schedules_memory or mib < MIN_HOST_MIB:
        return None
    return slurm.format_memory(mib)


def _job_lines(partition: slurm.Partition, settings: Mapping[str, str]) -> list[str]:
    max_time = None
    if partition.max_seconds:
        max_time = slurm.format_time(partition.max_seconds)
    allows_requeue = settings.get("JobRequeue") != "0"
    return [
        _key_line("max_time", max_time, example="2-00:00:00", comment="a QOS or an account may allow less"),
        _key_line("requeue", allows_requeue, comment="if false, a job submits a new job in order to resume"),
        _key_line("scratch", example="/local/$USER", comment="for compile caches, in place of the temporary folder"),
        _key_line("setup", example=["module load python"], comment="shell commands that run first in each job"),
        _key_line("sbatch", example=["--constraint=ib"], comment="more options for sbatch"),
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


def _describe_allowed(names: list[str]) -> str:
    if names:
        return f"the partition allows: {', '.join(names)}"
    return "if the site requires one"
