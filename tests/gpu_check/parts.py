"""The parts of the check, the most important first. A part's checks run in order and share a folder."""

from functools import partial

from tests.gpu_check import failures, models, nccl, speed, train
from tests.gpu_check.marked import MarkedTests

PARTS = {
    "train": {
        "`fineweb-135m` learns": train.learns,
        "Resumes": train.resumes_closely,
        "Resumes with `train.deterministic`": train.resumes_exactly,
        "Exports": train.exports,
        "Tests of the step": MarkedTests("tests/train/test_step.py"),
    },
    "nccl": {
        "Two ranks, DDP, fp32": partial(nccl.follows_one_rank, "ddp", "fp32"),
        "Two ranks, FSDP, fp32": partial(nccl.follows_one_rank, "fsdp", "fp32"),
        "Two ranks, DDP, compiled bf16": partial(nccl.follows_one_rank, "ddp", "bf16"),
        "Two ranks, FSDP, compiled bf16": partial(nccl.follows_one_rank, "fsdp", "bf16"),
        "Tests of the layouts": MarkedTests("tests/train/test_layouts.py"),
    },
    "speed-135m": {
        "`fineweb-135m` at batch 96": partial(speed.reaches_its_mfu, "fineweb-135m"),
        "Against the peers": partial(speed.keeps_up_with_peers, "fineweb-135m"),
    },
    "speed-1b": {
        "`llama3-1b` at batch 16": partial(speed.reaches_its_mfu, "llama3-1b"),
        "Against the peers": partial(speed.keeps_up_with_peers, "llama3-1b"),
    },
    "memory": {
        "Estimate for `fineweb-135m`": partial(speed.memory_is_as_estimated, "fineweb-135m"),
        "Estimate for `llama3-1b`": partial(speed.memory_is_as_estimated, "llama3-1b"),
        "Tests of the estimate": MarkedTests("tests/train/test_memory.py"),
    },
    "eval": {
        "Tests of eval and generate": MarkedTests("tests/evaluation", "tests/model"),
        "Tests of the lens": MarkedTests("tests/lens"),
    },
    "models": {
        "Packed chats": models.packed_chats,
        "LoRA": models.lora,
        "A transformers model on chats": models.transformers_model,
        "An own model, loss and optimizer": models.own_code,
    },
    "failures": {
        "Too little GPU memory": partial(failures.names_the_cause, "cuda-oom"),
        "A token id that is too large": partial(failures.names_the_cause, "token-out-of-range"),
        "GPU metrics": failures.reads_gpu_metrics,
    },
}
