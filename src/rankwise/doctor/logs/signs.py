"""What a line of a log can say. A line either names a cause, or it is one of the signs below."""

from enum import StrEnum, auto

from rankwise.verdict import CauseId


class Sign(StrEnum):
    """The kind of a line that names no cause."""

    # Lines that show no problem.
    PLAIN = auto()  # no pattern matches it
    HARMLESS = auto()  # a warning that healthy jobs print too
    ADVICE = auto()  # a hint, a command or a sample of text, which may quote any error
    FRAME = auto()  # a part of a traceback other than its exception: a file name, source code or more of the message
    CLEANUP = auto()  # a launcher stops its remaining processes

    # An error after which the job may have continued, such as a failed `module load`. See setbacks.py.
    SETBACK = auto()

    # Symptoms: something failed, but the line does not say why.
    KILLED = auto()  # a process got SIGKILL
    CRASHED = auto()  # a segmentation fault or a similar signal
    EXIT = auto()  # a process exited with an error status
    ABORT = auto()
    TIMEOUT = auto()
    LOST_PEER = auto()  # the connection to another process was closed
    LOST_WORKER = auto()  # a data loader's worker died
    NCCL_ERROR = auto()
    CUDA_ERROR = auto()
    CUDA_ASSERTION = auto()
    WRITE_ERROR = auto()  # a checkpoint could not be written
    LAUNCHER_ERROR = auto()  # an exception in torchrun, accelerate or deepspeed, and not in the program
    WRAPPER = auto()  # an exception that only reports another exception

    # The job was told to stop.
    SIGTERM = auto()
    INTERRUPT = auto()  # Ctrl-C
    TIME_WARNING = auto()  # Slurm's early signal before the time limit
    REQUEUE = auto()

    # Landmarks of the job's life.
    START = auto()
    RESTART = auto()
    RESUME = auto()
    BUSY = auto()  # work other than a training step, such as saving or evaluating
    FINISHED = auto()
    EPILOGUE = auto()  # a report that Slurm or W&B prints after the program has exited, whether or not it failed

    # Lines that rankwise's supervisor printed.
    NEW_ATTEMPT = auto()
    VERDICT = auto()  # the first line of a verdict
    OWN_MESSAGE = auto()  # any other line


Kind = CauseId | Sign
