"""A real Slurm of three nodes on this host's loopback address, started in about two seconds.

Each node claims 64 CPUs and four `gpu:a6000`. Jobs in the partition `urgent` preempt those in `gpu`, the default.
"""

import ctypes
import getpass
import ipaddress
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "scontrol")
ACCOUNTING_PROGRAMS = ("slurmdbd", "mariadbd", "mariadb-install-db", "my_print_defaults", "ip")
# The database is tiny, and need not survive a crash.
THROWAWAY_DATABASE = (
    "--innodb-flush-method=nosync",
    "--innodb-flush-log-at-trx-commit=0",
    "--innodb-doublewrite=0",
    "--innodb-file-per-table=0",
    "--innodb-log-file-size=8M",
    "--debug-no-sync",
)
CLONE_NEWNET = 0x40000000
FREEZER = Path("/sys/fs/cgroup/freezer")
HOST = socket.gethostname().partition(".")[0]
GPUS_PER_NODE = 4
ACTIVE_STATES = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "SUSPENDED", "REQUEUED")
# Inside somebody's allocation, these variables would describe another cluster.
JOB_VARIABLE_PREFIXES = ("SLURM", "SBATCH", "SRUN")
# These variables filter what Slurm's programs show or do.
FILTER_VARIABLE_PREFIXES = ("SQUEUE", "SCANCEL", "SINFO", "SCONTROL", "SACCT")


def _find(program):
    return shutil.which(program) or shutil.which(program, path="/usr/sbin")


def _require_slurm(accounting):
    """Skip the test if this machine cannot run a cluster. In CI, fail it instead."""
    reason = _find_missing_requirement(accounting)
    if reason is None:
        return
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def _find_missing_requirement(accounting):
    if accounting and not all(_find(program) for program in ACCOUNTING_PROGRAMS):
        return "needs Slurm's accounting (apt-get install slurmdbd mariadb-{server,client}-core iproute2)"
    for program in PROGRAMS:
        if not _find(program):
            return f"needs Slurm, and {program} is missing (apt-get install slurmctld slurmd slurm-client munge)"
    with suppress(OSError):
        if ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return None
    return f"Slurm listens where the host name points, and {HOST} is not a loopback address in /etc/hosts"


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


