"""Giving one line of a log its kind, by regular expressions. The patterns of the causes are in doctor/causes."""

import re
from collections import defaultdict
from functools import cache, lru_cache

from rankwise.doctor.causes import CAUSES
from rankwise.doctor.logs.signs import Kind, Sign

# Warnings that look alarming but also appear in healthy jobs. A healthy verdict lists the names of those in its log.
HARMLESS = {
    "errno 97 (no IPv6)": r"errno: 97 - Address family|The IPv6 network addresses of",
    "an early try to connect": r"client socket (has )?failed to connect to \[.*Connection refused|TCP client.*retrying",
    "a missing NCCL plugin": r"(NET|TUNER|PROFILER|ENV)/Plugin|libnccl-(net|tuner)\S*\.so",
    "a skipped fp16 step": r"[Gg]radient overflow|OVERFLOW!|[Oo]verflow detected",
    "allocator retries": r"(?i)alloc\w*[ _]retries|allocator cache flush|memory (mapping|allocation) failed with OOM",
    "W&B's retries": r"wandb: (\w+ )?(Network error|.*[Rr]etrying)",
    "InfiniBand notices": r"Got (non-fatal )?async.*(client reregistration|port active|GID table|LID change|SM change)",
    "warnings of a possible hang": r" (cause|result in|lead to) .{0,25}\bhang|even freeze",
    "a process group left open": r"process group has NOT been destroyed|destroy_process_group\(\) was not called",
    "find_unused_parameters without need": r"find_unused_parameters=True was specified",
    "DeepSpeed's look at Triton's cache": r"^df: \S+triton\S+ No such file",
    "a failed `conda deactivate`": r"(before|to use) 'conda deactivate'",
    "a look for git's repository": r"^fatal: [Nn]ot a git repository",
    "TensorFlow's notices": r"Unable to register cu\w+ factory|Could not (load dynamic library|find TensorRT)",
    "torchvision's image extension": r"Failed to load image Python extension",
}

# These lines use the same words as some causes, so they are tried before the causes.
LOOKALIKES = {
    Sign.ADVICE: (
        r"^Compile with `?TORCH_USE|^CUDA kernel errors might|^For debugging consider|^Search for `|^frame #\d",
        r"^Exception raised from |^export \w+=|^#SBATCH",
        r"^\+\+* ",  # a command, as `set -x` prints it
        r"(?i)^(sample|generated|generation|prompt|completion)( text| \d+)?: ",  # a model may generate any text
    ),
    Sign.LOST_PEER: (
        r"Error waiting on exit barrier|failed to (shutdown|send a keep-alive heartbeat to) the rendezvous",
    ),
}

