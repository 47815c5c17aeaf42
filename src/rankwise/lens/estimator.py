"""One prompt's Jacobians, by the fast path where it serves and has agreed with autograd, and within the memory."""

import psutil
import torch
from torch import Tensor

from rankwise.core import device
from rankwise.core.console import format_bytes, log
from rankwise.errors import UserError
from rankwise.lens import autograd
from rankwise.lens.decoder import Decoder
from rankwise.lens.fast import backward, memory
from rankwise.lens.window import Layers, Tick, Window
from rankwise.verdict import CauseId
from rankwise.watch.limits import find_limit

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.15}  # a real model in bf16 gives about 0.04, most of it autograd's
CHECK_ROWS, CHECK_CONTEXT, CHECK_SCORED = 4, 16, 4
MOST_CPU_COPIES = 16  # beyond this the general path only gets slower on a CPU


class Estimator:
    def __init__(self, decoder: Decoder, layers: Layers, budget: int, dim_batch: int | None = None) -> None:
        """`budget` is in bytes, beside the weights. `dim_batch` overrides it."""
        self.decoder, self.layers, self.budget, self.dim_batch = decoder, layers, budget, dim_batch
        self.on_gpu = decoder.device.type == "cuda"
        self.sweep = backward.BackwardPass(decoder, layers) if backward.serves(decoder.model.config) else None
        self.checked = self.cramped = False

    def __call__(self, window: Window, tick: Tick) -> Tensor:
        """[source layer, width, width] in fp32, on the CPU."""
        while True:
            rows = 0
            try:
                self.check(window)
                rows = self._rows(window)
                return self._compute(window, rows, tick).cpu()
            except torch.OutOfMemoryError:
                if self.dim_batch or rows <= 1:
                    raise out_of_memory(len(window.tokens), self.decoder.device, self.dim_batch) from None
            self.budget = self.budget * 2 // 3
            log.warning(f"Out of memory with {rows} rows at a time. Trying again within {format_bytes(self.budget)}.")

    def _rows(self, window: Window) -> int:
        width = self.decoder.width
        if self.dim_batch:
            return min(self.dim_batch, width)
        if self.sweep:
            cuts = memory.cut_to_fit(self._sizes(window), self.budget, on_gpu=self.on_gpu)
            if cuts.rows < width and not (cuts.by_matrices or self.cramped):
                self.cramped = True
                log.warning(
                    f"{format_bytes(max(0, self.budget))} of memory holds only {cuts.rows} of {width} rows for a "
                    f"prompt of {len(window.tokens)} tokens, which is slow. A shorter window would help."
                )
            return cuts.rows
        spare = self.budget - 4 * len(self.layers.sources) * width**2
        fit = spare // autograd.bytes_per_row(self.decoder, window, self.layers)
        return max(1, min(fit, width if self.on_gpu else MOST_CPU_COPIES))

    def _compute(self, window: Window, rows: int, tick: Tick) -> Tensor:
        everything = range(self.decoder.width)
        if self.sweep:
            cuts = memory.cut_for_rows(self._sizes(window), rows, on_gpu=self.on_gpu)
            return self.sweep.jacobians(window, everything, cuts, tick)
        return autograd.jacobians(self.decoder, window, self.layers, everything, rows, tick)

    def check(self, window: Window) -> None:
        """A few rows of the prompt's opening, by both paths: transformers may change what a block computes."""
        if self.checked or not self.sweep:
            return
        tokens = window.tokens[: CHECK_CONTEXT + CHECK_SCORED + 1]
        short = Window(tokens, max(0, len(tokens) - 1 - CHECK_SCORED))
        rows = [self.decoder.width * part // CHECK_ROWS for part in range(CHECK_ROWS)]
        # Like the fast path, keep the residual stream in fp32. Rounding it would put autograd several percent off.
        with (
            self.decoder.model.get_input_embeddings().register_forward_hook(lambda _module, _ids, x: x.float()),
            torch.autocast(self.decoder.device.type, torch.bfloat16, enabled=self.decoder.dtype == torch.bfloat16),
        ):
            expected = autograd.jacobians(self.decoder, short, self.layers, rows, CHECK_ROWS, lambda _: None)
        if not expected.isfinite().all():  # which tells nothing; the next prompt is tried
            return
        by_matrices = memory.cut_for_rows(self._sizes(window), self._rows(window), on_gpu=self.on_gpu).by_matrices
        cuts = memory.cut(self._sizes(short), CHECK_ROWS, on_gpu=self.on_gpu, by_matrices=by_matrices)
        found = self.sweep.jacobians(short, rows, cuts, lambda _: None)
        error = float(((found - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))).max())
        if error > TOLERANCE[self.decoder.dtype] and self.sweep.bases:  # they cost a digit, which may be one too many
            self.sweep.bases.clear()
            self.check(window)
            return
        self.checked = True
        if error <= TOLERANCE[self.decoder.dtype]:
            log.info(f"The fast path agrees with autograd to {error:.0e} on {CHECK_ROWS} rows.")
            if self.dim_batch and not by_matrices:
                log.info(f"--dim-batch {self.dim_batch} holds it back: without that flag it is about twice as fast.")
        else:
            log.warning(f"The fast path is {error:.0e} from autograd on this model, so autograd is used.")
            self.sweep = None

    def _sizes(self, window: Window) -> memory.Sizes:
        return memory.Sizes.of(self.decoder.config, len(window.tokens), window.scored, self.decoder.dtype.itemsize)


def out_of_memory(tokens: int, where: torch.device, dim_batch: int | None = None) -> UserError:
    way_out = (
        "Lower --dim-batch or leave it out"
        if dim_batch
        else f"To go on without such prompts, add --skip-longer-than {tokens - 1} or less. "
        "To cut them instead, lower --max-seq-len and give another --output-dir"
    )
    cause = CauseId.CUDA_OOM if where.type == "cuda" else CauseId.HOST_OOM
    return UserError(f"A prompt of {tokens} tokens does not fit on {where}. {way_out}.", cause=cause)


def find_budget(where: torch.device, sharers: int) -> int:
    """Nine tenths of what a GPU has free. Host memory has other users, and running out of it is fatal, so half."""
    if where.type == "cuda":
        return device.spare_gpu_memory(where) * 9 // 10
    limit = find_limit(None)
    used = max(limit.charged(), psutil.Process().memory_info().rss)
    return min(psutil.virtual_memory().available, limit.size - used) // 2 // sharers