@contextmanager
def _own_network():
    """Give this thread and its children only a loopback, because slurmdbd listens on every address it can find."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as outside:
        if libc.unshare(CLONE_NEWNET):
            pytest.skip("needs the right to make a network namespace")
        try:
            subprocess.run([_find("ip"), "link", "set", "lo", "up"], check=True)
            # getaddrinfo offers IPv4 only to a host with an address other than 127.0.0.1.
            subprocess.run([_find("ip"), "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
            yield
        finally:
            assert libc.setns(outside.fileno(), CLONE_NEWNET) == 0


class Cluster:
    """A running Slurm cluster, as a context manager.

    `Cluster("JobRequeue=0")` adds lines to slurm.conf, which replace ours with the same key. With `accounting`, sacct
    works, the start takes some seconds longer, and no other cluster can be reached in the meantime.
    """

    def __init__(self, *extra, nodes=3, accounting=False):
        _require_slurm(accounting)
        # A socket's path has at most 107 bytes, which rules out pytest's own folders.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
        # Cgroup folders are named after nodes, so clusters that are alive together need different names.
        prefix = f"t{os.urandom(3).hex()}n"
        self.nodes = [f"{prefix}{number + 1}" for number in range(nodes)]
        # Without cgroups a signal reaches a task's descendants too, and orphans outlive their job.
        self.cgroups = os.access(FREEZER / "tasks", os.W_OK)
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self._extra = extra
        self._accounting = accounting
        self._daemons = []
        self._network = ExitStack()

    def __enter__(self):
        try:
            if self._accounting:
                self._network.enter_context(_own_network())
            self._create_files()
            self._write_slurm_conf()
            self._start()
        except BaseException:
            with self._network:
                self._stop()
            raise
        return self

    def __exit__(self, *_):
        try:
            self._empty_queue()
        finally:
            with self._network:
                self._stop()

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
        for step in self._steps(f"spool/{node}/"):
            _kill_tasks(step)
        self.until(lambda: not any(self._steps(f"spool/{node}/")))
        self.run("scontrol", "update", f"NodeName={node}", "State=RESUME")
        self.until(lambda: self._node_states()[node] in ("idle", "mixed", "allocated"))

    def hurry(self, job):
        """End a requeued job's wait for its BeginTime. This is harmless in any other state."""
        if self.field(job, "State") == "PENDING":
            time.sleep(1.5)  # a job fails if it starts in the same second in which its credential was revoked
            self.run("scontrol", "update", f"JobId={job}", "StartTime=now", check=False)

    def reset(self):
        """Empty the queue, and make all nodes idle."""
        self._empty_queue()
        for node, state in self._node_states().items():
            if state.startswith(("down", "drain")):
                self.resume(node)

    def _environment(self):
        dropped = JOB_VARIABLE_PREFIXES + FILTER_VARIABLE_PREFIXES
        kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
        return kept | self.env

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
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n" if self.cgroups else "")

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
            PreemptType=preempt/partition_prio PreemptMode=REQUEUE
        """.split()
        replaced = {line.partition("=")[0] for line in self._extra}
        lines = [
            *(line for line in settings if line.partition("=")[0] not in replaced),
            f"NodeName=DEFAULT CPUs=64 RealMemory=262144 Gres=gpu:a6000:{GPUS_PER_NODE}",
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
        command = [_find(program), *words]
        if shutil.which("setpriv"):  # so that the daemon ends with pytest, even if pytest is killed
            command = ["setpriv", "--pdeathsig=TERM", *command]
        with (self.folder / f"log/{program}.stderr.log").open("a") as log:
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
        self._spawn("munged", "--foreground", "--force", *options)
        self.until((self.folder / "munge.sock").exists, 20)
        if self._accounting:
            self._start_accounting()
        self._spawn("slurmctld", "-D", "-c")
        for node in self.nodes:
            self._spawn("slurmd", "-D", "-N", node)
        self.until(lambda: set(self._node_states().values()) == {"idle"})

    def _start_accounting(self):
        folder = self.folder
        user = getpass.getuser()
        common = ["--no-defaults", f"--user={user}", f"--datadir={folder}/db", *THROWAWAY_DATABASE]
        self.run("mariadb-install-db", *common, "--auth-root-authentication-method=normal", "--skip-test-db")
        self._spawn("mariadbd", *common, "--bind-address=127.0.0.1", f"--socket={folder}/db.sock")
        self.until((folder / "db.sock").exists)
        (folder / "slurmdbd.conf").touch(0o600)
        settings = f"""
            AuthType=auth/munge AuthInfo=socket={folder}/munge.sock DbdHost=localhost SlurmUser={user}
            PidFile={folder}/state/slurmdbd.pid StorageType=accounting_storage/mysql StorageHost=127.0.0.1
            StorageUser=root
        """
        (folder / "slurmdbd.conf").write_text("\n".join(settings.split()) + "\n")
        with (folder / "slurm.conf").open("a") as conf:
            conf.write("AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageHost=127.0.0.1\n")
            conf.write(f"AccountingStoragePass={folder}/munge.sock\n")
        self._spawn("slurmdbd", "-D")
        self.until(lambda: self.run("sacctmgr", "show", "cluster", check=False))

    def restart_controller(self):
        """Make the controller forget every job, as it otherwise does some minutes after a job has ended."""
        (controller,) = [daemon for daemon in self._daemons if _find("slurmctld") in daemon.args]
        controller.terminate()
        controller.wait()
        self._daemons.remove(controller)
        self._spawn("slurmctld", "-D", "-c")
        self.until(lambda: "UP" in self.run("scontrol", "ping", check=False))

    def _steps(self, under=""):
        """Yield this cluster's step daemons. They detach from slurmd, so we know them by their sockets' paths."""
        for process in psutil.process_iter(["name"]):
            if process.info["name"] != "slurmstepd":
                continue
            with suppress(psutil.Error):
                sockets = [connection.laddr for connection in process.net_connections("unix")]
                if any(path.startswith(f"{self.folder}/{under}") for path in sockets):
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


@pytest.fixture(scope="session")
def slurm_cluster():
    """Start the session's cluster. This is for fixtures that outlive a test; tests use `slurm`."""
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(slurm_cluster, monkeypatch):
    """Point this process and its children at the session's cluster, and reset the cluster after the test."""
    for name in list(os.environ):
        if name.startswith(JOB_VARIABLE_PREFIXES):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", slurm_cluster.env["SLURM_CONF"])
    yield slurm_cluster
    slurm_cluster.reset()