# Symptoms, and the landmarks of a job's life. They are tried after the causes.
SIGNS = {
    Sign.TIMEOUT: (
        r"Watchdog caught collective operation timeout|Timed out waiting \d+ ?ms for|failed to pass monitoredBarrier",
        r"[Ll]ast enqueued (NCCL )?work|watchdog got stuck|Heartbeat monitor timed out|Application timeout caused pair",
        r"is setting up NCCL communicator and retrieving(?!.*(reset by|closed|got 0 bytes|Broken))|Socket Timeout",
        r"wait timeout after \d|Wait timeout|clients joined|Timed out initializing process group",
        r"DataLoader timed out after|Operation timed out!|but didn't join collective|dump signal from another rank",
        r"WorkNCCL\(.*before timing out|Waiting in store based barrier",
    ),
    Sign.REQUEUE: (r"DUE TO JOB REQUEUE|Requeued (SLURM )?job",),
    Sign.TIME_WARNING: (
        r"Handling auto-requeue signal",
        r"(?i)(caught|received|handling|got) (signal:? )?(SIG)?USR[12]",
    ),
    Sign.INTERRUPT: (r"KeyboardInterrupt|Received (2|Signals\.SIGINT) death signal|got signal: 2$",),
    Sign.SIGTERM: (
        r"Received (15|1|Signals\.SIG\w+) death signal|SignalException|killed by signal: Terminated|Job step aborted",
        r"tasks? [\d,-]+: Terminated|^Terminated$|SIGTERMException|forcing job termination|Force Terminated",
        r"(?i)(received|caught|got|bypassing) (signal:? )?SIGTERM|\bSIGTERM (received|caught)(?! by PID)",
    ),
    Sign.CLEANUP: (
        r"Sending process \d+ closing signal|Killing subprocess|Terminating process \d+ via|Terminating StepId",
        r"Terminating job step|Unable to shutdown process|exitcode *: -15\b|Signal 15 \(SIGTERM\)",
    ),
    Sign.KILLED: (
        r"killed by signal: Killed|exitcode *: -9\b|Signal 9 \(SIGKILL\)|tasks? [\d,-]+: Killed|\d+ Killed\b|^Killed$",
        r"with signal SIGKILL|terminated with code -9|Signals\.SIGKILL|exited on signal 9",
        r"(?i)exit(ed with)?[ _]?(code|status) ?[=:]? ?(-9|137)\b|return code ?[=:]? ?(-9|137)\b",
    ),
    Sign.CRASHED: (
        r"Segmentation fault|SIGSEGV|SIGBUS|SIGILL|SIGFPE|Bus error|Illegal instruction|exitcode *: -(4|7|8|11)\b",
        r"Floating point exception|double free or corruption|return code = -(4|7|8|11)\b",
    ),
    Sign.EXIT: (
        r"failed \(exitcode: -?\d+\)|ChildFailedError|srun: error: .*tasks? [\d,-]+: |exitcode +: -?[1-9]",
        r"terminated with (code|exit code|signal)|exits with return code|returned non-zero exit status",
        r"(?i)\bexit(ed)?( with)?[ _]?(code|status)[ :=]+-?[1-9]",
        r"ProcessExitedException|DUE TO TASK FAILURE|\bState ?[:=] ?FAILED|^\d[\d_]*[ |](.*[ |])?FAILED([ |]|$)",
        r"sbatch: error|srun: (error: Unable|fatal: )|error: execve\(\)",
    ),
    Sign.ABORT: (r"terminate called |Fatal Python error|Aborted +\(core dumped\)|the entire process down|SIGABRT",),
    Sign.LOST_PEER: (
        r"Connection (reset|closed) by (remote )?peer|Broken ?[Pp]ipe|remote process exited|ncclRemoteError",
        r"Connection was likely closed|[Ff]ailed to recv, got 0 bytes|(recv|send)(Value|Bytes) failed",
        r"Rendezvous(Closed|State|GracefulExit)Error|TCPStore server has shut down|Dist(Network|Store)Error",
        r"Connection(Reset|Refused|Aborted)Error|Socket (closed|unexpectedly closed)|Read error \[",
        r"gloo/transport/tcp/",
    ),
    Sign.NCCL_ERROR: (
        r"NCCL (communicator was aborted|[Ee]rror)|nccl(System|Internal|UnhandledCuda)Error|ncclInvalid",
        r"DistBackendError|found async exception when checking for NCCL errors",
    ),
    Sign.LOST_WORKER: (
        r"DataLoader worker \(pid.*(exited unexpectedly|killed by signal)|Pin memory thread exited|^_?queue\.Empty",
        r"BrokenProcessPool|subprocesses has abruptly died|unable to open shared memory object",
    ),
    Sign.WRITE_ERROR: (r"PytorchStreamWriter failed|unexpected pos \d+ vs|iostream error",),
    Sign.CUDA_ASSERTION: (r"thread: \[[\d, ]+\] Assertion",),
    Sign.CUDA_ERROR: (
        r"device-side assert triggered|CUBLAS_STATUS_(EXECUTION_FAILED|NOT_INIT|ALLOC_FAILED|INTERNAL)",
        r"CUDNN_STATUS_(EXECUTION_FAILED|INTERNAL|NOT_INIT|ALLOC)|unspecified launch failure|CUDA (error: )?unknown",
        r"CUDA-capable device.* busy or unavailable|Illegal --gpu-metrics|thread terminated with exception: CUDA",
    ),
    Sign.WRAPPER: (
        r"ProcessRaisedException|Process \d+ terminated with the following error",
        r"CheckpointException|FailedJobError|UncompletedJobError|RayTaskError",
        r"CellExecutionError|PapermillExecutionError",  # a notebook's own error follows
    ),
    Sign.RESTART: (
        r"will restart worker group",
        r"(?i)restart[_ ]?(count|cnt|number)?[ =#:]+[1-9]|\brestarting (the )?(job|training|run|from|worker)",
        r"(?i)^(?!.*(fail|retry|connect)).*\battempt[ =#:]+([2-9]|[1-9]\d)\b",
    ),
    Sign.RESUME: (
        r"(?i)\bresum(ing|ed|e) (training |run )?(from|at)\b|Restoring states from|Continuing training from",
    ),
    Sign.FINISHED: (
        r"(?i)\b(train(ing)?|run|job|fine-?tuning|pretraining)( \d+)?( has| is| was)? (finished|complete|done|succee)",
        r"(?i)\b(finished|completed|done|end of) training|^(all )?(done|finished)[.!]*$|exits successfully",
        r"`Trainer\.fit` stopped|'train_runtime'|: (finished|stopped) at step \d|\bState ?[:=] ?COMPLETED",
        r"(?i)(?<!Reboot=\d )exit(ed)?( with)?[ _]?(code|status)[ :=]+0\b",  # scontrol shows 0 for a running job
        r"worker group successfully finished|after training is done",
        r"has already taken \d+ steps",
        r"(?i)^(testing|evaluation|inference|experiment|script|program)( is| has)? (finished|complete|done)",
    ),
    Sign.EPILOGUE: (
        r"(?i)^\W*(slurm )?job[ _](statistics|efficiency|summary|epilog|resource usage|usage report)",
        r"(?i)^\W*((\w+ ){0,2}epilog|resource usage (summary|on)|job wall-clock time|cpu efficiency)",
        r"^wandb: (Find logs at|Run history:|Run summary:|You can sync this run)",
    ),
    Sign.START: (
        r"Setting OMP_NUM_THREADS|[Ii]nitializing (distributed|ddp)|Starting with JobEnvironment|Bootstrap ?: Using",
        r"SLURM_JOB_?ID ?[=:]|GPU available: |[Ss]eed set to \d|Setting ds_accelerator|Starting elastic_operator",
        r"(?i)\bjob( id)?:? \d[\d_]*,? (start|on |running)|\bstarting (job|training|run)\b|\bjob start(ed|ing)\b",
        r"(?i)\bworld[ _]size\b",
        r"(?i)\b(loading|loaded|restoring|restored|found) (the )?(\w+ )?(checkpoint|ckpt|model|weights|state)",
    ),
    Sign.BUSY: (
        r"(?i)\b(saving|writing|evaluat|validat|eval\b|tokeni[sz]ing|prepar|preprocess|building|download|upload)",
        r"(?i)\b(generating|sampling|caching|indexing|compiling|checkpointing|copying|exporting|extracting)\b",
        r"Running tokenizer| examples/s|\bMap\b",
    ),
}

