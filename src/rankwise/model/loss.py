"""The output layer and the cross-entropy in one, so that all the logits never exist at once.

At 16,384 tokens and a vocabulary of 128k, the usual route holds fp32 logits, their log-softmax and their gradient,
8 GB each. Here tokens are taken a chunk at a time, and a chunk's logits are turned into their own gradient in place and
multiplied out at once, in the forward pass. No matmul is done twice.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rankwise.model.shape import chunk_tokens

ALIGNMENT = 64  # tensor cores are several times slower on an odd size such as GPT-2's 50257


def softmax_in_place(logits: Tensor, live: Tensor, picked: Tensor, z_loss: float) -> tuple[Tensor, Tensor, Tensor]:
    """Overwrite each row of logits with its gradient, except for the target's entry, whose logit is `picked`.

    Returns three columns: the cross-entropy, the z-loss, and the gradient of the target's entry.
    """
    x = logits.float()
    top = x.amax(dim=1, keepdim=True)
    total = x.sub_(top).exp_().sum(dim=1, keepdim=True)
    log_sum = top + total.log()
    factor = live * (1 + 2 * z_loss * log_sum)  # the derivative of log_sum + z_loss * log_sum**2
    logits.copy_(x.mul_(factor / total))
    cross_entropy = log_sum - picked
    # The target's entry is p - 1. It is worked out in fp32, since in bf16 a confident p has already rounded to 1.
    target_grad = (-cross_entropy).exp() * factor - live
    return cross_entropy * live, z_loss * log_sum.square() * live, target_grad.to(logits.dtype)


class HeadLoss(nn.Module):
    def __init__(self, z_loss: float) -> None:
        super().__init__()
        self.z_loss = z_loss
        self.softmax: Callable[..., tuple[Tensor, Tensor, Tensor]] = softmax_in_place

    def compile_softmax(self) -> None:
        self.softmax = torch.compile(softmax_in_place, fullgraph=True, dynamic=False)

    def forward(self, features: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """features [tokens, width], weight [vocab, width], targets [tokens] -> summed objective and cross-entropy."""
        device = features.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else features.dtype
        with torch.autocast(device, enabled=False):
            return _Chunked.apply(features.to(dtype), weight.to(dtype), targets, self, torch.is_grad_enabled())


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, head: Tensor, targets: Tensor, loss: HeadLoss, training: bool
    ) -> tuple[Tensor, Tensor]:
        vocab = len(head)
        if head.dtype != torch.float32 and vocab % ALIGNMENT:
            head = F.pad(head, (0, 0, 0, -vocab % ALIGNMENT))
        feature_grad = torch.empty_like(features)
        head_grad = torch.empty_like(head) if training else None
        live, targets = (targets[:, None] >= 0).float(), targets[:, None].clamp(min=0)
        cross_entropies, z_losses = [], []
        chunk = chunk_tokens(len(features))
        for start in range(0, len(features), chunk):
            rows = slice(start, start + chunk)
            logits = features[rows] @ head.T
            logits[:, vocab:] = -torch.inf
            picked = logits.gather(1, targets[rows])
            cross_entropy, z_loss, target_grad = loss.softmax(logits, live[rows], picked, loss.z_loss)
            cross_entropies.append(cross_entropy)
            z_losses.append(z_loss)
            if head_grad is not None:
                logits.scatter_(1, targets[rows], target_grad)
                torch.mm(logits, head, out=feature_grad[rows])
                # The matmul adds in fp32, so a bf16 gradient is rounded only once for each chunk.
                head_grad.addmm_(logits.T, features[rows], beta=1 if start else 0)
            del logits  # or it would live on beside the next chunk's
        if head_grad is not None:
            # Autograd adds a tied embedding's gradient in place only to a tensor that is not a view.
            ctx.grads = feature_grad, head_grad[:vocab] if len(head) > vocab else head_grad
        cross_entropy = torch.cat(cross_entropies).sum()
        ctx.mark_non_differentiable(cross_entropy)
        return cross_entropy + torch.cat(z_losses).sum(), cross_entropy

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        feature_grad, head_grad = ctx.grads
        del ctx.grads  # with no other owner, autograd adopts the tensor instead of copying it
        return feature_grad.mul_(scale), head_grad.mul_(scale), None, None, None
