"""The facts about one rank's training step that the estimates of memory, launches and time depend on."""

from dataclasses import dataclass

from rankwise.model.measured import MeasuredModel, ModelFacts
from rankwise.model.shape import Shape

# The bytes of one number.
FP32 = 4
BF16 = 2


@dataclass(frozen=True, kw_only=True)
class StepSpec:
    """`layout.describe_step` builds this from the settings and a layout."""

    shape: ModelFacts
    device: str
    seq_len: int
    tokens: int  # in one micro-step, which is one forward and backward pass
    micro_steps: int
    ranks: int
    is_sharded: bool  # FSDP or HSDP, also with a single shard
    shards: int  # 1 under DDP
    bf16: bool
    reduce_bf16: bool
    recompute: bool
    compiled: bool
    keep_weights: bool
    keep_gradients: bool

    @property
    def replicas(self) -> int:
        return self.ranks // self.shards

    @property
    def accumulates(self) -> bool:
        """Whether the step adds up the gradients of several micro-steps."""
        return self.micro_steps > 1

    @property
    def uses_buckets(self) -> bool:
        """Whether DDP copies the gradients into buckets, to add them up or to exchange them."""
        return self.accumulates or self.ranks > 1

    @property
    def element_bytes(self) -> int:
        """The bytes of a number in a matmul."""
        return BF16 if self.bf16 else FP32

    @property
    def gathered_bytes(self) -> int:
        """The bytes of a number in a weight that FSDP has gathered, and in its gradient."""
        if isinstance(self.shape, MeasuredModel) and not self.shape.works_in_bf16:
            return FP32
        return self.element_bytes

    @property
    def reduced_bytes(self) -> int:
        """The bytes of a number in a gradient that the ranks exchange."""
        return BF16 if self.reduce_bf16 else FP32

    @property
    def parameters_per_block(self) -> float:
        return self.shape.block_parameters / self.shape.layers

    @property
    def decoder(self) -> Shape:
        """The shape, for the formulas that hold only for the built-in decoder."""
        assert isinstance(self.shape, Shape)
        return self.shape

    @property
    def linear_parameters(self) -> int:
        """The parameters of which DDP can keep a bf16 copy. A tied head has none, because it is the embedding."""
        if self.decoder.tie_embeddings:
            return self.decoder.block_parameters
        return self.decoder.block_parameters + self.decoder.head_parameters


def count_trained(shape: ModelFacts) -> int:
    """Count the parameters that are not frozen."""
    return shape.parameters if isinstance(shape, Shape) else shape.trained_parameters
