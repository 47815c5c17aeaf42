"""Setting up an attempt: lock the run folder, check the request, choose the layout and record the start.

Every check comes before the first write, so a refusal changes nothing.
"""

import platform
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

from rankwise import __version__
from rankwise.config import Config
from rankwise.core import lock
from rankwise.core.processes import host_name
from rankwise.errors import ignore
from rankwise.jobs.queued import ensure_not_queued
from rankwise.plan.hardware import find_hardware
from rankwise.plan.layout import LAYOUT_KEYS, Layout, choose_layout, parse_layout
from rankwise.slurm import env
from rankwise.store.checkpoints import SharedCheck
from rankwise.store.events import StartEvent
from rankwise.store.run import RunFolder
from rankwise.store.sweep import Rungs, SweepManifest
from rankwise.train.job import Outcome, TrainPlan, TrainRequest
from rankwise.train.preflight import warn_of_repeats
from rankwise.train.validation import ValidatedRun, check_request

GIT_SECONDS = 5


@contextmanager
def prepare(request: TrainRequest, shared_check: SharedCheck | None = None) -> Iterator[TrainPlan | Outcome]:
    """Lock the run, and yield the plan for an attempt, or the outcome if the run has already finished."""
    run = RunFolder(request.out)
    with lock.claim(run.path):
        ensure_not_queued(run)
        run.stop_file.unlink(missing_ok=True)  # it was meant for an attempt that has died since
        try:
            yield _prepare_attempt(run, request, shared_check)
        finally:
            with ignore(OSError):
                run.stop_file.unlink(missing_ok=True)


def prepare_again(request: TrainRequest, overrides: Mapping[str, Any]) -> TrainPlan | Outcome:
    """Prepare a restart, inside the block of `prepare`.

    This uses the run's own settings, because the recipe may have been edited since the first attempt.
    """
    # The first attempt has checked the code, and has made a branch.
    again = replace(request, recipe=None, overrides=overrides, trust_code=True, fork=None)
    return _prepare_attempt(RunFolder(request.out), again)


def _prepare_attempt(
    run: RunFolder, request: TrainRequest, shared_check: SharedCheck | None = None
) -> TrainPlan | Outcome:
    validated = check_request(run, request, shared_check=shared_check)
    if validated.resume and validated.is_finished:
        validated.announce_finished()
        return Outcome("finished", validated.resume.step)

    config = validated.manifest.config
    hardware = find_hardware(config.train.device, request.ranks, request.tasks, request.node_tasks)
    layout = choose_layout(config, validated.shape, hardware, _find_earlier_layout(validated))
    validated.announce(_describe_ranks(layout))
    warn_of_repeats(validated)
    validated.write()
    resume = validated.resume
    if validated.fork_point:  # the ranks read the branch's own copy
        validated.fork_point.held.close()
        resume = run.newest_checkpoint(thorough=False)
    plan = TrainPlan(
        run=RunFolder(run.path.absolute()),  # other nodes may start in another directory
        run_id=validated.manifest.id,
        config=validated.point_at_copies(),
        shape=validated.shape,
        layout=layout,
        train=validated.corpus.train,
        val=validated.corpus.val,
        resume=resume,
        pretrained=validated.chosen.pretrained,
        rungs=_find_rungs(run, config),
        fork=validated.manifest.fork,
    )
    run.logs.mkdir(exist_ok=True)
    run.roll_back(plan.start_step)
    run.record(_make_start_event(plan))
    return plan


def _layout_settings(config: Config) -> dict[str, Any]:
    return {key: getattr(config.train, key) for key in LAYOUT_KEYS}


def _find_earlier_layout(validated: ValidatedRun) -> Layout | None:
    """Return the layout of the last attempt, if the run resumes with the settings that it was chosen for."""
    if validated.resume is None:
        return None
    for event in reversed(validated.run.events()):
        if isinstance(event, StartEvent) and event.layout:
            if event.asked != _layout_settings(validated.manifest.config):
                return None
            return parse_layout(event.layout)
    return None


def _find_rungs(run: RunFolder, config: Config) -> Rungs | None:
    """Return the steps at which a sweep compares this run with its other trials, or None if no sweep may prune it."""
    trial = run.path.resolve()
    sweep = SweepManifest.read(trial.parent)
    if sweep is None or not sweep.prune or trial.name not in sweep.trials:
        return None
    if any(attempt.pruned for attempt in run.history().attempts):
        return None  # the user has resumed a pruned trial on purpose
    return Rungs(trial, sweep, config.steps, config.tokens_per_step, config.optim.warmup_steps(config.steps))


def _describe_ranks(layout: Layout) -> str:
    if layout.ranks == 1:
        return f"1 {layout.device} rank"
    return f"{layout.ranks} {layout.device} ranks ({layout.parallel})"


def _make_start_event(plan: TrainPlan) -> StartEvent:
    return StartEvent(
        step=plan.start_step,
        layout=asdict(plan.layout),
        pass_size=plan.micro_batch,
        asked=_layout_settings(plan.config),
        versions={
            "rankwise": __version__,
            "python": platform.python_version(),
            "torch": version("torch"),
            "numpy": version("numpy"),
        },
        git_commit=_find_git_commit(),
        host=host_name(),
        job_id=env.job_id(),
    )


def _find_git_commit() -> str | None:
    """Return the commit of the user's working directory, or None if that is not a repository."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with ignore(OSError, subprocess.SubprocessError):
        result = subprocess.run(command, capture_output=True, text=True, timeout=GIT_SECONDS, check=True)
        return result.stdout.strip()
    return None
