"""Counting the FLOPs of torch's operations, in the way that is usual for MFU."""

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten


def count_flops(func: Any, args: Any, kwargs: Any, output: Any) -> int:
    """Count a matmul or a convolution, and attention as if it were not causal. Any other operation counts as 0."""
    operation = func.overloadpacket
    if operation is aten._scaled_dot_product_flash_attention_for_cpu:
        query, key = args[:2]
        return 4 * query.numel() * key.shape[-2]
    if operation is aten._scaled_dot_product_flash_attention_for_cpu_backward:
        query, key = args[1:3]
        return 8 * query.numel() * key.shape[-2]
    if operation.__name__ in ("_grouped_mm", "mm"):
        return 2 * args[0].numel() * args[1].shape[-1]
    if operation in (aten.addmm, aten.addmm_):
        return 2 * args[1].numel() * args[2].shape[-1]
    if operation in flop_registry:
        return flop_registry[operation](*args, **kwargs, out_val=output)
    return 0
