"""Computing one prompt's Jacobians within a memory budget.

The fast path is used if it supports the model and has agreed with autograd. Otherwise autograd is used.
"""

from collections.abc import Sequence

import psutil
import torch
from torch import Tensor

from rankwise.core import device as devices
from rankwise.core.console import format_bytes, log
from rankwise.errors import UserError
from rankwise.lens import autograd
from rankwise.lens.decoder import Decoder, Rows
from rankwise.lens.fast import backward, families, memory
from rankwise.lens.fast.mlp import MlpMethod
from rankwise.lens.own_decoder import OwnDecoder
from rankwise.lens.window import Layers, OnProgress, ScoredWindow, ignore_progress
from rankwise.verdict import CauseId
from rankwise.watch.limits import find_limit

# How far the fast path may be from autograd. A real model in bf16 gives about 0.04, mostly from autograd's rounding.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.15}
# The size of that comparison.
CHECK_ROWS = 4
CHECK_CONTEXT = 16
CHECK_SCORED = 4
MAX_CPU_COPIES = 16  # with more copies of the prompt, autograd only gets slower on a CPU


class Estimator:
    def __init__(
        self, decoder: Decoder, layers: Layers, budget: int, dim_batch: int | None = None, tokens: Sequence[int] = ()
    ) -> None:
        """Prepare for a model. `budget` is the bytes that may be used beside the weights. `dim_batch` overrides it.

        With `tokens`, the rows that are computed are these tokens' lens vectors, and not those of the Jacobians.
        """
        self.decoder = decoder
        self.layers = layers
        self.budget = budget
        self.dim_batch = dim_batch
        self._rows: Rows = range(decoder.width)
        if tokens:
            self._rows = decoder.head[list(tokens)].float()
        self._has_all_rows = not tokens
        self.fast_path: backward.BackwardPass | None = None
        if not isinstance(decoder, OwnDecoder) and families.supports(decoder.model.config):
            self.fast_path = backward.BackwardPass(decoder, layers, few_rows=bool(tokens))
        self._on_gpu = decoder.device.type == "cuda"
        self._is_checked = False
        self._has_warned_of_memory = False

    def __call__(self, window: ScoredWindow, on_progress: OnProgress) -> Tensor:
        """Return the Jacobians as [source layer, row, width], in fp32 and on the CPU."""
        while True:
            rows = 0
            try:
                self.check_fast_path(window)
                rows = self._rows_at_once(window)
                return self._compute(window, rows, on_progress).cpu()
            except torch.OutOfMemoryError:
                if self.dim_batch or rows <= 1:
                    raise out_of_memory_error(len(window.tokens), self.decoder.device, self.dim_batch) from None
            self.budget = self.budget * 2 // 3
            log.warning(f"Out of memory with {rows} rows at a time. Trying again within {format_bytes(self.budget)}.")

    def check_fast_path(self, window: ScoredWindow) -> None:
        """Compare the two paths once, on a few rows of the prompt's opening. Drop the fast path if they differ.

        The fast path has its own copy of what a block computes, and a new transformers may change that.
        """
        if self._is_checked or not self.fast_path:
            return
        tokens = window.tokens[: CHECK_CONTEXT + CHECK_SCORED + 1]
        opening = ScoredWindow(tokens, max(0, len(tokens) - 1 - CHECK_SCORED))
        rows = [self.decoder.width * part // CHECK_ROWS for part in range(CHECK_ROWS)]
        expected = self._autograd_with_fp32_residuals(opening, rows)
        if not expected.isfinite().all():  # this prompt tells nothing, so the next one is tried
            return

        # Check the same method for the MLP that the full prompt will use.
        method = self._tiling(window, self._rows_at_once(window)).mlp_method
        tiling = memory.make_tiling(self._sizes(opening), CHECK_ROWS, on_gpu=self._on_gpu, mlp_method=method)
        actual = self.fast_path.jacobians(opening, rows, tiling, ignore_progress)
        errors = (actual - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))
        error = float(errors.max())

        tolerance = TOLERANCE[self.decoder.dtype]
        if error > tolerance and self.fast_path.bases:
            self.fast_path.bases.clear()  # a change of basis costs a digit of precision, so try without
            self.check_fast_path(window)
            return
        self._is_checked = True
        if error <= tolerance:
            log.info(f"The fast path agrees with autograd to {error:.0e} on {CHECK_ROWS} rows.")
            if self.dim_batch and self._has_all_rows and method is MlpMethod.ROWS:
                log.info(f"Without --dim-batch {self.dim_batch}, the fast path would be about twice as fast.")
        else:
            log.warning(f"The fast path differs from autograd by {error:.0e} on this model, so autograd is used.")
            self.fast_path = None

    def _autograd_with_fp32_residuals(self, window: ScoredWindow, rows: list[int]) -> Tensor:
        """Run autograd with the residual stream in fp32, like the fast path. In bf16 it would be several % off."""
        embeddings = self.decoder.model.get_input_embeddings()
        is_bf16 = self.decoder.dtype == torch.bfloat16
        with (
            embeddings.register_forward_hook(lambda _module, _ids, output: output.float()),
            torch.autocast(self.decoder.device.type, torch.bfloat16, enabled=is_bf16),
        ):
            return autograd.jacobians(self.decoder, window, self.layers, rows, len(rows), ignore_progress)

    def _rows_at_once(self, window: ScoredWindow) -> int:
        """Return how many rows of the Jacobians to compute together."""
        if self.dim_batch:
            return min(self.dim_batch, len(self._rows))
        if self.fast_path:
            return self._rows_for_fast_path(window)
        return self._rows_for_autograd(window)

    def _rows_for_fast_path(self, window: ScoredWindow) -> int:
        wanted = len(self._rows)
        tiling = memory.tiling_for_budget(self._sizes(window), self.budget, on_gpu=self._on_gpu)
        is_slow = tiling.rows < wanted and tiling.mlp_method is MlpMethod.ROWS
        if is_slow and not self._has_warned_of_memory:
            self._has_warned_of_memory = True
            log.warning(
                f"{format_bytes(max(0, self.budget))} of memory holds only {tiling.rows} of {wanted} rows for a "
                f"prompt of {len(window.tokens)} tokens, which is slow. A shorter window would help."
            )
        return min(tiling.rows, wanted)

    def _rows_for_autograd(self, window: ScoredWindow) -> int:
        wanted = len(self._rows)
        result_bytes = memory.FP32 * len(self.layers.sources) * wanted * self.decoder.width
        rows_that_fit = (self.budget - result_bytes) // autograd.bytes_per_row(self.decoder, window, self.layers)
        max_rows = wanted if self._on_gpu else min(wanted, MAX_CPU_COPIES)
        return max(1, min(rows_that_fit, max_rows))

    def _compute(self, window: ScoredWindow, rows_at_once: int, on_progress: OnProgress) -> Tensor:
        if self.fast_path:
            return self.fast_path.jacobians(window, self._rows, self._tiling(window, rows_at_once), on_progress)
        return autograd.jacobians(self.decoder, window, self.layers, self._rows, rows_at_once, on_progress)

    def _tiling(self, window: ScoredWindow, rows: int) -> memory.Tiling:
        return memory.tiling_for_rows(self._sizes(window), rows, on_gpu=self._on_gpu)

    def _sizes(self, window: ScoredWindow) -> memory.Sizes:
        return memory.Sizes.from_config(self.decoder.config, window, self.decoder.dtype.itemsize)


def out_of_memory_error(tokens: int, device: torch.device, dim_batch: int | None = None) -> UserError:
    """Build the error for a prompt that is too long for the device's memory."""
    if dim_batch:
        fix = "Lower --dim-batch or leave it out."
    else:
        fix = (
            f"To resume without such prompts, add --skip-longer-than {tokens - 1} or less. "
            "To truncate them instead, lower --max-seq-len and give another --output-dir."
        )
    cause = CauseId.CUDA_OOM if device.type == "cuda" else CauseId.HOST_OOM
    return UserError(f"A prompt of {tokens} tokens does not fit on {device}. {fix}", cause=cause)


def find_budget(device: torch.device, sharers: int) -> int:
    """Return the bytes that one shard may use. `sharers` is the number of shards on this machine."""
    if device.type == "cuda":
        return devices.spare_gpu_memory(device) * 9 // 10
    limit = find_limit(None)
    used = max(limit.charged(), psutil.Process().memory_info().rss)
    available = min(psutil.virtual_memory().available, limit.size - used)
    # Take only half, because other programs use host memory too, and running out of it kills the process.
    return available // 2 // sharers
