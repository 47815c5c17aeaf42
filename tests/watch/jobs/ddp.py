"""Somebody's plain DDP script, which knows nothing of rankwise: ddp.py FAULT RANK [RANKS to spawn itself]."""

# ruff: noqa: E402
import gc
import os
import signal
import sys
import time
from datetime import timedelta

gc.disable()  # for a quicker start

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

fault, faulty_rank = sys.argv[1], int(sys.argv[2])
hoard = []


class Numbers(Dataset):
    def __init__(self, length, fault):
        self.length, self.fault = length, fault

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.fault == "leak":
            hoard.append(b"x" * 2**20)
        if self.fault in ("leak", "straggler"):
            time.sleep(0.04)
        if self.fault == "stuck-loader" and index == 5:
            time.sleep(1000)
        return torch.full((8,), index % 7 / 7)


def evaluate():
    time.sleep(1000)  # a long evaluation


def train(rank):
    mine = fault if rank == faulty_rank else None
    length = 10**6 if fault in ("leak", "straggler", "endless") else 9 if mine == "uneven" else 12
    loader = DataLoader(Numbers(length, mine), num_workers=int(fault in ("leak", "uneven", "stuck-loader")))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    gc.freeze()
    gc.enable()
    if fault == "slow":
        time.sleep(5)  # all ranks prepare data
    for epoch in range(2):
        for step, batch in enumerate(loader):
            if step == 5:
                plant(mine, epoch)
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if rank == 0 and step % 100 == 0:
                print(f"epoch {epoch} step {step} loss {loss.item():.3f}")
            if fault == "endless":
                time.sleep(0.02)
        dist.barrier()
    print(f"rank {rank} is done")


def plant(mine, epoch):
    if fault == "slow" and epoch == 0:
        time.sleep(5)  # a step that is slow on all ranks
    if mine == "stall":
        evaluate()
    if mine == "mismatch":
        dist.broadcast(torch.zeros(3), src=faulty_rank)  # only one rank logs
    if mine == "exception":
        raise KeyError("no such column")
    if mine == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if mine == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if mine == "frozen":
        os.kill(os.getpid(), signal.SIGSTOP)


def main(rank=None, size=None):
    place = {} if rank is None else {"rank": rank, "world_size": size}
    dist.init_process_group("gloo", timeout=timedelta(seconds=int(os.environ.get("JOB_TIMEOUT", 1800))), **place)
    train(dist.get_rank())
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[3:]:
        torch.multiprocessing.spawn(main, args=(int(sys.argv[3]),), nprocs=int(sys.argv[3]))
    else:
        main()
