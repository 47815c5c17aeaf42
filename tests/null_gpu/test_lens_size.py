"""The launches and the memory of a lens fit at a real model's size."""

import pytest
import torch

from rankwise.core import device as devices
from rankwise.lens.decoder import Decoder
from rankwise.lens.estimator import find_budget
from rankwise.lens.fast import backward, memory
from rankwise.lens.window import Layers, ScoredWindow, ignore_progress
from tests.lens.models import QWEN3_4B
from tests.null_gpu.counters import counting

pytestmark = [pytest.mark.null_gpu, pytest.mark.slow]

CUDA_BYTES = 10**9  # what CUDA itself takes on a real card


def measure_qwen3_4b(first_source):
    """Compute the Jacobians of a window of 1024 tokens after 256 others, in bf16, down to this layer."""
    import transformers

    devices.tune_allocators()
    device = devices.claim("cuda", 0)
    with torch.device("meta"):
        model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**QWEN3_4B)).bfloat16()
    decoder = Decoder(model.to_empty(device=device))
    model.tie_weights()
    weights = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()

    window = ScoredWindow([0] * 1281, 256)
    sizes = memory.Sizes.from_config(decoder.config, window, item_size=2)
    tiling = memory.tiling_for_budget(sizes, find_budget(device, sharers=1) - CUDA_BYTES, on_gpu=True)
    fast_path = backward.BackwardPass(decoder, Layers(range(first_source, 35), 35))
    with counting() as counts:
        fast_path.jacobians(window, range(decoder.width), tiling, ignore_progress)
    return {
        "rows": tiling.rows,
        "launches": counts.launches,
        "syncs": counts.sync,
        "estimate": weights + tiling.peak_bytes,
        "peak": torch.cuda.max_memory_allocated(),
    }


def test_qwen3_4b_with_a_window_of_1024_fits_a_48_gb_card(null_gpu):
    """Every block takes the same work, so the test crosses one. The estimate includes the results of all."""
    found = null_gpu("a6000").call(measure_qwen3_4b, 34)
    assert found["rows"] == 2560
    assert 0.9 * found["estimate"] < found["peak"] <= found["estimate"] < 48e9 - CUDA_BYTES
    assert found["launches"] < 80_000
