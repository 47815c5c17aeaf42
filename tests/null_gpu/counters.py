"""Read what was asked of the null GPU."""

import ctypes
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

# The layout of `struct counts` in stub/counters.c.
EVENTS = ("aten", "triton", "gemm", "copy", "sync")
KINDS = ("all_gather", "reduce_scatter", "all_reduce", "broadcast", "reduce", "gather", "all_to_all", "send", "receive")
MAX_RANKS = 1024
TABLE = (len(KINDS), MAX_RANKS + 1)
LAYOUT = np.dtype([("events", np.int64, len(EVENTS)), ("calls", np.int64, TABLE), ("bytes", np.int64, TABLE)])


@dataclass
class Counts:
    aten: int = 0  # kernels of torch's own
    triton: int = 0  # kernels launched through the driver, as compiled ones are
    gemm: int = 0  # calls of cuBLAS and cuSOLVER
    copy: int = 0  # copies and memsets
    sync: int = 0  # times that the host waited for the GPU
    # NCCL's calls and bytes, by (kind, ranks in the communicator). The bytes are those of the whole, unsharded tensor.
    calls: Counter = field(default_factory=Counter)
    bytes: Counter = field(default_factory=Counter)

    @property
    def collectives(self):
        return self.calls.total()

    @property
    def launches(self):
        """Count everything that the host puts on a stream."""
        return self.aten + self.triton + self.gemm + self.copy + self.collectives

    @property
    def ring_bytes(self):
        """Work out how many bytes a rank sends if every collective goes round a ring."""
        return sum(size * ring_share(kind, ranks) for (kind, ranks), size in self.bytes.items())

    def __sub__(self, earlier):
        return Counts(**{name: value - getattr(earlier, name) for name, value in vars(self).items()})


def ring_share(kind, ranks):
    """Return the share of a tensor that a rank sends in one collective."""
    if kind == "receive" or ranks == 1:
        return 0
    if kind in ("broadcast", "reduce", "send"):
        return 1
    if kind == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks


def parse(data):
    """Turn the bytes of a `struct counts` into Counts."""
    (record,) = np.frombuffer(data, LAYOUT)
    events = dict(zip(EVENTS, record["events"].tolist(), strict=True))
    return Counts(**events, calls=_by_collective(record["calls"]), bytes=_by_collective(record["bytes"]))


def _by_collective(table):
    return Counter({(KINDS[kind], ranks): int(table[kind, ranks]) for kind, ranks in np.argwhere(table).tolist()})


def read():
    """Return the counts of this process so far. It must be running on the null GPU."""
    struct = (ctypes.c_char * LAYOUT.itemsize).in_dll(ctypes.CDLL(None), "null_gpu_counts")
    return parse(struct.raw)


@contextmanager
def counting():
    """Give Counts that hold, once the block has ended, what this process did inside it."""
    before = read()
    counts = Counts()
    yield counts
    vars(counts).update(vars(read() - before))
