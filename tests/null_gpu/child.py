"""What runs in a process on the null GPU: `python -m tests.null_gpu.child MODULE FUNCTION ARGUMENTS RESULT`."""

import importlib
import json
import os
import sys
from pathlib import Path


def play_rank_zero(ranks):
    """Start torch's real NCCL process group as rank 0 of `ranks`, with no other process."""
    import torch.distributed as dist

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=ranks)


if __name__ == "__main__":
    module, function, arguments, result = sys.argv[1:]
    value = getattr(importlib.import_module(module), function)(*json.loads(arguments))
    Path(result).write_text(json.dumps(value))
    sys.stdout.flush()
    os._exit(0)  # an orderly exit takes seconds, and would wait for ranks that do not exist
