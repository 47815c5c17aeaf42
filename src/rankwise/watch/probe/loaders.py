"""Counting the batches of each DataLoader. The counts can prove that one rank ran out of data before the others."""

from __future__ import annotations

import functools
import itertools
import time
import weakref
from contextlib import suppress
from typing import Any, Callable


class _BatchCounter:
    """Keeps the counts of one DataLoader. `LoaderCounts` in watch/ranks.py describes them."""

    def __init__(self, number: int, post: Callable[..., None]) -> None:
        self._number = number
        self._post = post
        self._batches = 0
        self._epochs = 0
        self._batches_at_epoch_end = 0
        self._epoch_length = 0
        # This is len(loader), once the job has asked for it. We never ask, because that may be slow.
        self.declared_length: int | None = None

    def add_batch(self, batches_in_epoch: int) -> None:
        """Count a batch that the loader has yielded."""
        self._batches += 1
        if batches_in_epoch == self.declared_length:  # Lightning stops here, without asking for one more batch
            self.end_epoch(batches_in_epoch)
        self._post_counts()

    def end_epoch(self, length: int) -> None:
        """Count the end of an epoch, unless it has been counted already."""
        if self._epochs and self._batches_at_epoch_end == self._batches:
            return
        self._epochs += 1
        self._batches_at_epoch_end = self._batches
        self._epoch_length = length
        self._post_counts()

    def _post_counts(self) -> None:
        now = time.monotonic_ns()
        self._post(self._number, self._batches, self._epochs, self._batches_at_epoch_end, self._epoch_length, now)


def count_batches(module: Any, post: Callable[..., None]) -> None:
    """Wrap the classes of torch's `dataloader` module, so that each batch calls `post` with its loader's counts."""
    original_iter = module.DataLoader.__iter__
    original_len = module.DataLoader.__len__
    original_next = module._BaseDataLoaderIter.__next__
    counters: weakref.WeakKeyDictionary[Any, _BatchCounter] = weakref.WeakKeyDictionary()
    numbers = itertools.count(1)

    def get_counter(loader: Any) -> _BatchCounter:
        if loader not in counters:
            counters[loader] = _BatchCounter(next(numbers), post)
        return counters[loader]

    @functools.wraps(original_iter)
    def counting_iter(loader: Any) -> Any:
        iterator = original_iter(loader)
        with suppress(Exception):
            iterator._rankwise_counter = get_counter(loader)
        return iterator

    @functools.wraps(original_len)
    def counting_len(loader: Any) -> Any:
        length = original_len(loader)
        with suppress(Exception):
            get_counter(loader).declared_length = length
        return length

    @functools.wraps(original_next)
    def counting_next(iterator: Any) -> Any:
        try:
            batch = original_next(iterator)
        except StopIteration:
            with suppress(Exception):
                iterator._rankwise_counter.end_epoch(iterator._num_yielded)
            raise
        with suppress(Exception):
            iterator._rankwise_counter.add_batch(iterator._num_yielded)
        return batch

    module.DataLoader.__iter__ = counting_iter
    module.DataLoader.__len__ = counting_len
    module._BaseDataLoaderIter.__next__ = counting_next
