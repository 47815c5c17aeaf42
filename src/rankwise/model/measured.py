"""What a trial step has found out about a run that is not stock. Reading it needs no torch and runs no user's code."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import TypeAdapter, ValidationError

from rankwise.core import files
from rankwise.errors import UserError, ignore
from rankwise.model.shape import Shape

TRIAL_FORMAT = 1

# With "autocast" the weights are fp32 and the matmuls bf16, as under DDP. With "bf16" both are bf16.
Arithmetic = Literal["fp32", "autocast", "bf16"]


class Moment(NamedTuple):
    """What a forward and backward pass holds at one moment, apart from the weights and the optimizer's state."""

    activations: int  # bytes for each token
    logits: int  # bytes for each token
    casts: int  # bytes of the bf16 copies that autocast has made of weights
    scratch: int  # bytes that do not grow with the micro-batch. Most are gradients that are being computed
    block_gradients: int  # the parameters inside the blocks whose gradient is complete
    other_gradients: int  # the same for the parameters outside the blocks
    arriving: int  # the parameters whose gradient has just been computed, and is still part of `scratch`
    in_block: int  # 1 while a block computes, else 0
    in_chunked_loss: int  # 1 while the loss holds a chunk of the logits, which `logits` leaves out


@dataclass(frozen=True, kw_only=True)
class MemoryProfile:
    """The moments at which the peak of memory can be, for one way to compute."""

    device: str
    arithmetic: Arithmetic
    recompute: bool
    compiled: bool
    moments: tuple[Moment, ...]


@dataclass(frozen=True, kw_only=True)
class MeasuredOptimizer:
    """The memory of the optimizer in optim.code, for the complete model."""

    is_elementwise: bool  # if not, every rank holds all of it
    state_bytes: int
    workspace_bytes: dict[str, int]  # the temporary tensors of an update, by device


@dataclass(frozen=True, kw_only=True)
class MeasuredModel:
    """Stands in for a `Shape`, and shares its names where they mean the same."""

    arch: str  # the name of the model's class
    vocab: int
    context: int
    parameters: int = 0  # 0 if the model could not be built
    trained_parameters: int = 0
    block_parameters: int = 0
    flops: int = 0  # of the forward and backward pass, for one token at the run's sequence length
    blocks: tuple[str, ...] = ()  # the paths of the modules that can be sharded, compiled and recomputed one by one
    builds_empty: bool = False  # whether the model can be built without memory for its weights
    has_plain_head: bool = False  # whether a transformers model's logits are just its last hidden state times a matrix
    separates_chats: bool = False  # whether chats that share a row cannot see each other. Never so for a user's class
    figures: tuple[str, ...] = ()  # the names of the further numbers that the user's loss returns

    has_run: bool = False  # False if the code needs a GPU that the trial did not have. The job then repeats the trial
    needs_gpu: str | None = None  # the place at which the code asks for a GPU
    why_not_sharded: str | None = None  # why some or all of the model is not among `blocks`
    warnings: tuple[str, ...] = ()
    why_not_on_chats: str | None = None  # why the user's loss fails on targets that are not trained
    warning_on_chats: str | None = None

    # Only `plan` reads the rest.
    works_in_bf16: bool = True  # if not, FSDP gathers the weights in fp32, and autocast makes the matmuls bf16
    trained_block_parameters: int = 0
    narrow_parameters: int = 0  # the frozen ones that a run in bf16 keeps only in bf16
    largest_trained: int = 0  # the size of the largest trained parameter
    hidden_matrices: tuple[tuple[int, int, int], ...] = ()  # rows, columns and count of the matrices that Muon takes
    buffer_bytes: int = 0
    stored_buffer_bytes: int = 0
    operations: int = 0  # that launch a kernel, in one forward and backward pass
    matmuls: int = 0  # among those
    profiles: tuple[MemoryProfile, ...] = ()
    optimizer: MeasuredOptimizer | None = None
    why_memory_is_unknown: str | None = None

    @property
    def layers(self) -> int:
        """The number of parts that FSDP gathers one by one."""
        return max(1, len(self.blocks))

    def flops_per_token(self, seq_len: int) -> int:
        """Return the FLOPs that were measured. `seq_len` must be that of the run."""
        return self.flops


ModelFacts = Shape | MeasuredModel


def separates_chats(facts: ModelFacts) -> bool:
    """Tell whether several chats may share a row of this model."""
    return isinstance(facts, Shape) or facts.separates_chats


@dataclass(frozen=True)
class TrialResult:
    """The content of a run's trial.json."""

    key: str  # a hash of the settings and the code that were tried
    model: MeasuredModel

    def write(self, file: Path) -> None:
        """Store the result."""
        files.write_json(file, {"format": TRIAL_FORMAT, **asdict(self)})


def read_trial(file: Path) -> TrialResult | None:
    """Return a stored result, or None if it is missing or damaged. The trial can always be repeated."""
    with ignore(OSError, UserError, ValidationError):
        return TypeAdapter(TrialResult).validate_python(files.read_manifest(file, TRIAL_FORMAT))
    return None
