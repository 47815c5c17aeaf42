"""Real gloo ranks that start in milliseconds, for tests whose subject is not the launcher.

Importing torch takes far longer than training the tiny model. So one server imports it, and forks the ranks for each
call. They get torchrun's variables, and each is a new process, so a test may plant a fault in it.
"""

import functools
import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import torch
import torch.distributed as dist

from rankwise.cli import main

REPOSITORY = Path(__file__).parents[2]
PRELOADED = ["pytest", "rankwise.train.loop", "rankwise.train.rank", "torch._dynamo", "torch.distributed.fsdp"]
MAX_SECONDS = 500  # a rank ends itself after this time, so that none outlives a test that hangs


@dataclass(frozen=True)
class RankResult:
    value: object  # what the function returned
    out: str
    err: str


def run_on_ranks(count, function, *args):
    """Call a module-level function on `count` ranks, and return each one's result."""
    # As under torchrun, the ranks' store is served by the process that starts them. It listens on loopback only.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), wait_for_workers=False)
    variables = os.environ | {
        "WORLD_SIZE": str(count),
        "MASTER_ADDR": store.host,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps((function, args)))
        server = _connect_to_server()
        try:
            server.send((count, variables, folder))
            server.recv()
        except BaseException:  # such as a timeout: the next test must not get this call's answer
            _connect_to_server.cache_clear()
            raise
        return [_read_result(folder, rank) for rank in range(count)]


def rankwise_on_ranks(count, *words, status=0, setup=None):
    """Run `rankwise WORDS` as torchrun would, and return rank 0's result. Each rank first calls `setup`."""
    results = run_on_ranks(count, call_main, words, setup)
    assert results[0].value == status, results[0].err
    return results[0]


def call_main(words, setup=None):
    """Run the command line in this process, and return its exit status."""
    if setup:
        setup()
    try:
        return main([str(word) for word in words])
    except SystemExit as error:
        return error.code


def _read_result(folder, rank):
    err = (folder / f"{rank}.err").read_text()
    value_file = folder / f"{rank}.value"
    assert value_file.exists(), f"Rank {rank} failed:\n{err}"
    return RankResult(pickle.loads(value_file.read_bytes()), (folder / f"{rank}.out").read_text(), err)


@functools.cache
def _connect_to_server():
    """Start the server. It ends when this process does, because its connection then closes."""
    our_end, server_end = Pipe()
    with server_end:
        subprocess.run(
            [sys.executable, "-m", __name__, str(server_end.fileno())],
            cwd=REPOSITORY,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            pass_fds=[server_end.fileno()],
            check=True,
        )
    return our_end


def _serve(tests):
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    # Stop being a child of pytest. Some commands that tests run in-process look for their own children.
    if os.fork():
        os._exit(0)
    while True:
        try:
            count, variables, folder = tests.recv()
        except EOFError:
            return
        children = [_fork_rank(rank, variables, folder) for rank in range(count)]
        for child in children:
            os.waitpid(child, 0)
        tests.send("done")


def _fork_rank(rank, variables, folder):
    child = os.fork()
    if child:
        return child
    try:
        signal.alarm(MAX_SECONDS)
        for stream, suffix in ((sys.stdout, "out"), (sys.stderr, "err")):
            os.dup2(os.open(folder / f"{rank}.{suffix}", os.O_WRONLY | os.O_CREAT), stream.fileno())
        os.environ.clear()
        os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
        torch.set_num_threads(1)
        function, args = pickle.loads((folder / "call").read_bytes())
        value = function(*args)
        (folder / f"{rank}.value").write_bytes(pickle.dumps(value))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
