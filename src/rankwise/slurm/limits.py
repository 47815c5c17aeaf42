"""The user's accounts, and what each account and QOS allows. Slurm accepts a job above a limit, and never starts it."""

import getpass
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rankwise.errors import ignore
from rankwise.slurm import client
from rankwise.slurm.parse import parse_memory, parse_time
from rankwise.slurm.records import Partition, SlurmJob

USUAL_QOS = "normal"  # Slurm's default, for an association that names none
SHARED_FIELDS = ("MaxWall", "MaxTRES", "MaxTRESPerNode")
ASSOCIATION_FIELDS = ("Account", "Partition", "QOS", "DefaultQOS", "MaxSubmit", *SHARED_FIELDS)
QOS_FIELDS = ("Name", "Flags", "MaxSubmitPU", "MaxTRESPU", *SHARED_FIELDS)

Row = Mapping[str, str]


@dataclass(frozen=True)
class JobLimits:
    """The most that a job may ask for; GPUs, CPUs and memory for a job on one node. None means no limit."""

    seconds: int | None = None
    seconds_source: str = ""  # what sets that limit, such as "the QOS normal"
    queued_jobs: int | None = None  # the user's running and waiting jobs together
    nodes: int | None = None
    gpus: int | None = None
    cpus: int | None = None
    mib: int | None = None


@dataclass(frozen=True)
class UserAccounts:
    """What Slurm's accounting database says about the user. It is empty on a cluster without one."""

    default_account: str | None = None
    associations: Sequence[Row] = ()  # one for each account, or for each account and partition
    qos: Mapping[str, Row] = field(default_factory=dict)
    enforces_limits: bool = False
    ancestors: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the accounts above each account

    def accounts_for(self, partition: Partition) -> list[str]:
        """Return the user's accounts that may use the partition, with the default account first."""
        names = sorted({row["Account"] for row in self.associations if row["Partition"] in ("", partition.name)})
        allowed = [name for name in names if self._allows_account(partition, name)]
        return sorted(allowed, key=lambda name: name != self.default_account)

    def qos_for(self, partition: Partition, account: str | None) -> list[str]:
        """Return each QOS that the account may use in the partition."""
        names = self._association(partition, account).get("QOS", "").split(",")
        return [name for name in names if name and _allows_qos(partition, name)]

    def why_barred(self, partition: Partition, account: str | None, qos: str | None) -> str | None:
        """Say why the partition never starts a job with this account and QOS, which sbatch may well accept."""
        if not self.associations:
            return None
        account = account or self.default_account or ""
        if not self._allows_account(partition, account):
            return f"the partition {partition.name} does not allow the account {account}"
        qos = qos or self.default_qos(partition, account)
        if not _allows_qos(partition, qos):
            return f"the partition {partition.name} does not allow the QOS {qos}"
        return None

    def default_qos(self, partition: Partition, account: str | None) -> str:
        """Return the QOS of a job that names none."""
        association = self._association(partition, account)
        names = association.get("QOS", "").split(",")
        if association.get("DefaultQOS"):
            return association["DefaultQOS"]
        if len(names) == 1 and names[0]:
            return names[0]
        return USUAL_QOS

    def limits(self, partition: Partition, account: str | None, qos: str | None) -> JobLimits:
        """Return the limits of a job in the partition. None for `account` or `qos` means the default one."""
        job_qos = self.qos.get(qos or self.default_qos(partition, account), {})
        flags = job_qos.get("Flags", "").split(",")
        rows = self._limit_rows(partition, account, qos)
        seconds, source = _first_time_limit(rows)
        overrides_partition = seconds is not None and "PartitionTimeLimit" in flags
        if partition.max_seconds and not overrides_partition and partition.max_seconds < (seconds or math.inf):
            seconds = partition.max_seconds
            source = f"the partition {partition.name}"
        return JobLimits(
            seconds=seconds,
            seconds_source=source,
            queued_jobs=_first_job_limit(rows),
            nodes=_resource_limit(rows, "node"),
            gpus=_resource_limit(rows, "gres/gpu"),
            cpus=_resource_limit(rows, "cpu"),
            mib=_resource_limit(rows, "mem"),
        )

    def why_too_large(self, partition: Partition, job: SlurmJob) -> str | None:
        """Say which limit for a job, or for all of the user's jobs together, this job exceeds by itself."""
        rows = self._limit_rows(partition, job.account, job.qos)
        for resource, asked in _parse_resources(job.resources).items():
            limit = _resource_limit(rows, resource, kinds=("MaxTRES", "MaxTRESPU"))
            if limit is not None and asked > limit:
                unit = "M" if resource == "mem" else ""
                return f"it asks for {resource}={asked}{unit}, and its QOS or its account allows {limit}{unit}"
        return None

    def _limit_rows(self, partition: Partition, account: str | None, qos: str | None) -> list[Row]:
        """Return what limits a job. The first row that sets a limit decides it, even if a later one is stricter."""
        if not self.enforces_limits:
            return []
        job_qos = self.qos.get(qos or self.default_qos(partition, account), {})
        rows = [self.qos.get(partition.own_qos or "", {}), job_qos]
        if "OverPartQOS" in job_qos.get("Flags", "").split(","):
            rows.reverse()
        return [*rows, self._association(partition, account)]

    def _allows_account(self, partition: Partition, account: str) -> bool:
        names = {account, *self.ancestors.get(account, ())}
        if partition.accounts:
            return not names.isdisjoint(partition.accounts)
        return names.isdisjoint(partition.denied_accounts)

    def _association(self, partition: Partition, account: str | None) -> Row:
        """Return the account's association for this partition, or else its association for all partitions."""
        for partition_name in (partition.name, ""):
            for row in self.associations:
                if row["Account"] == (account or self.default_account) and row["Partition"] == partition_name:
                    return row
        return {}


