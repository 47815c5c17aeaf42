"""A real Slurm of three nodes on this host's loopback address, started in about two seconds.

Each node claims 64 CPUs and four `gpu:a6000`. Jobs in the partition `urgent` preempt those in `gpu`, the default.
tests/slurm_versions.py chooses the version of Slurm, and tests/slurm_accounting.py adds accounts and QOS limits.
"""

import getpass
import ipaddress
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests import slurm_versions
from tests.slurm_versions import OLDEST, SYSTEM, find_slurm_program, skip_or_fail

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "scontrol")
FREEZER = Path("/sys/fs/cgroup/freezer")
HOST = socket.gethostname().partition(".")[0]
GPUS_PER_NODE = 4
ACTIVE_STATES = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "SUSPENDED", "REQUEUED")
# Inside somebody's allocation, these variables would describe another cluster.
JOB_VARIABLE_PREFIXES = ("SLURM", "SBATCH", "SRUN")
# These variables filter what Slurm's programs show or do.
FILTER_VARIABLE_PREFIXES = ("SQUEUE", "SCANCEL", "SINFO", "SCONTROL", "SACCT")
# Slurm reads its own job_submit.lua again only if the file's time has changed by a whole second.
SUBMIT_PLUGIN = """
function refuse(message)
    slurm.log_user("%s", message)
    return slurm.ERROR
end
function slurm_job_submit(job, partitions, user)
    return assert(loadfile("{folder}/filter.lua"))(job) or slurm.SUCCESS
end
function slurm_job_modify()
    return slurm.SUCCESS
end
"""
LMOD = Path(os.environ.get("LMOD_PKG", "/usr/share/lmod/lmod"))


def _require_slurm(version):
    for program in PROGRAMS:
        if not find_slurm_program(program, version):
            wanted = slurm_versions.NEWEST if version == SYSTEM else version
            skip_or_fail(f"needs Slurm, and {program} is missing (tests/get-slurm {wanted})")
    with suppress(OSError):
        if ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return
    skip_or_fail(f"Slurm listens where the host name points, and {HOST} is not a loopback address in /etc/hosts")


def _free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]


def _kill_tasks(step):
    with suppress(psutil.NoSuchProcess):
        for task in step.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                task.kill()


