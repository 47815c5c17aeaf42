"""The results of a site check, and how they travel from the nodes to the login node."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

from rankwise.core.processes import host_name

State = Literal["ok", "warning", "failed", "skipped"]

# The checks that the job makes, in their order.
JOB_CHECKS = ("setup", "python", "signals", "folder", "imports", "gpu", "compiler", "all-reduce")
MARK = "rankwise site check: "  # before a finding in the job's log
RESULTS_FILE = "results.json"


@dataclass(frozen=True)
class SiteFinding:
    """The result of one check."""

    check: str
    state: State
    summary: str
    fix: str = ""
    hosts: list[str] = field(default_factory=list)  # the nodes that gave this result


@dataclass(frozen=True, kw_only=True)
class SiteChecked:
    """The result of `check_site`."""

    ok: bool  # False if a check failed; a warning does not count
    findings: list[SiteFinding]
    job_id: str | None  # None if Slurm would not run the job
    log: str | None  # the job's log, which is kept only if a check failed


def announce(check: str, state: State, summary: str, fix: str = "") -> None:
    """Print this node's finding for the leader. It does not go through a file, because the folder may be the fault."""
    finding = SiteFinding(check, state, summary, fix, [host_name()])
    print(MARK + json.dumps(asdict(finding)), flush=True)


def parse_findings(lines: Iterable[str]) -> list[SiteFinding]:
    """Return the findings that were announced in these lines."""
    findings = []
    for line in lines:
        _, mark, text = line.partition(MARK)
        if mark:
            fields, _ = json.JSONDecoder().raw_decode(text)
            findings.append(SiteFinding(**fields))
    return findings


def combine(findings: Iterable[SiteFinding]) -> list[SiteFinding]:
    """Join the equal findings of several nodes, put them in order, and add the checks that did not run."""
    joined: dict[tuple[str, str], SiteFinding] = {}
    for finding in findings:
        key = (finding.check, finding.summary)
        if key in joined:
            finding = replace(finding, hosts=sorted(joined[key].hosts + finding.hosts))
        joined[key] = finding
    ordered = []
    for check in JOB_CHECKS:
        of_check = [finding for finding in joined.values() if finding.check == check]
        ordered += of_check or [SiteFinding(check, "skipped", "It needs an earlier check to pass.")]
    return ordered
