"""One shard's work: add its prompts to its checkpoint, and save when due, when told to stop, and at the end."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rankwise.console import log
from rankwise.device import attention_for_any_length
from rankwise.errors import JobFailed, UserError
from rankwise.lens import stored
from rankwise.lens.decoder import Decoder
from rankwise.lens.estimator import Estimator, find_budget, out_of_memory
from rankwise.lens.folder import Folder, Plan
from rankwise.lens.prompts import Prompt
from rankwise.lens.source import Source, pick_device, pick_dtype
from rankwise.lens.sums import Sums
from rankwise.lens.window import Layers, Tick, Window
from rankwise.signals import handling

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
HOPELESS = 3  # prompts whose Jacobian is not finite, before the first whose is


class Stop(Exception):
    """Raised from a report of progress, to drop the prompt in hand."""


def work(
    plan: Plan, source: Source, number: int, top: Folder, own: Folder, report: Callable[[float], None], sharers: int
) -> None:
    """`report` gets the prompts done so far, in fractions. `sharers` is the number of shards on this machine."""
    assert plan.origin.model
    if source.fingerprint != plan.origin.model.fingerprint:
        raise UserError(
            f"The weights or config of {source.name} have changed since the fit was planned. "
            "If it is a run that is still training, `rankwise export` it and fit on the export."
        )
    sums = stored.load(own.checkpoint) if own.checkpoint.exists() else Sums(plan.origin)
    prompts, settled = plan.shards[number], sums.settled
    settings, where = plan.origin.settings, pick_device(plan.device, number)
    dtype = pick_dtype(plan.dtype, where)
    if others := sums.dtypes.keys() - {dtype}:
        log.warning(f"Warning: this fit has prompts computed in {min(others)}, and goes on with --dtype {dtype}.")
    decoder = source.load(where, dtype)
    layers = Layers(settings["source_layers"], settings["target_layer"])
    estimator = Estimator(decoder, layers, find_budget(where, sharers), plan.dim_batch)
    unsaved, failures = 0, 0

    def save() -> None:
        stored.save_checkpoint(sums, own.checkpoint)
        top.note_saved(number, len(sums.settled & {prompt.id for prompt in prompts}))

    try:
        for done, prompt in enumerate(prompts):
            if prompt.id in settled:
                continue
            if top.enough.exists():
                break

            def tick(share: float, done: int = done) -> None:
                report(done + min(share, 0.999))  # it counts once it is in the sum

            tick(0)
            if settings["scored"] == "sampled responses":
                prompt = _respond(decoder, prompt, settings, tick)
            if (window := Window(prompt.tokens, prompt.start)).scored < 1:
                sums.rejected[prompt.id] = f"the response sampled for {prompt.record} is too short"
            else:
                sums.add_prompt(prompt.model_copy(update={"dtype": dtype}), estimator(window, tick))
                failures += prompt.id in sums.rejected
            if prompt.id in sums.rejected:
                log.warning(f"Warning: {sums.rejected[prompt.id]}, so it is left out.")
            if failures >= HOPELESS and not sums.count:
                raise JobFailed(f"The first {failures} Jacobians are not finite. Check the weights of {source.name}.")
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


@contextmanager
def stop_signals() -> Iterator[list[int]]:
    received: list[int] = []

    def receive(number: int) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with handling(STOP_SIGNALS, receive):
        yield received


def _is_enough(plan: Plan, sums: Sums, top: Folder, own: Folder, *, just_saved: bool) -> bool:
    """Shards have no line to each other, so each reads all their checkpoints after writing its own."""
    if own == top or plan.until_error is None:
        return sums.is_enough(plan.until_error)
    return just_saved and stored.merge(top.shard_checkpoints()).is_enough(plan.until_error)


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
