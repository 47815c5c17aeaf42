"""How the ranks agree to stop at the same step, without waiting for each other or for the shared disk in every step."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist

from rankwise.errors import ignore

POLL_SECONDS = 0.25


class StopVote:
    """A rank votes to stop if `wants_to_stop()` is true, or once its `stop_file` exists. One vote is enough.

    Only one rank needs to be given the stop file. All ranks must call `cast` and then `result`. Their clocks differ,
    so a vote to save by the clock travels with the vote to stop.
    """

    def __init__(self, wants_to_stop: Callable[[], bool], stop_file: Path | None) -> None:
        self._wants_to_stop = wants_to_stop
        self._stop_file = stop_file
        self._has_seen_stop_file = False
        self._closed = threading.Event()
        self._votes = torch.tensor([0, 0])  # to stop, and to save
        self._all_reduce: Any = None

    def __enter__(self) -> Self:
        if self._stop_file:
            self._has_seen_stop_file = self._stop_file.exists()
            threading.Thread(target=self._poll, args=(self._stop_file,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def cast(self, *, wants_to_save: bool = False) -> None:
        """Send this rank's vote. It travels on the CPU and in the background, while the GPU finishes its step."""
        votes_to_stop = self._has_seen_stop_file or self._wants_to_stop()
        self._votes = torch.tensor([int(votes_to_stop), int(wants_to_save)])
        self._all_reduce = dist.all_reduce(self._votes, async_op=True)

    def result(self) -> bool:
        """Wait for all votes, and return whether any rank wants to stop."""
        self._all_reduce.wait()
        return bool(self._votes[0])

    def is_save_wanted(self) -> bool:
        """Tell whether any rank wants to save. Call `result` first."""
        return bool(self._votes[1])

    def _poll(self, stop_file: Path) -> None:
        while not self._has_seen_stop_file and not self._closed.wait(POLL_SECONDS):
            with ignore(OSError):  # the file server may answer next time
                self._has_seen_stop_file = stop_file.exists()
