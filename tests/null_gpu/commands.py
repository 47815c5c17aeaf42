"""Run several commands in one process on the null GPU, which saves importing torch for each, and watch what they do."""

import io
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rankwise.cli import main
from tests.null_gpu.counters import counting
from tests.tiny import train_words

# Flash attention and cuDNN take only heads whose size is a multiple of 8.
ON_GPU = ["train.device=auto", "train.precision=auto", "train.compile=false", "model.width=32", "train.batch=8"]
SHORT = ["train.steps=4", "optim.warmup=1", "checkpoint.every=2"]


def gpu_train_words(tokens, out, *extra):
    return train_words(tokens, out, *ON_GPU, *SHORT, *extra)


def run_commands(machine, commands, env=None):
    """Run each list of words in `commands`, and return what became of it under the same key."""
    as_text = {name: [str(word) for word in words] for name, words in commands.items()}
    return {name: SimpleNamespace(**result) for name, result in machine.call(_run_all, as_text, env=env).items()}


def _run_all(commands):
    return {name: _run(words) for name, words in commands.items()}


def _run(words):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), counting() as counts, Operators() as operators:
        status = main(words)
    return {
        "status": status,
        "out": out.getvalue(),
        "err": err.getvalue(),
        "gemm": counts.gemm,
        "attention": sorted(operators.attention),
        "weight_casts": operators.weight_casts,
    }


class Operators(TorchDispatchMode):
    """Notes which fused attention kernels run on the GPU, and how often a weight matrix is cast to bf16 there."""

    def __init__(self):
        super().__init__()
        self.attention = set()
        self.weight_casts = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        if name.startswith("_scaled_dot_product_") and args[0].is_cuda:
            self.attention.add(name.removeprefix("_scaled_dot_product_").partition("_")[0])
        if name == "_to_copy" and _is_matrix_on_gpu(args[0]) and result.dtype == torch.bfloat16:
            self.weight_casts += 1
        return result


def _is_matrix_on_gpu(tensor):
    return isinstance(tensor, torch.nn.Parameter) and tensor.is_cuda and tensor.ndim == 2
