"""A first site file for the cluster we are on, from what its controller says about partitions and nodes."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rankwise import slurm
from rankwise.core import files
from rankwise.errors import UserError, suggest

RANK_CPUS = 4  # on a partition without GPUs


class NodeType(NamedTuple):
    """What a node offers to a job that uses one type of its GPUs."""

    kind: str
    gpus: int
    cpus: int  # these two for each rank
    memory_mib: int


def write_draft(out: Path, partition: str | None = None) -> None:
    if out.exists() or out.is_symlink():
        raise UserError(f"{out} exists already. Give another --out, or remove it first.")
    files.write_atomic(out, draft(slurm.partitions(), slurm.nodes(), slurm.settings(), partition))


def draft(
    partitions: Mapping[str, slurm.Partition],
    nodes: Mapping[str, slurm.SlurmNode],
    settings: Mapping[str, str],
    name: str | None = None,
) -> str:
    """For the partition `name`, else the default one if it has GPUs, else the one with the most."""
    members = {key: [node for node in nodes.values() if key in node.partitions] for key in partitions}
    gpus = {key: sum(sum(node.gpus.values()) for node in found) for key, found in members.items() if found}
    if not gpus:
        raise UserError("Slurm shows you no partition with nodes. Ask the admins whether your account is set up.")
    ranked = sorted(
        gpus, key=lambda key: (not partitions[key].up, not gpus[key], not partitions[key].default, -gpus[key])
    )
    if (name := name or ranked[0]) not in gpus:
        raise UserError(f"This cluster has no partition {name} with nodes in it. {suggest(name, ranked)}")
    partition = partitions[name]

    shapes = Counter(shape for node in members[name] for shape in _shapes(node) if shape.gpus or not gpus[name])
    shape, count = shapes.most_common(1)[0]
    memory = min(shape.memory_mib, shape.cpus * (partition.max_memory_per_cpu_mib or shape.memory_mib))
    memory -= memory % 1024 if memory > 4096 else 0
    # A site that does not schedule memory leaves RealMemory at 1, and refuses requests for more.
    schedules_memory = "MEMORY" in settings.get("SelectTypeParameters", "").upper() and memory >= 256
    cpu_partitions = [key for key in ranked if not gpus[key] and partitions[key].up and key != name]

    cluster = settings.get("ClusterName", "this cluster")
    lines = [f"# A draft for {cluster}, from Slurm's own description. Check it, and fill in setup."]
    if others := [key for key in ranked if gpus[key] and key != name]:
        lines.append(f"# Other partitions with GPUs, for --partition: {', '.join(others)}")
    if len(shapes) > 1:
        kinds = ", ".join(sorted({f"{other.gpus} x {other.kind or 'GPU'}" for other in shapes if other.gpus}))
        lines.append(f"# Its nodes differ{kinds and f' ({kinds})'}. This describes {count} of {len(members[name])}.")

    def key(name: str, value: object, example: object = None, note: str = "") -> None:
        """Commented out, with an example, if the value is not known."""
        line = f"{name} = {json.dumps(example if value is None else value, ensure_ascii=False)}"
        lines.append(f"{'# ' if value is None else ''}{line}{note and f'  # {note}'}")

    lines.append("")
    key("partition", name)
    key("cpu_partition", next(iter(cpu_partitions), None), "cpu", "for work without GPUs")
    key("account", None, "my-project", _allowed(partition.accounts))
    key("qos", None, "normal", _allowed(partition.qos))
    key("gpus_per_node", shape.gpus)
    if shape.gpus:
        key("gpu", shape.kind.upper().replace("_", " ") or None, "A100", "the model, for its memory and peak FLOP/s")
        key("gres", f"gpu:{shape.kind}".rstrip(":"))
    else:
        key("ranks_per_node", min(node.cpus for node in members[name]) // shape.cpus or 1)
    key("cpus_per_gpu", shape.cpus)
    key("memory_per_gpu", slurm.format_memory(memory) if schedules_memory else None, "64G", "host memory")
    limit = partition.max_seconds and slurm.format_time(partition.max_seconds)
    key("max_time", limit, "2-00:00:00", "a QOS or an account may allow less")
    key("requeue", settings.get("JobRequeue") != "0", note="false: a job that must go on submits a successor instead")
    key("scratch", None, "/local/$USER", "for compile caches, if the nodes' temporary folder does not suit")
    key("setup", None, ["module load python"], "shell lines that run first in each job")
    key("sbatch", None, ["--constraint=ib"], "more options for sbatch")
    lines += ["", "# [env]", '# NCCL_SOCKET_IFNAME = "ib0"']
    return "\n".join(lines) + "\n"


def _shapes(node: slurm.SlurmNode) -> list[NodeType]:
    ranks = sum(node.gpus.values()) or max(node.cpus // RANK_CPUS, 1)
    share = max(node.cpus // ranks, 1), node.memory_mib // ranks
    return [NodeType(kind, count, *share) for kind, count in (node.gpus or {"": 0}).items()]


def _allowed(names: list[str]) -> str:
    return f"the partition allows: {', '.join(names)}" if names else "if the site asks for one"
