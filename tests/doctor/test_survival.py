"""Logs with several errors, or with none: which error ended the job, and whether the job ended at all."""

import os
import re
import time

import pytest

from rankwise.api import doctor
from tests.doctor.cases import CASES, SHELL, advice, content, diagnose_log, saved, traceback

NO_CONDA = f"{SHELL}conda: command not found\n"
NO_FOLDER = f"{SHELL}cd: lm: No such file or directory\n"
LOST_OPTION = f"{SHELL}--lr: command not found\n"
LIMIT = "slurmstepd: error: *** JOB 71 ON n1 CANCELLED AT 2026-03-02T21:14:09 DUE TO TIME LIMIT ***\n"
CANCEL = (
    "[2026-03-02T21:14:09.001] error: *** JOB 71 ON n1 CANCELLED AT 2026-03-02T21:14:09 DUE to SIGNAL Terminated ***\n"
)
EXIT = "srun: error: n1: task 0: Exited with exit code 1\n"
STEPS = "step 100/300 loss 5.0\nstep 200/300 loss 4.5\n"
TRAINED = f"{STEPS}step 300/300 loss 4.1\n"
FULL_BAR = "100%|##########| 50/50 [00:10<00:00,  5.0it/s]\n"
WORK = "".join(f"question {number}: 14 tokens\n" for number in range(8))
EPOCHS = "".join(f"Epoch {number}: loss {5 - number / 10}\n" for number in range(1, 6))
REPORT = "JOB STATISTICS\nJob ID: 71\nState: RUNNING\nNodes: 1\nCores: 8\nCPU Utilized: 00:00:09\nMemory: 1.2 GB\n"
NO_TORCH = traceback("ModuleNotFoundError: No module named 'torch'")
NO_DATA = traceback("FileNotFoundError: [Errno 2] No such file or directory: 'data.bin'")
BUG = traceback("KeyError: 'dev'")
OOM = traceback("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.")
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
REFUSED = "fit.py: error: the following arguments are required: --lr\n"
TORCHRUN_ENDS = (
    'Traceback (most recent call last):\n  File "/e/bin/torchrun", line 8, in <module>\n    sys.exit(main())\n'
    '  File "/e/lib/python3.11/site-packages/torch/distributed/run.py", line 9, in main\n    run(args)\n'
)
CHILD_FAILED = f"{TORCHRUN_ENDS}torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n"
KILLED = "slurmstepd: error: Detected 1 oom_kill event in StepId=71.0. Some of the step tasks have been OOM Killed.\n"
IN_PACKAGE = traceback("AttributeError: no version", file="/e/site-packages/quant/native.py")
NOTEBOOK = traceback(
    "nbclient.exceptions.CellExecutionError: An error occurred while executing the following cell:\n-----\nfit()\n-----"
)

