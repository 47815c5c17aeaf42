"""What the trainer needs from a model, whether it is the built-in decoder or any other."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor, nn


class Role(Enum):
    """What a weight is for. The built-in optimizers treat each role in their own way."""

    EMBEDDING = auto()
    HIDDEN_MATRIX = auto()
    OTHER_MATRIX = auto()  # such as the output head, or a tensor with more than two dimensions
    VECTOR = auto()  # such as a norm's gain or a bias


class StoredWeight(NamedTuple):
    """A weight as checkpoints and transformers store it: some or all of the rows of one parameter."""

    name: str
    parameter: str
    rows: range
    role: Role


class TrainableModel(nn.Module):
    """A language model with its loss.

    `model(inputs, targets)` returns the objective and the cross-entropy, each summed over the targets that are not
    negative. `model(inputs)` returns all logits, as [batch, position, vocab]. Both follow the current packing of
    chats (model/packing.py), if the model can.
    """

    def blocks(self) -> Sequence[nn.Module]:
        """Return the modules that FSDP shards one by one."""
        raise NotImplementedError

    def stored_weights(self) -> list[StoredWeight]:
        """List the weights."""
        raise NotImplementedError

    def stored_buffers(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint holds besides the weights. No optimizer changes them."""
        return {}

    def allows_bf16_copies(self) -> bool:
        """Tell whether the weights of linear layers may be bf16. Unknown code may need them in fp32."""
        return False

    def works_in_bf16(self) -> bool:
        """Tell whether FSDP may gather all weights in bf16, the norms and the embedding included."""
        return True

    def compile_parts(self) -> None:
        """Compile block by block: equal blocks share one compilation, and the ranks can communicate between them."""
        raise NotImplementedError

    def for_user_loss(self) -> nn.Module:
        """Return the model that the function in train.loss gets."""
        return self
