"""Plants a fault in the last rank of `rankwise train`, once this folder is on PYTHONPATH: PLANT="FAULT STEP"."""

import os
import sys
import time
from pathlib import Path

if "rankwise.train.rank" in sys.orig_argv and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
    import torch

    from rankwise.train.step import Trainer

    fault, at = os.environ["PLANT"].split()
    healthy_step, done = Trainer.step, Path(os.environ["PLANTED"])

    def step(trainer, number, batch):
        if number == int(at):
            if fault == "hang-once" and not done.exists():
                done.touch()
                time.sleep(1000)
            if fault == "small-gpu" and batch.shape[1] > 1:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            if fault == "stale-once" and not done.exists():
                done.touch()
                raise RuntimeError("The compiler raised OSError: [Errno 116] Stale file handle")
            if fault == "bug":
                raise ZeroDivisionError("planted")
            if fault == "crash":
                os.abort()
        return healthy_step(trainer, number, batch)

    Trainer.step = step
