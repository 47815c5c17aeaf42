"""What a trial step has found out about a run that is not stock. Reading it needs no torch and runs no user's code."""

from dataclasses import dataclass

from rankwise.model.shape import Shape


@dataclass(frozen=True, kw_only=True)
class MeasuredModel:
    """Stands in for a `Shape`, and shares its names where they mean the same."""

    arch: str  # the name of the model's class
    vocab: int
    context: int
    parameters: int
    trained_parameters: int
    block_parameters: int
    flops: int  # of the forward and backward pass, for one token at the run's sequence length
    blocks: tuple[str, ...]  # the paths of the modules that can be sharded, compiled and recomputed one by one
    builds_empty: bool  # whether the model can be built without memory for its weights
    has_plain_head: bool  # whether the logits of a transformers model are just its last hidden state times a matrix
    separates_chats: bool = False  # whether chats that share a row cannot see each other. Never so for a user's class
    figures: tuple[str, ...]  # the names of the further numbers that the user's loss returns

    def flops_per_token(self, seq_len: int) -> int:
        """Return the FLOPs that were measured. `seq_len` must be that of the run."""
        return self.flops


ModelFacts = Shape | MeasuredModel


def separates_chats(facts: ModelFacts) -> bool:
    """Tell whether several chats may share a row of this model."""
    return isinstance(facts, Shape) or facts.separates_chats
