"""The groups of line kinds that several modules use. The causes in a group come from their traits."""

from rankwise.doctor.causes import CAUSES, Trait, causes_with
from rankwise.doctor.logs.signs import Kind, Sign

Kinds = frozenset[Kind]

# An error that can be the cause of a failure.
FAULTS: Kinds = frozenset(CAUSES) - causes_with(Trait.EXTERNAL) - causes_with(Trait.NOT_A_FAULT)
CONNECTION_FAULTS: Kinds = causes_with(Trait.CONNECTION)
SURVIVABLE_FAULTS: Kinds = causes_with(Trait.SURVIVABLE)
GENERAL_FAULTS: Kinds = causes_with(Trait.GENERAL)

# Slurm or a person stopped the job.
STOPS: Kinds = causes_with(Trait.EXTERNAL) | {Sign.REQUEUE}
SCHEDULED_STOPS: Kinds = causes_with(Trait.SCHEDULED)

# The program reports a signal.
SIGNALS: Kinds = frozenset({Sign.SIGTERM, Sign.INTERRUPT, Sign.TIME_WARNING})

# A process is dead.
DEATHS: Kinds = frozenset({Sign.KILLED, Sign.CRASHED, Sign.EXIT})

# Something failed, but the line does not say why.
SYMPTOMS: Kinds = DEATHS | {
    Sign.ABORT,
    Sign.TIMEOUT,
    Sign.LOST_PEER,
    Sign.LOST_WORKER,
    Sign.NCCL_ERROR,
    Sign.CUDA_ERROR,
    Sign.CUDA_ASSERTION,
    Sign.WRITE_ERROR,
    Sign.LAUNCHER_ERROR,
    Sign.WRAPPER,
}

ERRORS: Kinds = FAULTS | SYMPTOMS
