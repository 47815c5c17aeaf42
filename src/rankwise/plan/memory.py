"""How much memory one rank's tensors take at the fullest moment of a step, by counting them.

That moment is in the loss, in the backward pass of the last or the first block, at the end of the backward pass, or in
the optimizer. `benchmarks/estimate.py` holds the count against the real step.
"""

import math
from dataclasses import astuple, dataclass

from rankwise.model.shape import PLAIN_ATTENTION_LENGTH, Shape, chunk_tokens

# The optimizers update this many elements at a time. A GPU wants few launches, and a CPU wants them in its cache.
UPDATE_ELEMENTS = {"cuda": 2**25, "cpu": 2**22}
BUCKET_ELEMENTS = 6 * 2**20  # DDP all-reduces at least this many gradients together
FP32, BF16 = 4, 2  # bytes


@dataclass(frozen=True, kw_only=True)
class Step:
    """All that the count depends on."""

    shape: Shape
    device: str
    seq_len: int
    tokens: int  # in one pass
    passes: int
    ranks: int
    shards: int | None  # None for DDP
    muon: bool
    bf16: bool
    reduce_bf16: bool
    recompute: bool
    compiled: bool
    keep_weights: bool
    keep_gradients: bool

    @property
    def element(self) -> int:
        """The bytes of a number in a matmul."""
        return BF16 if self.bf16 else FP32


@dataclass(frozen=True)
class Memory:
    """Bytes."""

    weights: float  # with their bf16 copies, and the blocks that FSDP has gathered
    gradients: float
    optimizer: float
    activations: float
    logits: float

    @property
    def total(self) -> float:
        return sum(astuple(self))


@dataclass(frozen=True)
class _Moments:
    """The bytes of weights, or of gradients, at each moment."""

    loss: float
    last_block: float
    first_block: float
    end: float
    optimizer: float


def estimate(step: Step) -> Memory:
    shape, tokens = step.shape, step.tokens
    if step.shards is None:
        weights, gradients = _replicated_weights(step), _replicated_gradients(step)
    else:
        weights, gradients = _sharded_weights(step, step.shards), _sharded_gradients(step, step.shards)
    moments = 2 * shape.parameters
    if step.muon:  # which has one moment for each matrix, and not two
        moments -= shape.block_parameters
    optimizer = FP32 * moments / (step.shards or 1)

    stream = FP32 * tokens * shape.width
    one_block = tokens * _kept_per_token(step)
    kept = shape.layers * (stream if step.recompute else one_block)
    recomputed = one_block if step.recompute else 0
    working = tokens * _backward_per_token(step)
    logits = chunk_tokens(tokens) * shape.vocab * step.element
    if step.bf16 and not step.compiled:  # the softmax makes an fp32 copy
        logits *= 3
    return max(
        Memory(weights.loss, gradients.loss, optimizer, kept + 3 * stream, logits),
        Memory(weights.last_block, gradients.last_block, optimizer, kept + recomputed + working, 0),
        Memory(weights.first_block, gradients.first_block, optimizer, one_block + working, 0),
        Memory(weights.end, gradients.end, optimizer, stream, 0),
        Memory(weights.optimizer, gradients.optimizer, optimizer + _update_bytes(step), 0, 0),
        key=lambda moment: moment.total,
    )


def _replicated_weights(step: Step) -> _Moments:
    shape = step.shape
    always = FP32 * shape.parameters
    head_cast = all_casts = block_cast = 0.0
    if step.bf16 and step.keep_weights:
        always += BF16 * _linear_parameters(shape)
    elif step.bf16:
        block_cast = BF16 * shape.block_parameters / shape.layers
        if not (step.compiled or step.recompute):  # autocast keeps each cast for the backward pass
            all_casts = BF16 * shape.block_parameters
    if _casts_head(step):
        head_cast = BF16 * _head(shape)
    in_loss = always + all_casts + head_cast + _padded_head(step)
    return _Moments(in_loss, always + all_casts + block_cast, always + block_cast, always, always)


def _replicated_gradients(step: Step) -> _Moments:
    shape, head = step.shape, _head(step.shape)
    block = shape.block_parameters / shape.layers
    whole = FP32 * shape.parameters
    earlier = whole if step.passes > 1 else 0
    in_buckets = step.passes > 1 or step.ranks > 1
    open_bucket = FP32 * BUCKET_ELEMENTS if in_buckets and not earlier else 0  # it has memory before it is full
    element = step.element if step.keep_weights and not in_buckets else FP32  # of a linear layer's gradient
    of_head = 0 if earlier else element * head
    if shape.tie_embeddings:  # it waits for the embedding's
        of_head = FP32 * head
    of_blocks: float = 0 if earlier else element * shape.block_parameters
    if step.reduce_bf16 and step.ranks > 1 and not earlier:
        of_blocks /= 2
    being_made = step.element * block / 2
    done = whole - (FP32 - element) * _linear_parameters(shape)
    # The embedding's gradient is made whole. Then it is added to a tied head's, and copied into its bucket.
    of_embedding = FP32 * head * (2 if shape.tie_embeddings or (in_buckets and not earlier) else 1)
    return _Moments(
        loss=earlier + step.element * head,
        last_block=earlier + min(whole, of_head + open_bucket) + being_made,
        first_block=earlier + min(whole, of_head + of_blocks + open_bucket) + being_made,
        end=(earlier or done - FP32 * head) + of_embedding,
        optimizer=done / 2 if step.reduce_bf16 and step.ranks > 1 else done,
    )


