"""Comparing shards with the checksums in their manifests, as far as that is possible in a few seconds.

All of a terabyte takes many minutes to read. Then the shards that were changed last are read, because damage from a
script or from an interrupted copy is most likely in those.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

from rankwise.core import files
from rankwise.core.console import log
from rankwise.data.stream import TokenFile
from rankwise.errors import UserError
from rankwise.verdict import CauseId

QUICK_CHECK_BYTES = 2**30  # so much can be compared with its checksums in a second or two
READERS = 8


def refuse_damaged(token_files: Sequence[TokenFile]) -> None:
    """Refuse shards that fail a quick check. Files without a manifest have no checksum, and pass."""
    shards = [file for file in dict.fromkeys(token_files) if file.sha256]
    chosen = choose_for_quick_check(shards)
    damaged = find_damaged(chosen)
    if damaged:
        folder = damaged[0].path.parent
        raise UserError(
            f"{damaged[0].path} is damaged: it does not match the checksum in its manifest. "
            f"Copy it again, or remove the folder and tokenize again. `rankwise inspect {folder}` checks all shards.",
            cause=CauseId.DATA_CHANGED,
        )
    if len(chosen) < len(shards):
        log.info(f"{len(chosen):,} of the {len(shards):,} shards were checked. `rankwise inspect` checks all of them.")


def choose_for_quick_check(shards: Sequence[TokenFile]) -> list[TokenFile]:
    """Choose the shards that were changed last, up to QUICK_CHECK_BYTES in all."""
    with ThreadPoolExecutor(READERS) as pool:
        statuses = dict(zip(shards, pool.map(lambda shard: shard.path.stat(), shards), strict=True))
    chosen = []
    room = QUICK_CHECK_BYTES
    for shard in sorted(shards, key=lambda shard: -statuses[shard].st_ctime_ns):
        if statuses[shard].st_size <= room:
            room -= statuses[shard].st_size
            chosen.append(shard)
    return chosen


def find_damaged(shards: Sequence[TokenFile]) -> list[TokenFile]:
    """Read these shards, and return those that do not match their checksums."""
    with ThreadPoolExecutor(READERS) as pool:
        found = list(pool.map(lambda shard: _checksum(shard.path, shard.path.stat().st_ctime_ns), shards))
    return [shard for shard, checksum in zip(shards, found, strict=True) if checksum != shard.sha256]


@lru_cache(maxsize=1024)
def _checksum(path: Path, _changed_ns: int) -> str:
    """Hash a file once for each time that it was changed. The trials of a sweep all check the same files."""
    return files.sha256(path)
