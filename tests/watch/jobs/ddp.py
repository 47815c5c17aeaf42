"""A plain DDP script that knows nothing of rankwise. Usage: ddp.py FAULT RANK [RANKS to start with mp.spawn]."""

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

fault = sys.argv[1]
faulty_rank = int(sys.argv[2])


class Numbers(Dataset):
    def __init__(self, length, fault):
        self.length = length
        self.fault = fault

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.fault == "straggler":
            time.sleep(0.04)
        if self.fault == "stuck-loader" and index == 5:
            time.sleep(1000)
        return torch.full((8,), index % 7 / 7)


def evaluate():
    time.sleep(1000)  # a long evaluation


def make_loader(own_fault):
    length = 12
    if fault in ("straggler", "endless"):
        length = 10**6
    if own_fault == "uneven":
        length = 9
    workers = 1 if fault in ("uneven", "stuck-loader") else 0
    return DataLoader(Numbers(length, own_fault), num_workers=workers)


def train(rank):
    own_fault = fault if rank == faulty_rank else None
    loader = make_loader(own_fault)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    gc.freeze()
    gc.enable()
    if fault == "slow":
        time.sleep(5)  # all ranks prepare data
    for epoch in range(2):
        for step, batch in enumerate(loader):
            if step == 5:
                plant(own_fault, epoch)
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


def plant(own_fault, epoch):
    if fault == "slow" and epoch == 0:
        time.sleep(5)  # a step that is slow on all ranks
    if own_fault == "stall":
        evaluate()
    if own_fault == "mismatch":
        dist.broadcast(torch.zeros(3), src=faulty_rank)  # only one rank logs
    if own_fault == "exception":
        raise KeyError("no such column")
    if own_fault == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if own_fault == "frozen":
        os.kill(os.getpid(), signal.SIGSTOP)


def main(rank=-1, size=-1):
    """Run one rank. With -1, torch takes the rank and the size from torchrun's variables."""
    timeout = timedelta(seconds=int(os.environ.get("JOB_TIMEOUT", 1800)))
    dist.init_process_group("gloo", timeout=timeout, rank=rank, world_size=size)
    train(dist.get_rank())
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[3:]:
        torch.multiprocessing.spawn(main, args=(int(sys.argv[3]),), nprocs=int(sys.argv[3]))
    else:
        main()
