"""Telling whether a job is repeating its training step, or is still setting up. Only in the first case can it leak."""

import re

from rankwise.watch import stacks
from rankwise.watch.ranks import RankState, Stack, select_alive

LOADS_WEIGHTS = re.compile(r"from_pretrained|load_state_dict|load_(checkpoint|weights|model|state)|_sync_module_states")
# The first steps allocate the activations, the gradients and the optimizer's state.
WARM_UP_BATCHES = 5
WARM_UP_BACKWARD_PASSES = 4
WARM_UP_POLLS = 10


class Pace:
    """Counts the signs of repeated work on a node: batches, backward passes and collectives.

    `has_backward` says that the program is known to train, so that collectives alone do not show that it has begun.
    """

    def __init__(self, *, has_backward: bool = False) -> None:
        self._has_backward = has_backward
        self._batches = 0
        self._backward_passes = 0  # those that were seen; a poll misses most of them if steps are short
        self._polls_with_collectives = 0
        self._was_in_backward = False
        self._enqueued = 0

    @property
    def progress(self) -> int:
        """A number that grows while the job repeats its work. It is 0 until the first steps are over."""
        if self._batches > WARM_UP_BATCHES:
            return self._batches + self._backward_passes
        if self._has_backward or self._backward_passes or self._batches:
            return max(0, self._backward_passes - WARM_UP_BACKWARD_PASSES)
        return max(0, self._polls_with_collectives - WARM_UP_POLLS)

    def update(self, ranks: list[RankState]) -> None:
        """Look at the first living rank."""
        for rank in select_alive(ranks)[:1]:
            is_in_backward = stacks.is_in_backward_pass(rank.stack)
            if is_in_backward and not self._was_in_backward:
                self._backward_passes += 1
            self._was_in_backward = is_in_backward
            if rank.enqueued > self._enqueued and not _is_setting_up(rank.stack):
                self._polls_with_collectives += 1
            self._enqueued = rank.enqueued
            self._batches = sum(loader.batches for loader in rank.loaders)


def _is_setting_up(stack: Stack) -> bool:
    if stacks.is_importing(stack) or stacks.is_compiling(stack):
        return True
    return any(LOADS_WEIGHTS.search(frame.function) for frame in stack)
