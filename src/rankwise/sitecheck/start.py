"""The login node's part of a site check: it queues the job, waits for it, and reads its results."""

import shutil
import time
from pathlib import Path

from rankwise import slurm
from rankwise.core import files, lock
from rankwise.core.console import log, plural, printable
from rankwise.doctor.logs.diagnose import LogFile, diagnose_logs
from rankwise.errors import UserError
from rankwise.jobs import launchers, roles
from rankwise.jobs.scripts import srun_command
from rankwise.sitecheck.findings import RESULTS_FILE, SiteChecked, SiteFinding, combine
from rankwise.sitecheck.leader import JOB_SECONDS
from rankwise.sitecheck.rules import ClusterRules, check_rules, read_rules
from rankwise.slurm import script
from rankwise.slurm.pending import find_obstacle
from rankwise.slurm.site import UNLIMITED_BYTES, Site
from rankwise.slurm.trial import try_script
from rankwise.verdict import CauseId

FOLDER_NAME = "rankwise-site-check"
MAX_NODES = 64
POLL_SECONDS = 0.25  # for the folder
FIRST_QUESTION_SECONDS = 5  # for Slurm
QUESTION_SECONDS = 60
LOG_TAIL_BYTES = 2**14


class CheckFolder:
    """The files of a check. They are in a folder of their own, inside the folder that is being tested."""

    def __init__(self, parent: Path) -> None:
        self.path = parent.absolute() / FOLDER_NAME
        self.script_file = self.path / "job.sbatch"
        self.job_file = self.path / "job-id"  # it exists until the job's results have been shown
        self.log = self.path / "job.log"
        self.results_file = self.path / RESULTS_FILE

    def log_tail(self) -> str:
        return files.read_tail(self.log, LOG_TAIL_BYTES) if self.log.exists() else ""

    def shows_end(self) -> bool:
        return self.results_file.exists() or script.SCRIPT_FAILED in self.log_tail()


def check_site(site: Site, parent: Path, nodes: int) -> SiteChecked:
    """Check the site with a job on `nodes` nodes. If an earlier call was interrupted, wait for its job."""
    if not 1 <= nodes <= MAX_NODES:
        raise UserError(f"--nodes is {nodes}. Give a number from 1 to {MAX_NODES}.")
    if not parent.is_dir():
        raise UserError(f"{parent} is not a folder. With --out, give the folder in which you will keep your runs.")
    rules = read_rules()
    findings = check_rules(site, rules)
    folder = CheckFolder(parent)
    with lock.claim(folder.path):
        job_id = _queue_job(site, folder, nodes, rules)
        if isinstance(job_id, SiteFinding):
            if findings[0].state != "failed":  # otherwise that finding says the same
                findings.append(job_id)
            return SiteChecked(ok=False, findings=findings, job_id=None, log=None)
        job_findings = _await_findings(folder, job_id)
        folder.job_file.unlink()
    findings += job_findings
    kept_log = None
    if _has_failure(job_findings) and folder.log.exists():
        kept_log = str(folder.log)
    else:
        shutil.rmtree(folder.path, ignore_errors=True)
    return SiteChecked(ok=not _has_failure(findings), findings=findings, job_id=job_id, log=kept_log)


def _has_failure(findings: list[SiteFinding]) -> bool:
    return any(finding.state == "failed" for finding in findings)


def _queue_job(site: Site, folder: CheckFolder, nodes: int, rules: ClusterRules) -> str | SiteFinding:
    """Queue the check and return its job's id, or return the finding that says why Slurm would not run it."""
    scripts = _list_scripts(site, folder, nodes)
    if folder.job_file.exists():
        job_id = folder.job_file.read_text()
        is_queued = bool(slurm.queued_with(folder.script_file))
        if folder.script_file.read_text(encoding="utf-8") in scripts and (is_queued or folder.shows_end()):
            log.info(f"Job {job_id} is from an earlier check of this site. Its results follow.")
            return job_id
        if is_queued:
            slurm.cancel(job_id)
    for path in folder.path.iterdir():
        if path.name != lock.LOCK_FILE:
            path.unlink()

    obstacle = ""
    for text, size in scripts.items():
        files.write_atomic(folder.script_file, text)
        earlier_obstacle = obstacle
        obstacle = _find_obstacle(site, folder.script_file, size, rules)
        if not obstacle:
            if size < nodes:
                log.info(f"Slurm would not run a job on {nodes} nodes: {earlier_obstacle}.")
            job_id = slurm.submit(folder.script_file)
            files.write_atomic(folder.job_file, job_id)
            log.info(f"Job {job_id} checks {plural(size, 'node')}. Once it has started, it takes at most two minutes.")
            return job_id
    folder.script_file.unlink()
    fix = "Correct the site file, or run the check again when nodes are in service."
    return SiteFinding("sbatch", "failed", f"Slurm would not run the check's job: {obstacle}.", fix)


