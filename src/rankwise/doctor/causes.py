"""The causes that a diagnosis can name. To add one, add a row here and to docs/failures.md, and a log to the tests."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto

from rankwise.verdict import CauseId, Verdict


class Recovery(Enum):
    """What a supervisor does after an attempt has failed for a cause. jobs/recovery.py adds the limits."""

    STOP = auto()  # another attempt would fail in the same way
    RESTART = auto()  # try again on the same nodes
    RESTART_ON_NEW_PORT = auto()  # as RESTART, and also for a third-party job, which has done no work yet
    RESTART_AFTER_PROGRESS = auto()  # try again only if this attempt saved a checkpoint
    USE_LESS_GPU_MEMORY = auto()  # try again with a smaller micro-batch
    REQUEUE = auto()  # go back to Slurm's queue
    ALWAYS_REQUEUE = auto()  # go back to the queue, and do not count the attempt as a failure
    EXCLUDE_NODE = auto()  # go back to the queue, without the node that is at fault


@dataclass(frozen=True)
class Cause:
    summary: str
    fix: str
    symptoms: str = ""  # why the louder errors are not the cause
    # Regular expressions for one line. The first row that fits wins, after `signs.HARMLESS` has had its turn.
    # Whether the line was fatal is decided in choose.py. A row without any is found by comparing lines.
    patterns: tuple[str, ...] = ()
    _: KW_ONLY
    recovery: Recovery
    secondary: bool = False  # it is often only the effect of a fault on another node


PEERS = "The other ranks' timeouts and closed connections came because this one had gone."
SIGNALS = "The SignalException, the terminated workers and the closed connections are how a job reacts to SIGTERM."
WAITING = "The ranks that report a timeout were only waiting. NCCL and the network are not at fault."

CAUSES = {
    CauseId.UNEVEN_BATCHES: Cause(
        "One rank ran out of batches while the others went on training and waited for it.",
        "Give every rank the same fixed number of steps, or stop all at the smallest count. Equal numbers of samples "
        "are not enough when batches are cut by tokens. A longer timeout will not help.",
        WAITING,
        recovery=Recovery.STOP,
        secondary=True,
    ),
    CauseId.COLLECTIVE_MISMATCH: Cause(
        "The ranks called different collectives at the same point.",
        "Make that call on every rank (Lightning's save_checkpoint, synced logging, a monitored metric), with the "
        "same shapes. To evaluate on rank 0 alone, use the unwrapped model. A longer timeout will not help.",
        WAITING,
        (
            r"Detected mismatch between collectives",
            r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match expected size",
            r"DDP expects same model across all ranks|appears not to match (sizes|strides) of the same param",
            r"Collective \d+ at entry \d+ (has )?error|Forward order differs across ranks",
            r"Tried to allocate more than 1EB|[Cc]ollectives? (type|size|dtype)? ?mismatch\b",
            r"Detected a disagreement on list (length|contents) between rank|Message truncated ?: received \d+ bytes",
        ),
        recovery=Recovery.STOP,
        secondary=True,
    ),
    CauseId.RANK_STALLED: Cause(
        "One rank was alive but busy elsewhere, and the others gave up waiting for it.",
        "Spread that rank's work (evaluating, saving, preparing data) over all ranks, or move it out of the job. "
        "If it must stay, give init_process_group a longer timeout.",
        "The waiting ranks print the errors, and their GPUs show 100%, but they did nothing wrong.",
        recovery=Recovery.RESTART,
        secondary=True,
    ),
    CauseId.UNUSED_PARAMETERS: Cause(
        "Some parameters got no gradient, so DDP could not finish its reduction.",
        "Freeze or remove the parameters that take no part in the loss (TORCH_DISTRIBUTED_DEBUG=DETAIL names them). "
        "Otherwise set find_unused_parameters=True; in Lightning, strategy='ddp_find_unused_parameters_true'.",
        PEERS,
        (
            r"Expected to have finished reduction in the prior iteration",
            r"has parameters that were not used in producing (the )?loss",
            r"Parameter(s| indices) which did not receive grad for rank",
            r"Encountered gradient which is undefined, but still allreduced",
        ),
        recovery=Recovery.STOP,
    ),
    CauseId.HOST_OOM: Cause(
        "The job ran out of CPU RAM, and a process was killed for it. This is not GPU memory.",
        "Use fewer loader workers (more make it worse), keep data in a memory map rather than in Python lists, "
        "or raise --mem.",
        "The killed worker, the exit code -9 and the timeouts follow from the kill, which Slurm reports last. "
        "`free` looks fine because the limit is the job's, not the node's.",
        (
            r"Detected \d+ oom[-_ ]kill event|oom-kill:constraint|invoked oom-killer|OOMKilled",
            r"been OOM Killed",
            r"tasks? [\d,-]+: Out Of Memory|\bOUT_OF_ME(MORY\b|\+)|cgroup out-of-memory handler",
            r"[Oo]ut of memory: Kill(ed)? process",
            r"[Ee]xceeded (job |step |virtual )?memory limit",
            r"DefaultCPUAllocator: (can't allocate|not enough) memory|\bstd::bad_alloc(?!.*(CUDA|cuda))",
            r"^(numpy\.\S+Array|pyarrow\.lib\.Arrow)?MemoryError\b(?!.*(CUDA|cuda))",
            r"OSError: \[Errno 12\] Cannot allocate memory|killed due to the node running low on memory",
        ),
        recovery=Recovery.RESTART_AFTER_PROGRESS,
    ),
    CauseId.SHM_EXHAUSTED: Cause(
        "Shared memory (/dev/shm) is full. Loader workers and NCCL pass data through it.",
        "Enlarge /dev/shm (in a container, --shm-size or --ipc=host), delete your stale files there, "
        "and lower num_workers and prefetch_factor.",
        "'No space left on device' is about /dev/shm, not a disk, and the dead workers or NCCL errors follow from it.",
        (
            r"Unexpected bus error encountered in worker|is killed by signal: Bus error",
            r"(/dev/shm|</?torch_|shared memory|\(shm\)).*No space left|No space left on device.*(/dev/shm|/torch_\d)",
            r"unable to write to file </torch_",
            r"(failed to extend|Error while creating shared memory segment) /dev/shm/nccl(?!.*open files)",
            r"posix_fallocate failed ?: No space left|workers are out of shared memory",
            r"(?i)unable to (allocate shared memory|resize file </torch_)(?!.*open files)",
        ),
        recovery=Recovery.STOP,
    ),
    CauseId.TOO_MANY_OPEN_FILES: Cause(
        "A process reached its limit of open files.",
        "Raise `ulimit -n` in the job script, copy tensors from the loader rather than keeping them, "
        "or call torch.multiprocessing.set_sharing_strategy('file_system').",
        "The dead pin-memory thread and the shared-memory errors come from descriptors that could not be opened.",
        (r"[Tt]oo many open files|\bEMFILE\b", r"received 0 items of ancdata"),
        recovery=Recovery.STOP,
    ),
    CauseId.CUDA_OOM: Cause(
        "The GPU ran out of memory.",
        "Use a smaller micro-batch with gradient accumulation, activation checkpointing, or sharding (FSDP). "
        "If it happens only after a resume, load the checkpoint to the CPU and release it.",
        f"Every such message mentions fragmentation, whatever the cause. {PEERS}",
        (
            r"(CUDA|HIP) out of memory|(CUDA|HIP)( driver| runtime)? error:? (\(2\) ?: )?out of memory",
            r"Cuda failure (2 )?'out of memory'|Failed to CUDA (calloc|malloc)",
            r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation",
            r"torch\.(cuda\.)?OutOfMemoryError|\[CUDA\]: out of memory|ran out of GPU memory",
        ),
        recovery=Recovery.USE_LESS_GPU_MEMORY,
    ),
    CauseId.CUDA_FRAGMENTATION: Cause(
        "The GPU had enough memory in all, but in pieces too small for the request.",
        "Export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (before torch 2.1, max_split_size_mb:512), "
        "and pad batches to a few fixed shapes.",
        f"It reads like a model that is too large, but the memory was reserved and unused. {PEERS}",
        recovery=Recovery.USE_LESS_GPU_MEMORY,
    ),
    CauseId.TASK_COUNT_MISMATCH: Cause(
        "The number of processes that started is not the number that the program expects.",
        "Lightning: start it with srun, with --ntasks-per-node equal to devices and --nodes equal to num_nodes. "
        "torchrun: start it with srun and one task per node, with --nnodes equal to --nodes.",
        "The hang and the store's timeout are ranks waiting for peers that never started. "
        "Lowering `devices`, as Lightning hints, would leave GPUs idle.",
        (
            r"You set `(devices|num_nodes)=.*does not match",
            r"You set `--ntasks=\d+` in your SLURM bash script",
            r"the number of (tasks per node|nodes) configured in SLURM .*does not match",
        ),
        recovery=Recovery.STOP,
        secondary=True,
    ),
    CauseId.DUPLICATE_GPU: Cause(
        "Two ranks use the same GPU.",
        "Call torch.cuda.set_device(local_rank) before any other CUDA call, and start no more ranks than GPUs.",
        "ncclInvalidUsage appears at the first collective, which is only where NCCL notices.",
        (r"Duplicate GPU detected", r"Multiple Ranks are using the same GPU"),
        recovery=Recovery.STOP,
    ),
    CauseId.PORT_IN_USE: Cause(
        "The port for the rendezvous was taken, by another job on the node or by a second launcher of this one.",
        "Choose the port per job, as in MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000)), and start one torchrun per "
        "node. On a single node use torchrun --standalone.",
        "The rendezvous errors, and whatever the script ran next, failed because training never started.",
        (r"EADDRINUSE|[Aa]ddress already in use",),
        recovery=Recovery.RESTART_ON_NEW_PORT,
    ),
    CauseId.RENDEZVOUS_FAILED: Cause(
        "The ranks could not reach the address at which they meet.",
        "Set MASTER_ADDR or --rdzv-endpoint to the job's first node (scontrol show hostnames | head -n 1), by a name "
        "that all nodes resolve and that is not loopback. Use the same port everywhere, and check the firewall.",
        "NCCL had not started yet, so its settings change nothing.",
        (
            r"Rendezvous(Connection|Timeout)Error\b",
            r"client socket has (timed out|failed to connect to any network address)",
            r"The IPv4 network addresses of .* cannot be retrieved|connection to the C10d store has failed",
            r"connect\(\) timed out\.|(client socket|TCP client) (has )?failed to (connect|validate).*(timed out|host)",
        ),
        recovery=Recovery.RESTART,
        secondary=True,
    ),
    CauseId.NETWORK_INTERFACE: Cause(
        "NCCL or gloo chose a network interface on which the nodes cannot reach each other.",
        "Export NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME with an interface that all nodes share "
        "(see `ip -brief address` on a compute node).",
        "ncclSystemError and the timeouts only say that a connection failed. The rendezvous itself worked.",
        (
            r"[Nn]o (usable listening|socket) interface found",
            r"Connect to \S+<\d+> failed|WARN Connect to .*failed|[Cc]all to connect (failed|returned)",
            r"socket(Start|Poll)?Connect\w*:? .*(failed|exceeded|retry count|No route|returned)",
            r"socketPollConnect.*(No route to host|Network is unreachable|timed out|Connection refused)",
            r"connectFullMesh failed(?!.*(closed|reset) by peer)|Unable to find (address for|interface for)",
            r"gloo/transport/tcp/.*\bconnect(:| \[\S+:) (Connection (refused|timed out)|No route|Network is unreach)",
        ),
        recovery=Recovery.STOP,
        secondary=True,
    ),
    CauseId.INFINIBAND_ERROR: Cause(
        "The InfiniBand fabric failed.",
        "Send the host and adapter to the admins, add the node to --exclude, and resume. "
        "If ibv_reg_mr or ibv_create_* cannot allocate memory, run `ulimit -l unlimited` inside the job.",
        "ncclRemoteError and the timeouts are the other ranks losing this link. No rank had died before it.",
        (
            r"NET/IB.*(port error|(device|local \w+( \w+)?) (fatal|catastrophic) error|async fatal event)",
            r"Got (completion|CQE) .*(status|error)[= ](?!0\b)\w+|IBV_WC_RETRY_EXC_ERR",
            r"ibv_(reg_(dmabuf_)?mr|create_qp|create_cq|modify_qp)\w*(\(\))? failed",
            r"IBV_EVENT_(PORT_ERR|DEVICE_FATAL)|mlx5_core .*Link down|mlx5: \S+ got completion with error",
        ),
        recovery=Recovery.EXCLUDE_NODE,
        secondary=True,
    ),
    CauseId.GPU_HARDWARE: Cause(
        "A GPU failed. This is not your code.",
        "Add the host to --exclude, send these lines to the admins, and resume from the last checkpoint.",
        f"The watchdog thread only reports it, and the hint about device-side assertions is stock advice. {PEERS}",
        (
            r"(?<!\b0 )(?<![Nn]o )[Uu]ncorrectable (ECC|NVLink) error(?!s? ?(count)? *[:=] *0)",
            r"cudaError(ECC|Nvlink)Uncorrectable|uncorrectable double bit error|NVMLError_GpuIsLost",
            r"CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE|over nvlink or a hardware error",
            r"fallen off the bus|GPU is lost|GPU requires reset|Unable to determine the device handle for GPU",
            r"\b(Xid|XID)( \([^)]*\))?( error)?[:= ]+(48|64|74|79|95|119|120|140)\b",
        ),
        recovery=Recovery.EXCLUDE_NODE,
    ),
    CauseId.TIME_LIMIT: Cause(
        "The job reached its time limit.",
        "Ask for an early signal (#SBATCH --signal=USR1@300), save a checkpoint on it and requeue, or raise --time. "
        "torchrun does not pass such a signal on to its workers.",
        SIGNALS,
        (
            r"DUE TO TIME ?LIMIT|has exceeded its time limit|Job not requeued because: timed-out",
            r"this job is timed-out|[Jj]ob has timed[- ]out",
            r"(?i:state) *[:=] *TIMEOUT\b|^\d[\d_]*[ |](.*[ |])?TIMEOUT([ |]|$)",
        ),
        recovery=Recovery.REQUEUE,
    ),
    CauseId.PREEMPTED: Cause(
        "Slurm took the nodes for a job of higher priority.",
        "Submit with --requeue and --open-mode=append, save a checkpoint on SIGTERM, and resume without being asked.",
        SIGNALS,
        (r"DUE TO PREEMPTION", r"\bPREEMPTED\b", r"this job is preempted"),
        recovery=Recovery.ALWAYS_REQUEUE,
    ),
    CauseId.NODE_FAILURE: Cause(
        "A node of the job went down.",
        "Resume with that host in --exclude, and report it to the admins.",
        "The surviving ranks' errors come first because Slurm takes minutes to notice. "
        "The CANCELLED line names the job's first node, not the dead one.",
        (r"Node failure on \S+|DUE TO NODE FAILURE|\bNODE_FAIL\b", r"due to failure of node \S|on failed node \S"),
        recovery=Recovery.EXCLUDE_NODE,
    ),
    CauseId.CANCELLED: Cause(
        "Somebody cancelled the job.",
        "`sacct -j JOBID -o state%30` gives the user id that ran scancel. Resume from the last checkpoint.",
        SIGNALS,
        (
            r"(JOB|STEP) \S+ (ON \S+ )?CANCELLED AT \S+( \*\*\*| *$| DUE (to|TO) SIGNAL)",
            r"\bCANCELLED by \d+|(?i:state) *[:=] *CANCELLED\b",
        ),
        recovery=Recovery.STOP,
        secondary=True,
    ),
    CauseId.DISK_FULL: Cause(
        "A write failed because the disk or the quota is full.",
        "Check your quota of both bytes and files, and keep fewer checkpoints. Distrust the last one: "
        "write each under another name, then rename it.",
        f"'unexpected pos' is the half-written file being closed. {PEERS}",
        (
            r"[Dd]isk quota exceeded|Quota exceeded(?! for)|[Nn]o space left on device",
            r"Not enough disk space|disk is full",
        ),
        recovery=Recovery.STOP,
    ),
    CauseId.FILE_SYSTEM_ERROR: Cause(
        "The file system failed on a file, which is most often a passing fault of a shared disk.",
        "Run again from the last checkpoint. Keep compile caches on each node's own disk (TRITON_CACHE_DIR, "
        "TORCHINDUCTOR_CACHE_DIR). If it happens again, send these lines to the admins.",
        PEERS,
        # Only an exception counts: see tracebacks.py.
        recovery=Recovery.RESTART,
    ),
    CauseId.CORRUPT_CHECKPOINT: Cause(
        "The checkpoint being loaded is incomplete or damaged.",
        "Resume from the newest complete checkpoint, and move this one away. Write each under another name, "
        "then rename it, and never overwrite the only copy.",
        f"Every requeue will fail in the same way. {PEERS}",
        (
            r"PytorchStreamReader failed|failed finding central directory",
            r"(No such file|not found|does not exist).*(/\.metadata|\.distcp)\b|metadata is None",
            r"No such file.*(_(model|optim)_states\.pt|-\d+-of-\d+\.(safetensors|bin)|checkpoint-\d+/\w+\.(json|pt))",
            r"No such file.*(?i:(ckpt|checkpoint|step)\S{0,99}(rank|shard)[_-]?\d+[\w.-]*')",
            r"(?i)\bcheckpoint\b.{0,120}\b(is|appears to be) (corrupt|truncated|incomplete|empty)",
            r"Error while deserializing header|unexpected EOF, expected \d+ more bytes|storage has wrong (byte )?size",
        ),
        recovery=Recovery.STOP,
    ),
    CauseId.TOKEN_OUT_OF_RANGE: Cause(
        "An index is larger than its table, most likely a token id beyond the vocabulary.",
        "Compare the data's largest id with the embedding's rows, counting added tokens, and check the token file's "
        "dtype. A position table shorter than the sequence fails in the same way.",
        "After a failed assertion every CUDA call fails, so cuBLAS and NCCL report errors at unrelated lines.",
        (
            r"srcIndex < srcSelectDimSize|vectorized gather kernel index out of bounds",
            r"index out of bounds: 0 <= .* < \w+|indexSelect(Small|Large)Index: block",
            r"(\bt|cur_target) >= 0 && (t|cur_target) < n_classes",
            r"Error: .*(?i:token[ _]ids?\b.{0,40}(out of range|exceeds|>=|beyond|larger than).{0,30}vocab)",
            r"IndexError: (index out of range in self|Target -?\d+ is out of bounds)",
        ),
        recovery=Recovery.STOP,
    ),
    CauseId.LOSS_DIVERGED: Cause(
        "The loss diverged and did not come back.",
        "Go back to a checkpoint from before the jump. Use bf16 rather than fp16, lower the learning rate "
        "and clip the gradients.",
        "A job runs on after this, saves broken weights and may even exit with status 0.",
        (
            r"[Ll]oss scale already at minimum|Minimum loss scale reached|The run has diverged",
            r"(Error|Exception): .*(?i:\b(loss|grad\w*( norm)?)\b.{0,40}\b(nan|inf|non-?finite|not finite|diverged)\b)",
            r"(Error|Exception): .*(?i:\b(nan|non-?finite)\b.{0,30}\b(loss|grad(ients?)?)\b)",
            r"Backward\d*' returned nan values|The total norm of order .* is non-finite",
            r"(?i:\bloss is (nan|inf)\b.{0,20}(stopping|aborting|exiting))|Monitored metric \S+ = \S+ is not finite",
        ),
        recovery=Recovery.STOP,
    ),
    CauseId.CRLF_SCRIPT: Cause(
        "The script has Windows line endings.",
        r"Run sed -i 's/\r$//' on the script, and set your editor or git to keep Unix line endings.",
        "'No such file' and 'command not found' are about names that end in an invisible carriage return.",
        (
            r"contains DOS line breaks|\$'.*\\r'",
            r"(\^M|\\r)['\u2019]?: (bad interpreter|command not found|not found|No such file|invalid option)",
            r"No such file or directory: '.*\\r'|can't open file '.*(\\r|\^M)'",
        ),
        recovery=Recovery.STOP,
    ),
    CauseId.SBATCH_DIRECTIVE_IGNORED: Cause(
        "sbatch does not read one of the script's directives as it was meant.",
        "Move every #SBATCH line above the first command, and give values that need a variable on sbatch's command "
        "line instead.",
        "A default time or memory limit, a missing GPU or an account error all follow from the lost directive.",
        (r"Invalid directive found in batch script",),
        recovery=Recovery.STOP,
    ),
    CauseId.MISSING_LOG_DIR: Cause(
        "Slurm cannot open the job's log, so the job ends before its first line.",
        "Make the folder, writable, before you run sbatch. A mkdir inside the script comes too late. "
        "Slurm 23.02 and later make it themselves if they may.",
        "There is no log to read, and signal 53 is only Slurm's code for a failed start.",
        (
            r"RaisedSignal:53|(FAILED|CANCELLED)\b.*[ |]0:53\b|ExitCode ?[=:] ?0:53\b",
            r"(Could not|Unable to) open std(out|err) file",
        ),
        recovery=Recovery.STOP,
    ),
    CauseId.NSYS_PERMISSION: Cause(
        "Nsight Systems may not read the GPU's performance counters, so it never started the program.",
        "Profile without --gpu-metrics-devices, or ask the admins to set NVreg_RestrictProfilingToAdminUsers=0.",
        "The usage text reads like a mistyped option, but the option is right.",
        (
            r"ERR_NVGPUCTRPERM|Insufficient privilege\b",
            r"not have permission to access NVIDIA GPU Performance Counters",
        ),
        recovery=Recovery.STOP,
    ),
    CauseId.NSYS_BUSY: Cause(
        "Another profiler already holds the GPU's counters, so Nsight Systems never started the program.",
        "Let each rank collect from its own GPU only (--gpu-metrics-devices=$SLURM_LOCALID), "
        "and have DCGM paused (dcgmi profile --pause).",
        "The usage text reads like a mistyped option, and the ranks that did start wait for those that did not.",
        (r"[Aa]lready under profiling",),
        recovery=Recovery.STOP,
    ),
    CauseId.NO_INTERNET: Cause(
        "The job tried to reach the internet from a node that has no way out.",
        "Download on the login node first, then export HF_HUB_OFFLINE=1 and WANDB_MODE=offline in the job.",
        "It looks like a fault of the cluster's network or a hang at start-up, but only the download failed.",
        (
            r"Max retries exceeded with url|NameResolutionError|urlopen error (\[Errno (-\d|101|11[013])\]|timed out)",
            r"(couldn't|Couldn't|could not) (connect to|reach) '(https?://|\S+' on the Hub)",
            r"Could not resolve host|Failed to connect to \S+ port 443|httpx\.Connect(Error|Timeout)",
            r"CommError: .*(timed out|[Nn]etwork|communicating)|\(ConnectionError\)$|EndpointConnectionError",
            r"thrown while requesting (HEAD|GET) http|Failed to establish a new connection|LocalEntryNotFoundError",
            r"unable to resolve host address|Connection error, and we cannot find the requested files",
        ),
        recovery=Recovery.STOP,
    ),
    CauseId.USER_EXCEPTION: Cause(
        "The program raised an exception.",
        "Fix the error in this traceback. With `srun --kill-on-bad-exit=1` the other ranks end at once "
        "instead of waiting.",
        PEERS,
        # Any other exception that ends a traceback counts too.
        (r"\.py: error: (unrecognized arguments|the following arguments are required|argument )",),
        recovery=Recovery.STOP,
    ),
    CauseId.UNKNOWN: Cause(
        "The log shows only symptoms.",
        "Collect more: `rankwise doctor JOBID` or `sacct -j JOBID` for Slurm's side, and each rank's own log. "
        "Run again under `rankwise watch`, or with NCCL_DEBUG=INFO and the flight recorder "
        "(TORCH_FR_BUFFER_SIZE=2000, TORCH_NCCL_DUMP_ON_TIMEOUT=1).",
        "A timeout, a signal or a closed connection says that something went wrong, not what.",
        recovery=Recovery.RESTART,
        secondary=True,
    ),
    CauseId.HEALTHY: Cause("Nothing went wrong.", "Nothing to fix.", recovery=Recovery.STOP),
}


def verdict(
    cause: CauseId,
    *,
    rank: int | None = None,
    host: str | None = None,
    evidence: Iterable[str] = (),
    summary: str | None = None,
    suspects: Iterable[CauseId] = (),
) -> Verdict:
    cause = CauseId(cause)
    row = CAUSES[cause]
    return Verdict(cause, summary or row.summary, row.fix, rank, host, list(evidence), row.symptoms, list(suspects))
