"""What one row of the table of causes holds."""

from dataclasses import dataclass
from enum import Enum, Flag, auto

from rankwise.doctor.logs.signs import Sign
from rankwise.verdict import CauseId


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
    SURVIVABLE = auto()  # a job often continues after it, so its line counts only as an exception or a fatal case
    GENERAL = auto()  # a program may also raise it because something else has failed


class Effect(Enum):
    """What a line that is not an exception does to the job. It matters only for a SURVIVABLE cause."""

    SETBACK = auto()  # the job may continue, as a shell does after a command has failed
    FATAL = auto()  # the program did not start, or has exited
    LOST_OPTIONS = auto()  # the program ran, but without some of its options


@dataclass(frozen=True, kw_only=True)
class Case:
    """One form of a cause, with its own texts. In these, `{name}` stands for the pattern's group with that name."""

    patterns: tuple[str, ...]
    summary: str | None = None  # by default, that of the cause
    fix: str | None = None  # by default, that of the cause
    effect: Effect = Effect.SETBACK
    explains: tuple[CauseId, ...] = ()  # the faults that a job may meet later because it continued after this


@dataclass(frozen=True)
class IfLogHas:
    """A sentence that a verdict includes only if its log matches the pattern. It may use the pattern's groups."""

    pattern: str
    text: str


@dataclass(frozen=True, kw_only=True)
class Cause:
    summary: str  # what happened
    fix: str
    hints: tuple[IfLogHas, ...] = ()  # are added to the fix
    symptoms: str = ""  # why the other errors in the log are not the cause
    remarks: tuple[IfLogHas, ...] = ()  # are added to the symptoms
    check: str = ""  # how to find out whether this is the cause, when it is only a suspect
    # Regular expressions for one line of a log. The first row that matches wins, and the rules then decide whether
    # that line ended the job. A cause without patterns or cases is found by a rule that compares lines.
    patterns: tuple[str, ...] = ()
    cases: tuple[Case, ...] = ()  # more patterns; the first case that matches gives the verdict its texts
    recovery: Recovery
    secondary: bool = False  # it is often only the effect of a fault on another node
    traits: Trait = Trait.NONE
    # What a process prints when it dies of this cause. Such a line often has the rank that the cause's line lacks.
    echoes: tuple[Sign, ...] = ()


# How bash and sh start an error, with or without the number of the script's line.
SHELL = r"(?:\S+: (?:(?:eval: |-c: )?(?:line|ligne|Zeile) )?\d+ ?: |\S*sh: )"
NO_COMMAND = r"(?:[Cc]ommand not found|not found$|commande introuvable|(?:Kommando|Befehl) nicht gefunden)"
PEER_ERRORS = (
    r"Watchdog caught|Timed out waiting|(reset|closed) by (remote )?peer|remote process exited|ncclRemoteError"
    r"|Connection was likely closed|client socket has timed out|clients joined"
)
PEERS = IfLogHas(PEER_ERRORS, "The other ranks timed out or lost their connections because this rank had exited.")
SIGNALS = IfLogHas(
    r"SignalException|death signal|signal: Terminated|tasks? [\d,-]+: Terminated",
    "The errors about signals and terminated processes are normal effects of Slurm's SIGTERM.",
)
WAITING = IfLogHas(PEER_ERRORS, "The ranks that report an error were only waiting. The network is not the cause.")
