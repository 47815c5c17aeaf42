"""A test cluster with Slurm's accounting database, which gives it sacct, accounts and the limits of a QOS."""

import ctypes
import getpass
import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.slurm import Cluster, point_at
from tests.slurm_versions import find_program, skip_or_fail

PROGRAMS = ("mariadbd", "mariadb-install-db", "my_print_defaults", "ip")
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
THIS_NETWORK = Path("/proc/thread-self/ns/net")
USER = getpass.getuser()
libc = ctypes.CDLL(None)


@contextmanager
def _keep_network():
    """Bring this thread back to its present network after the block."""
    with THIS_NETWORK.open() as network:
        try:
            yield
        finally:
            if not _is_in(network):
                assert libc.setns(network.fileno(), CLONE_NEWNET) == 0


def _is_in(network):
    return os.path.samestat(os.fstat(network.fileno()), THIS_NETWORK.stat())


def _make_network():
    """Make a network that has only a loopback, and return it as an open file."""
    with _keep_network():
        if libc.unshare(CLONE_NEWNET):
            pytest.skip("needs the right to make a network namespace")
        subprocess.run([find_program("ip"), "link", "set", "lo", "up"], check=True)
        # getaddrinfo offers IPv4 only to a host with an address other than 127.0.0.1.
        subprocess.run([find_program("ip"), "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
        return THIS_NETWORK.open()


class AccountingCluster(Cluster):
    """A cluster that enforces accounts and limits. The user's default account is `lab`, with the QOS `normal`.

    slurmdbd listens on every address that it can find, so this cluster has a network of its own. It can be reached
    only inside `with cluster.connected()`, and no other cluster can be reached there.
    """

    def __init__(self, *extra, **options):
        if not all(find_program(program) for program in PROGRAMS):
            skip_or_fail("needs a database for Slurm (apt-get install mariadb-{server,client}-core iproute2)")
        self._network = _make_network()
        self._undo = ExitStack()
        super().__init__(*extra, **options)

    def __enter__(self):
        with self.connected():
            return super().__enter__()

    def __exit__(self, *error):
        with self._network, self.connected():
            super().__exit__(*error)

    @contextmanager
    def connected(self):
        """Put this thread, and the processes that it starts, into the cluster's network."""
        with _keep_network():
            assert libc.setns(self._network.fileno(), CLONE_NEWNET) == 0
            yield

    def manage(self, *words):
        """Run sacctmgr without its questions. The controller learns of a change a moment later."""
        return self.run("sacctmgr", "--immediate", *words)

    def limit(self, qos="normal", **limits):
        """Give a QOS limits until the next reset, as in `limit(MaxWall="20:00:00", MaxSubmitJobsPerUser=2)`.

        A QOS with another name is created, and the user may use it with the account `lab`.
        """
        if qos != "normal":
            self.manage("add", "qos", qos)
            self._undo.callback(self.manage, "delete", "qos", qos)
            self.manage("modify", "user", USER, "where", "account=lab", "set", f"qos+={qos}")
        else:
            self._undo.callback(self._set_limits, qos, {key: _no_limit(key, value) for key, value in limits.items()})
        self._set_limits(qos, limits)

    def add_account(self, name, *settings):
        """Give the user one more account until the next reset. `settings` are sacctmgr's, such as `MaxWall=60`."""
        self.manage("add", "account", name)
        self._undo.callback(self.manage, "delete", "account", name)
        self.manage("add", "user", USER, f"account={name}", *settings)
        self.until(lambda: f"Account={name} UserName={USER}" in self._controller_view())

    def reset(self):
        super().reset()
        self._undo.close()

    def _set_limits(self, qos, limits):
        if not limits:
            return
        # The priority has no effect here. When the controller shows the new one, it also has the limits.
        mark = int.from_bytes(os.urandom(3)) + 1
        self.manage("modify", "qos", qos, "set", f"Priority={mark}", *(f"{k}={v}" for k, v in limits.items()))
        self.until(lambda: f"Priority={mark}" in self._controller_view())

    def _controller_view(self):
        return self.run("scontrol", "show", "assoc_mgr")

    def _start_controller(self):
        self._start_database()
        self.manage("add", "cluster", "testbed")
        self.manage("add", "account", "lab")
        self.manage("add", "user", USER, "account=lab")
        if USER == "root":  # it already had an account
            self.manage("modify", "user", USER, "set", "DefaultAccount=lab")
        super()._start_controller()

    def _start_database(self):
        folder = self.folder
        common = ["--no-defaults", f"--user={USER}", f"--datadir={folder}/db", *THROWAWAY_DATABASE]
        self.run("mariadb-install-db", *common, "--auth-root-authentication-method=normal", "--skip-test-db")
        (folder / "db/slurm_acct_db").mkdir()  # if slurmdbd has to create its database, it waits five seconds
        self._spawn(find_program("mariadbd"), *common, "--bind-address=127.0.0.1", f"--socket={folder}/db.sock")
        self.until((folder / "db.sock").exists)
        (folder / "slurmdbd.conf").touch(0o600)
        settings = f"""
            AuthType=auth/munge AuthInfo=socket={folder}/munge.sock DbdHost=localhost SlurmUser={USER}
            PidFile={folder}/state/slurmdbd.pid StorageType=accounting_storage/mysql StorageHost=127.0.0.1
            StorageUser=root
        """.split()
        (folder / "slurmdbd.conf").write_text("\n".join([*settings, *self._plugin_settings()]) + "\n")
        with (folder / "slurm.conf").open("a") as conf:
            conf.write("AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageHost=127.0.0.1\n")
            conf.write(f"AccountingStoragePass={folder}/munge.sock\n")
            conf.write("AccountingStorageEnforce=associations,limits,qos\nAccountingStorageTRES=gres/gpu\n")
        self._spawn(self.program("slurmdbd"), "-D")
        self.until(lambda: self.run("sacctmgr", "show", "cluster", check=False))


def _no_limit(key, value):
    """Return the value that removes a limit. One such as cpu=8,mem=4G needs a -1 for each resource."""
    if key == "Flags":
        return "-1"
    resources = [part.partition("=")[0] for part in str(value).split(",") if "=" in part]
    return ",".join(f"{resource}=-1" for resource in resources) or "-1"


@pytest.fixture(scope="session")
def accounting_cluster():
    """Start the session's cluster with accounting. As on many real ones, each core has two hardware threads."""
    with AccountingCluster("JobRequeue=0", nodes=2, threads_per_core=2) as cluster:
        yield cluster


@pytest.fixture
def slurm_with_accounting(accounting_cluster, monkeypatch):
    """Do for the cluster with accounting what the fixture `slurm` does for the plain one."""
    with accounting_cluster.connected():
        point_at(accounting_cluster, monkeypatch)
        yield accounting_cluster
        accounting_cluster.reset()
