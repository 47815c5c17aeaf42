"""The causes that come from Slurm, from a person or from the hardware."""

from rankwise.doctor.causes.row import PEER_ERRORS, PEERS, SIGNALS, Case, Cause, Effect, IfLogHas, Recovery, Trait
from rankwise.doctor.logs.signs import Sign
from rankwise.verdict import CauseId

ASK_SLURM = "`rankwise doctor JOBID` or `sacct -j JOBID` shows how the job ended according to Slurm."
# The end of a line in which Slurm gives its reason.
REASON = r"(?P<reason>[^\n]{1,200}?)\.?$"
# These reasons pass by themselves, or only show that the job is already ending.
LASTING = r"(?!Socket timed out|Unable to contact|Job/step already|Resource temporarily|Zero Bytes|.*(busy|disabled))"

ROWS = {
    CauseId.GPU_HARDWARE: Cause(
        summary="A GPU failed. Your code is not the cause.",
        fix="Add the host to --exclude, send these lines to the admins, and resume from the last checkpoint.",
        remarks=(
            IfLogHas(r"watchdog thread", "The watchdog thread only reports the error."),
            IfLogHas(r"device-side assertions", "PyTorch adds the hint about assertions to every CUDA error."),
            PEERS,
        ),
        check="Run nvidia-smi at the start of the job. If it fails on one node only, add that node to --exclude.",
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
        "requeue when it arrives.",
        hints=(IfLogHas(r"torchrun|distributed/elastic", "torchrun does not forward this signal to its workers."),),
        remarks=(SIGNALS,),
        check=ASK_SLURM,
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
        remarks=(SIGNALS,),
        check=ASK_SLURM,
        patterns=(r"DUE TO PREEMPTION", r"\bPREEMPTED\b", r"this job is preempted"),
        recovery=Recovery.ALWAYS_REQUEUE,
        traits=Trait.EXTERNAL | Trait.SCHEDULED | Trait.ENDS_ATTEMPT,
    ),
    CauseId.NODE_FAILURE: Cause(
        summary="A node of the job went down.",
        fix="Add that host to --exclude and resume. Report the host to the admins.",
        remarks=(
            IfLogHas(PEER_ERRORS, "The ranks' errors come first, because Slurm needs minutes to detect a dead node."),
            IfLogHas(
                r"ON \S+ CANCELLED", "The CANCELLED line names the job's first node, which may not be the dead one."
            ),
        ),
        check=ASK_SLURM,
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
        remarks=(SIGNALS,),
        check=ASK_SLURM,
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
        fix="Compare the request with what the partitions offer (`sinfo -o '%P %G %c %m %l'`), and with the limits of "
        "your QOS (`sacctmgr show qos`).",
        hints=(
            IfLogHas(
                r"Invalid (account|qos)|account/partition",
                "`sacctmgr show assoc user=$USER format=account,partition,qos` lists what you may use.",
            ),
            IfLogHas(r"error: (?P<limit>(QOS|Assoc)\w+)", "The limit is {limit}."),
        ),
        cases=(
            Case(
                patterns=(
                    rf"Batch job submission failed: {LASTING}{REASON}",
                    rf"(Unable to allocate resources|Job submit/allocate failed"
                    rf"|^allocation failure): {LASTING}{REASON}",
                ),
                summary="Slurm refused the job: {reason}.",
                effect=Effect.FATAL,
            ),
            Case(
                patterns=(
                    rf"Unable to create (job step|step for job \d+): {LASTING}{REASON}",
                    r"Application launch failed: (?P<reason>Unable to satisfy cpu bind request|Invalid generic.*)",
                    r"srun: error: (?P<reason>Only allocated \d+ nodes asked for \d+)",
                    r"srun: fatal: (?P<reason>SLURM_MEM_PER_CPU.* exclusive|cpus.per.task set by two different.*)",
                ),
                summary="Slurm refused to start srun's step: {reason}.",
                fix="srun can use only what the job has, so compare its options with the #SBATCH lines. If you ran "
                "sbatch inside another job, the SLURM_* variables of that job interfere, so submit from the login "
                "node. `sinfo -o '%P %G %c %m %l'` shows what the partitions offer.",
                effect=Effect.FATAL,
            ),
            Case(
                patterns=(
                    r"^(sbatch|srun|salloc): (error: |fatal: )?"
                    r"(?P<reason>(unrecognized|invalid) option.{0,99}|Invalid (--|numeric|generic|GRES).{0,99}"
                    r"|--.{0,99} mutually exclusive|option .{0,99}requires an argument)",
                ),
                summary="Slurm refused an option: {reason}.",
                fix="Correct the option. `man sbatch` and `man srun` list the options of your cluster's Slurm.",
                effect=Effect.FATAL,
            ),
        ),
        recovery=Recovery.STOP,
        traits=Trait.NO_RANK | Trait.SURVIVABLE,
    ),
}
