"""The gate at which every process of a job waits before it changes a file. gate.c is the other end."""

import re
import select
import socket
import struct
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

GO_ON = 0
WRITE_HALF = -1
# The parts of a name that differ between two runs of the same job.
CHANCE_NAMES = re.compile(r"(?<=\.tmp)\w+|(?<=slurm-)\d+|(?<=\.live/)[^/]+(/.*)?")


@dataclass
class Call:
    """A change to a file, which waits for its answer."""

    name: str  # create, write, sync, rename, mkdir, link or remove
    path: Path
    pid: int
    connection: socket.socket
    listener: socket.socket

    @property
    def is_alone(self) -> bool:
        """Tell whether no other call is waiting behind this one."""
        return not select.select([self.listener], [], [], 0)[0]

    @property
    def is_waiting(self) -> bool:
        return self.connection.fileno() != -1

    def answer(self, value: int) -> None:
        """Let the process go on, or make its call fail with an errno. Only the first answer counts."""
        with suppress(OSError), self.connection:
            self.connection.send(struct.pack("i", value))

    def describe(self, case_folder: Path) -> str:
        """Name the call and its file within the job's folder, as in "rename checkpoints/step-4"."""
        _, *inner = self.path.relative_to(case_folder).parts
        return f"{self.name} {CHANCE_NAMES.sub('*', '/'.join(inner)) or '.'}"


def build_library(folder: Path) -> Path:
    """Compile gate.c into the folder."""
    library = folder / "gate.so"
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


@contextmanager
def serve(address: Path, handle: Callable[[Call], None]) -> Iterator[None]:
    """Pass each call to `handle` during the block, one at a time, in a thread."""
    errors: list[Exception] = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(address))
        listener.listen(128)
        thread = threading.Thread(target=_accept_calls, args=(listener, handle, errors))
        thread.start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
            address.unlink()
    if errors:
        raise errors[0]


def _accept_calls(listener: socket.socket, handle: Callable[[Call], None], errors: list[Exception]) -> None:
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:  # the block has ended
            return
        name, _, path = connection.recv(2**14).decode().partition(" ")
        pid, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        call = Call(name, Path(path), pid, connection, listener)
        try:
            if name:  # or the process was killed before it could ask
                handle(call)
        except Exception as error:  # a mistake of the campaign must not leave the job waiting
            errors.append(error)
        call.answer(GO_ON)
