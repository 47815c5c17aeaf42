"""The batch step of a site check. It stands where the driver of a real job stands, and uses srun in the same way."""

import json
import re
import signal
import socket
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from rankwise import __version__
from rankwise.core import files
from rankwise.core.console import printable
from rankwise.core.processes import describe_exit, host_name
from rankwise.sitecheck.findings import MARK, RESULTS_FILE, SiteFinding, combine, parse_findings
from rankwise.slurm import env

JOB_SECONDS = 120
SECONDS_TO_FINISH = 10  # for srun to end, and for the results to be written
PROBE_CHECKS = ("folder", "imports", "gpu", "compiler", "all-reduce")
FATAL_CHECKS = ("imports", "all-reduce")  # a probe that fails one of these exits, and srun then kills the others
MIN_PYTHON = [3, 11]
QUOTED_LINES = 3
# What Slurm prints after the real error.
AFTERMATH = re.compile(r"srun: (error: \S+: tasks? |Terminating|Job step aborted|launch/)|\*\*\* STEP|srun --help")

GREETING_MARK = "rankwise greeting: "
# This must run in any Python 3, also one without rankwise. It describes its Python, and then waits for SIGUSR1.
GREETING = f"""
import json, os, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
sys.path = [path for path in sys.path if path]
facts = dict(python=list(sys.version_info[:3]), path=sys.executable, host=os.environ.get("SLURMD_NODENAME"))
try:
    import rankwise
    facts["rankwise"] = rankwise.__version__
except Exception as error:
    facts["error"] = str(error)
print({GREETING_MARK!r} + json.dumps(facts), flush=True)
time.sleep(15)
sys.exit(1)
"""

FIXES_IF_UNFINISHED = {
    "python": "Check `python` and `srun` in the site file. A container image must be a file on the cluster already.",
    "imports": "If the file system is slow, run the check again. Otherwise install the packages again.",
    "gpu": "Run the check again. If it fails on the same node, tell the administrators.",
    "all-reduce": "Check that the nodes can reach each other. Under [env], set GLOO_SOCKET_IFNAME and "
    'NCCL_SOCKET_IFNAME to the cluster\'s interface, such as ib0. NCCL_DEBUG = "INFO" puts more into the log.',
}


@dataclass(frozen=True)
class StepOutput:
    """What one run of srun printed, and how it ended."""

    lines: list[str]
    status: int | None  # None if the job's time ran out

    def describe_end(self) -> str:
        """Say how the step ended, and quote its last words."""
        if self.status is None:
            return "It did not finish within the job's two minutes."
        own_lines = [line for line in self.lines if line.strip() and MARK not in line and GREETING_MARK not in line]
        errors = [line for line in own_lines if not AFTERMATH.search(line)] or own_lines
        quotes = dict.fromkeys(printable(line.strip())[:300] for line in errors[-QUOTED_LINES:])
        return " ".join([f"srun {describe_exit(self.status)}.", *quotes])


def lead(folder: Path, srun: Sequence[str], elapsed: float, rendezvous_host: str | None, gpu_bytes: int | None) -> None:
    """Run the checks, and write their results. `srun` ends with the site's Python, and `setup` took `elapsed` s."""
    deadline = time.monotonic() + JOB_SECONDS - SECONDS_TO_FINISH - elapsed
    tasks = env.number("JOB_NUM_NODES", 1)
    findings = [SiteFinding("setup", "ok", f"The set-up lines ran in {elapsed:.0f} s.", hosts=[host_name()])]
    findings += _check_python(srun, tasks, deadline)
    if not any(finding.check == "python" and finding.state == "failed" for finding in findings):
        flags = ["--out", str(folder), "--host", _first_node_address(rendezvous_host)]
        if gpu_bytes is not None:
            flags.append(f"--gpu-bytes={gpu_bytes}")
        findings += _probe_nodes([*srun, "-P", "-m", "rankwise.sitecheck.probe", *flags], tasks, deadline)
    files.write_json(folder / RESULTS_FILE, {"findings": [asdict(finding) for finding in combine(findings)]})


