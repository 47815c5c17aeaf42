"""The lines that matter without naming a cause: false alarms, symptoms, and the landmarks of a job's life."""

import re
from functools import cache, lru_cache

from rankwise.doctor.causes import CAUSES
from rankwise.verdict import CauseId

# Alarming, and seen in jobs that are fine. A healthy verdict lists the names of those that it met.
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
}

# Read before the causes, whose words they share.
LOOKALIKES = {
    "advice": (
        r"^Compile with `?TORCH_USE|^CUDA kernel errors might|^For debugging consider|^Search for `|^frame #\d",
        r"^Exception raised from |^export \w+=|^\+\+* |^#SBATCH",
        r"(?i)^(sample|generated|generation|prompt|completion)( text| \d+)?: ",  # a model may write anything
    ),
    "peer": (r"Error waiting on exit barrier|failed to (shutdown|send a keep-alive heartbeat to) the rendezvous",),
}

SIGNS = {
    "timeout": (
        r"Watchdog caught collective operation timeout|Timed out waiting \d+ ?ms for|failed to pass monitoredBarrier",
        r"[Ll]ast enqueued (NCCL )?work|watchdog got stuck|Heartbeat monitor timed out|Application timeout caused pair",
        r"is setting up NCCL communicator and retrieving(?!.*(reset by|closed|got 0 bytes|Broken))|Socket Timeout",
        r"wait timeout after \d|Wait timeout|clients joined|Timed out initializing process group",
        r"DataLoader timed out after|Operation timed out!|but didn't join collective|dump signal from another rank",
        r"WorkNCCL\(.*before timing out|Waiting in store based barrier",
    ),
    "requeue": (r"DUE TO JOB REQUEUE|Requeued (SLURM )?job",),
    "warned": (r"Handling auto-requeue signal", r"(?i)(caught|received|handling|got) (signal:? )?(SIG)?USR[12]"),
    "interrupt": (r"KeyboardInterrupt|Received (2|Signals\.SIGINT) death signal|got signal: 2$",),
    "term": (
        r"Received (15|1|Signals\.SIG\w+) death signal|SignalException|killed by signal: Terminated|Job step aborted",
        r"tasks? [\d,-]+: Terminated|^Terminated$|SIGTERMException|forcing job termination|Force Terminated",
        r"(?i)(received|caught|got|bypassing) (signal:? )?SIGTERM|\bSIGTERM (received|caught)(?! by PID)",
    ),
    "cleanup": (
        r"Sending process \d+ closing signal|Killing subprocess|Terminating process \d+ via|Terminating StepId",
        r"Terminating job step|Unable to shutdown process|exitcode *: -15\b|Signal 15 \(SIGTERM\)",
    ),
    "killed": (
        r"killed by signal: Killed|exitcode *: -9\b|Signal 9 \(SIGKILL\)|tasks? [\d,-]+: Killed|\d+ Killed\b|^Killed$",
        r"with signal SIGKILL|terminated with code -9|Signals\.SIGKILL|exited on signal 9",
        r"(?i)exit(ed with)?[ _]?(code|status) ?[=:]? ?(-9|137)\b|return code ?[=:]? ?(-9|137)\b",
    ),
    "crashed": (
        r"Segmentation fault|SIGSEGV|SIGBUS|SIGILL|SIGFPE|Bus error|Illegal instruction|exitcode *: -(4|7|8|11)\b",
        r"Floating point exception|double free or corruption|return code = -(4|7|8|11)\b",
    ),
    "exit": (
        r"failed \(exitcode: -?\d+\)|ChildFailedError|srun: error: .*tasks? [\d,-]+: |exitcode +: -?[1-9]",
        r"terminated with (code|exit code|signal)|exits with return code|returned non-zero exit status",
        r"(?i)\bexit(ed)?( with)?[ _]?(code|status)[ :=]+-?[1-9]",
        r"ProcessExitedException|DUE TO TASK FAILURE|\bState ?[:=] ?FAILED|^\d[\d_]*[ |](.*[ |])?FAILED([ |]|$)",
        r"sbatch: error|srun: (error|fatal): Unable|slurmstepd.*execve\(\)",
    ),
    "shell": (r": command not found|can't open file '|line \d+: .*(No such file or directory|Permission denied)",),
    "abort": (r"terminate called |Fatal Python error|Aborted +\(core dumped\)|the entire process down|SIGABRT",),
    "peer": (
        r"Connection (reset|closed) by (remote )?peer|Broken ?[Pp]ipe|remote process exited|ncclRemoteError",
        r"Connection was likely closed|[Ff]ailed to recv, got 0 bytes|(recv|send)(Value|Bytes) failed",
        r"Rendezvous(Closed|State|GracefulExit)Error|TCPStore server has shut down|Dist(Network|Store)Error",
        r"Connection(Reset|Refused|Aborted)Error|Socket (closed|unexpectedly closed)|Read error \[",
        r"gloo/transport/tcp/",
    ),
    "nccl": (
        r"NCCL (communicator was aborted|[Ee]rror)|nccl(System|Internal|UnhandledCuda)Error|ncclInvalid",
        r"DistBackendError|found async exception when checking for NCCL errors",
    ),
    "worker": (
        r"DataLoader worker \(pid.*(exited unexpectedly|killed by signal)|Pin memory thread exited|^_?queue\.Empty",
        r"BrokenProcessPool|subprocesses has abruptly died|unable to open shared memory object",
    ),
    "write": (r"PytorchStreamWriter failed|unexpected pos \d+ vs|iostream error",),
    "assertion": (r"thread: \[[\d, ]+\] Assertion",),
    "cuda": (
        r"device-side assert triggered|CUBLAS_STATUS_(EXECUTION_FAILED|NOT_INIT|ALLOC_FAILED|INTERNAL)",
        r"CUDNN_STATUS_(EXECUTION_FAILED|INTERNAL|NOT_INIT|ALLOC)|unspecified launch failure|CUDA (error: )?unknown",
        r"CUDA-capable device.* busy or unavailable|Illegal --gpu-metrics|thread terminated with exception: CUDA",
    ),
    # Exceptions that only carry another one.
    "wrapper": (
        r"ProcessRaisedException|Process \d+ terminated with the following error",
        r"CheckpointException|FailedJobError|UncompletedJobError|RayTaskError",
    ),
    "restart": (
        r"will restart worker group",
        r"(?i)restart[_ ]?(count|cnt|number)?[ =#:]+[1-9]|\brestarting (the )?(job|training|run|from|worker)",
        r"(?i)^(?!.*(fail|retry|connect)).*\battempt[ =#:]+([2-9]|[1-9]\d)\b",
    ),
    "resume": (r"(?i)\bresum(ing|ed|e) (training |run )?(from|at)\b|Restoring states from|Continuing training from",),
    "finished": (
        r"(?i)\b(train(ing)?|run|job|fine-?tuning|pretraining)( \d+)?( has| is| was)? (finished|complete|done|succee)",
        r"(?i)\b(finished|completed|done|end of) training|^(all )?(done|finished)[.!]*$|exits successfully",
        r"`Trainer\.fit` stopped|'train_runtime'|: (finished|stopped) at step \d|\bState ?[:=] ?COMPLETED",
        r"(?i)exit(ed)?( with)?[ _]?(code|status)[ :=]+0\b|worker group successfully finished|after training is done",
        r"has already taken \d+ steps",
    ),
    "start": (
        r"Setting OMP_NUM_THREADS|[Ii]nitializing (distributed|ddp)|Starting with JobEnvironment|Bootstrap ?: Using",
        r"SLURM_JOB_?ID ?[=:]|GPU available: |[Ss]eed set to \d|Setting ds_accelerator|Starting elastic_operator",
        r"(?i)\bjob( id)?:? \d[\d_]*,? (start|on |running)|\bstarting (job|training|run)\b|\bjob start(ed|ing)\b",
        r"(?i)\bworld[ _]size\b",
        r"(?i)\b(loading|loaded|restoring|restored|found) (the )?(\w+ )?(checkpoint|ckpt|model|weights|state)",
    ),
    "busy": (
        r"(?i)\b(saving|writing|evaluat|validat|eval\b|tokeni[sz]ing|prepar|preprocess|building|download|upload)",
        r"(?i)\b(generating|sampling|caching|indexing|compiling|checkpointing|copying|exporting|extracting)\b",
        r"Running tokenizer| examples/s|\bMap\b",
    ),
}

