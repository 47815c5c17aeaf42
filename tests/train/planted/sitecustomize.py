"""Plants a fault in the last rank of `rankwise train`, once this folder is on PYTHONPATH.

PLANT is "FAULT STEP". PLANTED names a file that marks a fault which happens only once.
"""

import os
import sys
import time
from pathlib import Path


def is_first_time():
    marker = Path(os.environ["PLANTED"])
    if marker.exists():
        return False
    marker.touch()
    return True


def cause_fault(fault, micro_batch):
    import torch

    if fault == "hang-once" and is_first_time():
        time.sleep(1000)
    if fault == "small-gpu" and micro_batch > 1:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    if fault == "stale-once" and is_first_time():
        raise RuntimeError("The compiler raised OSError: [Errno 116] Stale file handle")
    if fault == "bug":
        raise ZeroDivisionError("planted")
    if fault == "crash":
        os.abort()


def plant():
    from rankwise.train.step import Trainer

    fault, fault_step = os.environ["PLANT"].split()
    healthy_step = Trainer.step

    def step(trainer, number, batch):
        if number == int(fault_step):
            cause_fault(fault, micro_batch=batch.shape[1])
        return healthy_step(trainer, number, batch)

    Trainer.step = step


if "rankwise.train.rank" in sys.orig_argv and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
    plant()
