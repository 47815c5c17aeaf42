"""The table of the causes that a diagnosis can name. One row holds everything that is known about a cause.

docs/architecture.md explains how to add a cause.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, Flag, auto

from rankwise.doctor.logs.signs import Sign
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


class Trait(Flag):
    """How a cause behaves in a log. The rules in logs/rules/ use this. Most causes need no trait."""

    NONE = 0
    NOT_A_FAULT = auto()  # it describes the whole log, and not one error
    EXTERNAL = auto()  # Slurm or a person stopped the job
    SCHEDULED = auto()  # Slurm stopped the job for a reason that cannot be a failure of the job
    ENDS_ATTEMPT = auto()  # after its line, a requeued job may append a new attempt to the log
    REPORTED_LATE = auto()  # Slurm reports it after the errors that it caused
    NO_RANK = auto()  # no single rank is at fault
    CONNECTION = auto()  # the ranks could not connect, which also happens when one of them has died
    STARTUP_ONLY = auto()  # it happens only while a job starts, so it shows that a new attempt has begun
    BLOCKS_STARTUP = auto()  # even a warning about it counts, if the job never took a step
    FATAL_WITHIN_A_STEP = auto()  # one more step after it does not show that the job survived it
    FROM_DEFAULTS = auto()  # an ignored #SBATCH line can lead to it, because the job then gets Slurm's defaults


@dataclass(frozen=True, kw_only=True)
class Cause:
    summary: str  # what happened
    fix: str
    symptoms: str = ""  # why the other errors in the log are not the cause
    # Regular expressions for one line of a log. The first row that matches wins, and the rules then decide whether
    # that line ended the job. A cause without patterns is found by a rule that compares lines.
    patterns: tuple[str, ...] = ()
    recovery: Recovery
    secondary: bool = False  # it is often only the effect of a fault on another node
    traits: Trait = Trait.NONE
    # What a process prints when it dies of this cause. Such a line often has the rank that the cause's line lacks.
    echoes: tuple[Sign, ...] = ()


PEERS = "The other ranks timed out or lost their connections because this rank had exited."
SIGNALS = "The SignalException, the terminated workers and the closed connections are normal effects of SIGTERM."
WAITING = "The ranks that report a timeout were only waiting. NCCL and the network are not the cause."

CAUSES = {
    CauseId.UNEVEN_BATCHES: Cause(
        summary="One rank ran out of batches, while the other ranks continued to train and waited for it.",
        fix="Give every rank the same fixed number of steps, or stop all ranks at the smallest number. If you build "
        "batches by token count, equal numbers of samples are not enough. A longer timeout will not help.",
        symptoms=WAITING,
        recovery=Recovery.STOP,
        secondary=True,
    ),
    CauseId.COLLECTIVE_MISMATCH: Cause(
        summary="The ranks called different collectives at the same point.",
        fix="Make that call on every rank, with the same tensor shapes. In Lightning, check save_checkpoint, synced "
        "logging and monitored metrics. To evaluate only on rank 0, use the model without its DDP wrapper. A longer "
        "timeout will not help.",
        symptoms=WAITING,
        patterns=(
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
        summary="One rank was alive but busy with other work, and the other ranks timed out while they waited for it.",
        fix="Divide that rank's work (evaluating, saving or preparing data) among all ranks, or move it out of the "
        "job. If that is not possible, give init_process_group a longer timeout.",
        symptoms="The waiting ranks print the errors and their GPUs show 100% use, but they are not the cause.",
        recovery=Recovery.RESTART,
        secondary=True,
    ),
    CauseId.UNUSED_PARAMETERS: Cause(
        summary="Some parameters got no gradient, so DDP could not finish averaging the gradients.",
        fix="Freeze or remove the parameters that the loss does not use. TORCH_DISTRIBUTED_DEBUG=DETAIL prints their "
        "names. Or set find_unused_parameters=True (in Lightning, strategy='ddp_find_unused_parameters_true').",
        symptoms=PEERS,
        patterns=(
            r"Expected to have finished reduction in the prior iteration",
            r"has parameters that were not used in producing (the )?loss",
            r"Parameter(s| indices) which did not receive grad for rank",
            r"Encountered gradient which is undefined, but still allreduced",
        ),
        recovery=Recovery.STOP,
    ),
    CauseId.HOST_OOM: Cause(
        summary="The job ran out of CPU RAM, so a process was killed. This is not about GPU memory.",
        fix="Use fewer loader workers, because each one needs memory. Keep data in a memory map instead of Python "
        "lists, or raise --mem.",
        symptoms="The kill caused the dead worker, the exit code -9 and the timeouts, although Slurm reports it "
        "last. `free` can show free memory, because the limit applies to the job and not to the node.",
        patterns=(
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
        traits=Trait.REPORTED_LATE | Trait.FROM_DEFAULTS | Trait.FATAL_WITHIN_A_STEP,
        echoes=(Sign.KILLED, Sign.LOST_WORKER),
    ),
    CauseId.SHM_EXHAUSTED: Cause(
        summary="Shared memory (/dev/shm) is full. Loader workers and NCCL use it to pass data.",
        fix="Make /dev/shm larger (in a container, use --shm-size or --ipc=host), delete your old files there, and "
        "lower num_workers and prefetch_factor.",
        symptoms="'No space left on device' refers to /dev/shm, not to a disk. It also caused the dead workers and "
        "the NCCL errors.",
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
        symptoms="The pin-memory thread and shared memory failed because they could not open more files.",
        patterns=(r"[Tt]oo many open files|\bEMFILE\b", r"received 0 items of ancdata"),
        recovery=Recovery.STOP,
        echoes=(Sign.LOST_WORKER,),
    ),
    CauseId.CUDA_OOM: Cause(
        summary="The GPU ran out of memory.",
        fix="Use a smaller micro-batch with gradient accumulation, activation checkpointing, or sharding (FSDP). If "
        "it happens only after a resume, load the checkpoint to the CPU and free it afterwards.",
        symptoms=f"PyTorch mentions fragmentation in every such message, whatever the cause. {PEERS}",
        patterns=(
            r"(CUDA|HIP) out of memory|(CUDA|HIP)( driver| runtime)? error:? (\(2\) ?: )?out of memory",
            r"Cuda failure (2 )?'out of memory'|Failed to CUDA (calloc|malloc)",
            r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation",
            r"torch\.(cuda\.)?OutOfMemoryError|\[CUDA\]: out of memory|ran out of GPU memory",
        ),
        recovery=Recovery.USE_LESS_GPU_MEMORY,
    ),
    CauseId.CUDA_FRAGMENTATION: Cause(
        summary="The GPU had enough unused memory in total, but each piece was too small for the request.",
        fix="Export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (before torch 2.1, max_split_size_mb:512), and "
        "pad batches to a few fixed shapes.",
        symptoms=f"The error suggests that the model is too large, but much memory was reserved and unused. {PEERS}",
        recovery=Recovery.USE_LESS_GPU_MEMORY,
    ),
    CauseId.TASK_COUNT_MISMATCH: Cause(
        summary="The number of processes that started is not the number that the program expects.",
        fix="Start Lightning with srun, with --ntasks-per-node equal to devices and --nodes equal to num_nodes. "
        "Start torchrun with srun and one task per node, with --nnodes equal to --nodes.",
        symptoms="The job hung or timed out because its ranks waited for processes that never started. Lightning "
        "suggests lowering `devices`, but that would leave GPUs idle.",
        patterns=(
            r"You set `(devices|num_nodes)=.*does not match",
            r"You set `--ntasks=\d+` in your SLURM bash script",
            r"the number of (tasks per node|nodes) configured in SLURM .*does not match",
        ),
        recovery=Recovery.STOP,
        secondary=True,
        traits=Trait.NO_RANK | Trait.STARTUP_ONLY | Trait.FROM_DEFAULTS,
    ),
    CauseId.DUPLICATE_GPU: Cause(
        summary="Two ranks use the same GPU.",
        fix="Call torch.cuda.set_device(local_rank) before any other CUDA call, and do not start more ranks than "
        "there are GPUs.",
        symptoms="ncclInvalidUsage appears at the first collective only because NCCL checks the GPUs there.",
        patterns=(r"Duplicate GPU detected", r"Multiple Ranks are using the same GPU"),
        recovery=Recovery.STOP,
        traits=Trait.STARTUP_ONLY,
    ),
    CauseId.PORT_IN_USE: Cause(
        summary="The rendezvous port was already in use, by another job on the node or by a second launcher of this "
        "job.",
        fix="Give each job its own port, as in MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000)), and start only one "
        "torchrun per node. On a single node, use torchrun --standalone.",
        symptoms="The rendezvous and the script's later commands failed because training never started.",
        patterns=(r"EADDRINUSE|[Aa]ddress already in use",),
        recovery=Recovery.RESTART_ON_NEW_PORT,
        traits=Trait.STARTUP_ONLY | Trait.BLOCKS_STARTUP,
    ),
    CauseId.RENDEZVOUS_FAILED: Cause(
        summary="The ranks could not reach the rendezvous address, where they first connect to each other.",
        fix="Set MASTER_ADDR or --rdzv-endpoint to the job's first node (scontrol show hostnames | head -n 1). Use a "
        "name that all nodes can resolve and that is not loopback. Use the same port on all nodes, and check the "
        "firewall.",
        symptoms="NCCL had not started yet, so changing its settings will not help.",
        patterns=(
            r"Rendezvous(Connection|Timeout)Error\b",
            r"client socket has (timed out|failed to connect to any network address)",
            r"The IPv4 network addresses of .* cannot be retrieved|connection to the C10d store has failed",
            r"connect\(\) timed out\.|(client socket|TCP client) (has )?failed to (connect|validate).*(timed out|host)",
        ),
        recovery=Recovery.RESTART,
        secondary=True,
        traits=Trait.CONNECTION | Trait.BLOCKS_STARTUP,
    ),
    CauseId.NETWORK_INTERFACE: Cause(
        summary="NCCL or gloo chose a network interface on which the nodes cannot reach each other.",
        fix="Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that all nodes share. `ip -brief address` "
        "on a compute node lists the interfaces.",
        symptoms="ncclSystemError and the timeouts only say that a connection failed. The rendezvous worked.",
        patterns=(
            r"[Nn]o (usable listening|socket) interface found",
            r"Connect to \S+<\d+> failed|WARN Connect to .*failed|[Cc]all to connect (failed|returned)",
            r"socket(Start|Poll)?Connect\w*:? .*(failed|exceeded|retry count|No route|returned)",
            r"socketPollConnect.*(No route to host|Network is unreachable|timed out|Connection refused)",
            r"connectFullMesh failed(?!.*(closed|reset) by peer)|Unable to find (address for|interface for)",
            r"gloo/transport/tcp/.*\bconnect(:| \[\S+:) (Connection (refused|timed out)|No route|Network is unreach)",
        ),
        recovery=Recovery.STOP,
        secondary=True,
        traits=Trait.CONNECTION | Trait.BLOCKS_STARTUP,
    ),
    CauseId.INFINIBAND_ERROR: Cause(
        summary="The InfiniBand network failed.",
        fix="Send the names of the host and the adapter to the admins, add the node to --exclude, and resume. If "
        "ibv_reg_mr or ibv_create_* cannot allocate memory, run `ulimit -l unlimited` inside the job.",
        symptoms="The other ranks report ncclRemoteError and timeouts because they lost this link. No rank had died "
        "before that.",
        patterns=(
            r"NET/IB.*(port error|(device|local \w+( \w+)?) (fatal|catastrophic) error|async fatal event)",
            r"Got (completion|CQE) .*(status|error)[= ](?!0\b)\w+|IBV_WC_RETRY_EXC_ERR",
            r"ibv_(reg_(dmabuf_)?mr|create_qp|create_cq|modify_qp)\w*(\(\))? failed",
            r"IBV_EVENT_(PORT_ERR|DEVICE_FATAL)|mlx5_core .*Link down|mlx5: \S+ got completion with error",
        ),
        recovery=Recovery.EXCLUDE_NODE,
        secondary=True,
        traits=Trait.FATAL_WITHIN_A_STEP,
    ),
    CauseId.GPU_HARDWARE: Cause(
        summary="A GPU failed. Your code is not the cause.",
        fix="Add the host to --exclude, send these lines to the admins, and resume from the last checkpoint.",
        symptoms="The watchdog thread only reports the error, and PyTorch adds the hint about device-side assertions "
        f"to every CUDA error. {PEERS}",
        patterns=(
            r"(?<!\b0 )(?<![Nn]o )[Uu]ncorrectable (ECC|NVLink) error(?!s? ?(count)? *[:=] *0)",
            r"cudaError(ECC|Nvlink)Uncorrectable|uncorrectable double bit error|NVMLError_GpuIsLost",
            r"CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE|over nvlink or a hardware error",
            r"fallen off the bus|GPU is lost|GPU requires reset|Unable to determine the device handle for GPU",
            r"\b(Xid|XID)( \([^)]*\))?( error)?[:= ]+(48|64|74|79|95|119|120|140)\b",
        ),
        recovery=Recovery.EXCLUDE_NODE,
        traits=Trait.FATAL_WITHIN_A_STEP,
        echoes=(Sign.CUDA_ERROR,),
    ),
    CauseId.TIME_LIMIT: Cause(
        summary="The job reached its time limit.",
        fix="Raise --time. Or ask Slurm for an early signal (#SBATCH --signal=USR1@300), and save a checkpoint and "
        "requeue when it arrives. torchrun does not forward this signal to its workers.",
        symptoms=SIGNALS,
        patterns=(
            r"DUE TO TIME ?LIMIT|has exceeded its time limit|Job not requeued because: timed-out",
            r"this job is timed-out|[Jj]ob has timed[- ]out",
            r"(?i:state) *[:=] *TIMEOUT\b|^\d[\d_]*[ |](.*[ |])?TIMEOUT([ |]|$)",
        ),
        recovery=Recovery.REQUEUE,
        traits=Trait.EXTERNAL | Trait.SCHEDULED | Trait.ENDS_ATTEMPT | Trait.FROM_DEFAULTS,
    ),
    CauseId.PREEMPTED: Cause(
        summary="Slurm gave the nodes to a job with a higher priority.",
        fix="Submit with --requeue and --open-mode=append. Make the program save a checkpoint on SIGTERM and resume "
        "from it automatically.",
        symptoms=SIGNALS,
        patterns=(r"DUE TO PREEMPTION", r"\bPREEMPTED\b", r"this job is preempted"),
        recovery=Recovery.ALWAYS_REQUEUE,
        traits=Trait.EXTERNAL | Trait.SCHEDULED | Trait.ENDS_ATTEMPT,
    ),
    CauseId.NODE_FAILURE: Cause(
        summary="A node of the job went down.",
        fix="Add that host to --exclude and resume. Report the host to the admins.",
        symptoms="The other ranks' errors come first, because Slurm needs minutes to detect a dead node. The "
        "CANCELLED line names the job's first node, not the dead one.",
        patterns=(
            r"Node failure on \S+|DUE TO NODE FAILURE|\bNODE_FAIL\b",
            r"due to failure of node \S|on failed node \S",
        ),
        recovery=Recovery.EXCLUDE_NODE,
        traits=Trait.REPORTED_LATE | Trait.NO_RANK | Trait.ENDS_ATTEMPT,
    ),
    CauseId.CANCELLED: Cause(
        summary="Somebody cancelled the job.",
        fix="`sacct -j JOBID -o state%30` shows the id of the user who ran scancel. Resume from the last checkpoint.",
        symptoms=SIGNALS,
        patterns=(
            r"(JOB|STEP) \S+ (ON \S+ )?CANCELLED AT \S+( \*\*\*| *$| DUE (to|TO) SIGNAL)",
            r"\bCANCELLED by \d+|(?i:state) *[:=] *CANCELLED\b",
        ),
        recovery=Recovery.STOP,
        secondary=True,
        traits=Trait.EXTERNAL | Trait.ENDS_ATTEMPT,
    ),
    CauseId.DISK_FULL: Cause(
        summary="A write failed because the disk or the quota is full.",
        fix="Check your quotas for both bytes and files, and keep fewer checkpoints. The last checkpoint may be "
        "incomplete. To prevent that, write each one under a temporary name and then rename it.",
        symptoms=f"'unexpected pos' appears when PyTorch closes the incomplete file. {PEERS}",
        patterns=(
            r"[Dd]isk quota exceeded|Quota exceeded(?! for)|[Nn]o space left on device",
            r"Not enough disk space|disk is full",
        ),
        recovery=Recovery.STOP,
        traits=Trait.FATAL_WITHIN_A_STEP,
        echoes=(Sign.WRITE_ERROR,),
    ),
    CauseId.FILE_SYSTEM_ERROR: Cause(
        summary="The file system could not read or write a file. On a shared disk, this is usually temporary.",
        fix="Resume from the last checkpoint. Keep compile caches on each node's local disk (TRITON_CACHE_DIR, "
        "TORCHINDUCTOR_CACHE_DIR). If it happens again, send these lines to the admins.",
        symptoms=PEERS,
        # It has no patterns, because only an exception counts. See logs/tracebacks.py.
        recovery=Recovery.RESTART,
    ),
    CauseId.CORRUPT_CHECKPOINT: Cause(
        summary="The checkpoint that the job tried to load is incomplete or damaged.",
        fix="Move this checkpoint away, and resume from the newest complete one. Write each checkpoint under a "
        "temporary name and then rename it. Never overwrite the only copy.",
        symptoms=f"Every requeue will fail in the same way. {PEERS}",
        patterns=(
            r"PytorchStreamReader failed|failed finding central directory",
            r"(No such file|not found|does not exist).*(/\.metadata|\.distcp)\b|metadata is None",
            r"No such file.*(_(model|optim)_states\.pt|-\d+-of-\d+\.(safetensors|bin)|checkpoint-\d+/\w+\.(json|pt))",
            r"No such file.*(?i:(ckpt|checkpoint|step)\S{0,99}(rank|shard)[_-]?\d+[\w.-]*')",
            r"(?i)\bcheckpoint\b.{0,120}\b(is|appears to be) (corrupt|truncated|incomplete|empty)",
            r"Error while deserializing header|unexpected EOF, expected \d+ more bytes|storage has wrong (byte )?size",
        ),
        recovery=Recovery.STOP,
        traits=Trait.STARTUP_ONLY,
    ),
    CauseId.TOKEN_OUT_OF_RANGE: Cause(
        summary="An index is too large for its table. Most likely, a token id is outside the vocabulary.",
        fix="Compare the largest token id in the data, including added tokens, with the number of rows in the "
        "embedding. Check the token file's dtype. A position table that is shorter than the sequence causes the same "
        "error.",
        symptoms="After a failed assertion, every CUDA call fails. So cuBLAS and NCCL report errors at unrelated "
        "lines.",
        patterns=(
            r"srcIndex < srcSelectDimSize|vectorized gather kernel index out of bounds",
            r"index out of bounds: 0 <= .* < \w+|indexSelect(Small|Large)Index: block",
            r"(\bt|cur_target) >= 0 && (t|cur_target) < n_classes",
            r"Error: .*(?i:token[ _]ids?\b.{0,40}(out of range|exceeds|>=|beyond|larger than).{0,30}vocab)",
            r"IndexError: (index out of range in self|Target -?\d+ is out of bounds)",
        ),
        recovery=Recovery.STOP,
        echoes=(Sign.CUDA_ERROR,),
    ),
    CauseId.LOSS_DIVERGED: Cause(
        summary="The loss diverged and did not recover.",
        fix="Resume from a checkpoint that was saved before the loss jumped. Use bf16 instead of fp16, lower the "
        "learning rate, and clip the gradients.",
        symptoms="A job can continue after this, save broken weights, and even exit with status 0.",
        patterns=(
            r"[Ll]oss scale already at minimum|Minimum loss scale reached|The run has diverged",
            r"(Error|Exception): .*(?i:\b(loss|grad\w*( norm)?)\b.{0,40}\b(nan|inf|non-?finite|not finite|diverged)\b)",
            r"(Error|Exception): .*(?i:\b(nan|non-?finite)\b.{0,30}\b(loss|grad(ients?)?)\b)",
            r"Backward\d*' returned nan values|The total norm of order .* is non-finite",
            r"(?i:\bloss is (nan|inf)\b.{0,20}(stopping|aborting|exiting))|Monitored metric \S+ = \S+ is not finite",
        ),
        recovery=Recovery.STOP,
    ),
    CauseId.CRLF_SCRIPT: Cause(
        summary="The script has Windows line endings.",
        fix=r"Run sed -i 's/\r$//' on the script, and set your editor or git to keep Unix line endings.",
        symptoms="'No such file' and 'command not found' refer to names that end in an invisible carriage return.",
        patterns=(
            r"contains DOS line breaks",
            r"\$'.*\\r'",
            r"(\^M|\\r)['\u2019]?: (bad interpreter|command not found|not found|No such file|invalid option)",
            r"No such file or directory: '.*\\r'|can't open file '.*(\\r|\^M)'",
        ),
        recovery=Recovery.STOP,
        traits=Trait.NO_RANK,
    ),
    CauseId.SBATCH_DIRECTIVE_IGNORED: Cause(
        summary="sbatch ignores or misreads one of the script's #SBATCH lines.",
        fix="Move every #SBATCH line above the first command. If a value needs a variable, give it on sbatch's "
        "command line instead.",
        symptoms="The ignored line can cause a default time or memory limit, a missing GPU, or an account error.",
        patterns=(r"Invalid directive found in batch script",),
        recovery=Recovery.STOP,
        traits=Trait.NO_RANK,
    ),
    CauseId.MISSING_LOG_DIR: Cause(
        summary="Slurm cannot open the job's log file, so the job ends before it runs any command.",
        fix="Create the log's folder before you run sbatch, and make sure that you can write to it. A mkdir inside "
        "the script runs too late. Slurm 23.02 and later create the folder if they have permission.",
        symptoms="There is no log to read. Signal 53 is only Slurm's code for a job that could not start.",
        patterns=(
            r"RaisedSignal:53|(FAILED|CANCELLED)\b.*[ |]0:53\b|ExitCode ?[=:] ?0:53\b",
            r"(Could not|Unable to) open std(out|err) file",
        ),
        recovery=Recovery.STOP,
        traits=Trait.NO_RANK,
    ),
    CauseId.NSYS_PERMISSION: Cause(
        summary="Nsight Systems has no permission to read the GPU's performance counters, so it did not start the "
        "program.",
        fix="Profile without --gpu-metrics-devices, or ask the admins to set NVreg_RestrictProfilingToAdminUsers=0.",
        symptoms="The usage text suggests a mistyped option, but the option is correct.",
        patterns=(
            r"ERR_NVGPUCTRPERM|Insufficient privilege\b",
            r"not have permission to access NVIDIA GPU Performance Counters",
        ),
        recovery=Recovery.STOP,
    ),
    CauseId.NSYS_BUSY: Cause(
        summary="Another profiler is using the GPU's performance counters, so Nsight Systems did not start the "
        "program.",
        fix="Make each rank collect metrics only from its own GPU (--gpu-metrics-devices=$SLURM_LOCALID), and ask "
        "for DCGM to be paused (dcgmi profile --pause).",
        symptoms="The usage text suggests a mistyped option, but the option is correct. The ranks that started wait "
        "for those that did not.",
        patterns=(r"[Aa]lready under profiling",),
        recovery=Recovery.STOP,
    ),
    CauseId.NO_INTERNET: Cause(
        summary="The job tried to use the internet on a node that has no internet access.",
        fix="Download the files on the login node first. Then export HF_HUB_OFFLINE=1 and WANDB_MODE=offline in the "
        "job.",
        symptoms="This can look like a fault in the cluster's network or a hang at start-up, but only the download "
        "failed.",
        patterns=(
            r"Max retries exceeded with url|NameResolutionError|urlopen error (\[Errno (-\d|101|11[013])\]|timed out)",
            r"(couldn't|Couldn't|could not) (connect to|reach) '(https?://|\S+' on the Hub)",
            r"Could not resolve host|Failed to connect to \S+ port 443|httpx\.Connect(Error|Timeout)",
            r"CommError: .*(timed out|[Nn]etwork|communicating)|\(ConnectionError\)$|EndpointConnectionError",
            r"thrown while requesting (HEAD|GET) http|Failed to establish a new connection|LocalEntryNotFoundError",
            r"unable to resolve host address|Connection error, and we cannot find the requested files",
        ),
        recovery=Recovery.STOP,
        traits=Trait.STARTUP_ONLY | Trait.BLOCKS_STARTUP,
    ),
    CauseId.USER_EXCEPTION: Cause(
        summary="The program raised an exception.",
        fix="Fix the error in this traceback. With `srun --kill-on-bad-exit=1`, the other ranks exit at once instead "
        "of waiting.",
        symptoms=PEERS,
        # Any traceback that fits no other cause counts too.
        patterns=(r"\.py: error: (unrecognized arguments|the following arguments are required|argument )",),
        recovery=Recovery.STOP,
        traits=Trait.FROM_DEFAULTS,
    ),
    CauseId.UNKNOWN: Cause(
        summary="The log shows only symptoms, not their cause.",
        fix="Collect more information. `rankwise doctor JOBID` or `sacct -j JOBID` shows what Slurm knows. Read each "
        "rank's own log. Run the job again under `rankwise watch`, or with NCCL_DEBUG=INFO and the flight recorder "
        "(TORCH_FR_BUFFER_SIZE=2000, TORCH_NCCL_DUMP_ON_TIMEOUT=1).",
        symptoms="A timeout, a signal or a closed connection shows that something failed, but not what.",
        recovery=Recovery.RESTART,
        secondary=True,
        traits=Trait.NOT_A_FAULT | Trait.FROM_DEFAULTS,
    ),
    CauseId.HEALTHY: Cause(
        summary="Nothing went wrong.",
        fix="There is nothing to fix.",
        recovery=Recovery.STOP,
        traits=Trait.NOT_A_FAULT,
    ),
}


def causes_with(trait: Trait) -> frozenset[CauseId]:
    """Return the causes that have this trait."""
    return frozenset(cause for cause, row in CAUSES.items() if trait in row.traits)


def verdict(
    cause: CauseId,
    *,
    rank: int | None = None,
    host: str | None = None,
    evidence: Iterable[str] = (),
    summary: str | None = None,
    suspects: Iterable[CauseId] = (),
) -> Verdict:
    """Build a verdict with the texts of the cause's row. The cause may also be given as a plain string."""
    cause = CauseId(cause)
    row = CAUSES[cause]
    return Verdict(cause, summary or row.summary, row.fix, rank, host, list(evidence), row.symptoms, list(suspects))
