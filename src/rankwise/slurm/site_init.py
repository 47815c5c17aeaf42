"""`rankwise site init`: finding a site file that this cluster accepts.

Slurm shows its partitions, nodes and limits, but not the rules of a site's submit filter. So each draft goes to
`sbatch --test-only`. If that refuses it, we try small changes: first one at a time, and then several together.
"""

import shlex
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice
from pathlib import Path
from typing import Any

from rankwise import slurm
from rankwise.core import files
from rankwise.core.console import log, plural, printable
from rankwise.errors import UserError
from rankwise.slurm.parse import DAY, HOUR
from rankwise.slurm.site import Site, validate_site
from rankwise.slurm.site_draft import Choices, Route, draft
from rankwise.slurm.survey import PartitionWithNodes, Survey, survey_cluster
from rankwise.slurm.trial import Acceptance, try_site

MAX_DRAFTS = 64  # each one is a request to the controller
MAX_CPU_DRAFTS = 12
MAX_ALTERNATIVES = 3  # of other partitions, of accounts, and of QOS
# What to try if the cluster refuses the nodes' or the partition's own figures.
CORES_TO_TRY = (32, 24, 16, 12, 8, 6, 4, 2)
SECONDS_TO_TRY = (7 * DAY, 5 * DAY, 3 * DAY, 2 * DAY, DAY, 20 * HOUR, 12 * HOUR, 8 * HOUR, 4 * HOUR, 2 * HOUR, HOUR)

Change = Mapping[str, Any]  # new values for fields of Choices


def write_draft(out: Path, partition: str | None = None, account: str | None = None, qos: str | None = None) -> Site:
    """Write a site file that this cluster accepts, and return the site. An existing file is never overwritten.

    If the cluster accepts no draft, write the first one for the user to correct, and raise a UserError.
    """
    if out.exists() or out.is_symlink():
        raise UserError(f"{out} already exists. Give another --out, or remove the file first.")
    survey = survey_cluster()
    first = Choices(survey.choose_partition(partition), account=account, qos=qos)
    search = DraftSearch(survey, first, may_change_partition=not partition)
    choices = search.find()
    notes = [printable(note) for note in search.notes]
    files.write_atomic(out, draft(survey, choices or first, notes))
    if choices is None:
        raise UserError(
            f"{notes[0]}\nThe draft is in {out}. The cluster's guide says what a job needs, such as an account or a "
            f"constraint. Add that to the file, and run `rankwise site check {shlex.quote(str(out))}`."
        )
    for note in notes:
        log.info(note)
    return _to_site(survey, choices)


@dataclass(frozen=True)
class SlurmAnswer:
    """What Slurm says about a draft."""

    acceptance: Acceptance | None
    refusal: str = ""