def read_accounts(settings: Mapping[str, str]) -> UserAccounts:
    """Ask the accounting database about the user. `settings` are those of slurm.conf."""
    if "slurmdbd" not in settings.get("AccountingStorageType", ""):
        return UserAccounts()
    user = getpass.getuser()
    cluster = f"cluster={settings.get('ClusterName', '')}"
    users = client.accounting_table(["user", f"name={user}", cluster], ["DefaultAccount"])
    own_associations = ["associations", f"user={user}", cluster]
    lineages = client.accounting_table(own_associations, ["Account", "Lineage"])  # Slurm has that field from 23.11
    return UserAccounts(
        default_account=users[0]["DefaultAccount"] if users else None,
        associations=client.accounting_table(own_associations, ASSOCIATION_FIELDS),
        qos={row["Name"]: row for row in client.accounting_table(["qos"], QOS_FIELDS)},
        enforces_limits="limits" in settings.get("AccountingStorageEnforce", ""),
        ancestors={row["Account"]: ["root", *row["Lineage"].split("/")] for row in lineages},
    )


def _allows_qos(partition: Partition, qos: str) -> bool:
    if partition.qos:
        return qos in partition.qos
    return qos not in partition.denied_qos


def _first_time_limit(rows: Sequence[Row]) -> tuple[int | None, str]:
    """Return the time limit in seconds, and what sets it."""
    for row in rows:
        with ignore(ValueError):
            seconds = parse_time(row.get("MaxWall", ""))
            if "Name" in row:
                return seconds, f"the QOS {row['Name']}"
            return seconds, f"the account {row['Account']}"
    return None, ""


def _first_job_limit(rows: Sequence[Row]) -> int | None:
    for row in rows:
        count = row.get("MaxSubmitPU") or row.get("MaxSubmit", "")
        if count.isdecimal():
            return int(count)
    return None


def _resource_limit(
    rows: Sequence[Row], resource: str, kinds: Sequence[str] = ("MaxTRES", "MaxTRESPerNode", "MaxTRESPU")
) -> int | None:
    """Return the strictest of a resource's limits for a job, a node and a user. Memory is in MiB."""
    limits = []
    for kind in kinds:
        amounts = [_parse_resources(row.get(kind, "")).get(resource) for row in rows]
        limits += [amount for amount in amounts if amount is not None][:1]
    return min(limits, default=None)


def _parse_resources(text: str) -> dict[str, int]:
    """Parse a list such as `cpu=40,gres/gpu=2,mem=100G`."""
    amounts = {}
    for entry in text.split(","):
        resource, _, amount = entry.partition("=")
        if amount.isdecimal():
            amounts[resource] = int(amount)
        elif resource == "mem":
            with ignore(ValueError):
                amounts[resource] = parse_memory(amount)
    return amounts