ENDINGS = frozenset(
    {CauseId.TIME_LIMIT, CauseId.PREEMPTED, CauseId.CANCELLED, "requeue"}
)  # the job was ended from outside
DEATHS = frozenset({"killed", "crashed", "exit"})
SYMPTOMS = DEATHS | {"abort", "timeout", "peer", "nccl", "worker", "write", "cuda", "assertion", "shell", "wrapper"}
SIGNALS = frozenset({"term", "interrupt", "warned"})
FAULTS = frozenset(CAUSES) - ENDINGS - {CauseId.UNKNOWN, CauseId.HEALTHY}

PATTERNS = [
    *(("harmless", pattern) for pattern in HARMLESS.values()),
    *((kind, pattern) for kind, patterns in LOOKALIKES.items() for pattern in patterns),
    *((cause, pattern) for cause, row in CAUSES.items() for pattern in row.patterns),
    *((kind, pattern) for kind, patterns in SIGNS.items() for pattern in patterns),
]
NO_DIGITS = str.maketrans("", "", "0123456789")


def kind_of(message: str) -> str:
    """A cause's id, a key of the tables above, "harmless", or nothing."""
    for kind, pattern in _candidates(message.lower().translate(NO_DIGITS)):
        if pattern.search(message):
            return kind
    return ""


