"""Using a trained model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from rankwise.core.files import user_path as _path
from rankwise.errors import UserError
from rankwise.store.scores import Evaluated


def export(run: str | Path, *, out: str | Path, step: int | None = None, tokenizer: str | Path | None = None) -> Path:
    """Write a run's newest whole checkpoint, or that of `step`, as a Hugging Face model folder."""
    from rankwise.model.export import export

    export(_path(run), _path(out), step=step, tokenizer=str(tokenizer) if tokenizer else None)
    return _path(out)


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
    device: Literal["auto", "cpu", "cuda"] = "auto",
) -> str:
    """The text that follows `prompt`. `model` is a run, a Hugging Face folder or a hub name."""
    from rankwise.model.generate import generate

    return generate(
        str(model),
        prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        seed=seed,
        step=step,
        tokenizer=str(tokenizer) if tokenizer else None,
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
    device: Literal["auto", "cpu", "cuda"] = "auto",
) -> Evaluated:
    """The loss on the tokens in `data`, and the scores on lm-eval's `tasks`; with neither, a run's validation loss.

    `model` is a run, a Hugging Face folder or a hub name. A run's scores are also added to its scores.jsonl, unless
    `limit`, `fewshot` or `seq_len` makes them unlike the others there.
    """
    from rankwise.evaluation.evaluate import EvalRequest, evaluate

    if isinstance(tasks, str | Path):
        raise UserError(f"tasks={tasks!r} is not a list. Give one, as in tasks=[{str(tasks)!r}].")
    return evaluate(
        EvalRequest(
            model=str(model),
            data=None if data is None else str(_path(data)),
            tasks=[str(task) for task in tasks],
            step=step,
            seq_len=seq_len,
            max_tokens=max_tokens,
            dtype=dtype,
            fewshot=fewshot,
            limit=limit,
            batch=batch,
            tokenizer=str(tokenizer) if tokenizer else None,
            device=device,
        )
    )