def _first_node_address(rendezvous_host: str | None) -> str:
    """Return the address at which the ranks of a real job would meet."""
    if rendezvous_host:
        return rendezvous_host
    if env.number("JOB_NUM_NODES", 1) == 1:
        return "127.0.0.1"
    return socket.gethostname()


def _check_python(srun: Sequence[str], tasks: int, deadline: float) -> list[SiteFinding]:
    """Start the site's Python on each node, and send it the warning that comes before a time limit."""
    greetings = []

    def on_line(line: str, process: subprocess.Popen[str]) -> None:
        if GREETING_MARK in line:
            greetings.append(line.partition(GREETING_MARK)[2])
            if len(greetings) == tasks:
                process.send_signal(signal.SIGUSR1)

    output = _run_step([*srun, "-c", GREETING], deadline, on_line)
    findings = [_judge_python(greeting) for greeting in greetings]
    if len(greetings) < tasks:
        summary = f"Python did not start on every node. {output.describe_end()}"
        return [*findings, SiteFinding("python", "failed", summary, FIXES_IF_UNFINISHED["python"])]
    if output.status == 0:
        return [*findings, SiteFinding("signals", "ok", "The warning of the time limit reaches Python.")]
    summary = "The warning of the time limit does not reach Python, so a job could not save before its limit."
    fix = 'If `python` in the site file names a script, end that script with `exec python "$@"`.'
    return [*findings, SiteFinding("signals", "failed", summary, fix)]


def _judge_python(greeting: str) -> SiteFinding:
    facts, _ = json.JSONDecoder().raw_decode(greeting)
    python = f"{facts['path']} (Python {'.'.join(map(str, facts['python']))})"
    hosts = [facts["host"]] if facts["host"] else []
    install = f"Install rankwise {__version__} for that Python, or change `python` in the site file."
    if facts["python"] < MIN_PYTHON:
        return SiteFinding("python", "failed", f"{python} is too old.", "Use Python 3.11 or newer.", hosts)
    if "error" in facts:
        return SiteFinding("python", "failed", f"{python} cannot import rankwise: {facts['error']}.", install, hosts)
    if facts["rankwise"] != __version__:
        return SiteFinding("python", "failed", f"{python} has rankwise {facts['rankwise']}.", install, hosts)
    if not hosts:
        fix = "Remove --cleanenv, --containall or `env -i` from `python` in the site file."
        return SiteFinding("python", "failed", f"{python} does not get the job's variables.", fix)
    return SiteFinding("python", "ok", f"{python} has rankwise {__version__}.", hosts=hosts)


def _probe_nodes(command: Sequence[str], tasks: int, deadline: float) -> list[SiteFinding]:
    """Run the probe on each node. If it dies or hangs, blame the first check that some node has not finished."""
    output = _run_step(command, deadline)
    findings = parse_findings(output.lines)
    if output.status == 0 or any(each.state == "failed" and each.check in FATAL_CHECKS for each in findings):
        return findings
    counts = Counter(finding.check for finding in findings)
    check = next((check for check in PROBE_CHECKS if counts[check] < tasks), PROBE_CHECKS[-1])
    if not findings:  # the probe itself imports some packages before its first check
        check = "imports"
    fix = FIXES_IF_UNFINISHED.get(check, "Read the job's log.")
    return [*findings, SiteFinding(check, "failed", output.describe_end(), fix)]


def _run_step(
    command: Sequence[str], deadline: float, on_line: Callable[[str, subprocess.Popen[str]], None] | None = None
) -> StepOutput:
    """Run srun until it ends or the deadline comes, and copy its output to the job's log."""
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        return StepOutput([files.explain(error)], status=127)
    timer = threading.Timer(deadline - time.monotonic(), process.terminate)
    timer.start()
    lines = []
    with process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
            if on_line:
                on_line(line, process)
    timer.cancel()
    if process.returncode != 0 and time.monotonic() >= deadline:
        return StepOutput(lines, status=None)
    return StepOutput(lines, process.returncode)
