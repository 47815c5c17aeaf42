"""One shard's work: add its prompts to its checkpoint, and save when due, when told to stop, and at the end."""

from typing import Any

import torch

from rankwise.core.console import log
from rankwise.core.device import attention_for_any_length
from rankwise.errors import JobFailed, UserError
from rankwise.jobs.task import Task
from rankwise.lens import checkpoint
from rankwise.lens.accumulator import JacobianSums
from rankwise.lens.decoder import Decoder
from rankwise.lens.estimator import Estimator, find_budget, out_of_memory
from rankwise.lens.folder import FitFolder, FitPlan
from rankwise.lens.prompts import Prompt
from rankwise.lens.source import ModelSource, pick_device, pick_dtype
from rankwise.lens.window import Layers, Tick, Window

HOPELESS = 3  # prompts whose Jacobian is not finite, before the first whose is


def work(task: Task, plan: FitPlan, source: ModelSource, top: FitFolder, own: FitFolder, sharers: int) -> None:
    """Add the task's prompts to the checkpoint in `own`. `sharers` is the number of shards on this machine."""
    number = task.index or 0
    assert plan.origin.model
    if source.fingerprint != plan.origin.model.fingerprint:
        raise UserError(
            f"The weights or config of {source.name} have changed since the fit was planned. "
            "If it is a run that is still training, `rankwise export` it and fit on the export."
        )
    sums = checkpoint.load(own.checkpoint) if own.checkpoint.exists() else JacobianSums(plan.origin)
    prompts, settled = plan.shards[number], sums.settled
    settings, where = plan.origin.settings, pick_device(plan.device, number)
    dtype = pick_dtype(plan.dtype, where)
    if others := sums.dtypes.keys() - {dtype}:
        log.warning(f"This fit has prompts computed in {min(others)}, and goes on with --dtype {dtype}.")
    decoder = source.load(where, dtype)
    layers = Layers(settings["source_layers"], settings["target_layer"])
    estimator = Estimator(decoder, layers, find_budget(where, sharers), plan.dim_batch)
    unsaved, failures = 0, 0

    def save() -> None:
        checkpoint.save_checkpoint(sums, own.checkpoint)
        task.saved(len(sums.settled & {prompt.id for prompt in prompts}))

    with task.defer_stop():
        try:
            for done, prompt in enumerate(prompts):
                if prompt.id in settled:
                    continue
                if top.enough.exists():
                    break

                def tick(share: float, done: int = done) -> None:
                    task.report(done + min(share, 0.999))  # it counts once it is in the sum

                tick(0)
                if settings["scored"] == "sampled responses":
                    prompt = _respond(decoder, prompt, settings, tick)
                if (window := Window(prompt.tokens, prompt.start)).scored < 1:
                    sums.rejected[prompt.id] = f"the response sampled for {prompt.record} is too short"
                else:
                    sums.add_prompt(prompt.model_copy(update={"dtype": dtype}), estimator(window, tick))
                    failures += prompt.id in sums.rejected
                if prompt.id in sums.rejected:
                    log.warning(f"{sums.rejected[prompt.id]}, so it is left out.")
                if failures >= HOPELESS and not sums.count:
                    raise JobFailed(
                        f"The first {failures} Jacobians are not finite. Check the weights of {source.name}."
                    )
                unsaved += 1
                if unsaved >= plan.checkpoint_every and sums.count:
                    unsaved = 0
                    save()
                if _is_enough(plan, sums, top, own, just_saved=not unsaved):
                    top.enough.touch()
        except KeyboardInterrupt:  # which may have come in the middle of an addition
            unsaved = 0
            raise
        finally:
            if unsaved and (sums.count or not failures):
                save()


def _is_enough(plan: FitPlan, sums: JacobianSums, top: FitFolder, own: FitFolder, *, just_saved: bool) -> bool:
    """Shards have no line to each other, so each reads all their checkpoints after writing its own."""
    if own == top or plan.until_error is None:
        return sums.is_enough(plan.until_error)
    return just_saved and checkpoint.merge(top.shard_checkpoints()).is_enough(plan.until_error)


@attention_for_any_length()
def _respond(decoder: Decoder, prompt: Prompt, settings: dict[str, Any], tick: Tick) -> Prompt:
    """Seeded by the prompt, so that it does not matter which shard has it."""
    length = min(len(prompt.tokens) + settings["response_window_len"] + 1, settings["max_seq_len"])
    tokens = decoder.batch(prompt.tokens)

    def never(*_: object, **__: object) -> torch.Tensor:
        tick(0)
        return torch.zeros(1, dtype=torch.bool, device=decoder.device)

    with torch.random.fork_rng([decoder.device] if decoder.device.type == "cuda" else []):
        torch.manual_seed(int(prompt.id[:15], 16))
        try:
            sampled = decoder.model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                do_sample=True,
                max_new_tokens=length - len(prompt.tokens),
                pad_token_id=0,  # never used with one sequence, and transformers complains without it
                stopping_criteria=[never],
            )
        except torch.OutOfMemoryError:
            raise out_of_memory(length, decoder.device) from None
    return prompt.model_copy(update={"tokens": sampled[0].tolist()})
