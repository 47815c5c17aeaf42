"""What an intervention adds to the output of one block. Everything is in fp32.

A token's lens vector at a layer is J' W_U[token], where W_U is the model's output matrix. As in TransformerLens, it is
not centred, and the gain of the final norm is not folded in.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

MIN_NEW_PART = 1e-4  # of a unit vector. With less outside the span of the vectors before it, it adds no direction


@dataclass(frozen=True)
class BlockOutput:
    """One block's output in a forward pass. The pass may cover only the newest token."""

    clean: Tensor  # [position, width], as it is without any intervention
    live: Tensor  # [position, width], after the changes in the layers below
    prompt_length: int  # how many of the positions belong to the prompt


Change = Callable[[BlockOutput], Tensor]  # returns what to add, as [position, width]


def steer(vector: Tensor, strength: float) -> Change:
    """Add the vector, scaled to `strength` times the typical norm of the residual."""
    direction = vector / vector.norm()

    def change(output: BlockOutput) -> Tensor:
        norms = output.live.norm(dim=-1, keepdim=True)
        if output.prompt_length:  # the median, because the first position often has a huge norm
            norms[: output.prompt_length] = norms[: output.prompt_length].median()
        return strength * norms * direction

    return change


def swap(vectors: Tensor, strength: float) -> Change:
    """Give each of two vectors [2, width] the coordinate that the other one has in the clean run.

    Exchanging the live coordinates instead would undo the swap in every second layer.
    """
    to_coordinates = torch.linalg.pinv(vectors.cpu()).to(vectors.device)

    def change(output: BlockOutput) -> Tensor:
        wanted = (output.clean @ to_coordinates).flip(-1)
        return strength * (wanted - output.live @ to_coordinates) @ vectors

    return change


def ablate(vectors: Tensor, strength: float) -> Change:
    """Remove the part of the residual that lies in the span of the vectors [count, width]."""
    basis = _orthonormal_rows(vectors)
    return lambda output: -strength * (output.live @ basis.T) @ basis


def at_end_of_prompt(change: Change) -> Change:
    """Limit a change to the last position of the prompt."""

    def limited(output: BlockOutput) -> Tensor:
        positions = torch.arange(len(output.live), device=output.live.device)
        return change(output) * (positions == output.prompt_length - 1)[:, None]

    return limited


def random_direction(width: int, seed: int) -> Tensor:
    """Return a unit vector on the CPU, so that a seed gives the same one for every device."""
    vector = torch.randn(width, generator=torch.Generator().manual_seed(seed))
    return vector / vector.norm()


def _orthonormal_rows(vectors: Tensor) -> Tensor:
    units = torch.nn.functional.normalize(vectors.cpu().double(), dim=1)
    _, sizes, rows = torch.linalg.svd(units, full_matrices=False)
    return rows[sizes > MIN_NEW_PART].to(vectors)