PHRASE = re.compile("[a-z][a-z ]+[a-z]")
NOT_LITERAL = re.compile(r"\\.|[a-z][?*]|\?P<\w+>")  # an escape, an optional letter or a group's name
NO_DIGITS = str.maketrans("", "", "0123456789")


def classify(message: str) -> Kind:
    """Return the kind of the first pattern that matches the message."""
    for kind, pattern in _patterns_to_try(message.lower().translate(NO_DIGITS)):
        if pattern.search(message):
            return kind
    return Sign.PLAIN


@cache
def all_patterns() -> list[tuple[Kind, str]]:
    """Return every pattern with its kind, in the order in which they are tried."""
    patterns: list[tuple[Kind, str]] = [(Sign.HARMLESS, pattern) for pattern in HARMLESS.values()]
    for sign, lookalikes in LOOKALIKES.items():
        patterns += [(sign, pattern) for pattern in lookalikes]
    for cause, row in CAUSES.items():
        patterns += [(cause, pattern) for pattern in row.patterns]
        for case in row.cases:
            patterns += [(cause, pattern) for pattern in case.patterns]
    for sign, spellings in SIGNS.items():
        patterns += [(sign, pattern) for pattern in spellings]
    return patterns


@lru_cache(maxsize=2048)
def _patterns_to_try(text: str) -> list[tuple[Kind, re.Pattern[str]]]:
    """Return the patterns that share a phrase with this lower-case text. Trying all of them would be much slower.

    So each alternative of a pattern must contain a word of three letters or more. Write an alternative that has no
    word as a pattern of its own, which is then tried on every line.
    """
    phrases_by_start = _index_phrases()
    starts = {"", *map("".join, zip(text, text[1:], text[2:], strict=False))}
    indices: set[int] = set()
    for start in phrases_by_start.keys() & starts:
        for phrase, indices_of_phrase in phrases_by_start[start].items():
            if phrase in text:
                indices.update(indices_of_phrase)
    return [_compile(index) for index in sorted(indices)]


@cache
def _index_phrases() -> dict[str, dict[str, list[int]]]:
    """Map each phrase, which is a run of letters and spaces, to the indices of the patterns that contain it.

    The phrases are grouped by their first three characters.
    """
    phrases_by_start: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, (_, pattern) in enumerate(all_patterns()):
        phrases = PHRASE.findall(NOT_LITERAL.sub(".", pattern).lower())
        for phrase in phrases or [""]:  # every text contains the empty phrase
            phrases_by_start[phrase[:3]][phrase].append(index)
    return phrases_by_start


@cache
def _compile(index: int) -> tuple[Kind, re.Pattern[str]]:
    kind, pattern = all_patterns()[index]
    return kind, re.compile(pattern)
