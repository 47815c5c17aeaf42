"""All the changes that the probe makes to a process: an import hook that notices torch, and a few wrappers.

A wrapper only observes a call, and then passes it on to the original function.
"""

from __future__ import annotations

import functools
import os
import sys
from contextlib import suppress

from . import identity

TYPE_CHECKING = False  # every Python process of the job imports this module, and `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any, Callable

    from .reporter import Reporter

PROFILE = "RANKWISE_PROFILE"  # this variable holds the settings of the profiler as JSON


def install(folder: str) -> None:
    """Install the import hook. `folder` is where the process will post its state."""
    if os.environ.get(PROFILE):
        from . import nsys

        claim = nsys.claim_rank_under_nsys(folder)
    else:
        claim = identity.claim_rank()
    sys.meta_path.insert(0, _ImportHook(folder, claim))


class _ImportHook:
    """An import finder that never finds a module. It uses each import as a chance to see what has been loaded."""

    def __init__(self, folder: str, claim: tuple[int, int] | None) -> None:
        self._folder = folder
        self._claim = claim
        self._has_started = False
        self._reporter: Reporter | None = None
        # A module can be patched once it has been imported far enough to have the given attribute.
        self._pending_patches: dict[tuple[str, str], Callable[[Any], None]] = {
            ("torch.utils.data.dataloader", "_SingleProcessDataLoaderIter"): self._count_batches,
            ("torch.optim.optimizer", "register_optimizer_step_post_hook"): self._count_steps,
            ("multiprocessing.process", "BaseProcess"): _number_spawned_ranks,
        }

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        """Start the probe when torch is imported. Python calls this for every import."""
        with suppress(Exception):
            if name.startswith("torch.") and not self._has_started:
                self._start()
            if self._has_started:
                self._patch_loaded_modules()

    def _start(self) -> None:
        self._has_started = True  # first, because the imports below call `find_spec` again
        import atexit

        from .reporter import Reporter

        self._reporter = Reporter(self._folder, self._claim)
        os.register_at_fork(after_in_child=self._after_fork)
        atexit.register(self._stop_reporter)
        _call_before(sys, "excepthook", lambda _, error, __: self._report_exit(1, error))
        _call_before(sys, "exit", lambda status=None: self._report_exit(status, sys.exc_info()[1]))
        _call_before(os, "_exit", lambda status: self._report_exit(status, None))

    def _patch_loaded_modules(self) -> None:
        for name, attribute in list(self._pending_patches):
            module = sys.modules.get(name)
            if attribute in getattr(module, "__dict__", ()):
                patch = self._pending_patches.pop((name, attribute))
                patch(module)

    def _after_fork(self) -> None:
        with suppress(Exception):
            parent = self._reporter
            self._reporter = None
            claim = None
            if identity.SPAWNED in os.environ:
                claim = identity.claim_rank()
            if parent:
                self._reporter = parent.start_in_forked_child(claim)

    def _stop_reporter(self) -> None:
        with suppress(Exception):
            if self._reporter:
                self._reporter.stop()

    def _report_exit(self, status: object, error: BaseException | None) -> None:
        if self._reporter:
            self._reporter.report_exit(status, error)

    def _report_loader(self, *counts: int) -> None:
        if self._reporter:
            self._reporter.report_loader(*counts)

    def _count_batches(self, module: Any) -> None:
        from .loaders import count_batches

        count_batches(module, self._report_loader)

    def _count_steps(self, module: Any) -> None:
        if os.environ.get(PROFILE) and self._claim:
            from .window import follow_optimizer

            rank, _ = self._claim
            follow_optimizer(module, rank)


def _call_before(module: Any, name: str, observer: Callable[..., None]) -> None:
    """Wrap a module's function, so that `observer` is called first with the same arguments. Its errors are ignored."""
    original = getattr(module, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        with suppress(Exception):
            observer(*args, **keywords)
        return original(*args, **keywords)

    wrapper.__module__ = module.__name__  # so that it is pickled by name, as the original is
    setattr(module, name, wrapper)


def _number_spawned_ranks(module: Any) -> None:
    """Wrap `Process.start`, so that each child of mp.spawn finds its number in the environment."""
    original = module.BaseProcess.start

    @functools.wraps(original)
    def start(process: Any) -> Any:
        with suppress(Exception):
            if process._target.__module__ == "torch.multiprocessing.spawn":
                os.environ[identity.SPAWNED] = str(process._args[1])
        try:
            return original(process)
        finally:
            os.environ.pop(identity.SPAWNED, None)

    module.BaseProcess.start = start
