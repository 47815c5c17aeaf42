"""How the ranks agree to stop at the same step, without a wait for each other or for the shared disk in every step."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

import torch
import torch.distributed as dist

from rankwise.errors import ignore

POLL_SECONDS = 0.25


class StopVote:
    """A rank votes to stop if `wish()` is true, or once its `stop_file` exists. Only one rank needs to have that."""

    def __init__(self, wish: Callable[[], bool], stop_file: Path | None) -> None:
        self._wish = wish
        self._stop_file = stop_file
        self._requested = False
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        if self._stop_file:
            self._requested = self._stop_file.exists()
            threading.Thread(target=self._poll, args=(self._stop_file,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def cast(self) -> Callable[[], bool]:
        """Send this rank's vote, and return a function that waits for the answer. All ranks must call both.

        The votes travel on the CPU and in the background, so they are counted while the GPU finishes its step.
        """
        votes = torch.tensor([int(self._requested or self._wish())])
        counting = dist.all_reduce(votes, async_op=True)
        assert counting is not None

        def any_rank_wants_to_stop() -> bool:
            counting.wait()
            return bool(votes)

        return any_rank_wants_to_stop

    def _poll(self, stop_file: Path) -> None:
        while not self._requested and not self._closed.wait(POLL_SECONDS):
            with ignore(OSError):  # the file server may answer next time
                self._requested = stop_file.exists()
