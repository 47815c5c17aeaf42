"""Checks that `rankwise watch` names real CUDA errors, and reads the GPU's metrics."""

import json
import sys

from rankwise.store.kinds import open_job
from tests.gpu_check.runner import Finding

PROGRAMS = {
    "cuda-oom": "torch.empty(2**40, dtype=torch.uint8, device='cuda')",
    "token-out-of-range": "print(torch.nn.Embedding(8, 4).cuda()(torch.tensor([9], device='cuda')))",
}
BUSY_PERCENT = 50
BUSY_PROGRAM = """
import time
torch.distributed.init_process_group('nccl', store=torch.distributed.HashStore(), rank=0, world_size=1)
matrix = torch.randn(4096, 4096, device='cuda')
end = time.monotonic() + 6
while time.monotonic() < end:
    torch.distributed.all_reduce(matrix @ matrix)
    torch.cuda.synchronize()
torch.distributed.destroy_process_group()
"""


def watch(workspace, name, program, status):
    folder = workspace.folder / name
    words = [sys.executable, "-m", "rankwise", "watch", "--out", folder, "--"]
    words += [sys.executable, "-c", f"import torch\n{program}"]
    workspace.run(words, [{"NCCL_SOCKET_IFNAME": "lo"}], allowed=(status,))
    return open_job(folder)


def names_the_cause(cause, workspace):
    found = watch(workspace, cause, PROGRAMS[cause], status=1).history().last.cause
    return Finding(f"`{found}`", f"`{cause}`", found == cause)


def reads_gpu_metrics(workspace):
    files = watch(workspace, "busy", BUSY_PROGRAM, status=0).telemetry_files()
    rows = [json.loads(line) for line in files[0].read_text().splitlines()]
    print(*rows, sep="\n", file=workspace.log)
    samples = [row["gpu"] for row in rows if row.get("gpu")]
    utilisation = max((sample["utilisation"] for sample in samples), default=0)
    power = max((sample["power"] for sample in samples), default=0)
    return Finding(f"up to {utilisation}% busy, at {power:.0f} W", f"{BUSY_PERCENT}% busy", utilisation >= BUSY_PERCENT)
