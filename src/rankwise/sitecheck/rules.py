"""The checks that need no job: whether Slurm accepts the site's jobs, and whether it would ever start them."""

from dataclasses import dataclass

from rankwise import slurm
from rankwise.core.console import plural
from rankwise.sitecheck.findings import SiteFinding
from rankwise.slurm.limits import JobLimits, UserAccounts, read_accounts
from rankwise.slurm.site import Site
from rankwise.slurm.trial import try_site

OUT_OF_SERVICE = "Slurm accepts {job}, but its nodes are out of service now."


@dataclass(frozen=True)
class ClusterRules:
    """The cluster's partitions, and what the user's accounts allow."""

    partitions: dict[str, slurm.Partition]
    accounts: UserAccounts

    def limits(self, site: Site, routed_to: str | None) -> JobLimits:
        """Return the limits of the site's jobs. `routed_to` is the partition that Slurm has chosen for one."""
        partition = self._partition(site, routed_to)
        if partition is None:
            return JobLimits()
        return self.accounts.limits(partition, site.account, site.qos)

    def why_barred(self, site: Site, routed_to: str | None) -> str | None:
        """Say why the partition would never start any job of this site."""
        partition = self._partition(site, routed_to)
        if partition is None:
            return None
        return self.accounts.why_barred(partition, site.account, site.qos)

    def _partition(self, site: Site, routed_to: str | None) -> slurm.Partition | None:
        return self.partitions.get(routed_to or site.partition or "")


def read_rules() -> ClusterRules:
    return ClusterRules(slurm.partitions(), read_accounts(slurm.settings()))


def check_rules(site: Site, rules: ClusterRules) -> list[SiteFinding]:
    """Check the site's jobs with GPUs, and those without."""
    findings = [_check_jobs("sbatch", site, rules, key_prefix="")]
    if site.gpus_per_node or site.describes_cpu_jobs:
        findings.append(_check_jobs("cpu-jobs", site.for_cpu_jobs(), rules, key_prefix="cpu."))
    return findings


def _check_jobs(check: str, site: Site, rules: ClusterRules, key_prefix: str) -> SiteFinding:
    """Try the smallest job with the site's max_time. The keys that describe such a job begin with `key_prefix`."""
    keys = f"{key_prefix}partition, {key_prefix}account and {key_prefix}qos"
    ranks = 1
    try:
        try:
            acceptance = try_site(site, ranks)
        except slurm.Refused:
            if site.gpus_per_node <= 1:
                raise
            ranks = site.gpus_per_node  # some clusters give out only whole nodes
            acceptance = try_site(site, ranks)
    except slurm.Refused as refusal:
        fix = f"Compare {keys} with the cluster's guide. `rankwise site init --out new.toml` finds values that work."
        return SiteFinding(check, "failed", f"Slurm refuses {_describe_job(site, ranks)}: {refusal.reason}.", fix)

    job = _describe_job(site, ranks)
    never = f"Slurm accepts {job}, but would never start it"
    barrier = rules.why_barred(site, acceptance.partition)
    if barrier:
        return SiteFinding(check, "failed", f"{never}: {barrier}.", f"Check {keys}.")
    limits = rules.limits(site, acceptance.partition)
    if site.max_time and limits.seconds and site.max_time > limits.seconds:
        limit = slurm.format_time(limits.seconds)
        fix = f'Write {key_prefix}max_time = "{limit}". A job resumes after each time limit.'
        return SiteFinding(check, "failed", f"{never}: {limits.seconds_source} allows {limit}.", fix)
    if limits.cpus and site.cpus_per_gpu * ranks > limits.cpus:
        fix = f"Lower {'cpu.cpus' if key_prefix else 'cpus_per_gpu'}."
        return SiteFinding(check, "failed", f"{never}: your limit is {plural(limits.cpus, 'CPU')}.", fix)
    if limits.mib and (site.memory_per_gpu or 0) * ranks > limits.mib:
        fix = f"Lower {'cpu.memory' if key_prefix else 'memory_per_gpu'}."
        return SiteFinding(check, "failed", f"{never}: your limit is {slurm.format_memory(limits.mib)} of memory.", fix)
    if acceptance.lacks_nodes:
        return SiteFinding(check, "warning", OUT_OF_SERVICE.format(job=job), "`sinfo -R` says why.")
    if not key_prefix and limits.queued_jobs and (site.max_jobs is None or site.max_jobs > limits.queued_jobs):
        summary = f"Slurm accepts {job}. It would refuse a sweep of more than {plural(limits.queued_jobs, 'job')}."
        return SiteFinding(check, "warning", summary, f"Write max_jobs = {limits.queued_jobs}.")
    return SiteFinding(check, "ok", f"Slurm accepts {job}.")


def _describe_job(site: Site, ranks: int) -> str:
    job = f"a job with {plural(ranks, 'GPU')}" if site.gpus_per_node else "a job without GPUs"
    if site.max_time:
        job += f" for {slurm.format_time(site.max_time)}"
    return job