class DraftSearch:
    """The search for a draft that sbatch accepts. `notes` then says what was changed, and what is left to do."""

    def __init__(self, survey: Survey, first: Choices, *, may_change_partition: bool) -> None:
        self._survey = survey
        self._first = first
        self._may_change_partition = may_change_partition
        self.notes: list[str] = []

    def find(self) -> Choices | None:
        """Return the accepted choices that differ least from the first ones, or None if there are none."""
        choices = self._first
        answer = self._ask(choices)
        if answer.acceptance is None:
            changed = self._find_changes()
            if changed is None:
                self.notes.append(f"Slurm accepts no draft. About this one it says: {answer.refusal}.")
                return None
            choices = self._raise_again(changed, "max_seconds", SECONDS_TO_TRY)
            choices = self._raise_again(choices, "max_cores", CORES_TO_TRY)
            self.notes.append(f"Slurm refused the first draft: {answer.refusal}.")
            self.notes.append(f"So this draft {' and '.join(_describe_changes(self._first, choices))}.")
        elif answer.acceptance.lacks_nodes:
            self.notes.append("The partition's nodes are out of service now, so jobs will wait until they are back.")
        self._try_whole_node(choices)
        return self._add_cpu_route(choices)

    def _find_changes(self) -> Choices | None:
        in_other_partition = None
        for change in islice(_combine(self._possible_changes()), MAX_DRAFTS):
            choices = replace(self._first, **change)
            answer = self._ask(choices)
            if answer.acceptance is None:
                continue
            if choices.names_partition or not _is_elsewhere(answer, choices):
                return choices
            # The cluster has chosen another partition. That is the last resort, if the user has asked for this one.
            in_other_partition = in_other_partition or self._move(choices, answer.acceptance.partition)
            if in_other_partition and self._may_change_partition:
                break
        return in_other_partition

    def _possible_changes(self) -> list[Change]:
        """List the changes to try, with those that most clusters need first."""
        first = self._first
        changes: list[Change] = [{"names_partition": False}, {"asks_for_memory": False}]
        changes += self._access_changes(first)
        changes += [{"max_seconds": SECONDS_TO_TRY[-1]}, {"max_cores": CORES_TO_TRY[-1]}, {"requeue": False}]
        if first.partition.gpus:
            changes += [{"names_gpu_type": False}, {"whole_nodes": True}]
        if self._may_change_partition:
            others = self._open_partitions(with_gpus=first.partition.gpus > 0)
            others = [other for other in others if other.name != first.partition.name]
            changes += [{"partition": other} for other in others[:MAX_ALTERNATIVES]]
        return changes

    def _access_changes(self, route: Route) -> list[Change]:
        """List the accounts and QOS to try, unless the user has chosen them. A filter may want even the default."""
        accounts = self._survey.accounts
        partition = route.partition.partition
        changes: list[Change] = []
        if route.account is None:
            changes += [{"account": name} for name in accounts.accounts_for(partition)[:MAX_ALTERNATIVES]]
        if route.qos is None:
            names = accounts.qos_for(partition, route.access(self._survey).account)
            changes += [{"qos": name} for name in names[:MAX_ALTERNATIVES]]
        return changes

    def _move(self, choices: Choices, name: str | None) -> Choices | None:
        """Describe the partition to which the cluster sends the job. Return None if the job cannot run there."""
        for candidate in self._survey.ranked_partitions():
            if candidate.name == name:
                moved = replace(choices, partition=candidate)
                return moved if self._ask(moved).acceptance else None
        return choices  # that partition is hidden

    def _raise_again(self, choices: Choices, field: str, values: Sequence[int]) -> Choices:
        """If the search has lowered this field, return the choices with the highest value that Slurm accepts."""
        if getattr(choices, field) is None:
            return choices
        for value in values[:-1]:
            change: Change = {field: value}
            if self._ask(replace(choices, **change)).acceptance:
                return replace(choices, **change)
        return choices

    def _try_whole_node(self, choices: Choices) -> None:
        site = _to_site(self._survey, choices)
        ranks = site.gpus_per_node or site.ranks_per_node or 1
        ranks = min(ranks, choices.limits(self._survey).gpus or ranks)
        answer = _ask_slurm(site, ranks)
        if answer.acceptance is None:
            self.notes.append(f"Slurm refuses a job with {plural(ranks, 'rank')} on one node: {answer.refusal}.")

    def _add_cpu_route(self, choices: Choices) -> Choices:
        """Find a way for jobs without GPUs."""
        if not choices.partition.gpus:
            return choices
        refusal = ""
        for route in islice(self._cpu_routes(choices), MAX_CPU_DRAFTS):
            if route and route.why_barred(self._survey):
                continue
            with_route = replace(choices, cpu_route=route)
            answer = _ask_slurm(_to_site(self._survey, with_route).for_cpu_jobs(), ranks=1)
            if answer.acceptance:
                return with_route
            refusal = refusal or answer.refusal
        self.notes.append(f"Slurm refuses jobs without GPUs, such as tokenizing: {refusal}. Fill in the cpu keys.")
        return choices

    def _cpu_routes(self, choices: Choices) -> Iterator[Route | None]:
        """Yield the ways to try for jobs without GPUs. None stands for the way of the jobs with GPUs."""
        partitions = self._open_partitions(with_gpus=False)[:MAX_ALTERNATIVES]
        routes = [Route(partition, choices.names_partition) for partition in partitions]
        for route in routes:
            if choices.account:  # stay with one account, if that is possible
                yield replace(route, account=choices.account)
            yield route
        yield None
        route = routes[0] if routes else Route(choices.partition, choices.names_partition)
        for change in _combine([*self._access_changes(route), {"names_partition": not route.names_partition}]):
            yield replace(route, **change)

    def _open_partitions(self, *, with_gpus: bool) -> list[PartitionWithNodes]:
        candidates = [each for each in self._survey.ranked_partitions() if self._survey.is_open(each.partition)]
        return [candidate for candidate in candidates if (candidate.gpus > 0) == with_gpus]

    def _ask(self, choices: Choices) -> SlurmAnswer:
        site = _to_site(self._survey, choices)
        answer = _ask_slurm(site, site.gpus_per_node if choices.whole_nodes else 1)
        barrier = choices.why_barred(self._survey)
        is_routed = not choices.names_partition and _is_elsewhere(answer, choices)
        if answer.acceptance and barrier and not is_routed:
            return SlurmAnswer(None, barrier)
        return answer


def _is_elsewhere(answer: SlurmAnswer, choices: Choices) -> bool:
    """Tell whether Slurm would run the job in another partition than the draft describes."""
    return answer.acceptance is not None and answer.acceptance.partition not in (None, choices.partition.name)


def _combine(changes: Sequence[Change]) -> Iterator[Change]:
    """Yield each change, then each pair of changes to different fields, and so on."""
    for count in range(1, len(changes) + 1):
        for group in combinations(changes, count):
            combined = {field: value for change in group for field, value in change.items()}
            if len(combined) == count:
                yield combined


def _to_site(survey: Survey, choices: Choices) -> Site:
    return validate_site(tomllib.loads(draft(survey, choices)), "The draft")


def _ask_slurm(site: Site, ranks: int) -> SlurmAnswer:
    try:
        return SlurmAnswer(try_site(site, ranks))
    except slurm.Refused as refusal:
        log.debug("A draft was refused: %s", refusal)
        return SlurmAnswer(None, refusal.reason)


def _describe_changes(first: Choices, accepted: Choices) -> list[str]:
    """Say how the accepted draft differs from the first, in words that follow "this draft"."""
    descriptions = {
        "partition": f"is for the partition {accepted.partition.name}",
        "names_partition": "names no partition",
        "asks_for_memory": "asks for no memory",
        "account": f"names the account {accepted.account}",
        "qos": f"names the QOS {accepted.qos}",
        "max_seconds": f"asks for {slurm.format_time(accepted.max_seconds or 0)}",
        "max_cores": f"asks for {accepted.max_cores} cores for each rank",
        "requeue": "does not requeue",
        "names_gpu_type": "names no type of GPU",
        "whole_nodes": "works only if --ranks fills whole nodes",
    }
    return [text for field, text in descriptions.items() if getattr(first, field) != getattr(accepted, field)]
