"""The causes that lie in the user's program or data, and the two verdicts that name no fault."""

from rankwise.doctor.causes.row import PEERS, Cause, Recovery, Trait
from rankwise.doctor.logs.signs import Sign
from rankwise.verdict import CauseId

ROWS = {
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
