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
CLONE_NEWNET = 0x40000000
FREEZER = Path("/sys/fs/cgroup/freezer")
HOST = socket.gethostname().partition(".")[0]


def _find(program):
    return shutil.which(program) or shutil.which(program, path="/usr/sbin")


def _unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def _why_not(accounting):
    if accounting and not all(map(_find, ACCOUNTING_PROGRAMS)):
        return "needs Slurm's accounting (apt-get install slurmdbd mariadb-{server,client}-core iproute2)"
    if missing := [program for program in PROGRAMS if not _find(program)]:
        return f"needs Slurm, and {missing[0]} is missing (apt-get install slurmctld slurmd slurm-client munge)"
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
    """Leaves this thread and its children only a loopback, because slurmdbd listens on every address it can find."""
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
    """`with Cluster("JobRequeue=0") as cluster:` adds lines to slurm.conf, in place of ours with the same key.

    With `accounting` sacct works, start-up takes some seconds more, and no other cluster can be reached meanwhile.
    """

    def __init__(self, *extra, nodes=3, accounting=False):
        if reason := _why_not(accounting):
            _unavailable(reason)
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
            self._configure()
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
        """The output of one of Slurm's programs. Options go to subprocess.run."""
        done = subprocess.run(
            [str(word) for word in words],
            **{"env": self._environment(), "capture_output": True, "text": True, "timeout": 60} | options,
        )
        assert done.returncode == 0 or not check, f"{words}: {done.stderr}"
        return done.stdout.strip()

    def submit(self, lines, *options, cwd=None, **more):
        """Queue some lines of bash. The log is slurm-ID.out in `cwd`."""
        script = f"#!/bin/bash\n{lines}\n"
        return self.run("sbatch", "--parsable", *options, input=script, cwd=cwd or self.folder / "log", **more)

    def field(self, job, name):
        """One of `squeue --Format`'s fields, such as State, Reason, NodeList or RestartCnt."""
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:1000")

    def nodes_of(self, job):
        return self.run("scontrol", "show", "hostnames", self.field(job, "NodeList")).split()

    def until(self, condition, seconds=60):
        deadline, pause = time.monotonic() + seconds, 0.05
        while not (result := condition()):
            assert time.monotonic() < deadline, f"timed out:\n{self.describe()}"
            time.sleep(pause)
            pause = min(0.4, 1.2 * pause)  # each look starts programs, on the cores that the job needs
        return result

    def wait(self, job, *states, seconds=60):
        """Until the job is in one of `states`, or has ended if none is given. Returns the state."""

        def reached():
            state = self.field(job, "State")
            ended = state not in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "SUSPENDED", "REQUEUED")
            return state if (state in states if states else ended) else None

        return self.until(reached, seconds)

    def preempt(self, job):
        """Take a running job's first node for a moment. Returns once the job has lost it."""
        urgent = self.submit("true", "--partition=urgent", "--exclusive", f"--nodelist={self.nodes_of(job)[0]}")
        self.wait(urgent, "COMPLETED")

    def set_down(self, node):
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")

    def resume(self, node):
        """As after a reboot. A step left on the node would report its end into the next attempt of a hurried job."""
        for step in self._steps(f"spool/{node}/"):
            _kill_tasks(step)
        self.until(lambda: not any(self._steps(f"spool/{node}/")))
        self.run("scontrol", "update", f"NodeName={node}", "State=RESUME")
        self.until(lambda: self._node_states()[node] in ("idle", "mixed", "allocated"))

    def hurry(self, job):
        """End a requeued job's wait for its BeginTime. Harmless in any other state."""
        if self.field(job, "State") == "PENDING":
            time.sleep(1.5)  # started in the second in which its credential was revoked, the job would fail
            self.run("scontrol", "update", f"JobId={job}", "StartTime=now", check=False)

    def reset(self):
        """An empty queue and idle nodes."""
        self._empty_queue()
        for node, state in self._node_states().items():
            if state.startswith(("down", "drain")):
                self.resume(node)

    def _environment(self):
        # Inside somebody's allocation these variables would describe another cluster.
        ours = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH", "SRUN"))}
        return ours | self.env

    def _node_states(self):
        rows = self.run("sinfo", "--noheader", "--Node", "--format=%N %T")
        return dict(row.split() for row in rows.splitlines())

    def _empty_queue(self):
        def empty():
            if jobs := self.run("squeue", "--noheader", "--format=%F").split():
                self.run("scancel", *set(jobs), check=False)
            return not jobs

        self.until(empty)

    def describe(self):
        logs = [f"{log.name}:\n{log.read_text()[-1500:]}" for log in sorted((self.folder / "log").glob("*.log"))]
        return "\n".join([*logs, self.run("squeue", "--states=all", "--long", check=False)])

    def _configure(self):
        folder, user = self.folder, getpass.getuser()
        address = socket.gethostbyname(socket.gethostname())
        controller, *ports = _free_ports(1 + len(self.nodes))
        folder.chmod(0o755)  # tests also submit as an unprivileged user
        for name in ("state", "spool", "log", "dev"):
            (folder / name).mkdir()
        # Slurm sets CUDA_VISIBLE_DEVICES only for files that are devices.
        for number in range(4):
            (folder / f"dev/gpu{number}").symlink_to("/dev/null")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "gres.conf").write_text(f"Name=gpu Type=a6000 File={folder}/dev/gpu[0-3]\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n" if self.cgroups else "")
        settings = f"""
            ClusterName=testbed SlurmctldHost={HOST}({address}) SlurmctldPort={controller}
            SlurmUser={user} SlurmdUser={user} CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
            AuthType=auth/munge AuthInfo=socket={folder}/munge.sock,cred_expire=10
            StateSaveLocation={folder}/state SlurmdSpoolDir={folder}/spool/%n
            SlurmctldPidFile={folder}/state/slurmctld.pid SlurmdPidFile={folder}/spool/%n.pid
            SlurmctldLogFile={folder}/log/slurmctld.log SlurmdLogFile={folder}/log/%n.log
            SlurmdParameters=config_overrides ProctrackType=proctrack/{"cgroup" if self.cgroups else "linuxproc"}
            TaskPlugin=task/none MpiDefault=none MailProg=/bin/true GresTypes=gpu
            SelectType=select/cons_tres SelectTypeParameters=CR_CPU_Memory DefMemPerCPU=1024
            SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0,sched_min_interval=0
            KillWait=5 ReturnToService=1 SlurmdTimeout=60 MinJobAge=3600
            PreemptType=preempt/partition_prio PreemptMode=REQUEUE
        """.split()
        replaced = {line.partition("=")[0] for line in self._extra}
        lines = [
            *(line for line in settings if line.partition("=")[0] not in replaced),
            "NodeName=DEFAULT CPUs=64 RealMemory=262144 Gres=gpu:a6000:4",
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
        # The daemons end with pytest even if that is killed.
        guard = ["setpriv", "--pdeathsig=TERM"] if shutil.which("setpriv") else []
        with (self.folder / f"log/{program}.stderr.log").open("a") as log:
            daemon = subprocess.Popen(
                [*guard, _find(program), *words],
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C must leave them alive to cancel the jobs
            )
        self._daemons.append(daemon)

    def _start(self):
        files = {"key-file": "munge.key", "socket": "munge.sock", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        self._spawn("munged", "--foreground", "--force", *(f"--{key}={self.folder / to}" for key, to in files.items()))
        self.until((self.folder / "munge.sock").exists, 20)
        if self._accounting:
            self._start_accounting()
        self._spawn("slurmctld", "-D", "-c")
        for node in self.nodes:
            self._spawn("slurmd", "-D", "-N", node)
        self.until(lambda: set(self._node_states().values()) == {"idle"})

    def _start_accounting(self):
        folder, user = self.folder, getpass.getuser()
        common = ["--no-defaults", f"--user={user}", f"--datadir={folder}/db", "--innodb-flush-method=nosync"]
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
        """It forgets every job, as it otherwise does some minutes after each has ended."""
        (controller,) = [daemon for daemon in self._daemons if _find("slurmctld") in daemon.args]
        controller.terminate()
        controller.wait()
        self._daemons.remove(controller)
        self._spawn("slurmctld", "-D", "-c")
        self.until(lambda: "UP" in self.run("scontrol", "ping", check=False))

    def _steps(self, under=""):
        """Step daemons detach from slurmd, so ours are known by their sockets in our folder."""
        for process in psutil.process_iter(["name"]):
            with suppress(psutil.Error):
                if process.info["name"] == "slurmstepd" and any(
                    link.laddr.startswith(f"{self.folder}/{under}") for link in process.net_connections("unix")
                ):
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
        for node in self.nodes:
            for top in FREEZER.parent.glob(f"*/slurm_{node}"):
                for folder, _, _ in os.walk(top, topdown=False):
                    with suppress(OSError):
                        Path(folder).rmdir()
        shutil.rmtree(self.folder)


@pytest.fixture(scope="session")
def slurm_cluster():
    """For fixtures that outlive a test. Tests take `slurm`."""
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(slurm_cluster, monkeypatch):
    """The session's cluster, with this process and its children pointed at it, and reset afterwards."""
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH", "SRUN"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", slurm_cluster.env["SLURM_CONF"])
    yield slurm_cluster
    slurm_cluster.reset()
