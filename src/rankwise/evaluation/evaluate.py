"""`rankwise eval`. It runs the quick checks first, then loads the model, and then takes each measurement."""

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

from rankwise.config import Config, EvalConfig
from rankwise.core import files
from rankwise.core.console import log
from rankwise.data.stream import DTYPES
from rankwise.errors import UserError
from rankwise.evaluation import task_names
from rankwise.evaluation.text import EvalText, open_given_text, open_validation_text
from rankwise.store.run import RunFolder
from rankwise.store.scores import Evaluated, Score

if TYPE_CHECKING:
    from rankwise.evaluation.tasks import Suite
    from rankwise.model.load import LoadedModel

MAX_DEFAULT_WINDOW = 2048  # published models state contexts that few GPUs could hold
MIN_VALUES = {"step": 1, "seq_len": 1, "max_tokens": 0, "fewshot": 0, "limit": 1, "batch": 1}
MAX_VALUE = 2**53 - 1


@dataclass(frozen=True, kw_only=True)
class EvalRequest:
    """The arguments of `api.evaluate`."""

    model: str
    data: str | None
    tasks: list[str]
    step: int | None
    seq_len: int | None
    max_tokens: int | None
    dtype: str | None
    fewshot: int | None
    limit: int | None
    batch: int | None
    tokenizer: str | None
    device: str
    trust_code: bool

    @property
    def gives_standard_scores(self) -> bool:
        """Whether the scores can be compared with the others in a run's scores.jsonl."""
        return self.limit is None and self.fewshot is None and self.seq_len is None


def evaluate(request: EvalRequest) -> Evaluated:
    """Measure the loss and the scores that the request asks for."""
    _check_values(request)
    _refuse_unused_flags(request)
    run = RunFolder(files.user_path(request.model))
    config = run.manifest().config if run.is_training_run() else None
    text = _open_text(request, run)
    suites = _load_suites(request)

    from rankwise.evaluation import loss
    from rankwise.evaluation.likelihood import Likelihood
    from rankwise.model.load import load_model

    loaded = load_model(
        request.model,
        step=request.step,
        tokenizer=request.tokenizer,
        device=request.device,
        trust_code=request.trust_code,
    )
    if request.seq_len:
        loaded = _with_context(loaded, request.seq_len)
    if text:
        loss.check_tokens(loaded, text)
    if suites:
        loaded.needed_tokenizer()  # this raises if there is none, before any time is spent on the loss
    likelihood = Likelihood(loaded, request.batch)

    result = Evaluated(step=loaded.checkpoint.step if loaded.checkpoint else None)
    if text:
        window = _choose_window(request, config, loaded, text)
        measured = loss.measure(likelihood, text, window, _choose_max_tokens(request, config))
        result = replace(result, **asdict(measured))
    all_scores = []
    for suite in suites:
        scores = suite.score(likelihood)
        all_scores += scores
        if request.gives_standard_scores:
            record_scores(run, loaded, suite.entry, scores)
    return replace(result, scores=tuple(all_scores))


def record_scores(run: RunFolder, loaded: "LoadedModel", entry: str, scores: list[Score]) -> None:
    """Add scores to the run's scores.jsonl, if the model is a checkpoint that the run has not rolled back."""
    try:
        if loaded.checkpoint and not run.checkpoints.was_undone(loaded.checkpoint):
            run.scores.add(loaded.checkpoint.step, entry, scores)
    except OSError as error:  # for example, the run belongs to another user
        log.warning(f"The scores were not saved in the run ({files.explain(error)}).")


def _format_flag(request: EvalRequest, name: str) -> str:
    """Write a field of the request as the user typed it, as in "--seq-len 0"."""
    return f"--{name.replace('_', '-')} {getattr(request, name)}"


def _check_values(request: EvalRequest) -> None:
    for name, minimum in MIN_VALUES.items():
        value = getattr(request, name)
        if value is None:
            continue
        if not isinstance(value, int) or not minimum <= value <= MAX_VALUE:
            raise UserError(f"{_format_flag(request, name)} should be a whole number, {minimum} or more.")
    if request.dtype not in (None, *DTYPES):
        raise UserError(f"--dtype {request.dtype} is unknown. Choose from: {', '.join(DTYPES)}.")


def _refuse_unused_flags(request: EvalRequest) -> None:
    """Refuse a flag that has no effect because another flag is missing."""

    def refuse(name: str, missing: str) -> None:
        if getattr(request, name) is not None:
            flag = _format_flag(request, name)
            raise UserError(f"{flag} does nothing without {missing}. Add {missing}, or leave it out.")

    if not request.tasks:
        refuse("fewshot", missing="--tasks")
        refuse("limit", missing="--tasks")
    if request.data is None:
        refuse("dtype", missing="--data")
        if request.tasks:
            refuse("max_tokens", missing="--data")


def _open_text(request: EvalRequest, run: RunFolder) -> EvalText | None:
    """Open the tokens to measure the loss on. Return None if the request has only tasks."""
    if request.data is not None:
        return open_given_text(request.data, request.dtype)
    if request.tasks:
        return None
    if not run.is_training_run():
        raise UserError(
            f"{request.model} is not a run, so it has no validation data of its own. "
            "Check the path, or give --data or --tasks."
        )
    return open_validation_text(request.model, run.manifest())


def _load_suites(request: EvalRequest) -> list["Suite"]:
    if not request.tasks:
        return []
    entries = task_names.resolve(request.tasks)  # before the slow import of lm-eval, which may also be missing

    from rankwise.evaluation.tasks import Suite

    return [Suite(entry, request.limit, request.fewshot) for entry in entries]


def _choose_window(request: EvalRequest, config: Config | None, loaded: "LoadedModel", text: EvalText) -> int:
    if request.seq_len:
        return request.seq_len
    if config:
        return config.data.seq_len
    if text.has_chats:  # a chat takes only the memory for its own length
        return loaded.context
    return min(loaded.context, MAX_DEFAULT_WINDOW)


def _choose_max_tokens(request: EvalRequest, config: Config | None) -> int:
    if request.max_tokens is not None:
        return request.max_tokens
    if config:
        return config.eval.tokens
    return EvalConfig().tokens


def _with_context(loaded: "LoadedModel", length: int) -> "LoadedModel":
    """Return the model with another context length. Only a model with rotary positions can go beyond its own."""
    if length > loaded.context:
        if not loaded.has_rotary_positions:
            raise UserError(f"--seq-len {length} is beyond the {loaded.context} positions of {loaded.name}. Lower it.")
        log.warning(f"--seq-len {length} is beyond the {loaded.context} tokens that {loaded.name} was trained for.")
    return replace(loaded, context=length)
