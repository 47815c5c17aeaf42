"""The causes in which a process runs out of memory or of open files."""

from rankwise.doctor.causes.row import PEER_ERRORS, PEERS, Cause, IfLogHas, Recovery, Trait
from rankwise.doctor.logs.signs import Sign
from rankwise.verdict import CauseId

# TensorFlow's exception, or an entry in its list of "root errors". It prints the same words as a warning too.
TENSORFLOW_OOM = r"(Error: +|^\(\d+\) [\w ]+: +|^)OOM when allocating tensor"

ROWS = {
    CauseId.HOST_OOM: Cause(
        summary="The job ran out of CPU RAM, so a process was killed. This is not about GPU memory.",
        fix="Raise --mem, or use fewer loader workers, because each one needs memory. Keep large data in a memory map "
        "instead of Python lists.",
        hints=(
            IfLogHas(
                r"Loading checkpoint shards: +\d\d?%(?![\s\S]{0,9999}shards: 100%)",
                "The job was loading a model. Each process needs enough CPU RAM for all its weights.",
            ),
        ),
        remarks=(
            IfLogHas(
                rf"DataLoader worker|exitcode *: -9|SIGKILL|{PEER_ERRORS}",
                "The kill caused the other errors, even if Slurm reports it last.",
            ),
        ),
        check="Compare MaxRSS with ReqMem in `sacct -j JOBID -o jobid,state,maxrss,reqmem`. If they are close, the "
        "job ran out of CPU RAM, so raise --mem.",
        patterns=(
            r"Detected \d+ oom[-_ ]kill event|oom-kill:constraint|invoked oom-killer|OOMKilled",
            r"been OOM Killed",
            r"tasks? [\d,-]+: Out Of Memory|\bOUT_OF_ME(MORY\b|\+)|cgroup out-of-memory handler",
            r"[Oo]ut of memory: Kill(ed)? process",
            r"[Ee]xceeded (job |step |virtual )?memory limit",
            r"DefaultCPUAllocator: (can't allocate|not enough) memory|\bstd::bad_alloc(?!.*(CUDA|cuda))",
            r"^(numpy\.\S+Array|pyarrow\.lib\.Arrow)?MemoryError\b(?!.*(CUDA|cuda))",
            r"OSError: \[Errno 12\] Cannot allocate memory|killed due to the node running low on memory",
            rf"{TENSORFLOW_OOM}.* by allocator (mkl)?cpu",
        ),
        recovery=Recovery.RESTART_AFTER_PROGRESS,
        traits=Trait.REPORTED_LATE | Trait.FROM_DEFAULTS | Trait.FATAL_WITHIN_A_STEP,
        echoes=(Sign.KILLED, Sign.LOST_WORKER),
    ),
    CauseId.SHM_EXHAUSTED: Cause(
        summary="Shared memory (/dev/shm) is full. Loader workers and NCCL use it to pass data.",
        fix="Make /dev/shm larger (in a container, use --shm-size or --ipc=host), delete your old files there, and "
        "lower num_workers and prefetch_factor.",
        remarks=(IfLogHas(r"No space left", "'No space left on device' refers to /dev/shm, not to a disk."), PEERS),
        check="Run `df -h /dev/shm` in the job, to see whether shared memory is full.",
        patterns=(
            r"Unexpected bus error encountered in worker|is killed by signal: Bus error",
            r"(/dev/shm|</?torch_|shared memory|\(shm\)).*No space left|No space left on device.*(/dev/shm|/torch_\d)",
            r"unable to write to file </torch_",
            r"(failed to extend|Error while creating shared memory segment) /dev/shm/nccl(?!.*open files)",
            r"posix_fallocate failed ?: No space left|workers are out of shared memory",
            r"(?i)unable to (allocate shared memory|resize file </torch_)(?!.*open files)",
        ),
        recovery=Recovery.STOP,
        echoes=(Sign.LOST_WORKER, Sign.CRASHED, Sign.NCCL_ERROR),
    ),
    CauseId.TOO_MANY_OPEN_FILES: Cause(
        summary="A process reached its limit of open files.",
        fix="Raise `ulimit -n` in the job script. Or copy the loader's tensors instead of keeping them, or call "
        "torch.multiprocessing.set_sharing_strategy('file_system').",
        remarks=(
            IfLogHas(r"Pin memory|shared memory", "The data loader failed because it could not open more files."),
        ),
        check="Run `ulimit -n` in the job, to see how many files a process may open.",
        patterns=(r"[Tt]oo many open files|\bEMFILE\b", r"received 0 items of ancdata"),
        recovery=Recovery.STOP,
        echoes=(Sign.LOST_WORKER,),
    ),
    CauseId.CUDA_OOM: Cause(
        summary="The GPU ran out of memory.",
        fix="Use a smaller micro-batch with gradient accumulation, activation checkpointing, or sharding (FSDP). If "
        "it happens only after a resume, load the checkpoint to the CPU and free it afterwards.",
        remarks=(IfLogHas(r"fragmentation", "PyTorch mentions fragmentation in every such message."), PEERS),
        check="Try a smaller batch, because CUDA's libraries also fail in this way when the GPU is full.",
        patterns=(
            r"(CUDA|HIP) out of memory|(CUDA|HIP)( driver| runtime)? error:? (\(2\) ?: )?out of memory",
            r"Cuda failure (2 )?'out of memory'|Failed to CUDA (calloc|malloc)",
            r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation",
            r"torch\.(cuda\.)?OutOfMemoryError|\[CUDA\]: out of memory|ran out of GPU memory",
            rf"{TENSORFLOW_OOM}|Error: .*Dst tensor is not initialized|ResourceExhaustedError: +failed to allocate mem",
            r"Error: (RESOURCE_EXHAUSTED|Resource exhausted): (Out of memory|Failed to allocate)",  # JAX
            r"cupy\.cuda\.memory\.OutOfMemoryError|Error: No available memory for the cache blocks",  # CuPy, vLLM
        ),
        recovery=Recovery.USE_LESS_GPU_MEMORY,
    ),
    CauseId.CUDA_FRAGMENTATION: Cause(
        summary="The GPU had enough unused memory in total, but each piece was too small for the request.",
        fix="Export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (before torch 2.1, max_split_size_mb:512), and "
        "pad batches to a few fixed shapes.",
        symptoms="The error suggests that the model is too large, but much memory was reserved and unused.",
        remarks=(PEERS,),
        recovery=Recovery.USE_LESS_GPU_MEMORY,
    ),
}
