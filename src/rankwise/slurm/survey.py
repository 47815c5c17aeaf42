"""What a cluster offers to this user: its partitions, their nodes, and the user's accounts."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from rankwise import slurm
from rankwise.errors import UserError, suggest
from rankwise.slurm.limits import UserAccounts, read_accounts

CPUS_PER_RANK = 4  # on a partition without GPUs


@dataclass(frozen=True)
class NodeType:
    """What a node offers to a job that uses one type of its GPUs."""

    gpu_type: str
    gpus: int
    cores_per_rank: int
    mib_per_rank: int
    has_threads: bool  # Slurm counts each hardware thread of a core as a CPU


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

    def count_node_types(self) -> Counter[NodeType]:
        """Count the nodes by type. In a partition with GPUs, the nodes without GPUs do not count."""
        has_gpus = self.gpus > 0
        counts: Counter[NodeType] = Counter()
        for node in self.nodes:
            for node_type in _types_of(node):
                if node_type.gpus or not has_gpus:
                    counts[node_type] += 1
        return counts

    def usual_node(self) -> NodeType:
        """Return the most common type of node."""
        node_type, _ = self.count_node_types().most_common(1)[0]
        return node_type


@dataclass(frozen=True)
class Survey:
    """A cluster, as Slurm describes it."""

    partitions: Mapping[str, slurm.Partition]
    nodes: Mapping[str, slurm.SlurmNode]
    settings: Mapping[str, str]
    accounts: UserAccounts = field(default_factory=UserAccounts)

    def ranked_partitions(self) -> list[PartitionWithNodes]:
        """Return the partitions that have nodes, with the best one for training first."""
        candidates = []
        for partition in self.partitions.values():
            members = [node for node in self.nodes.values() if partition.name in node.partitions]
            if members:
                candidates.append(PartitionWithNodes(partition, members))

        def preference(candidate: PartitionWithNodes) -> tuple[bool, bool, bool, int]:
            return self.is_open(candidate.partition), candidate.gpus > 0, candidate.partition.default, candidate.gpus

        return sorted(candidates, key=preference, reverse=True)

    def choose_partition(self, name: str | None) -> PartitionWithNodes:
        """Return the partition `name`. Without a name, return the best one for training."""
        candidates = self.ranked_partitions()
        if not candidates:
            raise UserError("Slurm shows no partition with nodes. Ask the administrators whether you have an account.")
        if not name:
            return candidates[0]
        by_name = {candidate.name: candidate for candidate in candidates}
        if name not in by_name:
            raise UserError(f"This cluster has no partition {name} with nodes in it. {suggest(name, by_name)}")
        return by_name[name]

    def is_open(self, partition: slurm.Partition) -> bool:
        """Tell whether the partition is up, and one of the user's accounts may use it."""
        if self.accounts.associations and not self.accounts.accounts_for(partition):
            return False
        return partition.up


def survey_cluster() -> Survey:
    """Ask Slurm about this cluster."""
    settings = slurm.settings()
    return Survey(slurm.partitions(), slurm.nodes(), settings, read_accounts(settings))


def _types_of(node: slurm.SlurmNode) -> list[NodeType]:
    """Return one NodeType for each type of GPU in the node, or a single one if it has no GPU."""
    ranks = sum(node.gpus.values())
    if ranks == 0:
        ranks = max(node.cores // CPUS_PER_RANK, 1)
    cores_per_rank = max(node.cores // ranks, 1)
    mib_per_rank = node.memory_mib // ranks
    has_threads = node.cpus_per_core > 1
    gpus = node.gpus or {"": 0}
    return [NodeType(name, count, cores_per_rank, mib_per_rank, has_threads) for name, count in gpus.items()]
