"""The many wordings of the faults in a job's first minute, and what the advice for each must name."""

import re

import pytest

from rankwise.doctor.causes import CAUSES
from rankwise.doctor.logs.patterns import classify
from tests.doctor.cases import SHELL, advice, diagnose_log, traceback

PACKAGES = "/env/lib/python3.11/site-packages"
TENSORFLOW = "tensorflow.python.framework.errors_impl."

# Each entry is an error, and words that the summary or the fix must have.
PRINTED = {
    "environment": [
        ('Lmod has detected the following error:  The following module(s) are unknown:\n"CUDA/12.9"', "CUDA/12.9"),
        ('Lmod has detected the following error: These module(s) or extension(s) exist but cannot be loaded as '
         'requested: "NCCL/2.18"', "NCCL/2.18"),
        ('Lmod has detected the following error: Cannot load module "cudnn/9" without these module(s)', "cudnn/9"),
        ("Lmod has detected the following error: You can only have one compiler module loaded", "module spider"),
        ("ERROR: Unable to locate a modulefile for 'cuda/13'", "cuda/13"),
        ("ModuleCmd_Load.c(213):ERROR:105: Unable to locate a modulefile for 'gcc/5'", "gcc/5"),
        ("ERROR: cudnn/8 cannot be loaded due to missing prereq.", "cudnn/8"),
        (f"{SHELL}module: command not found", "#!/bin/bash -l"),
        ("/var/spool/slurmd/job1/slurm_script: 7: module: not found", "#!/bin/bash -l"),
        ("/var/spool/slurmd/job1/slurm_script: 7: source: not found", "#!/bin/bash -l"),
        ("/var/spool/slurmd/job1/slurm_script: ligne 7: conda : commande introuvable", "conda.sh"),
        ("CondaError: Run 'conda init' before 'conda activate'", "conda.sh"),
        ("critical libmamba Shell not initialized", "conda.sh"),
        (f"{SHELL}activate: No such file or directory", "conda.sh"),
        ("EnvironmentNameNotFound: Could not find conda environment: thesis", "thesis"),
        ("PackagesNotFoundError: The following packages are not available from current channels:", "conda"),
        (f"{SHELL}venv/bin/activate: No such file or directory", "venv/bin/activate"),
        (f"{SHELL}torchrun: command not found", "which torchrun"),
        (f"{SHELL}/home/u/env/bin/python: No such file or directory", "/home/u/env/bin/python"),
        (f"{SHELL}sacrebleu: command not found", "sacrebleu"),
        ("slurmstepd: error: execve(): accelerate: No such file or directory", "accelerate"),
        ("slurmstepd-n3: error: execve(): python: No such file or directory", "python"),
        ("[2026-03-02T10:02:11.123] error: execve(): torchrun: No such file or directory", "torchrun"),
        ("3: [2026-03-02T10:02:11.123] error: execve(): torchrun: No such file or directory", "torchrun"),
        ("/usr/bin/env: \u2018python\u2019: No such file or directory", "python"),
        (f"{SHELL}/e/bin/deepspeed: /old/bin/python3.9: bad interpreter: No such file or directory", "/old/bin"),
        ("/usr/bin/python3: No module named torch", "torch"),
        ("/e/bin/python: Error while finding module specification for 'lm.fit' (ModuleNotFoundError: No module named "
         "'lm')", "PYTHONPATH"),
        ("python: error while loading shared libraries: libpython3.11.so.1.0: cannot open shared object file: No such "
         "file or directory", "libpython3.11.so.1.0"),
    ],
    "missing-file": [
        ("/e/bin/python3.12: can't open file 'fit.py': [Errno 2] No such file or directory", "fit.py"),
        ("slurmstepd: error: execve(): /home/u/run.sh: No such file or directory", "/home/u/run.sh"),
        ("bash: scripts/run.sh: No such file or directory", "scripts/run.sh"),
        (f"{SHELL}cd: /scratch/u/lm: No such file or directory", "/scratch/u/lm"),
        ("cp: cannot stat '/data/wiki.tar': No such file or directory", "/data/wiki.tar"),
        ("Error while running fold 2: File data/a.tsv not exist.", "'data/a.tsv'"),
        ("[ERROR] Input file not found: 'corpus.txt'", "'corpus.txt'"),
        ("sbatch: error: Unable to open file trian.sbatch", "trian.sbatch"),
        ("Cannot find primary config 'smal'. Check that it's in your config search path.", "--config-name"),
        ("FATAL:   could not open image /u/t.sif: failed to retrieve path for /u/t.sif: no such file or directory",
         "t.sif"),
    ],
    "script-error": [
        (f"{SHELL}--batch_size=8: command not found", "--batch_size=8"),
        (f"{SHELL} --epochs: command not found", "backslash"),
        (f"{SHELL}-c: command not found", "defaults"),
        (f"{SHELL}--config=conf/a.yaml: No such file or directory", "--config=conf/a.yaml"),
        (f"{SHELL}model.width=512: command not found", "model.width=512"),
        (f"{SHELL}+trainer=ddp: command not found", "+trainer=ddp"),
        ("run.sh: 9: --lr: not found", "--lr"),
        ("/var/spool/slurmd/job1/slurm_script:9: command not found: --lr", "--lr"),
        ("--lr: Command not found.", "--lr"),
        (f"{SHELL} : command not found", "space"),
        (f"{SHELL}#: command not found", "comment"),
        (f"{SHELL}SBATCH: command not found", "#SBATCH"),
        (f"{SHELL}syntax error near unexpected token `done'", "`done'"),
        (f"{SHELL}unexpected EOF while looking for matching `\"'", "bash -n"),
        ("run.sh: 4: Syntax error: \"(\" unexpected", "bash"),
        ("run.sh: 4: Bad substitution", "#!/bin/bash"),
        (f"{SHELL}SLURM_ARRAY_TASK_ID: unbound variable", "SLURM_ARRAY_TASK_ID"),
        (f"{SHELL}./fit.py: Permission denied", "python train.py"),
        (f"{SHELL}RATE: command not found", "RATE"),
        ("slurmstepd: error: execve(): /var/spool/slurmd/job1/slurm_script: No such file or directory", "first line"),
    ],
    "bad-arguments": [
        ("Train a small model. It's saved in (a copy of) the folder.: error: argument steps: invalid int value: '0.5'",
         "argument steps"),
        ("fit.py: error: unrecognized arguments: --lerning-rate 3", "--lerning-rate"),
        ("fit.py: error: unrecognized arguments: --local_rank=1", "torchrun"),
        ("fit.py: error: unrecognized arguments:  ", "backslash"),
        ("fit.py: error: the following arguments are required: --data", "--data"),
        ("fit.py: error: argument --steps: invalid int value: ''", "shell variable"),
        ("fit.py: error: argument --opt: invalid choice: 'lion' (choose from 'adam')", "lion"),
        ("torchrun: error: argument --nnodes: expected one argument", "--nnodes"),
        ("python -m lm.fit: error: ambiguous option: --l could match --lr, --log", "--l"),
        ("accelerate <command> [<args>] launch: error: argument --num_processes: invalid int value: 'x'", "--num_proc"),
        ("Error: No such option: --widht Did you mean --width?", "--widht"),
        ("Error: No such option '--widht'.", "--widht"),
        ("\u2502 Missing option '--data'.          \u2502", "--data"),
        ("ERROR: Could not consume arg: --widht", "--widht"),
        ("FATAL Flags parsing error: Unknown command line flag 'widht'", "widht"),
        ("Could not override 'model.widht'.\nTo append to your config use +model.widht=3", "model.widht"),
        ("mismatched input '=' expecting <EOF>", "Hydra"),
        ("In 'config': Could not find 'model/huge'", "model/huge"),
        ("usage: fit.py [-h]\nerror: unrecognized arguments: --trainer.gpus=2", "--trainer.gpus"),
    ],
    "slurm-refused": [
        ("sbatch: error: Batch job submission failed: Invalid account or account/partition combination specified",
         "sacctmgr"),
        ("sbatch: error: QOSMaxGRESPerJob\nsbatch: error: Batch job submission failed: Job violates accounting/QOS "
         "policy (job submit limit, user's size and/or time limits)", "QOSMaxGRESPerJob"),
        ("srun: error: Unable to allocate resources: Invalid partition name specified", "Invalid partition"),
        ("srun: error: Unable to create step for job 71: More processors requested than permitted", "More processors"),
        ("srun: error: Unable to create job step: Memory specification can not be satisfied", "Memory"),
        ("srun: fatal: SLURM_MEM_PER_CPU, SLURM_MEM_PER_GPU, and SLURM_MEM_PER_NODE are mutually exclusive.",
         "login node"),
        ("srun: error: Application launch failed: Unable to satisfy cpu bind request", "cpu bind"),
        ("sbatch: unrecognized option '--gpu=1'", "--gpu=1"),
    ],
    "binary-mismatch": [("/e/bin/python: /lib64/libc.so.6: version `GLIBC_2.34' not found (required by x)",
    "GLIBC_2.34")],
}  # fmt: skip

