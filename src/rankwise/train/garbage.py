"""Python's garbage collection, moved to the time between steps.

With automatic collection each rank pauses at a different step, and all the others wait for that rank every time.
"""

import gc
from typing import Self

FULL_COLLECTION_STEPS = 1000


class GarbageCollector:
    """Automatic collection stays on until the first step has ended, because compiling makes a lot of garbage."""

    def __enter__(self) -> Self:
        self._was_enabled = gc.isenabled()
        self._is_first_step = True
        return self

    def __exit__(self, *_: object) -> None:
        if self._was_enabled:
            gc.enable()

    def after(self, step: int) -> None:
        """Collect the young objects, which takes microseconds. After some steps, collect all objects."""
        gc.disable()
        if self._is_first_step or step % FULL_COLLECTION_STEPS == 0:
            gc.collect()
        else:
            gc.collect(generation=1)
        self._is_first_step = False
