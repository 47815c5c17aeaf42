"""How the ranks agree to stop at the same step, without a wait for each other or for the shared disk in every step."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

POLL_SECONDS = 0.25


class StopVote:
    """A rank votes to stop if `wish()` is true, or once its `stop_file` exists. Only one rank needs to have that."""

    def __init__(self, wish: Callable[[], bool], stop_file: Path | None, device: torch.device) -> None:
        self._wish = wish
        self._stop_file = stop_file
        self._device = device
        self._requested = False
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        if self._stop_file:
            self._requested = self._stop_file.exists()
            threading.Thread(target=self._poll, args=(self._stop_file,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def cast(self) -> Tensor:
        """Queue a count of the ranks that want to stop. All ranks must call this, and none waits for its device."""
        wants_to_stop = self._requested or self._wish()
        votes = torch.full((1,), float(wants_to_stop), device=self._device)
        dist.all_reduce(votes)
        return votes

    def _poll(self, stop_file: Path) -> None:
        while not self._requested and not self._closed.wait(POLL_SECONDS):
            with suppress(OSError):  # the file server may answer next time
                self._requested = stop_file.exists()