# Each entry is a log, its cause, and words that the verdict must have.
STORIES = {
    "a failed activation explains an import": (NO_CONDA + NO_TORCH, "environment", "conda.sh"),
    "a failed cd explains a missing file": (NO_FOLDER + NO_DATA, "missing-file", "folder lm"),
    "a failed activation does not explain a bug": (NO_CONDA + BUG, "user-exception", "conda activate"),
    "a missing tool does not explain an import": (f"{SHELL}nvcc: command not found\n{NO_TORCH}", "environment", "pip"),
    "a failed activation, then no GPU memory": (NO_CONDA + OOM, "cuda-oom", "micro-batch"),
    "a failed activation, then scancel": (NO_CONDA + CANCEL, "cancelled", "conda activate"),
    "a failed activation, then a kill": (f"{NO_CONDA}{SHELL}912 Killed python fit.py\n", "unknown", "MaxRSS"),
    "a failed activation, then training": (NO_CONDA + TRAINED, "healthy", "conda activate"),
    "a failed activation, then other work": (NO_CONDA + WORK, "unknown", "conda: command not found"),
    "a failed activation, then Slurm's report": (NO_CONDA + REPORT, "environment", "conda.sh"),
    "a module of the site file": (
        'Lmod has detected the following error: Cannot load module "a/1" because these module(s) are loaded:\n'
        + "".join(f"    part{number}/1.0  /modules/part{number}/1.0.lua\n" for number in range(6))
        + "rankwise: the job script failed at: module load a/1\n",
        "environment",
        "a/1",
    ),
    "no python, although the script says done": (f"{SHELL}python: command not found\nDone\n", "environment", "python"),
    "a failed deactivation": (f"{TRAINED}CondaError: Run 'conda init' before 'conda deactivate'\n", "healthy", ""),
    "a warning about the driver explains no GPU": (
        "cuda.py:1: UserWarning: CUDA initialization: The NVIDIA driver on your system is too old (found 11040).\n"
        + traceback("ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!"),
        "gpu-build-mismatch",
        "driver",
    ),
    "a warning about a symbol explains nothing": (
        f"a.py:1: UserWarning: no fused kernels: /e/a.so: undefined symbol: _Z3\n{EXIT}", "unknown", ""),
    "a lost option explains argparse": (REFUSED + LOST_OPTION, "script-error", "backslash"),
    "a lost option does not explain an import": (NO_TORCH + LOST_OPTION, "environment", "--lr"),
    "a lost option before the next program": (LOST_OPTION + TRAINED, "script-error", "defaults"),
    "a lost option after a full bar": (FULL_BAR + LOST_OPTION, "script-error", "--lr"),
    "a failed copy after training": (
        f"{TRAINED}cp: cannot stat 'out/last.pt': No such file or directory\n", "missing-file", "work up to there"),
    "a failed copy before the last words": (
        f"{TRAINED}cp: cannot stat 'out/last.pt': No such file or directory\nJob finished\n", "missing-file",
        "last.pt"),
    "an import that had an alternative": (NO_TORCH + DURING + BUG, "user-exception", "KeyError"),
    "an import that is reported again": (
        NO_TORCH + DURING + traceback("RuntimeError: no backend", source="raise RuntimeError(text)"), "environment",
        "torch"),
    "a cache that is rebuilt without memory": (NO_DATA + DURING + OOM, "cuda-oom", ""),
    "a program that subprocess cannot find": (
        traceback("FileNotFoundError: [Errno 2] No such file or directory: 'git'", function="_execute_child"),
        "environment",
        "git",
    ),
    "half a file in the compiler's cache": (
        traceback(
            "torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:\nJSONDecodeError: Expecting value",
            file="/e/site-packages/torch/_inductor/runtime/autotune_cache.py",
        ),
        "compile-cache",
        "TORCHINDUCTOR_CACHE_DIR",
    ),
    "an assertion about the GPU": (
        traceback("AssertionError", source="assert torch.cuda.is_available()"), "gpu-missing", "--gres"),
    "an exception, more work, the limit": (BUG + WORK + LIMIT, "time-limit", "KeyError"),
    "a logged error, the limit": ("ValueError: row 3 is empty\n" + LIMIT, "time-limit", "ValueError"),
    "a logged error, then the end": (f"ValueError: row 3 is empty\n{WORK}Done\n", "healthy", "row 3"),
    "a caught traceback, then more work": (
        traceback("KeyError: 'a'", function="score") + WORK + "Done\n", "healthy", "KeyError"),
    "Hydra's traceback, then more output": (
        "Error executing job with overrides: []\n" + traceback("KeyError: 'a'", function="main") + WORK,
        "user-exception",
        "KeyError",
    ),
    "a busy file while Python exits": (
        TRAINED + traceback("OSError: [Errno 16] Device or resource busy: '.nfs01'", function="_run_finalizers"),
        "healthy",
        "",
    ),
    "a package that cannot load an optional part": (
        f"Could not load the fast kernels\n{IN_PACKAGE}Done\n", "healthy", ""),
    "a package that is the program": (IN_PACKAGE, "user-exception", "AttributeError"),
    "a program that cannot load a part": (f"Could not load the fast kernels\n{BUG}", "user-exception", "KeyError"),
    "pandas raises an error twice": (
        traceback("KeyError: 'dev'", file="/e/site-packages/pandas/base.py", function="get_loc") + DURING + BUG,
        "user-exception",
        "lm/fit.py",
    ),
    "a bug in a notebook": (f"{NOTEBOOK}KeyError: 'dev'\n", "user-exception", "raised KeyError"),
    "an import in a notebook": (f"{NOTEBOOK}ModuleNotFoundError: No module named 'nltk'\n", "environment", "nltk"),
    "TensorFlow only warns of memory": (
        f"2026-03-02 10:00:00.1: W op.cc:1] Resource exhausted: OOM when allocating tensor\n{LIMIT}", "time-limit", ""),
    "a package looks for git": ("fatal: not a git repository (or any parent)\nDone\n", "healthy", "git"),
    "an exception that hangs until the limit": (BUG + LIMIT, "user-exception", "TIME LIMIT"),
    "a step that never starts": (
        "srun: Job 71 step creation temporarily disabled, retrying (Requested nodes are busy)\n" + CANCEL,
        "slurm-refused",
        "--overlap",
    ),
    "a controller that does not answer": (
        "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation\n", "unknown", "Socket"),
    "appended runs": (NO_TORCH + EXIT + REFUSED + EXIT + BUG + EXIT, "user-exception", "KeyError"),
    "appended runs of torchrun": (NO_TORCH + CHILD_FAILED + OOM + CHILD_FAILED, "cuda-oom", ""),
    "ranks that fail differently": (OOM + BUG + CHILD_FAILED, "cuda-oom", ""),
    "the next command lacks its input": (BUG + NO_DATA, "user-exception", "KeyError"),
    "another program fails later": (OOM + traceback("KeyError: 'a'", file="/u/plot.py"), "cuda-oom", ""),
    "the launcher's own exception": (f"{TORCHRUN_ENDS}TypeError: bad\n{EXIT}", "unknown", "not from your program"),
    "the launcher gets an empty number": (
        f"{TORCHRUN_ENDS}ValueError: invalid literal for int() with base 10: ''\n", "bad-arguments", "int()"),
    "an unknown error": (f"reading\nERROR: the licence has expired\n{REPORT}", "unknown", "licence has expired"),
    "an unknown error before an exit": (f"fatal: no such tag\n{WORK}{EXIT}", "unknown", "no such tag"),
    "an unknown error after a full bar": (f"{FULL_BAR}mkdir: /out: Permission denied\n", "unknown", "Permission"),
    "an unknown error after training": (f"{TRAINED}Error: upload refused\n", "unknown", "upload refused"),
    "a traceback that is cut off": (STEPS + "Traceback (most recent call last):\n", "unknown", "Traceback"),
    "an error that is a score": (f"{TRAINED}Test error: 0.031\n", "healthy", ""),
    "a test loss is no jump": (
        "".join(f"Train step {step} loss 0.{9 - step}\n" for step in range(8)) + "Test step 1 loss 4.5\n" * 5,
        "healthy",
        "",
    ),
    "a new fold is no jump": (
        "".join(f"Epoch {n % 5}: loss {loss}\n" for n, loss in enumerate([3, 2, 1, 0.5, 0.2, 3, 3, 2.9])),
        "healthy",
        "",
    ),
    "memory runs out while loading": ("Loading checkpoint shards:  50%|#| 1/2\n" + KILLED, "host-oom", "Raise --mem"),
    "memory runs out after many steps": (STEPS + KILLED, "host-oom", "leak"),
    "memory grows": ("".join(f"step {n} loss 3.0 rss={n}0.5GB\n" for n in (1, 2, 3)) + KILLED, "host-oom",
    "has a leak"),
    "somebody else fills the GPU": (
        traceback(
            "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of "
            "40.00 GiB. Of the allocated memory 1.20 GiB is allocated by PyTorch, and 8.00 MiB is reserved by PyTorch "
            "but unallocated."
        ),
        "cuda-oom",
        "other processes",
    ),
}  # fmt: skip


