"""The steps that a profile covers. Our trainer announces its steps; in other programs an optimizer's update is one."""

from __future__ import annotations

import atexit
import json
import os
import sys
import warnings
import weakref
from contextlib import suppress
from typing import Any, Callable

from .hooks import PROFILE

CAPTURE_RANGE = "rankwise_profile"


def settings(rank: int) -> dict[str, Any] | None:
    """What the supervisor asks of this rank: tool, folder, steps, nsys, gpu_metrics. None if it is not profiled."""
    asked = json.loads(os.environ.get(PROFILE) or "null")
    return asked if asked and (asked["ranks"] is None or rank in asked["ranks"]) else None


def say(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"rankwise: {text}\n".encode("utf-8", "replace"))


def publish(partial: str, rank: int, suffix: str) -> None:
    """As rank-N, or rank-N-2 and so on: an earlier attempt's profile is never overwritten."""
    stem = os.path.join(os.path.dirname(partial), f"rank-{rank}")
    final, copy = stem + suffix, 1
    while os.path.exists(final):
        copy += 1
        final = f"{stem}-{copy}{suffix}"
    os.rename(partial, final)


class Window:
    def __init__(self, rank: int) -> None:
        self._rank, self._settings = rank, settings(rank)
        self._end: Callable[[], None] | None = None

    def before(self, step: int) -> None:
        steps = self._settings and self._settings["steps"]
        if steps and step > steps[1]:
            self.close()
        elif steps and step >= steps[0] and not self._end:
            self._guarded(self._open)

    def close(self) -> None:
        if self._end:
            self._guarded(self._end)
        self._end = self._settings = None

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._settings = None
            say(f"Rank {self._rank} goes on without its profile: {type(error).__name__}: {error}")

    def _open(self) -> None:
        assert self._settings
        torch = sys.modules["torch"]
        if self._settings["tool"] == "nsys":
            try:
                nvtx = __import__("nvtx")
                start, end = nvtx.start_range, nvtx.end_range
            except ImportError:
                start, end = torch.cuda.nvtx.range_start, torch.cuda.nvtx.range_end
            _wait_for_gpu(torch)
            handle = start(CAPTURE_RANGE)

            def end_range() -> None:
                try:
                    _wait_for_gpu(torch)
                finally:
                    end(handle)

            self._end = end_range
            return
        partial = os.path.join(self._settings["folder"], f".{os.uname().nodename}-{os.getpid()}.json.gz")
        profile = torch.profiler.profile()
        with warnings.catch_warnings():  # torch 2.11 warns of losing earlier cycles, and there are none
            warnings.filterwarnings("ignore", "Warning: Profiler clears events")
            profile.start()

        def write() -> None:
            profile.stop()
            profile.export_chrome_trace(partial)
            joined = torch.distributed.is_available() and torch.distributed.is_initialized()
            publish(partial, torch.distributed.get_rank() if joined else self._rank, ".json.gz")

        self._end = write


def _wait_for_gpu(torch: Any) -> None:
    """Let the GPU catch up with the host, so that a range holds the kernels of its own steps, and all of them."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def follow_optimizer(module: Any, rank: int) -> None:
    """A step is counted when the first optimizer in use has updated, so a window opens at step 2 at the earliest."""
    window = Window(rank)
    steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def updated(optimizer: Any, *_: Any) -> None:
        with suppress(Exception):
            if not steps:
                steps[optimizer] = 0
                atexit.register(window.close)
            if optimizer in steps:
                steps[optimizer] += 1
                window.before(steps[optimizer] + 1)

    module.register_optimizer_step_post_hook(updated)