def _sharded_weights(step: Step, shards: int) -> _Moments:
    shape = step.shape
    own = FP32 * shape.parameters / shards
    blocks = step.element * shape.block_parameters
    block = blocks / shape.layers
    rest = step.element * shape.parameters - blocks  # the embeddings and the head stay whole throughout
    arriving = block if shards > 1 else 0  # the buffer of an all-gather
    padded = _padded_head(step)
    if not step.keep_weights:
        in_block = own + rest + block + arriving
        return _Moments(own + rest + arriving + padded, in_block, in_block, own + rest, own)
    whole = own + rest + blocks
    if step.passes > 1:
        return _Moments(whole + padded, whole, whole, whole, own)
    return _Moments(whole + arriving + padded, whole, own + rest + block, own + rest, own)


def _sharded_gradients(step: Step, shards: int) -> _Moments:
    shape, head = step.shape, _head(step.shape)
    block = shape.block_parameters / shape.layers
    rest = shape.parameters - shape.block_parameters
    reduced = BF16 if step.reduce_bf16 else FP32
    own = FP32 * shape.parameters / shards
    of_head = step.element * head
    being_made = step.element * block / 2
    reducing = reduced * block  # the buffer of the reduce-scatter that is under way
    of_rest = 2 * of_head  # the head's and the embedding's
    if shape.tie_embeddings and _padded_head(step):  # their sum is then a third tensor
        of_rest += of_head
    if step.keep_gradients and step.passes > 1:
        whole = reduced * shape.parameters
        in_block = whole + of_head + being_made
        return _Moments(whole + of_head, in_block, in_block + reducing, whole + of_rest, own)
    earlier = own if step.passes > 1 else 0
    of_blocks = earlier or FP32 * shape.block_parameters / shards
    return _Moments(
        loss=earlier + of_head,
        last_block=earlier + of_head + being_made,
        first_block=of_blocks + of_head + reducing + being_made,
        end=of_blocks + reducing + max(of_rest, reduced * rest),
        optimizer=own,
    )


def _head(shape: Shape) -> int:
    return shape.vocab * shape.width


def _linear_parameters(shape: Shape) -> int:
    """Count those that DDP keeps a bf16 copy of."""
    return shape.block_parameters + (0 if shape.tie_embeddings else _head(shape))


def _casts_head(step: Step) -> bool:
    return step.bf16 and (step.shape.tie_embeddings or not step.keep_weights)


def _padded_head(step: Step) -> int:
    return BF16 * _head(step.shape) if step.bf16 and step.shape.vocab % 64 else 0


def _kept_per_token(step: Step) -> float:
    """Count the bytes that one block saves for its backward pass."""
    shape, element = step.shape, step.element
    width, queries, keys = shape.width, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    plain = step.device == "cpu" and step.bf16 and step.seq_len <= PLAIN_ATTENTION_LENGTH
    repeats_keys = plain or (step.device == "cuda" and not step.bf16)
    scores = shape.heads * step.seq_len if plain else 0
    if step.compiled:  # the results of matmuls, and the block's input; what is elementwise is done again
        attention = 2 * queries + 2 * keys + scores
        outputs = width * (2 if shape.arch == "olmo2" else 1)
        return element * (attention + 2 * shape.hidden + outputs) + FP32 * width
    attention = element * (2 * queries + 2 * (queries if repeats_keys else keys)) + BF16 * scores
    normed = 2 * width
    if shape.arch != "llama":
        normed += queries + keys
    # A norm keeps its input in fp32, and on a CPU one more tensor. Each of two fused matmuls keeps its input.
    norms = FP32 * normed * (2 if step.device == "cpu" else 1)
    return attention + norms + element * (4 * shape.hidden + 2 * width)


def _backward_per_token(step: Step) -> float:
    """Count the bytes of the gradients that are alive together within one block."""
    hidden = step.shape.hidden * (3 if step.compiled else 2)
    return step.element * hidden + 2 * FP32 * step.shape.width


def _update_bytes(step: Step) -> float:
    """Count the bytes that the optimizers hold for a moment."""
    shape, shards, batch = step.shape, step.shards or 1, UPDATE_ELEMENTS[step.device]
    if not step.muon:
        if step.compiled and step.keep_weights:  # one kernel reads a gradient of either dtype
            return 0
        if step.ranks > 1:
            has_bf16_gradients = step.reduce_bf16
        else:
            has_bf16_gradients = step.bf16 and step.keep_weights and step.passes == 1
        if step.shards is None and has_bf16_gradients:  # AdamW converts a batch of them at a time
            return FP32 * max(_head(shape), min(batch, _linear_parameters(shape)))
        return 0
    local = shape.block_parameters / shards
    largest = shape.width * max(shape.hidden, shape.heads * shape.head_dim)
    stack = largest * min(max(1, batch // largest), math.ceil(2 * shape.layers / step.ranks))
    orthogonalising = step.element * 3.5 * stack
    if shards > 1:  # the owner holds its matrices as they arrive, and once more in order
        orthogonalising += step.element * 2 * max(largest, shape.block_parameters / step.ranks)
    longest_batch = max(largest / shards, min(batch, shape.block_parameters / step.ranks))
    elementwise = FP32 * longest_batch * (1 if step.compiled else 2)
    return step.element * local + max(orthogonalising, elementwise)