def clues(pattern: str) -> list[str]:
    """Words in lower case, of which every match holds at least one. Looking for them is far cheaper than matching."""
    flat = re.sub(r"\\.|\[\^?\]?(?:\\.|[^]])*\]|\(\?i\)", ".", pattern)
    while nested := re.search(r"\([^()]*\([^()]*\)", flat):
        start = flat.rindex("(", 0, nested.end())
        flat = f"{flat[:start]}.{flat[nested.end() :]}"
    groups: list[str] = []

    def set_aside(group: re.Match[str]) -> str:
        groups.append(group[1])
        return "." if group[1].startswith("?") else chr(0xE000 + len(groups) - 1)

    found = []
    for branch in _required(re.sub(r"\(([^()]*)\)", set_aside, flat)).split("|"):
        choices = [_required(groups[ord(mark) - 0xE000]).split("|") for mark in branch if mark >= "\ue000"]
        options = [[_longest_words(text) for text in texts] for texts in ([branch], *choices)]
        found += max(options, key=lambda words: min(map(len, words)))
    return found


def _required(flat: str) -> str:
    return re.sub(r".(?:[?*]|\{[^}]*\})", ".", flat)


def _longest_words(text: str) -> str:
    return max(re.findall(r"[a-z _:/'-]+", text.lower()), key=len, default="")


@lru_cache(maxsize=2048)
def _candidates(shape: str) -> list[tuple[str, re.Pattern[str]]]:
    rows = sorted({row for clue, row in _all_clues() if clue in shape})
    return [(PATTERNS[row][0], _compiled(row)) for row in rows]


@cache
def _all_clues() -> list[tuple[str, int]]:
    return [(clue, row) for row, (_, pattern) in enumerate(PATTERNS) for clue in clues(pattern)]


@cache
def _compiled(row: int) -> re.Pattern[str]:
    return re.compile(PATTERNS[row][1])
