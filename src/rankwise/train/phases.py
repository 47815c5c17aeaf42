"""Names for the parts of a step, which nsys and torch's profiler show. Without a profiler they cost microseconds."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from torch.profiler import record_function

if sys.platform == "linux":
    from nvtx import annotate
else:
    annotate = nullcontext


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Mark the block with this name in a profile."""
    with annotate(name), record_function(name):
        yield
