"""Profiling a range of steps.

rankwise's trainer announces its steps. In a third-party job, each update of an optimizer counts as one step.
"""

from __future__ import annotations

import atexit
import sys
import warnings
import weakref
from contextlib import suppress
from typing import Any, Callable

from .profiles import CAPTURE_RANGE, partial_path, print_notice, publish, read_settings


class ProfileWindow:
    """Starts a rank's profiler before the first chosen step, and stops it after the last one."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._settings = read_settings(rank)  # None when there is nothing (more) to profile
        self._stop_profiler: Callable[[], None] | None = None  # set while the profiler runs

    def before(self, step: int) -> None:
        """Start or stop the profiler, if that is due before this step."""
        if not self._settings or not self._settings.steps:
            return
        first, last = self._settings.steps
        if step > last:
            self.close()
        elif step >= first and not self._stop_profiler:
            self._run_guarded(self._start_profiler)

    def close(self) -> None:
        """Stop the profiler if it is running. It does not start again."""
        if self._stop_profiler:
            self._run_guarded(self._stop_profiler)
        self._stop_profiler = None
        self._settings = None

    def _run_guarded(self, action: Callable[[], None]) -> None:
        """Run an action of the profiler. If it fails, give up the profile and let the job continue."""
        try:
            action()
        except Exception as error:
            self._settings = None
            print_notice(f"Rank {self._rank} continues without its profile: {type(error).__name__}: {error}")

    def _start_profiler(self) -> None:
        assert self._settings
        torch = sys.modules["torch"]
        if self._settings.tool == "nsys":
            self._stop_profiler = _start_nvtx_range(torch)
        else:
            self._stop_profiler = _start_torch_profiler(torch, self._settings.folder, self._rank)


def _start_nvtx_range(torch: Any) -> Callable[[], None]:
    """Open the range that makes nsys record, and return the function that closes it."""
    try:
        nvtx = __import__("nvtx")
        start_range = nvtx.start_range
        end_range = nvtx.end_range
    except ImportError:
        start_range = torch.cuda.nvtx.range_start
        end_range = torch.cuda.nvtx.range_end
    _wait_for_gpu(torch)
    handle = start_range(CAPTURE_RANGE)

    def stop() -> None:
        try:
            _wait_for_gpu(torch)
        finally:
            end_range(handle)

    return stop


def _wait_for_gpu(torch: Any) -> None:
    """Let the GPU catch up with the CPU, so that a range holds all the kernels of its steps and no others."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _start_torch_profiler(torch: Any, folder: str, claimed_rank: int) -> Callable[[], None]:
    """Start torch's profiler, and return the function that stops it and writes the trace."""
    partial = partial_path(folder) + ".json.gz"
    profiler = torch.profiler.profile()
    with warnings.catch_warnings():  # torch 2.11 warns that earlier cycles are lost, but there are none
        warnings.filterwarnings("ignore", "Warning: Profiler clears events")
        profiler.start()

    def stop() -> None:
        profiler.stop()
        profiler.export_chrome_trace(partial)
        rank = claimed_rank
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            rank = torch.distributed.get_rank()
        publish(partial, rank, ".json.gz")

    return stop


def follow_optimizer(module: Any, rank: int) -> None:
    """Profile the steps of a third-party job, by counting the updates of the first optimizer that it uses.

    A step is noticed only at its end, so the profile starts at step 2 at the earliest.
    """
    window = ProfileWindow(rank)
    steps_taken: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by optimizer; it holds only one

    def after_update(optimizer: Any, *_: Any) -> None:
        with suppress(Exception):
            if not steps_taken:
                steps_taken[optimizer] = 0
                atexit.register(window.close)
            if optimizer in steps_taken:
                steps_taken[optimizer] += 1
                window.before(steps_taken[optimizer] + 1)

    module.register_optimizer_step_post_hook(after_update)
