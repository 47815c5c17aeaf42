"""Checking the shards that an earlier attempt has saved, before they become part of a token folder."""

from collections.abc import Sequence

from rankwise.core.console import log
from rankwise.data.checksums import READERS, choose_for_quick_check, find_damaged
from rankwise.data.stream import TokenFile
from rankwise.jobs.task import Task
from rankwise.store.events import EndState
from rankwise.store.task import MERGE
from rankwise.tokenize.plan import RECEIPT, TokenizePlan, WorkFolder
from rankwise.tokenize.shards import open_saved_shards, read_receipt


def list_kept_shards(work: WorkFolder, plan: TokenizePlan, parts: Sequence[int], task: Task) -> list[TokenFile]:
    """List the saved shards that this task has to check.

    A task that has finished has just written or checked its shards. So the merge takes only a quick look at those.
    """
    checked_parts = _find_parts_of_finished_tasks(work, plan) if task.folder.key == MERGE else set()
    unchecked: list[TokenFile] = []
    checked: list[TokenFile] = []
    for part in parts:
        shards = open_saved_shards(work, plan, part, read_receipt(work, plan, part))
        if part in checked_parts:
            checked += shards
        else:
            unchecked += shards
    return unchecked + choose_for_quick_check(checked)


def discard_damaged(shards: Sequence[TokenFile], task: Task) -> bool:
    """Remove the receipt of each part with a damaged shard, so that the part is done again. Tell if there was any."""
    damaged = []
    for first in range(0, len(shards), READERS):
        task.report(task.done)  # or a long check would look like a hang
        untouched = [shard for shard in shards[first : first + READERS] if shard.is_untouched()]
        damaged += find_damaged(untouched)  # the others belong to a part that this attempt has done again
    for shard in damaged:
        log.warning(f"{shard.path} is damaged, so its part of the input is tokenized again.")
        (shard.path.parent / RECEIPT).unlink(missing_ok=True)
    return bool(damaged)


def _find_parts_of_finished_tasks(work: WorkFolder, plan: TokenizePlan) -> set[int]:
    tasks = work.job.numbered_tasks()
    parts: set[int] = set()
    for index, task in enumerate(tasks):
        last = task.history().last
        if last and last.state is EndState.FINISHED:
            parts.update(range(index, len(plan.parts), len(tasks)))
    return parts
