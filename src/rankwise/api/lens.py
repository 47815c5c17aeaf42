"""The Jacobian lens's public functions.

    fitted = lens.fit(MODEL, "corpus.jsonl", "out", lens.Options(num_prompts=100))
    reading = lens.apply(lens.load(fitted.path, MODEL), "The capital of France is")

A model is a run, a Hugging Face folder or a hub name.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rankwise.api._settings import Queueing, Watching, read_queueing
from rankwise.core.console import log
from rankwise.core.files import user_path
from rankwise.data.chat import Turns, Unusable, reasoning_key, turns_of
from rankwise.errors import UserError
from rankwise.lens.options import Options
from rankwise.lens.outcomes import Fitted, Grid, Queued, Reading, Scores

if TYPE_CHECKING:
    from rankwise.lens.readout import Lens

__all__ = [
    "Fitted", "Grid", "Options", "Queued", "Reading", "Scores",
    "apply", "evaluate", "fit", "load", "merge", "show", "submit", "wait",
]  # fmt: skip

Paths = str | Path | Sequence[str | Path]
Prompt = str | Sequence[Mapping[str, str]]  # text, or messages for the chat template
LayerList = str | Sequence[int] | None


def fit(model: str | Path, data: Paths, output_dir: str | Path, options: Options | None = None) -> Fitted:
    """Start or continue the fit in `output_dir`, on this machine."""
    from rankwise.lens.fit import fit
    from rankwise.lens.folder import FitFolder

    return fit(str(model), _paths(data), FitFolder(user_path(output_dir)), options or Options())


def submit(
    model: str | Path, data: Paths, output_dir: str | Path, options: Options | None = None, *, queueing: Queueing
) -> Queued:
    """As `fit`, but planned here and queued on Slurm."""
    options = options or Options()
    submit_options = read_queueing(queueing, Watching(stall_after=options.stall_after))

    from rankwise.lens.folder import FitFolder
    from rankwise.lens.submit import submit_fit

    folder = FitFolder(user_path(output_dir).absolute())
    result = submit_fit(str(model), _paths(data), folder, options, submit_options)
    return Queued(scripts=result.scripts, job_ids=result.job_ids)


def wait(output_dir: str | Path) -> Fitted:
    """Return when the jobs that `submit` queued have ended."""
    from rankwise.lens.folder import FitFolder
    from rankwise.lens.submit import wait

    return wait(FitFolder(user_path(output_dir)))


def merge(checkpoints: Paths, output: str | Path) -> Fitted:
    """Write the lens of several fits on different prompts. Each is a checkpoint, a fit's folder or a lens."""
    from rankwise.lens.results import merge

    return merge(_paths(checkpoints), user_path(output))


def load(
    path: str | Path,
    model: str | Path,
    *,
    device: str | None = None,
    dtype: str | None = None,
    tokenizer: str | Path | None = None,
    any_model: bool = False,
) -> "Lens":
    """A fit's folder, a lens or a checkpoint, with the model loaded, for `apply`, `show` and `evaluate`.

    Its only public attribute is `matrices`, which maps a layer to J.
    """
    options = Options(device=device, dtype=dtype, tokenizer=tokenizer)

    from rankwise.lens.readout import Lens

    return Lens(user_path(path), str(model), options, any_model=any_model)


def apply(
    lens: "Lens",
    prompt: Prompt,
    *,
    layers: LayerList = None,
    positions: Sequence[int] | None = None,
    logit_lens: bool = False,
) -> Reading:
    """The logits of each layer at each position: four bytes for each of those and each token of the vocabulary."""
    return lens.read(lens.encode(_prompt(prompt)), lens.pick_layers(layers), positions, logit_lens)


def show(lens: "Lens", prompt: Prompt, *, layers: LayerList = None, html: str | Path | None = None) -> Grid:
    """The top tokens by layer and position. With `html`, also a page to explore them in."""
    from rankwise.lens.page import show

    page = None if html is None else user_path(html)
    return show(lens, lens.encode(_prompt(prompt)), lens.pick_layers(layers), page)


def evaluate(
    lens: "Lens",
    data: str | Path,
    *,
    layers: LayerList = None,
    k: Sequence[int] = (1, 5, 10, 100),
    position: str = "auto",
) -> Scores:
    """pass@k of the lens and of the logit lens, on a file in the reference library's evaluation format."""
    from rankwise.lens.evaluate import evaluate

    return evaluate(lens, user_path(data), lens.pick_layers(layers), k, position)


def _paths(given: Paths) -> list[Path]:
    if not (paths := [user_path(each) for each in ([given] if isinstance(given, str | Path) else given)]):
        raise UserError("The list of files is empty. Give one or more.")
    return paths


def _prompt(prompt: Prompt) -> str | Turns:
    if not isinstance(prompt, str) and (key := reasoning_key({"messages": prompt})):
        log.warning(f"`{key}` in the prompt's messages is not read. Put the reasoning in their `content`.")
    try:
        return prompt if isinstance(prompt, str) else turns_of(list(prompt))
    except Unusable as reason:
        raise UserError(f'The prompt has {reason}. Give text, or [{{"role": "user", "content": "..."}}].') from None
