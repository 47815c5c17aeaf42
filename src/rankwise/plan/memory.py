"""Counts the bytes of one rank's tensors at the peak of a step.

The peak is at one of five moments: in the loss, in the backward pass of the last block or of the first block, at the
end of the backward pass, or in the optimizer. `benchmarks/estimate.py` compares the count with the real step.
"""

from dataclasses import dataclass

from rankwise.core.architectures import NormPlacement, QkNorm
from rankwise.model.shape import MAX_PLAIN_ATTENTION_LENGTH, VOCAB_ALIGNMENT, chunk_tokens
from rankwise.plan.step import BF16, FP32, StepSpec

# The trainer takes the sizes of its buffers from here, so that the estimate always agrees with it.
# The optimizers update this many elements at a time. A GPU needs few launches, and a CPU needs them to fit its cache.
UPDATE_ELEMENTS = {"cuda": 2**25, "cpu": 2**22}
BUCKET_ELEMENTS = 6 * 2**20  # DDP all-reduces at least this many gradients together


@dataclass(frozen=True)
class Memory:
    """The bytes of a rank's tensors at one moment."""

    weights: float  # with their bf16 copies, and the blocks that FSDP has gathered
    gradients: float
    optimizer: float
    activations: float
    logits: float

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.logits


@dataclass(frozen=True, kw_only=True)
class _BytesByMoment:
    """The bytes of one kind of tensor, at each moment at which the peak can be."""

    loss: float
    last_block: float
    first_block: float
    end: float
    optimizer: float


def estimate_peak(step: StepSpec, *, optimizer_state: float, optimizer_workspace: float) -> Memory:
    """Return the bytes at the fullest moment of a step. The optimizer's bytes are those of one rank."""
    if step.is_sharded:
        weights = _sharded_weights(step)
        gradients = _sharded_gradients(step)
    else:
        weights = _replicated_weights(step)
        gradients = _replicated_gradients(step)
    activations = _activations(step)
    updating = optimizer_state + optimizer_workspace
    moments = [
        Memory(weights.loss, gradients.loss, optimizer_state, activations.loss, chunk_of_logits_bytes(step)),
        Memory(weights.last_block, gradients.last_block, optimizer_state, activations.last_block, logits=0),
        Memory(weights.first_block, gradients.first_block, optimizer_state, activations.first_block, logits=0),
        Memory(weights.end, gradients.end, optimizer_state, activations.end, logits=0),
        Memory(weights.optimizer, gradients.optimizer, updating, activations.optimizer, logits=0),
    ]
    return max(moments, key=lambda moment: moment.total)


def _replicated_weights(step: StepSpec) -> _BytesByMoment:
    """Count the weights under DDP: all of them in fp32, and their bf16 copies."""
    shape = step.decoder
    permanent = FP32 * shape.parameters
    one_block_cast = 0.0
    saved_casts = 0
    if step.bf16 and step.keep_weights:
        permanent += BF16 * step.linear_parameters
    elif step.bf16:
        one_block_cast = BF16 * step.parameters_per_block
        if not step.compiled and not step.recompute:  # autocast saves each cast for the backward pass
            saved_casts = BF16 * shape.block_parameters

    head_cast = 0
    head_has_copy = step.keep_weights and not shape.tie_embeddings
    if step.bf16 and not head_has_copy:
        head_cast = BF16 * shape.head_parameters
    return _BytesByMoment(
        loss=permanent + saved_casts + head_cast + _padded_head_bytes(step),
        last_block=permanent + saved_casts + one_block_cast,
        first_block=permanent + one_block_cast,
        end=permanent,
        optimizer=permanent,
    )


