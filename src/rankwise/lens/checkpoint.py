"""The checkpoint and the lens on disk: the reference library's two formats, with our keys beside theirs."""

import hashlib
import pickle
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from rankwise.core import files
from rankwise.errors import UserError, first_line
from rankwise.lens.accumulator import JacobianSums, Matrices, Origin
from rankwise.lens.prompts import Prompt

FORMAT = 1


def save_checkpoint(sums: JacobianSums, path: Path) -> None:
    content = {"jacobian_sum": sums.total, "n_done": sums.count, "next_idx": sums.count + len(sums.rejected)}
    prompts = [
        prompt.model_dump() | {"tokens": torch.tensor(prompt.tokens, dtype=torch.int32)}
        for prompt in sums.prompts.values()
    ]
    _save(sums, content | {"half_sum": sums.half, "n_half": sums.half_count, "prompts": prompts}, path)


def save_lens(sums: JacobianSums, path: Path) -> None:
    """Without the prompts' tokens: a lens gets passed around, and its corpus may be private."""
    means = {layer: (total / sums.count).to(torch.bfloat16) for layer, total in sums.total.items()}
    for layer, mean in means.items():
        if not mean.isfinite().all():
            raise UserError(
                f"Layer {layer} is beyond the range of bf16, so {path} was not written. Use the checkpoint."
            )
    prompts = [prompt.model_dump(exclude={"tokens"}) for prompt in sums.prompts.values()]
    _save(sums, {"J": means, "n_prompts": sums.count, "split_half_error": sums.errors(), "prompts": prompts}, path)


def load(path: Path) -> JacobianSums:
    """A checkpoint or a lens, ours or the reference library's."""
    content = _unpickle(path)
    if not isinstance(content, dict) or not content.keys() & {"J", "jacobian_sum"}:
        found = f"the keys {list(content)[:8]}" if isinstance(content, dict) else f"a {type(content).__name__}"
        raise UserError(f"{path} is neither a lens nor a fit's checkpoint: it holds {found}. Check the path.")
    if "format" in content:
        files.check_format(content, path, FORMAT)
    try:
        return _read(content)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"{path} is not a usable lens or checkpoint: {reason}. Fit or copy it again.") from None


def merge(paths: Sequence[Path], read: Callable[[Path], JacobianSums] = load) -> JacobianSums:
    """With two files in memory at a time."""
    sums = JacobianSums(Origin())
    for number, path in enumerate(paths):
        sums.absorb(read(path), str(path), str(paths[0]) if number == 1 else "the files before it")
    return sums


def is_lens(path: Path) -> bool:
    try:
        return "J" in _unpickle(path)
    except (UserError, TypeError, RuntimeError):
        return False


def _save(sums: JacobianSums, content: dict[str, Any], path: Path) -> None:
    theirs = ("source_layers", "target_layer", "skip_first", "d_model")
    content |= {key: value for key, value in sums.origin.settings.items() if key in theirs}
    content |= {"format": FORMAT, **sums.origin.model_dump(), "rejected": sums.rejected, "imported": sums.imported}
    with files.replacing(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch trips over a failed write, and hides the cause behind its own error
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def _unpickle(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    # One descriptor throughout, since a running fit may replace the file.
    with path.open("rb") as file:
        try:
            if not file.read(1):  # which torch 2.16 reports as unsafe
                raise ValueError("it is empty")
            # torch itself reads a flipped bit without complaint.
            if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():
                raise ValueError("a checksum does not match")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            reason = "it holds something other than tensors and plain values, which is not safe to load"
        except Exception as error:  # a damaged file can make zipfile and torch raise nearly anything
            reason = first_line(error).partition(". ")[0] or "it is cut short"
    raise UserError(f"{path} cannot be read as a lens or checkpoint: {reason}. Copy or download it again.")


def _read(content: dict[str, Any]) -> JacobianSums:
    is_mean = "J" in content
    count = content["n_prompts" if is_mean else "n_done"]
    if not isinstance(count, int) or not 0 <= count < 2**31:
        raise ValueError(f"it counts {count!r:.20} prompts")
    total = _matrices(content["J" if is_mean else "jacobian_sum"], count if is_mean else 1)
    if count and not total:
        raise ValueError("it has no layers")
    if "format" in content:
        listed = [each | {"tokens": each["tokens"].tolist() if "tokens" in each else []} for each in content["prompts"]]
        prompts = {prompt.id: prompt for prompt in map(Prompt.model_validate, listed)}
        half, half_count = _matrices(content.get("half_sum", {}), 1), content.get("n_half", 0)
        origin = Origin.model_validate(content)
        return JacobianSums(origin, total, count, half, half_count, prompts, content["rejected"], content["imported"])

    first = next(iter(total.values()))
    settings = {key: content[key] for key in ("target_layer", "skip_first") if content.get(key) is not None}
    settings |= {"source_layers": list(total), "d_model": len(first)}
    digest = hashlib.sha256(first.numpy().data).hexdigest()
    return JacobianSums(Origin(settings=settings), total, count, imported=[digest])


def _matrices(stored: Any, factor: int) -> Matrices:
    matrices = {int(layer): (matrix.detach().float() * factor).contiguous() for layer, matrix in stored.items()}
    for layer, matrix in matrices.items():
        if layer < 0 or matrix.shape != (len(next(iter(matrices.values()))),) * 2:
            raise ValueError(f"layer {layer} has the shape {list(matrix.shape)}")
        if not matrix.isfinite().all():
            raise ValueError(f"layer {layer} has numbers that are not finite")
    return dict(sorted(matrices.items()))