def _list_scripts(site: Site, folder: CheckFolder, nodes: int) -> dict[str, int]:
    """Return the scripts to try, each with its number of nodes. Some clusters give out only whole nodes."""
    scripts = {}
    for size in (nodes, 1):
        for ranks_per_node in (1, site.gpus_per_node or 1):
            scripts[_render(site, folder, size, ranks_per_node)] = size
    return scripts


def _find_obstacle(site: Site, script_file: Path, nodes: int, rules: ClusterRules) -> str:
    """Say why this script would not start. Return "" if it would."""
    try:
        acceptance = try_script(script_file)
    except slurm.Refused as refusal:
        return refusal.reason
    if acceptance.lacks_nodes:
        return "its nodes are out of service"
    limits = rules.limits(site, acceptance.partition)
    if limits.nodes and nodes > limits.nodes:
        return f"your limit is {plural(limits.nodes, 'node')}"
    return rules.why_barred(site, acceptance.partition) or ""


def _render(site: Site, folder: CheckFolder, nodes: int, ranks_per_node: int) -> str:
    flags: list[str] = ["--out", str(folder.path), "--elapsed", script.SiteWord("$SECONDS")]
    if site.rendezvous_host:
        flags.append(f"--rendezvous-host={site.rendezvous_host}")
    if site.gpus_per_node:
        memory = site.hardware(1).memory
        flags.append(f"--gpu-bytes={0 if memory == UNLIMITED_BYTES else memory}")
        small_site = site.model_copy(update={"gpus_per_node": ranks_per_node})
    else:
        small_site = site.model_copy(update={"ranks_per_node": ranks_per_node})
    leader = roles.role_command(roles.CHECK)
    spec = script.SbatchSpec(
        name="site-check",
        ranks=nodes * ranks_per_node,
        log=folder.log,
        workdir=Path.cwd(),
        command=[*leader, *flags, "--", *srun_command(site, leader[:1])],
        seconds=min(JOB_SECONDS, site.max_time or JOB_SECONDS),
    )
    text = script.render(small_site, spec)
    launchers.refuse_secrets(text)
    return text


def _await_findings(folder: CheckFolder, job_id: str) -> list[SiteFinding]:
    """Wait until the job has ended. Watch its folder, and ask Slurm only once a minute."""
    job = None
    reason = ""
    next_question = time.monotonic() + FIRST_QUESTION_SECONDS
    while not folder.shows_end():
        if time.monotonic() >= next_question:
            next_question = time.monotonic() + QUESTION_SECONDS
            try:
                job = slurm.job(job_id)
            except slurm.Unreachable as error:
                log.debug("Slurm does not answer: %s", error)
                continue
            if job is None or job.state in slurm.ENDED:
                break
            obstacle = find_obstacle(job)
            if obstacle and obstacle.is_limit:
                slurm.cancel(job_id)
                return combine([SiteFinding("setup", "failed", obstacle.summary, obstacle.fix)])
            if job.state == "PENDING" and job.reason != reason:
                reason = job.reason
                log.info(f"It waits in the queue ({reason}). You may press Ctrl-C, and repeat the command later.")
        time.sleep(POLL_SECONDS)
    if folder.results_file.exists():
        return [SiteFinding(**fields) for fields in files.read_json(folder.results_file)["findings"]]
    return combine([_explain_early_end(folder, job)])


def _explain_early_end(folder: CheckFolder, job: slurm.SlurmJob | None) -> SiteFinding:
    """Say why the job has left no results."""
    state = job.state if job else None
    if state == "CANCELLED":
        return SiteFinding("setup", "failed", "The job was cancelled.", "Run the check again.")
    if not folder.log.exists():
        summary = f"The job has ended and left no log, so its node does not share {folder.path.parent} with this one."
        fix = "Keep your runs in a folder that every node can write to, and give that folder with --out."
        return SiteFinding("folder", "failed", summary, fix)
    if state == "TIMEOUT":
        fix = "Make the set-up lines faster, and check that none of them waits for input or for the internet."
        return SiteFinding("setup", "failed", "The job did not finish within its two minutes.", fix)

    lines = [printable(line.strip()) for line in folder.log_tail().splitlines() if line.strip()]
    found = diagnose_logs([LogFile(folder.log)])
    if not lines or script.SCRIPT_FAILED not in lines[-1]:
        summary = " ".join(["The Python that submits jobs does not run on the node.", *lines[-2:]])
        fix = (
            "Keep its environment in a shared folder. In `setup`, load the modules that you had when you installed it."
        )
        return SiteFinding("python", "failed", summary, fix)
    entry = lines[-1].partition(f"{script.SCRIPT_FAILED}: ")[2]
    summary = f"`{entry}` fails."
    fix = "Correct that entry of `setup`. Try it in a new shell with `set -e`."
    if found.cause != CauseId.UNKNOWN:
        return SiteFinding("setup", "failed", f"{summary} {found.summary}", found.fix)
    return SiteFinding("setup", "failed", " ".join([summary, *lines[:-1][:3]]), fix)
