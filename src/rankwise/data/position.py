"""Where a branch goes on in its data. What its parent has read is not read again before the next epoch."""

from pathlib import Path

from rankwise.config import DataConfig
from rankwise.data.chat_data import ChatData
from rankwise.data.mixture import count_supplied, to_integers
from rankwise.data.stream import TokenStream
from rankwise.store.fork import DataPosition
from rankwise.store.run_manifest import RunManifest


def list_sources(data: DataConfig) -> list[list[str]]:
    """List the paths of each source: one source for each entry of data.weights, or else one for all data."""
    paths = [data.path] if isinstance(data.path, str) else list(data.path or ())
    if data.weights:
        return [[path] for path in paths]
    return [paths]


def has_same_batches(parent: RunManifest, branch: RunManifest) -> bool:
    """Tell whether both runs cut the same data into the same batches, apart from the seed."""
    return _describe_batches(parent) == _describe_batches(branch)


def match_sources(parent: RunManifest, branch: RunManifest) -> list[int | None]:
    """Return for each source of the branch the parent's source that has the same sequences, or None."""
    old = list_sources(parent.config.data)
    new = list_sources(branch.config.data)
    if parent.config.data.seq_len != branch.config.data.seq_len:
        return [None] * len(new)
    if parent.train_data == branch.train_data and len(old) == len(new):  # the data may have been moved
        return list(range(len(new)))
    is_one_source = len(old) == len(new) == 1
    if is_one_source and bool(parent.config.data.weights) == bool(branch.config.data.weights):
        return [None]  # even if the path is the same, its content is not
    numbers = {_resolve(paths): number for number, paths in enumerate(old)}
    return [numbers.get(_resolve(paths)) for paths in new]


def carry_position(parent: RunManifest, step: int, branch: RunManifest, data: TokenStream | ChatData) -> DataPosition:
    """Return the position of a branch that has this `data`, and that starts after `step` of its parent."""
    if has_same_batches(parent, branch):
        return parent.position
    drawn = []
    for number, old_number in enumerate(match_sources(parent, branch)):
        if old_number is None:
            drawn.append(0)
            continue
        since = _count_read(parent, step - parent.position.step, old_number, _pick_chats(data, number))
        drawn.append(parent.position.drawn_from(old_number) + since)
    return DataPosition(step, tuple(drawn))


def _count_read(run: RunManifest, steps: int, source: int, chats: ChatData | None) -> int:
    """Count the sequences that a run takes from one of its sources in so many steps. `chats` are that source's."""
    config = run.config
    if config.data.weights:
        return count_supplied(steps * config.train.batch, to_integers(config.data.weights))[source]
    if chats:  # their batches need not be full
        return chats.positions_of(steps + 1, config.train.batch).start
    return steps * config.train.batch


def _pick_chats(data: TokenStream | ChatData, source: int) -> ChatData | None:
    """Return one source as data of its own, or None if it is plain text."""
    if isinstance(data, ChatData) and data.sources[source].chats.tokens:
        return ChatData([data.sources[source]], None, data.seq_len, data.is_packed)
    return None


def _describe_batches(run: RunManifest) -> tuple[object, ...]:
    config = run.config
    return run.train_data, run.one_chat_per_row, config.data.weights, config.data.seq_len, config.train.batch


def _resolve(paths: list[str]) -> tuple[Path, ...]:
    return tuple(Path(path).resolve() for path in paths)
