"""The causes in which a file cannot be written or loaded."""

from rankwise.doctor.causes.row import PEERS, Cause, Recovery, Trait
from rankwise.doctor.logs.signs import Sign
from rankwise.verdict import CauseId

ROWS = {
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
    CauseId.COMPILE_CACHE: Cause(
        summary="A file in the compiler's cache was missing or half written. This happens when processes share the "
        "cache on a network disk. Your code is not the cause.",
        fix="Keep the caches on each node's own disk: export TRITON_CACHE_DIR=/tmp/$USER/triton and "
        "TORCHINDUCTOR_CACHE_DIR=/tmp/$USER/inductor in the job script.",
        recovery=Recovery.RESTART,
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
    CauseId.CHECKPOINT_MISMATCH: Cause(
        summary="The checkpoint does not fit the model that loads it. The file is not damaged.",
        fix="Build the model with the settings that it had when the checkpoint was saved, or load the checkpoint "
        "that belongs to these settings.",
        recovery=Recovery.STOP,
    ),
}