def _replicated_gradients(step: StepSpec) -> _BytesByMoment:
    """Count the gradients under DDP."""
    if step.accumulates:
        return _replicated_accumulated_gradients(step)
    shape = step.decoder
    head = shape.head_parameters
    all_in_fp32 = FP32 * shape.parameters
    linear_bytes = FP32  # of a number in the gradient of a linear layer
    if step.keep_weights and not step.uses_buckets:
        linear_bytes = step.element_bytes
    head_gradient = linear_bytes * head
    if shape.tie_embeddings:  # it is kept in fp32 until the embedding's gradient is added
        head_gradient = FP32 * head
    block_gradients: float = linear_bytes * shape.block_parameters
    complete = all_in_fp32 - (FP32 - linear_bytes) * step.linear_parameters
    after_exchange: float = complete
    if step.reduce_bf16 and step.ranks > 1:
        block_gradients /= 2
        after_exchange /= 2

    open_bucket = 0
    if step.uses_buckets:  # a bucket takes its memory before it is full
        open_bucket = FP32 * BUCKET_ELEMENTS
    # The embedding's gradient is a full tensor. It exists twice while it is added to a tied head's gradient, or while
    # it is copied into its bucket.
    embedding_copy = 0
    if shape.tie_embeddings or step.uses_buckets:
        embedding_copy = FP32 * head
    return _BytesByMoment(
        loss=step.element_bytes * head,
        last_block=min(all_in_fp32, head_gradient + open_bucket) + _gradient_in_progress(step),
        first_block=min(all_in_fp32, head_gradient + block_gradients + open_bucket) + _gradient_in_progress(step),
        end=complete + embedding_copy,
        optimizer=after_exchange,
    )


def _replicated_accumulated_gradients(step: StepSpec) -> _BytesByMoment:
    """Count the gradients under DDP when the buckets already hold the sum of earlier micro-steps."""
    head = step.decoder.head_parameters
    buckets = FP32 * step.decoder.parameters
    tied_head_gradient = 0
    if step.decoder.tie_embeddings:  # it is kept until the embedding's gradient is added
        tied_head_gradient = FP32 * head
    after_exchange: float = buckets
    if step.reduce_bf16 and step.ranks > 1:
        after_exchange /= 2
    in_block = buckets + tied_head_gradient + _gradient_in_progress(step)
    return _BytesByMoment(
        loss=buckets + step.element_bytes * head,
        last_block=in_block,
        first_block=in_block,
        end=buckets + tied_head_gradient + FP32 * head,
        optimizer=after_exchange,
    )


def _sharded_weights(step: StepSpec) -> _BytesByMoment:
    """Count the weights under FSDP and HSDP: this rank's shard in fp32, and whatever is gathered."""
    shape = step.decoder
    shard = FP32 * shape.parameters / step.shards
    all_blocks = step.element_bytes * shape.block_parameters
    one_block = all_blocks / shape.layers
    # The embedding and the head stay gathered during the forward and the backward pass.
    without_blocks = shard + step.element_bytes * (shape.parameters - shape.block_parameters)
    gather_buffer = one_block if step.shards > 1 else 0
    padded_head = _padded_head_bytes(step)

    if not step.keep_weights:
        in_block = without_blocks + one_block + gather_buffer
        return _BytesByMoment(
            loss=without_blocks + gather_buffer + padded_head,
            last_block=in_block,
            first_block=in_block,
            end=without_blocks,
            optimizer=shard,
        )
    gathered = without_blocks + all_blocks
    if step.accumulates:
        return _BytesByMoment(
            loss=gathered + padded_head, last_block=gathered, first_block=gathered, end=gathered, optimizer=shard
        )
    return _BytesByMoment(
        loss=gathered + gather_buffer + padded_head,
        last_block=gathered,
        first_block=without_blocks + one_block,
        end=without_blocks,
        optimizer=shard,
    )


def _sharded_gradients(step: StepSpec) -> _BytesByMoment:
    """Count the gradients under FSDP and HSDP."""
    shape = step.decoder
    shard = FP32 * shape.parameters / step.shards
    head_gradient = step.element_bytes * shape.head_parameters
    in_progress = _gradient_in_progress(step)
    reduce_buffer = step.reduced_bytes * step.parameters_per_block  # of the reduce-scatter that is running
    head_and_embedding = 2 * head_gradient
    if shape.tie_embeddings and _padded_head_bytes(step):  # their sum is then a third tensor
        head_and_embedding += head_gradient

    if step.keep_gradients and step.accumulates:
        unsharded = step.reduced_bytes * shape.parameters
        in_block = unsharded + head_gradient + in_progress
        return _BytesByMoment(
            loss=unsharded + head_gradient,
            last_block=in_block,
            first_block=in_block + reduce_buffer,
            end=unsharded + head_and_embedding,
            optimizer=shard,
        )

    if step.accumulates:
        before_blocks = shard
        after_blocks = shard
    else:
        before_blocks = 0
        after_blocks = FP32 * shape.block_parameters / step.shards
    last_reduce_buffer = step.reduced_bytes * (shape.parameters - shape.block_parameters)
    return _BytesByMoment(
        loss=before_blocks + head_gradient,
        last_block=before_blocks + head_gradient + in_progress,
        first_block=after_blocks + head_gradient + reduce_buffer + in_progress,
        end=after_blocks + reduce_buffer + max(head_and_embedding, last_reduce_buffer),
        optimizer=shard,
    )