RAISED = {
    "cuda-oom": [
        (f"{TENSORFLOW}ResourceExhaustedError: OOM when allocating tensor with shape[8] by allocator GPU_0_bfc",
         "micro-batch"),
        (f"{TENSORFLOW}ResourceExhaustedError: 2 root error(s) found.\n  (0) Resource exhausted:  OOM when allocating "
         "tensor with shape[8]", "micro-batch"),
        ("jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.",
         "micro-batch"),
        ("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 9 bytes", "micro-batch"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 90.00 GiB. GPU 0 has a total capacity of 40.00 "
         "GiB. 1.00 GiB is allocated by PyTorch, and 8.00 MiB is reserved by PyTorch but unallocated.", "whole GPU"),
    ],
    "host-oom": [
        (f"{TENSORFLOW}ResourceExhaustedError: OOM when allocating tensor with shape[8] by allocator cpu", "--mem"),
    ],
    "environment": [
        ("ModuleNotFoundError: No module named 'datasets.utils'", "datasets"),
        ("ImportError: No module named yaml", "yaml"),
        (f"ImportError: cannot import name 'AdamW' from 'transformers' ({PACKAGES}/transformers/__init__.py)",
         "pip show transformers"),
        ("ImportError: libcudart.so.11.0: cannot open shared object file: No such file or directory",
         "libcudart.so.11.0"),
        ("ImportError: Using the `Trainer` with `PyTorch` requires `accelerate>=0.26.0`", "accelerate>=0.26.0"),
        ("ImportError: \nLlamaTokenizer requires the SentencePiece library but it was not found in your environment.",
         "SentencePiece"),
        ("importlib.metadata.PackageNotFoundError: No package metadata was found for bitsandbytes", "bitsandbytes"),
        ("deepspeed.ops.op_builder.builder.MissingCUDAException: CUDA_HOME does not exist, unable to compile",
         "module spider cuda"),
        ("ValueError: The checkpoint you are trying to load has model type `qwen9` but Transformers does not recognize "
         "this architecture.", "qwen9"),
    ],
    "missing-file": [
        (f"{TENSORFLOW}NotFoundError: 2 root error(s) found.\n  (0) Not found:  img/1.png; No such file or directory",
         "'img/1.png'"),
        (f"{TENSORFLOW}NotFoundError: img/1.png; No such file or directory [Op:ReadFile]", "'img/1.png'"),
        ("FileNotFoundError: [Errno 2] No such file or directory: '/data/a.npz'", "earlier command"),
        ("ValueError: File data/a.tsv not exist.", "'data/a.tsv'"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'data/train.bin'", "data/train.bin"),
        ("FileNotFoundError: Unable to find '/home/u/chats.jsonl'", "chats.jsonl"),
        ("FileNotFoundError: Directory tokens is neither a `Dataset` directory nor a `DatasetDict` directory.",
         "tokens"),
        ("RuntimeError: Parent directory out/run1 does not exist.", "out/run1"),
        ("OSError: out/step-5 does not appear to have a file named config.json.", "out/step-5"),
        ("huggingface_hub.errors.HFValidationError: Repo id must be in the form 'repo_name' or 'namespace/repo_name': "
         "'/u/models/base'. Use `repo_type` argument if needed.", "/u/models/base"),
    ],
    "bad-arguments": [
        ("ValueError: Some specified arguments are not used by the HfArgumentParser: ['--evaluation_strategy']",
         "--evaluation_strategy"),
        ("ValueError: Unsupported nproc_per_node value: ", "nproc_per_node"),
        ("hydra.errors.ConfigCompositionException: Could not override 'lr'.", "'lr'"),
    ],
    "gpu-missing": [
        ("torch.AcceleratorError: CUDA error: invalid device ordinal", "--nproc-per-node"),
        ("RuntimeError: HIP error: invalid device ordinal", "--gpus-per-task"),
        ("RuntimeError: No CUDA GPUs are available", "--gres=gpu:1"),
        ("RuntimeError: No HIP GPUs are available", "--gres=gpu:1"),
        ("RuntimeError: Found no NVIDIA driver on your system.", "--gres=gpu:1"),
        ("ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!", "found no GPU"),
        ("lightning.fabric.utilities.exceptions.MisconfigurationException: No supported gpu backend found!", "--gres"),
        ("lightning.fabric.utilities.exceptions.MisconfigurationException: You requested gpu: [0, 1]\n"
         " But your machine only has: [0]", "--gres"),
        ("hydra.errors.InstantiationException: Error in call to target 'lightning.Trainer':\n"
         "MisconfigurationException('No supported gpu backend found!')", "--gres"),
        ("RuntimeError: Unable to proceed, no GPU resources available", "--gres"),
        ("ValueError: No slot '4' specified on host 'localhost'", "CUDA_VISIBLE_DEVICES"),
        ("RuntimeError: Attempting to deserialize object on a CUDA device but torch.cuda.is_available() is False.",
         "--gres"),
        ("ValueError: The run needs 4 GPUs, but only 2 are visible", "--gres"),
        ("AssertionError: CUDA is not available", "--gres"),
    ],
    "gpu-build-mismatch": [
        ("RuntimeError: CUDA error: CUDA driver version is insufficient for CUDA runtime version", "nvidia-smi"),
        ("RuntimeError: CUDA error: no kernel image is available for execution on the device", "get_arch_list"),
        ("RuntimeError: Current CUDA Device does not support bfloat16. Please switch dtype to float16.", "fp16"),
        ("ValueError: Bfloat16 is only supported on GPUs with compute capability of at least 8.0. "
         "Your Tesla T4 GPU has 7.5.", "Tesla T4"),
        ("RuntimeError: FlashAttention only supports Ampere GPUs or newer.", "FlashAttention"),
        ("AssertionError: Torch not compiled with CUDA enabled", "CPU only"),
        ("deepspeed.ops.op_builder.builder.CUDAMismatchException: >- DeepSpeed Op Builder: Installed CUDA version 11.8 "
         "does not match the version torch was compiled with 12.1", "11.8"),
    ],
    "binary-mismatch": [
        (f"ImportError: {PACKAGES}/vllm/_C.abi3.so: undefined symbol: _ZN3c10", "vllm"),
        (f"ImportError: {PACKAGES}/torch/lib/libtorch_cuda.so: undefined symbol: ncclCommRegister", "LD_LIBRARY_PATH"),
        ("ImportError: /lib64/libstdc++.so.6: version `GLIBCXX_3.4.29' not found (required by a.so)", "GCC"),
        ("ValueError: numpy.dtype size changed, may indicate binary incompatibility. Expected 96, got 88", "numpy<2"),
        ("RuntimeError: operator torchvision::nms does not exist", "torchvision"),
        ("RuntimeError: Failed to import transformers.trainer because of the following error (look up to see its "
         "traceback):\n/e/flash_attn_2_cuda.so: undefined symbol: _ZN3c10", "sdpa"),
    ],
    "hub-access": [
        ("OSError: You are trying to access a gated repo.\n"
         "Make sure to have access to it at https://huggingface.co/lab/big.", "lab/big"),
        ("datasets.exceptions.DatasetNotFoundError: Dataset 'lab/web' is a gated dataset on the Hub.", "licence"),
        ("OSError: lab/smal is not a local folder and is not a valid model identifier listed on the Hub", "lab/smal"),
        ("huggingface_hub.errors.LocalTokenNotFoundError: Token is required (`token=True`), but no token found.",
         "HF_HOME"),
    ],
    "launcher-missing": [
        ("KeyError: 'LOCAL_RANK'", "torchrun"),
        ("KeyError: 'SLURM_PROCID'", "srun"),
        ("ValueError: Error initializing torch.distributed using env:// rendezvous: environment variable MASTER_ADDR "
         "expected, but not set", "MASTER_ADDR"),
        ("ValueError: Default process group has not been initialized, please make sure to call init_process_group.",
         "torchrun"),
    ],
    "compile-cache": [
        ("FileNotFoundError: [Errno 2] No such file or directory: '/u/.triton/cache/c1/k.ttir.tmp.pid_7'",
         "TRITON_CACHE_DIR"),
        ("torch._inductor.exc.InductorError: OSError: [Errno 39] Directory not empty: '/tmp/torchinductor_u/ab'",
         "not the cause"),
        ("ImportError: /u/triton_cache/ab/cuda_utils.so: cannot open shared object file: No such file or directory",
         "own disk"),
    ],
    "checkpoint-mismatch": [
        ('RuntimeError: Error(s) in loading state_dict for Net:\n'
         '\tUnexpected key(s) in state_dict: "module.head.weight".', "DDP"),
        ("deepspeed.runtime.zero.utils.ZeRORuntimeException: The checkpoint being loaded used a DP world size of 8 "
         "but the current world size is 4.", "8 processes"),
        ("RuntimeError: Missing key in checkpoint state_dict: model.norm.bias.", "not damaged"),
        ("ValueError: loaded state dict has a different number of parameter groups", "optimizer"),
        ("_pickle.UnpicklingError: Weights only load failed. In PyTorch 2.6, we changed the default",
         "weights_only=False"),
        ("RuntimeError: You set `ignore_mismatched_sizes` to `False`, thus raising an error.", "settings"),
    ],
    # These use the words of a cause, but are bugs of the program.
    "user-exception": [
        ("ImportError: cannot import name 'Blok' from 'layers' (/home/u/lm/layers.py)", "Blok"),
        ("KeyError: 'rank'", "rank"),
        ("TypeError: TrainingArguments.__init__() got an unexpected keyword argument 'a'", "another version"),
        ("RuntimeError: size mismatch, m1: [4 x 8], m2: [9 x 2]", "size mismatch"),
        ("ValueError: The column 'file' does not exist", "column"),
        ("ValueError: the settings are wrong:\n  width must be even", "width must be even"),
        ("PermissionError: [Errno 13] Permission denied: '/out'", "variable"),
    ],
}  # fmt: skip


def entries(table):
    return [pytest.param(cause, *entry, id=entry[0][-60:]) for cause, errors in table.items() for entry in errors]


def under_torchrun(text):
    ranks = "".join(f"[rank{rank}]: {line}\n" for rank in (1, 0) for line in text.splitlines())
    return (
        f"{ranks}E0302 12:00:09.5 8 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: 1) "
        "local_rank: 1 (pid: 9) of binary: python\nsrun: error: n1: task 0: Exited with exit code 1\n"
    )


@pytest.mark.parametrize(("cause", "error", "words"), entries(PRINTED))
def test_an_error_of_the_shell_or_of_slurm(cause, error, words):
    for ending in ("", "srun: error: n1: task 0: Exited with exit code 2\n"):
        found = diagnose_log(f"job 71 on n1\n{error}\n{ending}")
        assert found.cause == cause
        assert words in advice(found)


@pytest.mark.parametrize(("cause", "error", "words"), entries(RAISED))
def test_an_exception(cause, error, words):
    for log in (traceback(error), under_torchrun(traceback(error)), f"{traceback(error)}Job finished\n"):
        found = diagnose_log(log)
        assert found.cause == cause
        assert words in advice(found)
        assert not re.search(r"other ranks|timed out|NCCL_DEBUG", f"{found.fix} {found.symptoms}")


def test_the_texts_of_a_case_use_only_groups_that_all_its_patterns_have():
    for row in CAUSES.values():
        for case in row.cases:
            for pattern in case.patterns:
                groups = dict.fromkeys(re.compile(pattern).groupindex, "x")
                assert "{" not in f"{case.summary} {case.fix}".format(**groups)
        for sentence in row.hints + row.remarks:
            assert sentence.text.format(**dict.fromkeys(re.compile(sentence.pattern).groupindex, "x"))


def test_every_case_has_an_example():
    errors = [error for table in (PRINTED, RAISED) for errors in table.values() for error, _ in errors]
    lines = [line.strip() for error in errors for line in error.split("\n")]
    for cause, row in CAUSES.items():
        own_lines = "\n".join(line for line in lines if classify(line) is cause)
        for case in row.cases:
            assert any(re.search(pattern, own_lines, re.MULTILINE) for pattern in case.patterns), case.patterns[0]
