"""The cross-entropy, with the accuracy as a further number to log. Edit it freely.

rankwise trains on "loss", and logs every number in the dict. The validation loss stays the plain cross-entropy, so
you can compare runs that have different losses.
"""

import torch.nn.functional as F
from torch import Tensor, nn

IGNORED = -100  # a target that must not count, such as padding or the user's part of a chat


def loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return means over the targets that count. `inputs` and `targets` are [batch, position], already shifted."""
    output = model(inputs)  # the logits, or whatever your own model's forward returns
    if isinstance(output, tuple | list):
        output = output[0]
    logits = getattr(output, "logits", output).float().flatten(0, 1)
    targets = targets.flatten()

    cross_entropy = F.cross_entropy(logits, targets, ignore_index=IGNORED)
    accuracy = (logits.argmax(dim=1) == targets).sum() / (targets != IGNORED).sum()
    return {"loss": cross_entropy, "accuracy": accuracy}