def _gradient_in_progress(step: StepSpec) -> float:
    """Count the gradient that a block's backward pass is computing, as half of the block."""
    return step.element_bytes * step.parameters_per_block / 2


def _padded_head_bytes(step: StepSpec) -> int:
    """Count the copy of the head that the loss makes in bf16 if the vocabulary has an odd size."""
    if step.bf16 and step.decoder.vocab % VOCAB_ALIGNMENT:
        return BF16 * step.decoder.head_parameters
    return 0


def chunk_of_logits_bytes(step: StepSpec) -> int:
    """Count the logits of one chunk of the loss."""
    logits = chunk_tokens(step.tokens) * step.shape.vocab
    if step.bf16 and not step.compiled:  # the softmax makes an fp32 copy
        return (BF16 + FP32) * logits
    return step.element_bytes * logits


def _activations(step: StepSpec) -> _BytesByMoment:
    """Count the activations that are saved for the backward pass, and their gradients."""
    layers = step.decoder.layers
    residual_stream = FP32 * step.tokens * step.decoder.width
    one_block = step.tokens * _saved_bytes_per_token(step)
    backward = step.tokens * _backward_bytes_per_token(step)
    if step.recompute:  # each block saves only its input
        saved = layers * residual_stream
        recomputed = one_block
    else:
        saved = layers * one_block
        recomputed = 0
    return _BytesByMoment(
        loss=saved + 3 * residual_stream,
        last_block=saved + recomputed + backward,
        first_block=one_block + backward,
        end=residual_stream,
        optimizer=0,
    )


def _saved_bytes_per_token(step: StepSpec) -> int:
    """Count what one block saves for its backward pass."""
    is_plain_attention = step.device == "cpu" and step.bf16 and step.seq_len <= MAX_PLAIN_ATTENTION_LENGTH
    scores = step.decoder.heads * step.seq_len if is_plain_attention else 0
    if step.compiled:
        return _saved_when_compiled(step, scores)
    repeats_keys = is_plain_attention or (step.device == "cuda" and not step.bf16)  # see model/attention.py
    return _saved_when_eager(step, scores, repeats_keys)


def _saved_when_compiled(step: StepSpec, scores: int) -> int:
    """Count the results of the matmuls, and the block's input. The backward pass recomputes everything elementwise."""
    shape = step.decoder
    attention = 2 * shape.query_width + 2 * shape.key_width + scores
    branch_outputs = shape.width
    if shape.architecture.norm is NormPlacement.POST:  # a norm reads the MLP's output too
        branch_outputs += shape.width
    return step.element_bytes * (attention + 2 * shape.hidden + branch_outputs) + FP32 * shape.width


def _saved_when_eager(step: StepSpec, scores: int, repeats_keys: bool) -> int:
    """Count what attention, the norms and the MLP save without torch.compile."""
    shape = step.decoder
    key_width = shape.query_width if repeats_keys else shape.key_width
    attention = step.element_bytes * (2 * shape.query_width + 2 * key_width) + BF16 * scores

    normalised = 2 * shape.width
    if shape.architecture.qk_norm is not QkNorm.NONE:
        normalised += shape.query_width + shape.key_width
    norms = FP32 * normalised  # a norm saves its input in fp32
    if step.device == "cpu":  # and on a CPU, one more tensor of that size
        norms *= 2

    mlp = step.element_bytes * 4 * shape.hidden
    fused_matmul_inputs = step.element_bytes * 2 * shape.width
    return attention + norms + mlp + fused_matmul_inputs


def _backward_bytes_per_token(step: StepSpec) -> int:
    """Count the gradients of activations that exist at the same time within one block."""
    hidden_tensors = 3 if step.compiled else 2
    return step.element_bytes * hidden_tensors * step.decoder.hidden + 2 * FP32 * step.decoder.width
