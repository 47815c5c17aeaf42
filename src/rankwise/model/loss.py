"""The output layer and the cross-entropy as one operation, so that all the logits never exist at once.

With 16,384 tokens and a vocabulary of 128k, the usual way holds the fp32 logits, their log-softmax and their gradient,
which take 8 GB each. This module takes the tokens one chunk at a time. It turns a chunk's logits into their own
gradient in place, and computes the gradients of the features and the head at once, in the forward pass. No matmul is
done twice.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rankwise.model.packing import current_packing
from rankwise.model.shape import VOCAB_ALIGNMENT, chunk_tokens


def softmax_in_place(
    logits: Tensor, mask: Tensor, target_logit: Tensor, z_loss: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Overwrite each row of logits with its gradient, except for the target's entry, which the caller fills in.

    `mask` is 1 for a row that counts and 0 for a row that is ignored.
    Return three columns: the cross-entropy, the z-loss, and the gradient of the target's entry.
    """
    x = logits.float()
    largest = x.amax(dim=1, keepdim=True)
    total = x.sub_(largest).exp_().sum(dim=1, keepdim=True)
    log_sum = largest + total.log()
    factor = mask * (1 + 2 * z_loss * log_sum)  # the derivative of log_sum + z_loss * log_sum**2
    logits.copy_(x.mul_(factor / total))
    cross_entropy = log_sum - target_logit
    # The target's entry is p - 1. It is computed in fp32, because in bf16 a confident p is already rounded to 1.
    target_grad = (-cross_entropy).exp() * factor - mask
    return cross_entropy * mask, z_loss * log_sum.square() * mask, target_grad.to(logits.dtype)


def compile_for_tokens(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function whose tensors have a row for each token. With chats, one compilation serves any number."""
    compiled = torch.compile(function, fullgraph=True, dynamic=False)

    def call(*arguments: Any) -> Any:
        if current_packing():
            for argument in arguments:
                if isinstance(argument, Tensor):
                    torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments)

    return call


class HeadLoss(nn.Module):
    """The loss of the output layer. The objective is the cross-entropy plus the z-loss."""

    def __init__(self, z_loss: float) -> None:
        super().__init__()
        self.z_loss = z_loss
        self.softmax: Callable[..., tuple[Tensor, Tensor, Tensor]] = softmax_in_place

    def compile_softmax(self) -> None:
        """Use torch.compile for the elementwise part of the loss."""
        self.softmax = compile_for_tokens(softmax_in_place)

    def of_rows(self, features: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss of features of [batch, position, width]. In chats, only trained tokens reach the head."""
        packing = current_packing()
        if packing:
            return self(packing.select_trained(features), weight, packing.trained_targets)
        return self(features.flatten(0, 1), weight, targets.flatten())

    def forward(self, features: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the objective and the cross-entropy, each summed over the targets that are not negative.

        `features` is [tokens, width], `weight` is [vocab, width] and `targets` is [tokens].
        """
        device = features.device.type
        dtype = features.dtype
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
        with torch.autocast(device, enabled=False):
            return _ChunkedLoss.apply(features.to(dtype), weight.to(dtype), targets, self, torch.is_grad_enabled())


class _ChunkedLoss(torch.autograd.Function):
    """Computes the gradients in `forward`, so that `backward` only has to scale them."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, head: Tensor, targets: Tensor, loss: HeadLoss, training: bool
    ) -> tuple[Tensor, Tensor]:
        vocab = len(head)
        needs_padding = head.dtype != torch.float32 and vocab % VOCAB_ALIGNMENT != 0
        if needs_padding:
            head = F.pad(head, (0, 0, 0, -vocab % VOCAB_ALIGNMENT))
        feature_grad = torch.empty_like(features)
        head_grad = torch.empty_like(head) if training else None
        mask = (targets[:, None] >= 0).float()
        targets = targets[:, None].clamp(min=0)

        cross_entropies = []
        z_losses = []
        chunk = chunk_tokens(len(features))
        for start in range(0, len(features), chunk):
            rows = slice(start, start + chunk)
            logits = features[rows] @ head.T
            logits[:, vocab:] = -torch.inf  # the padding gets no probability
            target_logit = logits.gather(1, targets[rows])
            cross_entropy, z_loss, target_grad = loss.softmax(logits, mask[rows], target_logit, loss.z_loss)
            cross_entropies.append(cross_entropy)
            z_losses.append(z_loss)
            if head_grad is not None:
                logits.scatter_(1, targets[rows], target_grad)  # `logits` now holds the complete gradient
                torch.mm(logits, head, out=feature_grad[rows])
                # The matmul adds in fp32, so a bf16 gradient is rounded only once for each chunk.
                # With beta=0, the first chunk overwrites the uninitialised memory.
                head_grad.addmm_(logits.T, features[rows], beta=1 if start else 0)
            del logits  # free it before the next chunk's logits are made

        if head_grad is not None:
            # Slice only if there is padding. Autograd adds a tied embedding's gradient in place only to a non-view.
            if needs_padding:
                head_grad = head_grad[:vocab]
            ctx.grads = feature_grad, head_grad
        cross_entropy = torch.cat(cross_entropies).sum()
        ctx.mark_non_differentiable(cross_entropy)
        return cross_entropy + torch.cat(z_losses).sum(), cross_entropy

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        feature_grad, head_grad = ctx.grads
        del ctx.grads  # if nothing else refers to a tensor, autograd uses it without making a copy
        return feature_grad.mul_(scale), head_grad.mul_(scale), None, None, None
