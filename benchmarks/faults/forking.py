"""Starting rankwise's processes by a fork, which saves the seconds that each would spend on importing torch.

A server is a copy of a process from before it did any work. For each `subprocess.Popen` of `python -m rankwise...` it
forks twice, so that the new process is an orphan. The caller adopts orphans at that moment. So the new process is its
real child: it has the same exit status, signals, session, descriptors and variables as after an exec.
"""

import atexit
import ctypes
import fcntl
import importlib.util
import inspect
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from rankwise.core import guard

PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36
PYTHON = [sys.executable, "-P", "-m"]
SERVER_NAME = "fork-server"
FRESH = "FAULTS_FRESH"  # with this variable a process is started as usual
STARTS_OTHERS = {"train", "fit", "task"}  # a command without one of these words needs no server
PIPE_ENDS = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
HIGH_DESCRIPTOR = 500

prctl = ctypes.CDLL(None).prctl
_start_as_usual = subprocess.Popen._execute_child


@dataclass(frozen=True)
class Request:
    words: list[str]
    variables: dict[str, str]
    folder: str
    descriptors: list[int]  # the numbers that the process knows them by
    blocked_signals: set[int]
    has_own_session: bool
    ends_with_parent: bool
    parent: int


def start_server(*, keep_adopting: bool = False) -> None:
    """Make this process start rankwise's processes by a fork. It must not have threads yet."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        ours.close()
        _serve(theirs)
    theirs.close()

    def execute_child(popen: subprocess.Popen, *arguments: object) -> None:
        given = inspect.signature(_start_as_usual).bind(popen, *arguments).arguments
        variables = given["env"] or os.environ
        if list(given["args"][:3]) != PYTHON or FRESH in variables:
            _start_as_usual(popen, *arguments)
            return
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        popen.pid = _ask_server(ours, given, dict(variables))
        prctl(PR_SET_CHILD_SUBREAPER, int(keep_adopting))
        popen._child_created = True
        popen._close_pipe_fds(*(given[end] for end in PIPE_ENDS))

    prctl(PR_SET_CHILD_SUBREAPER, int(keep_adopting))
    subprocess.Popen._execute_child = execute_child


def _ask_server(server: socket.socket, given: dict, variables: dict[str, str]) -> int:
    descriptors = {number: number for number in (0, 1, 2, *given["pass_fds"])}
    for number, end in enumerate(("p2cread", "c2pwrite", "errwrite")):
        if given[end] != -1:
            descriptors[number] = given[end]
    request = Request(
        words=[str(word) for word in given["args"]],
        variables=variables,
        folder=os.path.realpath(given["cwd"] or "."),
        descriptors=list(descriptors),
        blocked_signals=signal.pthread_sigmask(signal.SIG_BLOCK, []),
        has_own_session=given["start_new_session"],
        ends_with_parent=given["preexec_fn"] is not None,  # rankwise has no other use for it
        parent=os.getpid(),
    )
    socket.send_fds(server, [pickle.dumps(request)], list(descriptors.values()))
    return int(server.recv(20))


def _serve(caller: socket.socket) -> NoReturn:
    prctl(PR_SET_NAME, SERVER_NAME.encode())
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    _keep_descriptors({HIGH_DESCRIPTOR - 1: caller.detach()})  # it must not hold the job's pipes and locks open
    caller = socket.socket(fileno=HIGH_DESCRIPTOR - 1)
    while True:
        try:
            message, descriptors, _, _ = socket.recv_fds(caller, 2**17, 16)
            request = pickle.loads(message)
        except (EOFError, OSError):
            os._exit(0)
        middle = os.fork()
        if middle == 0:
            middle = os.getpid()
            if os.fork():
                os._exit(0)
            while os.getppid() == middle:
                time.sleep(0.001)
            _become(request, descriptors, caller)
        os.waitpid(middle, 0)
        for descriptor in descriptors:
            os.close(descriptor)


def _keep_descriptors(wanted: dict[int, int]) -> None:
    """Give each descriptor its new number, and close all others."""
    copies = {new: fcntl.fcntl(old, fcntl.F_DUPFD, HIGH_DESCRIPTOR) for new, old in wanted.items()}
    os.closerange(0, HIGH_DESCRIPTOR)
    for new, copy in copies.items():
        os.dup2(copy, new)
        os.close(copy)


def _become(request: Request, descriptors: list[int], caller: socket.socket) -> NoReturn:
    """Do what exec and the start of Python would do, and run the module."""
    if request.has_own_session:
        os.setsid()
    if request.ends_with_parent:
        prctl(PR_SET_PDEATHSIG, int(signal.SIGTERM))
    if os.getppid() != request.parent:  # it was killed meanwhile
        os._exit(1)
    caller.send(str(os.getpid()).encode())
    caller.close()
    _keep_descriptors(dict(zip(request.descriptors, descriptors, strict=True)))
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.variables)
    sys.orig_argv = request.words
    sys.argv = request.words[len(PYTHON) :]
    module = sys.argv[0]
    if module != "rankwise":
        sys.modules.pop(module, None)  # it runs as __main__
    elif STARTS_OTHERS.intersection(sys.argv):
        start_server()
    sys.stdout.reconfigure(write_through="PYTHONUNBUFFERED" in os.environ)
    sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)
    sys.modules.pop("sitecustomize", None)
    importlib.import_module("sitecustomize")
    guard._hold_inherited()  # its import would do this
    if module == "rankwise.train.rank" or "work" in sys.argv:
        importlib.util.find_spec("torch.nothing")  # the watcher's probe starts when it sees torch being imported
    signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked_signals)
    _run_and_exit(module)


def _run_and_exit(module: str) -> NoReturn:
    status = 0
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        status = 1
        sys.excepthook(*sys.exc_info())
    try:
        threading._shutdown()
        atexit._run_exitfuncs()
        with suppress(OSError):
            sys.stdout.flush()
    finally:
        os._exit(status)