@pytest.mark.parametrize("story", STORIES)
def test_the_error_that_ended_the_job_is_the_cause(story):
    log, cause, words = STORIES[story]
    found = diagnose_log(log)
    assert found.cause == cause
    assert words in " ".join([advice(found), found.symptoms, *found.evidence])


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (f"{EPOCHS}Test accuracy: 0.81\n", "healthy"),
        (f"{EPOCHS}Best epoch 4  Acc: 0.81\n", "healthy"),
        (f"{STEPS}Early stopping\n", "healthy"),
        (f"{WORK}Saved the answers to out/loader.json\n", "healthy"),
        (WORK + REPORT, "healthy"),
        (f"{WORK}wandb: Find logs at: wandb/run-1/logs\n", "healthy"),
        (FULL_BAR, "healthy"),
        (f"{STEPS}The rate is too low, so we stop training.\n{REPORT}", "healthy"),
        (f"{EPOCHS}Node epilog 1.2\n", "healthy"),
        (f"{WORK}INFO:root:saving the metrics to out/a.json\n", "healthy"),
        (f"{WORK}Tabelle gespeichert in results/a.csv\n", "healthy"),
        (f"{WORK}Reading results/a.csv\n", "unknown"),
        (f"{WORK}Output file: results/a.csv\n", "unknown"),
        (f"{WORK}Saving plot 1 to a.png\nSaving plot 2 to a.png\n", "unknown"),
        ("Writing the answers to results/a.csv\n", "unknown"),
        (EPOCHS, "unknown"),
        ("Using the last token for open-end generation.\n", "unknown"),
        (REPORT, "unknown"),
        (f"train: Scanning labels: {FULL_BAR}", "unknown"),
        ("Requeue=1 Restarts=0 BatchFlag=1 Reboot=0 ExitCode=0:0\n", "unknown"),
        (STEPS + REPORT, "unknown"),
        (f"{STEPS}Saved a checkpoint\n", "unknown"),
        ("Epoch 1: loss 3\nval accuracy 0.5\nEpoch 2: loss 2\nval accuracy 0.6\n", "unknown"),
        (f"{EPOCHS}Test accuracy: 0.81\nUploading the model ...\n", "unknown"),
        (f"{FULL_BAR}Building the index\n", "unknown"),
        (f"{WORK}Finished loading the data\n", "unknown"),
        (f"{WORK}Could not read the labels\n{REPORT}", "unknown"),
    ],
)
def test_an_old_log_without_errors_is_healthy_only_if_it_looks_finished(log, cause, tmp_path):
    path = saved(tmp_path, log)
    yesterday = time.time() - 86400
    os.utime(path, (yesterday, yesterday))
    found = doctor(path)
    assert found.cause == cause
    assert "rank-stalled" not in found.suspects


def test_advice_speaks_of_ranks_timeouts_and_nccl_only_if_the_log_does():
    logs = [content(case["file"]).decode() for case in CASES] + [log for log, _, _ in STORIES.values()]
    for log in logs:
        found = diagnose_log(log)
        texts = f"{found.fix} {found.symptoms}"
        if "NCCL_DEBUG" in texts:
            assert re.search(r"(?i)nccl|rank|distributed|process group", log), log
        if "other ranks" in found.symptoms:
            assert re.search(r"(?i)timed? ?out|peer|closed|remote|joined", log), log


def test_advice_for_uneven_batches_names_lightnings_setting():
    assert "limit_train_batches" in diagnose_log(content("composed/slurm-410231.out").decode()).fix
