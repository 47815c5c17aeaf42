"""A small DDP job on gloo with one planted fault: `torchrun --nproc-per-node 3 faulty.py FAULT`. Rank 1 is to blame."""

import os
import resource
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY = 50
FAULTY_RANK = 1
FAULTY_STEP = 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.extra = nn.Linear(8, 8)
        self.head = nn.Linear(8, VOCABULARY)

    def forward(self, ids, skip_extra):
        hidden = self.embedding(ids)
        if not skip_extra:
            hidden = self.extra(hidden)
        return self.head(hidden)


class BrokenDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"ids": index}["labels"]


def print_line(text):
    """Print a line in one write, so that the lines of different ranks do not mix."""
    os.write(1, f"{text}\n".encode())


def cause_fault(fault):
    """Fail in the given way. The other faults are planted in `main`."""
    if fault == "user-exception":
        list(torch.utils.data.DataLoader(BrokenDataset(), num_workers=1))
    elif fault == "rank-stalled":
        print_line("rank 1: preparing the next shard")
        time.sleep(60)
    elif fault == "collective-mismatch":
        dist.broadcast(torch.zeros(3), 1)
    elif fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "disk-full":
        Path("/dev/full").write_bytes(b"weights")
    elif fault == "corrupt-checkpoint":
        torch.save(torch.zeros(1000), "last.pt")
        os.truncate("last.pt", 2000)
        torch.load("last.pt")
    elif fault == "empty-checkpoint":
        Path("last.pt").write_bytes(b"")
        torch.load("last.pt")
    elif fault == "too-many-open-files":
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        list(torch.utils.data.DataLoader(range(500), num_workers=1))


def main(fault):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    rank = dist.get_rank()
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e6 if fault == "loss-diverged" else 0.1)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4))
    steps = 8
    if fault == "uneven-batches" and rank == FAULTY_RANK:
        steps = 5
    print_line(f"[rank {rank}] epoch 0: {steps} batches")
    for step in range(1, steps + 1):
        ids = torch.randint(VOCABULARY, (16,))
        if rank == FAULTY_RANK and step == FAULTY_STEP:
            cause_fault(fault)
            if fault == "token-out-of-range":
                ids += VOCABULARY
        skip_extra = fault == "unused-parameters" and step > 2
        loss = nn.functional.cross_entropy(model(ids, skip_extra), ids)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0:
            print_line(f"step {step}/{steps} loss {loss.item():.4g}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
