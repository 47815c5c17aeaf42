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
from rankwise.lens.outcomes import (
    Continuation,
    Decomposition,
    Fitted,
    Grid,
    Intervention,
    NextToken,
    Part,
    Queued,
    Reading,
    Scores,
)

if TYPE_CHECKING:
    from rankwise.lens.intervene import Request
    from rankwise.lens.readout import Lens

__all__ = [
    "Continuation", "Decomposition", "Fitted", "Grid", "Intervention", "NextToken", "Options", "Part", "Queued",
    "Reading", "Scores",
    "ablate", "apply", "decompose", "evaluate", "fit", "load", "merge", "show", "steer", "submit", "swap", "wait",
]  # fmt: skip

Paths = str | Path | Sequence[str | Path]
Prompt = str | Sequence[Mapping[str, str]]  # text, or messages for the chat template
LayerList = str | Sequence[int] | None

DEFAULT_K = (1, 5, 10, 100)
DEFAULT_STRENGTH = 0.2  # of steering
DEFAULT_MAX_TOKENS = 20
DEFAULT_PARTS = 10


def fit(model: str | Path, data: Paths, output_dir: str | Path, options: Options | None = None) -> Fitted:
    """Start or resume the fit in `output_dir`, on this machine."""
    from rankwise.lens.fit import fit
    from rankwise.lens.folder import FitFolder

    return fit(str(model), _paths(data), FitFolder(user_path(output_dir)), options or Options())


def submit(
    model: str | Path, data: Paths, output_dir: str | Path, options: Options | None = None, *, queueing: Queueing
) -> Queued:
    """Plan the fit on this machine, and queue its shards and their merge on Slurm."""
    options = options or Options()
    submit_options = read_queueing(queueing, Watching(stall_after=options.stall_after))

    from rankwise.lens.folder import FitFolder
    from rankwise.lens.submit import submit_fit

    folder = FitFolder(user_path(output_dir).absolute())
    result = submit_fit(str(model), _paths(data), folder, options, submit_options)
    return Queued(scripts=result.scripts, job_ids=result.job_ids)


def wait(output_dir: str | Path) -> Fitted:
    """Wait until the jobs that `submit` queued have ended, and return the result of the fit."""
    from rankwise.lens.folder import FitFolder
    from rankwise.lens.submit import wait

    return wait(FitFolder(user_path(output_dir)))


def merge(checkpoints: Paths, output: str | Path) -> Fitted:
    """Write one lens from several fits on different prompts. Each input is a checkpoint, a fit's folder or a lens."""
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
    trust_code: bool = False,
) -> "Lens":
    """Load a fit's folder, a lens, a checkpoint or a hub name together with its model, for the functions below.

    The only public attribute of the result is `matrices`, which maps a layer to J.
    """
    options = Options(device=device, dtype=dtype, tokenizer=tokenizer, trust_code=trust_code)

    from rankwise.lens.published import find_lens
    from rankwise.lens.readout import Lens

    return Lens(find_lens(path, str(model)), str(model), options, any_model=any_model)


def apply(
    lens: "Lens",
    prompt: Prompt,
    *,
    layers: LayerList = None,
    positions: Sequence[int] | None = None,
    logit_lens: bool = False,
) -> Reading:
    """Return the logits of each layer at each position. They take 4 x layers x positions x vocabulary bytes."""
    tokens = lens.encode(_parse_prompt(prompt))
    return lens.read(tokens, lens.pick_layers(layers), positions, logit_lens)


def show(lens: "Lens", prompt: Prompt, *, layers: LayerList = None, html: str | Path | None = None) -> Grid:
    """Return the top token of each layer at each position. With `html`, also write a page to explore them in."""
    from rankwise.lens.page import show

    page = None if html is None else user_path(html)
    tokens = lens.encode(_parse_prompt(prompt))
    return show(lens, tokens, lens.pick_layers(layers), page)


def evaluate(
    lens: "Lens",
    data: str | Path,
    *,
    layers: LayerList = None,
    k: Sequence[int] = DEFAULT_K,
    position: str = "auto",
) -> Scores:
    """Score the lens and the logit lens by pass@k, on a file in the reference library's evaluation format."""
    from rankwise.lens.evaluate import evaluate

    return evaluate(lens, user_path(data), lens.pick_layers(layers), k, position)


def steer(
    lens: "Lens",
    prompt: Prompt,
    token: str,
    *,
    strength: float = DEFAULT_STRENGTH,
    layers: LayerList = None,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    seed: int = 0,
    html: str | Path | None = None,
) -> Intervention:
    """Add a token's lens vector at each position. `strength` is in units of the residual's typical norm."""
    from rankwise.lens.intervene import steer

    return steer(_request(lens, prompt, layers, max_tokens, seed, html), token, strength)


def swap(
    lens: "Lens",
    prompt: Prompt,
    from_token: str,
    to_token: str,
    *,
    strength: float = 1,
    layers: LayerList = None,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    seed: int = 0,
    html: str | Path | None = None,
) -> Intervention:
    """Exchange the residual's coordinates along two tokens' lens vectors, at each position."""
    from rankwise.lens.intervene import swap

    return swap(_request(lens, prompt, layers, max_tokens, seed, html), from_token, to_token, strength)


def ablate(
    lens: "Lens",
    prompt: Prompt,
    token: str | Sequence[str],
    *,
    strength: float = 1,
    layers: LayerList = None,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    seed: int = 0,
    html: str | Path | None = None,
) -> Intervention:
    """Project the lens vectors of one or more tokens out of the residual, at each position."""
    from rankwise.lens.intervene import ablate

    return ablate(_request(lens, prompt, layers, max_tokens, seed, html), token, strength)


def decompose(
    lens: "Lens",
    prompt: Prompt,
    *,
    k: int = DEFAULT_PARTS,
    layers: LayerList = None,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    seed: int = 0,
    html: str | Path | None = None,
) -> Decomposition:
    """Write the residual at the prompt's last position as a sum of at most `k` lens vectors, with positive weights."""
    from rankwise.lens.intervene import decompose

    return decompose(_request(lens, prompt, layers, max_tokens, seed, html), k)


def _request(
    lens: "Lens", prompt: Prompt, layers: LayerList, max_tokens: int, seed: int, html: str | Path | None
) -> "Request":
    from rankwise.lens.intervene import Request

    page = None if html is None else user_path(html)
    return Request(lens, lens.encode(_parse_prompt(prompt)), layers, max_tokens, seed, page)


def _paths(given: Paths) -> list[Path]:
    """Convert one path or several to a list."""
    if isinstance(given, str | Path):
        given = [given]
    paths = [user_path(path) for path in given]
    if not paths:
        raise UserError("The list of files is empty. Give one or more.")
    return paths


def _parse_prompt(prompt: Prompt) -> str | Turns:
    if isinstance(prompt, str):
        return prompt
    key = reasoning_key({"messages": prompt})
    if key:
        log.warning(f"The field `{key}` in the prompt's messages is not read. Put the reasoning in their `content`.")
    try:
        return turns_of(list(prompt))
    except Unusable as reason:
        raise UserError(f'The prompt has {reason}. Give text, or [{{"role": "user", "content": "..."}}].') from None
