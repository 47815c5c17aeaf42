"""The causes in which a file cannot be written or loaded."""

from rankwise.doctor.causes.row import PEERS, Case, Cause, IfLogHas, Recovery, Trait
from rankwise.doctor.logs.signs import Sign
from rankwise.verdict import CauseId

ROWS = {
    CauseId.DISK_FULL: Cause(
        summary="A write failed because the disk or the quota is full.",
        fix="Check your quotas for both bytes and files, and keep fewer checkpoints. The last checkpoint may be "
        "incomplete. To prevent that, write each one under a temporary name and then rename it.",
        hints=(
            IfLogHas(
                r"(quota exceeded|space left on device).{0,40}/\.cache/",
                "The file is in a cache in your home folder. HF_HOME and XDG_CACHE_HOME move such caches elsewhere.",
            ),
        ),
        remarks=(
            IfLogHas(r"unexpected pos", "'unexpected pos' appears when PyTorch closes the incomplete file."),
            PEERS,
        ),
        check="Check your disk quotas, for both bytes and files.",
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
        remarks=(PEERS,),
        # It has no patterns, because only an exception counts. See logs/exceptions.py.
        recovery=Recovery.RESTART,
    ),
    CauseId.FILE_SYSTEM_ERROR: Cause(
        summary="The file system could not read or write a file. On a shared disk, this is usually temporary.",
        fix="Resume from the last checkpoint. If it happens again, send these lines to the admins.",
        remarks=(PEERS,),
        # It has no patterns, because only an exception counts. See logs/exceptions.py.
        recovery=Recovery.RESTART,
    ),
    CauseId.FOLDER_LOST: Cause(
        summary="The job's folder was moved, deleted or replaced, so the job ended without writing there any more.",
        fix="If you still have the folder, run the same command with its new name to resume.",
        # It has no patterns, because only rankwise's own jobs give it.
        recovery=Recovery.STOP,
    ),
    CauseId.DATA_CHANGED: Cause(
        summary="A token file has changed while the job was running, or does not match its checksum.",
        fix="Restore the file, then run the same command to resume. Make new tokens in a new folder.",
        # It has no patterns, because only rankwise's own jobs give it.
        recovery=Recovery.STOP,
    ),
    CauseId.CORRUPT_CHECKPOINT: Cause(
        summary="The checkpoint that the job tried to load is incomplete or damaged.",
        fix="Move this checkpoint away, and resume from the newest complete one. Write each checkpoint under a "
        "temporary name and then rename it. Never overwrite the only copy.",
        symptoms="Every requeue will fail in the same way.",
        remarks=(PEERS,),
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
        fix="Build the model with the settings that it had when the checkpoint was saved, or load the checkpoint that "
        "belongs to these settings.",
        hints=(
            IfLogHas(r"size mismatch for (?P<name>[\w.]{1,200}):", "The shape of {name} differs."),
            IfLogHas(
                r"key\(s\) in state_dict: \"(?P<prefix>module\.|_orig_mod\.)",
                "The names on one side start with '{prefix}', which DDP or torch.compile adds. Save and load the "
                "model without that wrapper.",
            ),
        ),
        remarks=(PEERS,),
        patterns=(
            r"Error\(s\) in loading state_dict|size mismatch for \S+: copying a param",
            r"Missing key in checkpoint state_dict|Size mismatch between saved|Trying to set a tensor of shape",
            r"You set `ignore_mismatched_sizes` to `False`",
        ),
        cases=(
            Case(
                patterns=(r"loaded state dict (contains a parameter group|has a different number of parameter)",),
                summary="The checkpoint's optimizer had other parameters than this one. The file is not damaged.",
            ),
            Case(
                patterns=(r"The checkpoint being loaded used a DP world size of (?P<size>\d+)",),
                summary="DeepSpeed saved the checkpoint with {size} processes, and this job has another number.",
                fix="Resume with {size} processes, or convert the checkpoint to DeepSpeed's universal format.",
            ),
            Case(
                patterns=(r"Weights only load failed|WeightsUnpickler error: Unsupported (global|class)",),
                summary="The checkpoint holds Python objects besides tensors, which torch.load refuses since torch "
                "2.6. "
                "The file is not damaged.",
                fix="If you trust the file, call torch.load with weights_only=False. Or allow the classes that the "
                "error names, with torch.serialization.add_safe_globals.",
            ),
        ),
        recovery=Recovery.STOP,
        traits=Trait.SURVIVABLE | Trait.STARTUP_ONLY,
    ),
}
