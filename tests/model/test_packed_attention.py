"""Attention over packed chats equals attention with a mask over the whole row."""

import numpy as np
import pytest
import torch

from rankwise.data.chat_batches import PackedRows
from rankwise.model.packed_attention import packed_attention
from rankwise.model.packing import upload_packing

ROWS = [[200], [90, 1, 70, 39], [4] * 50]  # the efficient kernel takes these in more than one call


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize(("key_heads", "head_dim", "window"), [(4, 64, None), (2, 10, 33), (1, 256, 80)])
def test_outputs_and_gradients(device, dtype, tolerance, key_heads, head_dim, window):
    positions = np.array([np.concatenate([np.arange(length) for length in row]) for row in ROWS])
    packing = upload_packing(PackedRows(positions, positions, positions), torch.device(device))
    torch.manual_seed(0)
    sizes = [(3, heads, 200, head_dim) for heads in (4, key_heads, key_heads, 4)]
    *qkv, output_grad = (torch.randn(size, device=device, dtype=dtype, requires_grad=True) for size in sizes)
    output = packed_attention(*qkv, packing.bounds, window=window)

    places = torch.arange(200, device=device)
    distance = places[:, None] - places
    is_seen = (distance >= 0) & (distance <= packing.positions[:, None, :, None]) & (distance < (window or 200))
    q, k, v = (part.float().repeat_interleave(4 // part.shape[1], dim=1) for part in qkv)
    expected = (q @ k.mT * head_dim**-0.5).masked_fill(~is_seen, -torch.inf).softmax(-1) @ v

    torch.testing.assert_close(output.float(), expected, rtol=0, atol=tolerance)
    grads = torch.autograd.grad(output, qkv, output_grad)
    expected_grads = torch.autograd.grad(expected, qkv, output_grad.float())
    torch.testing.assert_close(grads, expected_grads, rtol=tolerance, atol=tolerance)
