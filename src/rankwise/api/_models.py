"""The public functions that use a trained model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from rankwise.api._settings import optional_name
from rankwise.core.files import user_path
from rankwise.errors import UserError
from rankwise.store.scores import Evaluated


def export(run: str | Path, *, out: str | Path, step: int | None = None, tokenizer: str | Path | None = None) -> Path:
    """Write a run's newest complete checkpoint, or the one of `step`, as a Hugging Face model folder."""
    from rankwise.model.export import export

    folder = user_path(out)
    export(user_path(run), folder, step=step, tokenizer=optional_name(tokenizer))
    return folder


def generate(
    model: str | Path,
    prompt: str,
    *,
    max_tokens: int = 100,
    temperature: float = 0.8,
    top_k: int = 50,
    seed: int = 0,
    step: int | None = None,
    tokenizer: str | Path | None = None,
    device: str = "auto",
) -> str:
    """Return the text that the model writes after `prompt`.

    `model` is a run, a Hugging Face folder or a hub name. `device` is "auto", "cpu", "cuda" or "cuda:N".
    """
    from rankwise.model.generate import generate

    return generate(
        str(model),
        prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        seed=seed,
        step=step,
        tokenizer=optional_name(tokenizer),
        device=device,
    )


def evaluate(
    model: str | Path,
    *,
    data: str | Path | None = None,
    tasks: Sequence[str | Path] = (),
    step: int | None = None,
    seq_len: int | None = None,
    max_tokens: int | None = None,
    dtype: Literal["uint16", "uint32"] | None = None,
    fewshot: int | None = None,
    limit: int | None = None,
    batch: int | None = None,
    tokenizer: str | Path | None = None,
    device: str = "auto",
) -> Evaluated:
    """Measure the loss on the tokens in `data`, and the scores on lm-eval's `tasks`.

    `model` is a run, a Hugging Face folder or a hub name. Without `data` or `tasks`, a run is scored on its own
    validation data. A run's task scores are also added to its scores.jsonl, except with `limit`, `fewshot` or
    `seq_len`: such scores cannot be compared with the others.
    """
    from rankwise.evaluation.evaluate import EvalRequest, evaluate

    if isinstance(tasks, str | Path):
        raise UserError(f"tasks={tasks!r} is not a list. Give one, as in tasks=[{str(tasks)!r}].")
    request = EvalRequest(
        model=str(model),
        data=None if data is None else str(user_path(data)),
        tasks=[str(task) for task in tasks],
        step=step,
        seq_len=seq_len,
        max_tokens=max_tokens,
        dtype=dtype,
        fewshot=fewshot,
        limit=limit,
        batch=batch,
        tokenizer=optional_name(tokenizer),
        device=device,
    )
    return evaluate(request)
