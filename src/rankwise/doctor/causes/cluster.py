"""The causes that come from Slurm, from a person or from the hardware."""

from rankwise.doctor.causes.row import PEERS, SIGNALS, Cause, Recovery, Trait
from rankwise.doctor.logs.signs import Sign
from rankwise.verdict import CauseId

ROWS = {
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
    CauseId.SLURM_REFUSED: Cause(
        summary="Slurm cannot give the job what it asks for.",
        fix="Compare the request with what the partitions offer (`sinfo -o '%P %G %c %m %l'`), and with the "
        "limits of your QOS (`sacctmgr show qos`).",
        recovery=Recovery.STOP,
        traits=Trait.NO_RANK,
    ),
}
