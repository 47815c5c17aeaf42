"""`rankwise eval`: the checks that are quick, then the model, then each measure."""

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

from rankwise.config import EvalConfig
from rankwise.core import files
from rankwise.core.console import log
from rankwise.data.stream import DTYPES
from rankwise.errors import UserError
from rankwise.evaluation import task_names
from rankwise.evaluation.text import Text, open_own_text, open_text
from rankwise.store.run import RunFolder
from rankwise.store.scores import Evaluated, Score

if TYPE_CHECKING:
    from rankwise.model.load import LoadedModel

LONGEST_WINDOW = 2048  # unless asked for: published models state contexts that few GPUs could hold
LEAST = {"step": 1, "seq_len": 1, "max_tokens": 0, "fewshot": 0, "limit": 1, "batch": 1}


@dataclass(frozen=True, kw_only=True)
class EvalRequest:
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


def evaluate(request: EvalRequest) -> Evaluated:
    _check(request)
    run = RunFolder(files.user_path(request.model))
    config = run.manifest().config if run.is_training_run() else None
    text = _text(request, run)
    suites = []
    if request.tasks:
        entries = task_names.resolve(request.tasks)
        from rankwise.evaluation.tasks import Suite

        suites = [Suite(entry, request.limit, request.fewshot) for entry in entries]

    from rankwise.evaluation import loss
    from rankwise.evaluation.likelihood import Likelihood
    from rankwise.model.load import load_model

    loaded = load_model(request.model, step=request.step, tokenizer=request.tokenizer, device=request.device)
    if request.seq_len:
        loaded = _with_context(loaded, request.seq_len)
    if text:
        loss.check_fit(loaded, text)
    if suites:
        loaded.needed_tokenizer()
    likelihood = Likelihood(loaded, request.batch)

    found = Evaluated(step=loaded.checkpoint.step if loaded.checkpoint else None)
    if text:
        window = request.seq_len or (config.data.seq_len if config else min(loaded.context, LONGEST_WINDOW))
        most = (config.eval if config else EvalConfig()).tokens if request.max_tokens is None else request.max_tokens
        found = replace(found, **asdict(loss.measure(likelihood, text, window, most)))
    for suite in suites:
        scores = suite.score(likelihood)
        found = replace(found, scores=(*found.scores, *scores))
        if (request.limit, request.fewshot, request.seq_len) == (None, None, None):  # so that all rows compare
            record(run, loaded, suite.entry, scores)
    return found


def record(run: RunFolder, loaded: "LoadedModel", entry: str, scores: list[Score]) -> None:
    try:
        if loaded.checkpoint and not run.checkpoints.was_undone(loaded.checkpoint):
            run.scores.add(loaded.checkpoint.step, entry, scores)
    except OSError as error:  # somebody else's run, say
        log.warning(f"The scores are not recorded in the run ({files.explain(error)}).")


def _check(request: EvalRequest) -> None:
    def flag(name: str) -> str:
        return f"--{name.replace('_', '-')} {getattr(request, name)}"

    for name, least in LEAST.items():
        value = getattr(request, name)
        if value is not None and not (isinstance(value, int) and least <= value < 2**53):
            raise UserError(f"{flag(name)} should be a whole number, {least} or more.")
    if request.dtype not in (None, *DTYPES):
        raise UserError(f"{flag('dtype')} is unknown. Choose from: {', '.join(DTYPES)}.")
    idle = {} if request.tasks else dict.fromkeys(("fewshot", "limit"), "--tasks")
    if request.data is None:
        idle |= dict.fromkeys(("dtype", "max_tokens") if request.tasks else ("dtype",), "--data")
    for name, needed in idle.items():
        if getattr(request, name) is not None:
            raise UserError(f"{flag(name)} does nothing without {needed}. Add that, or leave it out.")


def _text(request: EvalRequest, run: RunFolder) -> Text | None:
    if request.data is not None:
        return open_text(request.data, request.dtype)
    if request.tasks:
        return None
    if not run.is_training_run():
        raise UserError(
            f"{request.model} is not a run, so it has no validation data of its own. "
            "Check the path, or give --data or --tasks."
        )
    return open_own_text(request.model, run.manifest())


def _with_context(loaded: "LoadedModel", length: int) -> "LoadedModel":
    if length > loaded.context:
        if not getattr(loaded.model.config, "rope_parameters", None):
            raise UserError(f"--seq-len {length} is beyond the {loaded.context} positions of {loaded.name}. Lower it.")
        log.warning(f"--seq-len {length} is beyond the {loaded.context} that {loaded.name} was trained for.")
    return replace(loaded, context=length)
