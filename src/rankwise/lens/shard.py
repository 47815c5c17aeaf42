"""One shard's work: add its prompts to its checkpoint, and save at intervals, when told to stop, and at the end."""

from collections.abc import Callable
from typing import Any

import torch

from rankwise.core.console import log
from rankwise.errors import JobFailed, UserError
from rankwise.jobs.task import Task
from rankwise.lens import checkpoint
from rankwise.lens.accumulator import JacobianSums, ScoredPart
from rankwise.lens.decoder import Decoder
from rankwise.lens.estimator import Estimator, find_budget, out_of_memory_error
from rankwise.lens.folder import FitFolder, FitPlan
from rankwise.lens.prompts import Prompt
from rankwise.lens.source import ModelSource, pick_dtype
from rankwise.lens.window import Layers
from rankwise.model.load import pick_device

MAX_INITIAL_FAILURES = 3  # a shard gives up after this many Jacobians that are not finite, if it has no finite one
ALMOST_DONE = 0.999  # a prompt counts as done only once it is in the sum
SEED_DIGITS = 15  # of a prompt's hexadecimal id


def work(task: Task, plan: FitPlan, source: ModelSource, top: FitFolder, own: FitFolder, sharers: int) -> None:
    """Add the task's prompts to the checkpoint in `own`.

    `top` is the folder of the whole fit, and `sharers` is the number of shards on this machine.
    """
    assert plan.origin.model
    if source.fingerprint != plan.origin.model.fingerprint:
        raise UserError(
            f"The weights or config of {source.name} have changed since the fit was planned. "
            "If it is a run that is still training, export it with `rankwise export` and fit on the export."
        )
    fitter = _ShardFitter(task, plan, source, top, own, sharers)
    with task.defer_stop():
        fitter.run()


class _ShardFitter:
    """A shard's model and sums, and the loop over its prompts."""

    def __init__(
        self, task: Task, plan: FitPlan, source: ModelSource, top: FitFolder, own: FitFolder, sharers: int
    ) -> None:
        shard = task.index or 0
        self._task = task
        self._plan = plan
        self._model_name = source.name
        self._top = top
        self._own = own
        self._prompts = plan.shards[shard]
        self._unsaved = 0  # prompts since the last save
        self._failures = 0  # prompts whose Jacobian was not finite

        self._sums = JacobianSums(plan.origin)
        if own.checkpoint.exists():
            self._sums = checkpoint.load(own.checkpoint)

        device = pick_device(plan.device, shard)
        self._dtype = pick_dtype(plan.dtype, device)
        other_dtypes = self._sums.dtypes.keys() - {self._dtype}
        if other_dtypes:
            log.warning(f"This fit has prompts computed in {min(other_dtypes)}, and resumes in {self._dtype}.")
        self._decoder = source.load(device, self._dtype)
        layers = Layers(plan.origin.settings["source_layers"], plan.origin.settings["target_layer"])
        tokens = list(plan.origin.tokens)
        self._estimator = Estimator(self._decoder, layers, find_budget(device, sharers), plan.dim_batch, tokens)

    def run(self) -> None:
        """Add the prompts, and save the finished ones however that ends."""
        try:
            self._add_prompts()
        except KeyboardInterrupt:
            self._unsaved = 0  # it may have come in the middle of an addition, so the sums must not be saved
            raise
        finally:
            has_only_failures = self._failures and not self._sums.count
            if self._unsaved and not has_only_failures:
                self._save()

    def _add_prompts(self) -> None:
        done_ids = self._sums.done_ids
        for index, prompt in enumerate(self._prompts):
            if prompt.id in done_ids:
                continue
            if self._top.enough.exists():
                break
            self._add_prompt(prompt, index)
            self._unsaved += 1
            if self._unsaved >= self._plan.checkpoint_every and self._sums.count:
                self._save()
            if self._meets_error_goal():
                self._top.enough.touch()

    def _add_prompt(self, prompt: Prompt, index: int) -> None:
        """Add one prompt to the sums, or record why it is left out."""
        sums = self._sums
        settings = self._plan.origin.settings

        def report(fraction: float = 0) -> None:
            self._task.report(index + min(fraction, ALMOST_DONE))

        report()
        if settings["scored"] == ScoredPart.SAMPLED_RESPONSES:
            prompt = _sample_response(self._decoder, prompt, settings, on_token=report)
        if prompt.window.scored < 1:
            sums.rejected[prompt.id] = f"the response sampled for {prompt.record} is too short"
        else:
            jacobians = self._estimator(prompt.window, report)
            sums.add_prompt(prompt.model_copy(update={"dtype": self._dtype}), jacobians)
            if prompt.id in sums.rejected:
                self._failures += 1

        if prompt.id in sums.rejected:
            log.warning(f"A prompt is left out, because {sums.rejected[prompt.id]}.")
        if self._failures >= MAX_INITIAL_FAILURES and not sums.count:
            raise JobFailed(
                f"The first {self._failures} Jacobians are not finite. Check the weights of {self._model_name}."
            )

    def _save(self) -> None:
        self._unsaved = 0  # first, so that a write that fails is not tried again on the way out
        checkpoint.save_checkpoint(self._sums, self._own.checkpoint)
        planned_ids = {prompt.id for prompt in self._prompts}
        self._task.saved(len(self._sums.done_ids & planned_ids))

    def _meets_error_goal(self) -> bool:
        """Check --until-error for the whole fit."""
        goal = self._plan.until_error
        if goal is None:
            return False
        if self._own == self._top:
            return self._sums.meets_error_goal(goal)
        # Shards do not talk to each other, so each reads all checkpoints just after it has written its own.
        if self._unsaved:
            return False
        return checkpoint.merge(self._top.shard_checkpoints()).meets_error_goal(goal)


def _sample_response(
    decoder: Decoder, prompt: Prompt, settings: dict[str, Any], on_token: Callable[[], None]
) -> Prompt:
    """Return the prompt with a sampled response. The seed comes from the prompt, so every shard samples the same."""
    length = min(len(prompt.tokens) + settings["response_window_len"] + 1, settings["max_seq_len"])
    gpus = [decoder.device] if decoder.device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.manual_seed(int(prompt.id[:SEED_DIGITS], 16))
        try:
            tokens = decoder.sample(prompt.tokens, length - len(prompt.tokens), on_token)
        except torch.OutOfMemoryError:
            raise out_of_memory_error(length, decoder.device) from None
    return prompt.model_copy(update={"tokens": tokens})
