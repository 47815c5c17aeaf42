"""The null GPU itself. The budgets of other tests mean something only if it counts rightly."""

import sys

import pytest
import torch
import torch.distributed as dist

from tests.null_gpu.child import play_rank_zero
from tests.null_gpu.counters import EVENTS, counting
from tests.tiny import rankwise

pytestmark = pytest.mark.null_gpu


def count_operations():
    matrix = torch.empty(64, 64, device="cuda")
    stack = torch.empty(4, 64, 64, device="cuda", dtype=torch.bfloat16)
    pageable = torch.empty(64, 64)
    pinned = pageable.pin_memory()
    operations = {
        "add": lambda: matrix + 1,
        "matmul": lambda: matrix @ matrix,
        "batched matmul": lambda: stack @ stack,
        "matrix by vector": lambda: matrix @ matrix[0],
        "dot": lambda: matrix[0] @ matrix[1],
        "clone": matrix.clone,
        "item": lambda: matrix[0, 0].item(),
        "download": matrix.cpu,
        "download to pageable memory": lambda: pageable.copy_(matrix, non_blocking=True),
        "download to pinned memory": lambda: pinned.copy_(matrix, non_blocking=True),
        "upload": pageable.cuda,
        "upload from pinned memory": lambda: pinned.cuda(non_blocking=True),
        "synchronize": torch.cuda.synchronize,
    }
    found = {}
    for name, operation in operations.items():
        with counting() as counts:
            operation()
        found[name] = {event: getattr(counts, event) for event in EVENTS if getattr(counts, event)}
    return found


def test_each_operation_is_counted_once_and_by_its_kind(null_gpu):
    assert null_gpu("a6000").call(count_operations) == {
        "add": {"aten": 1},
        "matmul": {"gemm": 1},
        "batched matmul": {"gemm": 1},
        "matrix by vector": {"gemm": 1},
        "dot": {"gemm": 1},
        "clone": {"copy": 1},
        "item": {"copy": 1, "sync": 1},
        "download": {"copy": 1, "sync": 1},
        "download to pageable memory": {"copy": 1, "sync": 1},
        "download to pinned memory": {"copy": 1},
        "upload": {"copy": 1, "sync": 1},
        "upload from pinned memory": {"copy": 1},
        "synchronize": {"sync": 1},
    }


def run_collectives():
    play_rank_zero(256)
    node = dist.new_group(range(4))
    whole = torch.empty(2560, device="cuda")
    part = torch.empty(10, device="cuda")
    dist.all_gather_into_tensor(whole.bfloat16(), part.bfloat16())
    dist.reduce_scatter_tensor(part, whole)
    dist.all_reduce(whole, group=node)
    dist.all_reduce(part, group=node)
    dist.broadcast(part.long(), 0)


def test_collectives_are_counted_in_bytes_and_by_the_size_of_their_group(null_gpu):
    machine = null_gpu("h100")
    machine.call(run_collectives)
    counts = machine.counts()
    assert counts.collectives == 5
    assert counts.bytes == {
        ("all_gather", 256): 2560 * 2,
        ("reduce_scatter", 256): 2560 * 4,
        ("all_reduce", 4): 2570 * 4,
        ("broadcast", 256): 10 * 8,
    }
    assert counts.ring_bytes == 2550 * 2 + 2550 * 4 + 2570 * 4 * 1.5 + 10 * 8


def test_a_test_of_values_refuses_to_run_on_it(null_gpu, tmp_path):
    (tmp_path / "test_values.py").write_text("import pytest\n@pytest.mark.gpu\ndef test_values(): pass\n")
    pytest_words = [sys.executable, "-m", "pytest", "-p", "tests.conftest", tmp_path]
    command = rankwise("--", *pytest_words, program=(sys.executable, "-m", "tests.null_gpu"), status=1)
    assert "checks values, and the null GPU computes none" in command.out