class Cluster:
    """A running Slurm cluster, as a context manager.

    `Cluster("JobRequeue=0")` adds lines to slurm.conf, which replace ours with the same key.
    """

    def __init__(self, *extra, nodes=3, threads_per_core=1, version=None):
        self.version = version or slurm_versions.default_version()
        _require_slurm(self.version)
        # A socket's path has at most 107 bytes, which rules out pytest's own folders.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
        # Cgroup folders are named after nodes, so clusters that are alive together need different names.
        prefix = f"t{os.urandom(3).hex()}n"
        self.nodes = [f"{prefix}{number + 1}" for number in range(nodes)]
        # Without cgroups a signal reaches a task's descendants too, and orphans outlive their job.
        self.cgroups = os.access(FREEZER / "tasks", os.W_OK)
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self._extra = extra
        self._threads_per_core = threads_per_core
        self._daemons = []
        self._added_partitions = []

    def __enter__(self):
        try:
            self._create_files()
            self._write_slurm_conf()
            self._start()
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *_):
        try:
            self._empty_queue()
        finally:
            self._stop()

    def program(self, name):
        """Return the path of one of this cluster's programs."""
        return find_slurm_program(name, self.version)

    def run(self, *words, check=True, **options):
        """Run one of Slurm's programs, and return its output. `options` go to subprocess.run."""
        defaults = {"env": self._environment(), "capture_output": True, "text": True, "timeout": 60}
        result = subprocess.run([str(word) for word in words], **defaults | options)
        if check:
            assert result.returncode == 0, f"{words}: {result.stderr}"
        return result.stdout.strip()

    def submit(self, lines, *options, cwd=None, **more):
        """Queue some lines of bash, and return the job's id. The log is slurm-ID.out in `cwd`."""
        script = f"#!/bin/bash\n{lines}\n"
        return self.run("sbatch", "--parsable", *options, input=script, cwd=cwd or self.folder / "log", **more)

    def field(self, job, name):
        """Return one of the fields of `squeue --Format`, such as State, Reason, NodeList or RestartCnt."""
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:1000")

    def nodes_of(self, job):
        """Return the names of a job's nodes."""
        return self.run("scontrol", "show", "hostnames", self.field(job, "NodeList")).split()

    def until(self, condition, seconds=60):
        """Wait until `condition()` returns something true, and return that."""
        deadline = time.monotonic() + seconds
        pause = 0.05
        while True:
            result = condition()
            if result:
                return result
            assert time.monotonic() < deadline, f"timed out:\n{self.describe()}"
            time.sleep(pause)
            pause = min(0.4, 1.2 * pause)  # each check starts programs, on the cores that the job needs

    def wait(self, job, *states, seconds=60):
        """Wait until the job is in one of `states`, or has ended if none is given. Return its state."""

        def reached_state():
            state = self.field(job, "State")
            if states:
                is_reached = state in states
            else:
                is_reached = state not in ACTIVE_STATES
            return state if is_reached else None

        return self.until(reached_state, seconds)

    def preempt(self, job):
        """Take a running job's first node for a moment. Return when the job has lost it."""
        urgent = self.submit("true", "--partition=urgent", "--exclusive", f"--nodelist={self.nodes_of(job)[0]}")
        self.wait(urgent, "COMPLETED")

    def set_down(self, node):
        """Make a node fail."""
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")

    def resume(self, node):
        """Bring a node back, as after a reboot."""
        # A step that was left on the node would report its end into the next attempt of a hurried job.
        for step in self._steps(node=node):
            _kill_tasks(step)
        self.until(lambda: not any(self._steps(node=node)))
        self.run("scontrol", "update", f"NodeName={node}", "State=RESUME")
        self.until(lambda: self._node_states()[node] in ("idle", "mixed", "allocated"))

    def hurry(self, job):
        """End a requeued job's wait for its BeginTime. This is harmless in any other state."""
        if self.field(job, "State") == "PENDING":
            time.sleep(1.5)  # a job fails if it starts in the same second in which its credential was revoked
            # A step of the last attempt that ends late would remove the cgroup of the new step with the same number.
            psutil.wait_procs(list(self._steps(job=self.field(job, "JobID"))), timeout=8)
            self.run("scontrol", "update", f"JobId={job}", "StartTime=now", check=False)

    def set_filter(self, lua):
        """Give the cluster a submit filter until the next reset. It sees `job`, and may `return refuse("why")`."""
        (self.folder / "filter.lua").write_text(f"local job = ...\n{lua}\n")

    def add_partition(self, name, *settings):
        """Create a partition of all nodes until the next reset. `settings` are scontrol's, such as `MaxTime=60`."""
        self.run("scontrol", "create", f"PartitionName={name}", "Nodes=ALL", *settings)
        self._added_partitions.append(name)

    def reset(self):
        """Empty the queue, make all nodes idle, and remove the filter and the added partitions."""
        self.set_filter("")
        self._empty_queue()
        for node, state in self._node_states().items():
            if state.startswith(("down", "drain")):
                self.resume(node)
        while self._added_partitions:
            self.run("scontrol", "delete", f"PartitionName={self._added_partitions.pop()}")

    def _environment(self):
        dropped = JOB_VARIABLE_PREFIXES + FILTER_VARIABLE_PREFIXES
        kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
        return kept | self.env | {"PATH": slurm_versions.path_with(self.version)}

    def _node_states(self):
        rows = self.run("sinfo", "--noheader", "--Node", "--format=%N %T")
        return dict(row.split() for row in rows.splitlines())

    def _empty_queue(self):
        def cancel_all():
            rows = [row.split() for row in self.run("squeue", "--noheader", "--format=%F %T").splitlines()]
            jobs = {job for job, state in rows if state != "COMPLETING"}
            if jobs:
                self.run("scancel", *jobs, check=False)
            return not rows

        self.until(cancel_all)

    def describe(self):
        """Return the ends of the daemons' logs and the queue, for the message of a failed test."""
        logs = [f"{log.name}:\n{log.read_text()[-1500:]}" for log in sorted((self.folder / "log").glob("*.log"))]
        return "\n".join([*logs, self.run("squeue", "--states=all", "--long", check=False)])

    def _create_files(self):
        folder = self.folder
        folder.chmod(0o755)  # tests also submit as an unprivileged user
        for name in ("state", "spool", "log", "dev"):
            (folder / name).mkdir()
        # Slurm sets CUDA_VISIBLE_DEVICES only for files that are devices.
        for number in range(GPUS_PER_NODE):
            (folder / f"dev/gpu{number}").symlink_to("/dev/null")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "gres.conf").write_text(f"Name=gpu Type=a6000 File={folder}/dev/gpu[0-{GPUS_PER_NODE - 1}]\n")
        (folder / "cgroup.conf").write_text(self._cgroup_setting())
        (folder / "job_submit.lua").write_text(SUBMIT_PLUGIN.format(folder=folder))
        self.set_filter("")

    def _cgroup_setting(self):
        if self.cgroups:
            return "CgroupPlugin=cgroup/v1\n"
        if " 22." in self.run("sbatch", "--version"):  # it does not know the value below, and does not need it
            return ""
        return "CgroupPlugin=disabled\n"

    def _plugin_settings(self):
        if self.version == SYSTEM:
            return []
        return [f"PluginDir={slurm_versions.unpacked_folder(self.version)}/plugins"]

    def _write_slurm_conf(self):
        folder = self.folder
        user = getpass.getuser()
        address = socket.gethostbyname(socket.gethostname())
        controller_port, *ports = _free_ports(1 + len(self.nodes))
        tracker = "cgroup" if self.cgroups else "linuxproc"
        settings = f"""
            ClusterName=testbed SlurmctldHost={HOST}({address}) SlurmctldPort={controller_port}
            SlurmUser={user} SlurmdUser={user} CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
            AuthType=auth/munge AuthInfo=socket={folder}/munge.sock,cred_expire=10
            StateSaveLocation={folder}/state SlurmdSpoolDir={folder}/spool/%n
            SlurmctldPidFile={folder}/state/slurmctld.pid SlurmdPidFile={folder}/spool/%n.pid
            SlurmctldLogFile={folder}/log/slurmctld.log SlurmdLogFile={folder}/log/%n.log
            SlurmdParameters=config_overrides ProctrackType=proctrack/{tracker}
            TaskPlugin=task/none MpiDefault=none MailProg=/bin/true GresTypes=gpu
            SelectType=select/cons_tres SelectTypeParameters=CR_CPU_Memory DefMemPerCPU=1024
            SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0,sched_min_interval=0
            KillWait=5 ReturnToService=1 SlurmdTimeout=60 MinJobAge=3600
            PreemptType=preempt/partition_prio PreemptMode=REQUEUE JobSubmitPlugins=lua
        """.split()
        replaced = {line.partition("=")[0] for line in self._extra}
        processors = f"CPUs=64 CoresPerSocket={64 // self._threads_per_core} ThreadsPerCore={self._threads_per_core}"
        lines = [
            *self._plugin_settings(),
            *(line for line in settings if line.partition("=")[0] not in replaced),
            f"NodeName=DEFAULT {processors} RealMemory=262144 Gres=gpu:a6000:{GPUS_PER_NODE}",
            *(
                f"NodeName={node} NodeHostname={HOST} NodeAddr={address} Port={port}"
                for node, port in zip(self.nodes, ports, strict=True)
            ),
            "PartitionName=gpu Nodes=ALL Default=YES PriorityTier=1 MaxTime=5-00:00:00",
            "PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF",
            *self._extra,
        ]
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")

    def _spawn(self, program, *words):
        command = [program, *words]
        if shutil.which("setpriv"):  # so that the daemon ends with pytest, even if pytest is killed
            command = ["setpriv", "--pdeathsig=TERM", *command]
        with (self.folder / f"log/{Path(program).name}.stderr.log").open("a") as log:
            daemon = subprocess.Popen(
                command,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C must leave them alive to cancel the jobs
            )
        self._daemons.append(daemon)

    def _start(self):
        files = {"key-file": "munge.key", "socket": "munge.sock", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        options = [f"--{option}={self.folder / name}" for option, name in files.items()]
        self._spawn(self.program("munged"), "--foreground", "--force", *options)
        self.until((self.folder / "munge.sock").exists, 20)
        self._start_controller()
        for node in self.nodes:
            self._spawn(self.program("slurmd"), "-D", "-N", node, "-d", self.program("slurmstepd"))
        self.until(lambda: set(self._node_states().values()) == {"idle"})

    def _start_controller(self):
        self._spawn(self.program("slurmctld"), "-D", "-c")

    def restart_controller(self):
        """Make the controller forget every job, as it otherwise does some minutes after a job has ended."""
        (controller,) = [daemon for daemon in self._daemons if self.program("slurmctld") in daemon.args]
        controller.terminate()
        controller.wait()
        self._daemons.remove(controller)
        self._spawn(self.program("slurmctld"), "-D", "-c")
        self.until(lambda: "UP" in self.run("scontrol", "ping", check=False))
        self.until(lambda: set(self._node_states().values()) == {"idle"})

    def _steps(self, *, node=None, job=None):
        """Yield this cluster's step daemons. They detach from slurmd, so we know them by the log that they write."""
        logs = {str(self.folder / f"log/{name}.log") for name in ([node] if node else self.nodes)}
        for process in psutil.process_iter(["name"]):
            if process.info["name"] != "slurmstepd":
                continue
            with suppress(psutil.Error):
                is_of_job = job is None or f"[{job}." in " ".join(process.cmdline())
                if is_of_job and any(file.path in logs for file in process.open_files()):
                    yield process

    def _stop(self):
        _, stuck = psutil.wait_procs(list(self._steps()), timeout=5)
        for step in stuck:
            _kill_tasks(step)
            with suppress(psutil.NoSuchProcess):
                step.kill()
        for daemon in reversed(self._daemons):  # each needs those started before it, and has nothing worth saving
            daemon.kill()
            daemon.wait()
        self._remove_cgroups()
        shutil.rmtree(self.folder)

    def _remove_cgroups(self):
        for node in self.nodes:
            for top in FREEZER.parent.glob(f"*/slurm_{node}"):
                for folder, _, _ in os.walk(top, topdown=False):
                    with suppress(OSError):
                        Path(folder).rmdir()


def pytest_configure():
    """Put the programs of the tests' Slurm first on PATH, for rankwise and for the jobs."""
    os.environ["PATH"] = slurm_versions.path_with(slurm_versions.default_version())


def point_at(cluster, monkeypatch):
    """Make this process and its children use the cluster."""
    for name in list(os.environ):
        if name.startswith(JOB_VARIABLE_PREFIXES):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
    monkeypatch.setenv("PATH", slurm_versions.path_with(cluster.version))


@pytest.fixture(scope="session")
def slurm_cluster():
    """Start the session's cluster. This is for fixtures that outlive a test; tests use `slurm`."""
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(slurm_cluster, monkeypatch):
    """Point this process and its children at the session's cluster, and reset the cluster after the test."""
    point_at(slurm_cluster, monkeypatch)
    yield slurm_cluster
    slurm_cluster.reset()


@pytest.fixture
def oldest_slurm(monkeypatch):
    """Start a cluster of the oldest Slurm that rankwise supports, for one test."""
    with Cluster(nodes=2, version=OLDEST) as cluster:
        point_at(cluster, monkeypatch)
        yield cluster


@pytest.fixture
def lmod(tmp_path_factory):
    """Return set-up lines after which `module` is the real Lmod. Its one module, `tool/1.0`, sets TOOL=loaded."""
    if not (LMOD / "init/bash").is_file():
        skip_or_fail("needs Lmod (apt-get install lmod)")
    modules = tmp_path_factory.mktemp("modules")
    (modules / "tool").mkdir()
    (modules / "tool/1.0.lua").write_text('setenv("TOOL", "loaded")\n')
    return [f"source {LMOD}/init/bash", f"export MODULEPATH={modules} LMOD_IGNORE_CACHE=1"]
