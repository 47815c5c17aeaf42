"""The causes that lie in the user's program or data, and the two verdicts that name no fault."""

from rankwise.doctor.causes.cluster import ASK_SLURM
from rankwise.doctor.causes.row import (
    PEER_ERRORS,
    PEERS,
    Cause,
    IfLogHas,
    Recovery,
    Trait,
)
from rankwise.doctor.logs.signs import Sign
from rankwise.verdict import CauseId

ROWS = {
    CauseId.TOKEN_OUT_OF_RANGE: Cause(
        summary="An index is too large for its table. Most likely, a token id is outside the vocabulary.",
        fix="Compare the largest token id in the data, including added tokens, with the number of rows in the "
        "embedding. Check the token file's dtype. A position table that is shorter than the sequence causes the same "
        "error.",
        remarks=(
            IfLogHas(
                r"device-side assert triggered|CUBLAS_STATUS",
                "After a failed assertion, every CUDA call fails. So the traceback may point to an unrelated line.",
            ),
            PEERS,
        ),
        check="Run one batch on the CPU, where an index that is too large gives a clear error.",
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
    CauseId.BAD_INPUT: Cause(
        summary="rankwise found that it cannot use one of the job's settings or files, or its data.",
        fix="Correct this, then run the same command to resume.",
        # It has no patterns, because only rankwise's own jobs give it. See doctor/foreseen.py.
        recovery=Recovery.STOP,
    ),
    CauseId.USER_EXCEPTION: Cause(
        summary="The program raised an exception.",
        fix="Fix the error in this traceback.",
        hints=(
            IfLogHas(
                r"probability tensor contains either",
                "The probabilities for sampling hold inf or nan, so check the logits, the mask and the temperature.",
            ),
            IfLogHas(
                r"device-side assert triggered|illegal memory access",
                "CUDA reports errors late, so run with CUDA_LAUNCH_BLOCKING=1 to see the right line.",
            ),
            IfLogHas(
                r"PermissionError: .*: '(?P<path>[^'\n]{1,200})'",
                "You have no permission for {path}. Check the path, and any variable in it that may be empty.",
            ),
            IfLogHas(
                r"api_key not configured|No API key configured",
                "Run `wandb login` on the login node, or export WANDB_MODE=offline.",
            ),
            IfLogHas(
                r"TypeError: [\w.]*[A-Z][\w.]*\(\) got an unexpected keyword|AttributeError: module '\w+",
                "If this name comes from a package, the code may be written for another version of it.",
            ),
            IfLogHas(r"sys\.argv.*\n(.*\^\n)?IndexError", "The script gave the program too few arguments."),
            IfLogHas(r"EOF when reading a line|BdbQuit", "A job has no keyboard, so remove input() and breakpoint()."),
            IfLogHas(PEER_ERRORS, "With `srun --kill-on-bad-exit=1`, the other ranks exit at once instead of waiting."),
        ),
        remarks=(PEERS,),
        check="`python -X faulthandler` prints a traceback even when a process crashes.",
        # It has no patterns. Any traceback that fits no other cause counts.
        recovery=Recovery.STOP,
        traits=Trait.FROM_DEFAULTS | Trait.GENERAL,
    ),
    CauseId.UNKNOWN: Cause(
        summary="The log shows only symptoms, not their cause.",
        fix=ASK_SLURM,
        remarks=(IfLogHas(PEER_ERRORS, "A timeout or a closed connection shows that something failed, but not what."),),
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
