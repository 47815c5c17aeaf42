"""The public functions that use a trained model."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rankwise.api._settings import optional_name
from rankwise.core.files import user_path
from rankwise.errors import UserError
from rankwise.store.scores import Evaluated

if TYPE_CHECKING:
    from rankwise.model.chat import Chat


def export(
    run: str | Path,
    *,
    out: str | Path,
    step: int | None = None,
    tokenizer: str | Path | None = None,
    adapter: bool = False,
    trust_code: bool = False,
) -> Path:
    """Write a run's newest complete checkpoint, or the one of `step`, as a Hugging Face model folder.

    A model of your own class is written with its code. The adapters of LoRA are merged into the weights, or with
    `adapter` written alone, for PEFT.
    """
    from rankwise.model.export import export

    folder = user_path(out)
    export(
        user_path(run), folder, step=step, tokenizer=optional_name(tokenizer), adapter=adapter, trust_code=trust_code
    )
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
    trust_code: bool = False,
) -> str:
    """Return the text that the model writes after `prompt`.

    `model` is a run, a Hugging Face folder or a hub name. `device` is "auto", "cpu", "cuda" or "cuda:N".
    """
    from rankwise.model.generate import continue_text, make_sampler
    from rankwise.model.load import load_model

    sampler = make_sampler(max_tokens=max_tokens, temperature=temperature, top_k=top_k, seed=seed)
    loaded = load_model(str(model), step=step, tokenizer=optional_name(tokenizer), device=device, trust_code=trust_code)
    return continue_text(loaded, prompt, max_tokens, sampler)


def chat(
    model: str | Path,
    *,
    system: str | None = None,
    max_tokens: int = 500,
    temperature: float = 0.8,
    top_k: int = 50,
    seed: int = 0,
    step: int | None = None,
    tokenizer: str | Path | None = None,
    device: str = "auto",
    trust_code: bool = False,
) -> "Chat":
    """Load a chat model, and start a conversation. Its `ask(text)` returns the answer, and `messages` has all turns."""
    from rankwise.model.chat import Chat
    from rankwise.model.generate import make_sampler
    from rankwise.model.load import load_model

    sampler = make_sampler(max_tokens=max_tokens, temperature=temperature, top_k=top_k, seed=seed)
    loaded = load_model(str(model), step=step, tokenizer=optional_name(tokenizer), device=device, trust_code=trust_code)
    return Chat(loaded, sampler, max_tokens, system)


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
    trust_code: bool = False,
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
        trust_code=trust_code,
    )
    return evaluate(request)
