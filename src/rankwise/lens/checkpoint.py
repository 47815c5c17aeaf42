"""Reading and writing checkpoints and lenses. Both are in the reference library's formats, with our keys added."""

import errno
import hashlib
import pickle
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch

from rankwise.core import files
from rankwise.core.console import log
from rankwise.errors import UserError, first_line, ignore
from rankwise.lens.accumulator import JacobianSums, Matrices, Origin
from rankwise.lens.prompts import Prompt

FORMAT = 1
REFERENCE_SETTINGS = ("source_layers", "target_layer", "skip_first", "d_model")  # it reads them at the top level


class DamagedFile(UserError):
    """A lens or a checkpoint was cut short, or some of its bytes have changed."""


def save_checkpoint(sums: JacobianSums, path: Path) -> None:
    """Write the sums in fp32, with all that is needed to resume or to merge the fit."""
    prompts = []
    for prompt in sums.prompts.values():
        tokens = torch.tensor(prompt.tokens, dtype=torch.int32)
        prompts.append(prompt.model_dump() | {"tokens": tokens})
    content = {
        "jacobian_sum": sums.total,
        "n_done": sums.count,
        "next_idx": sums.count + len(sums.rejected),
        "half_sum": sums.half,
        "n_half": sums.half_count,
        "prompts": prompts,
    }
    _save(sums, content, path)


def save_lens(sums: JacobianSums, path: Path) -> None:
    """Write the means in bf16. The prompts' tokens are left out, because a shared lens may have a private corpus."""
    means = {layer: (total / sums.count).to(torch.bfloat16) for layer, total in sums.total.items()}
    for layer, mean in means.items():
        if not mean.isfinite().all():
            raise UserError(
                f"Layer {layer} is beyond the range of bf16, so {path} was not written. Use the checkpoint."
            )
    content = {
        "J": means,
        "n_prompts": sums.count,
        "split_half_error": sums.errors(),
        "prompts": [prompt.model_dump(exclude={"tokens"}) for prompt in sums.prompts.values()],
    }
    _save(sums, content, path)


def load(path: Path) -> JacobianSums:
    """Read a checkpoint or a lens, written by rankwise or by the reference library."""
    content = _unpickle(path)
    if not isinstance(content, dict):
        raise _not_a_lens_error(path, f"a {type(content).__name__}")
    if "J" not in content and "jacobian_sum" not in content:
        raise _not_a_lens_error(path, f"the keys {list(content)[:8]}")
    if "format" in content:
        files.check_format(content, path, FORMAT)
    try:
        return _parse(content)
    except KeyError as error:
        reason = f"it lacks {error}"
    except (TypeError, ValueError, AttributeError) as error:
        reason = first_line(error)
    raise UserError(f"{path} is not a usable lens or checkpoint: {reason}. Fit or copy it again.")


def set_aside_if_damaged(path: Path) -> bool:
    """Rename a file of a fit if it is damaged, so that the fit makes it again. Tell whether it was."""
    if not path.exists():
        return False
    try:
        _unpickle(path)
    except DamagedFile:
        log.warning(f"{path} is damaged. It is now {set_aside(path).name}, and the fit makes it again.")
        return True
    return False


def set_aside(path: Path) -> Path:
    """Give a file a name under which no fit reads it, and return its new path."""
    return path.replace(path.with_name(f"damaged-{path.name}"))


def merge(paths: Sequence[Path], read: Callable[[Path], JacobianSums] = load) -> JacobianSums:
    """Add up several files. Only the sum and one file are in memory at a time."""
    sums = JacobianSums(Origin())
    for index, path in enumerate(paths):
        earlier = str(paths[0]) if index == 1 else "the files before it"
        sums.add_sums(read(path), other_name=str(path), own_name=earlier)
    return sums


def is_lens(path: Path) -> bool:
    """Check whether a file is a lens, and not a checkpoint or something else."""
    with ignore(UserError, TypeError, RuntimeError):
        return "J" in _unpickle(path)
    return False


def _save(sums: JacobianSums, content: dict[str, Any], path: Path) -> None:
    """Add the keys that checkpoints and lenses share, and write the file."""
    content |= {key: value for key, value in sums.origin.settings.items() if key in REFERENCE_SETTINGS}
    content |= {"format": FORMAT, **sums.origin.model_dump(), "rejected": sums.rejected, "imported": sums.imported}
    with files.replacing(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch hides a failed write behind an error of its own
                raise error.__context__ from None
            raise


def _unpickle(path: Path) -> Any:
    """Load a file of tensors and plain values, without running any code in it."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    # Open it only once, because a running fit may replace the file.
    with path.open("rb") as file:
        try:
            _check_intact(file)
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            reason = "it holds something other than tensors and plain values, which is not safe to load"
            if zipfile.is_zipfile(file):  # its checksums match, so it was written like this
                raise UserError(f"{path} cannot be read as a lens or checkpoint: {reason}. Check the path.") from None
        except Exception as error:  # a damaged file can make zipfile and torch raise nearly anything
            if _is_fault_of_machine(error):
                raise
            first_sentence = first_line(error).partition(". ")[0]
            reason = first_sentence or "it is truncated"
    raise DamagedFile(
        f"{path} cannot be read as a lens or checkpoint: {reason}. "
        "If a fit of yours wrote it, run that command again to make it anew. Otherwise copy or download it again."
    )


def _is_fault_of_machine(error: Exception) -> bool:
    """Tell whether an error says nothing about the file. A seek to a damaged position gives EINVAL."""
    if isinstance(error, OSError):
        return error.errno not in (None, errno.EINVAL)
    return isinstance(error, MemoryError)


def _check_intact(file: BinaryIO) -> None:
    """Raise ValueError for the damage that torch does not report well, and else rewind the file."""
    if not file.read(1):  # torch 2.16 calls an empty file unsafe
        raise ValueError("it is empty")
    if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():  # torch does not notice a flipped bit
        raise ValueError("a checksum does not match")
    file.seek(0)


def _not_a_lens_error(path: Path, contents: str) -> UserError:
    return UserError(f"{path} is neither a lens nor a fit's checkpoint: it holds {contents}. Check the path.")


def _parse(content: dict[str, Any]) -> JacobianSums:
    rows = 0
    if "format" in content:
        rows = len(Origin.model_validate(content).tokens)
    if "J" in content:  # a lens holds the means
        count = _check_count(content["n_prompts"])
        total = _parse_matrices(content["J"], rows, factor=count)
    else:
        count = _check_count(content["n_done"])
        total = _parse_matrices(content["jacobian_sum"], rows)
    if count and not total:
        raise ValueError("it has no layers")
    if "format" not in content:
        return _from_reference_library(content, total, count)

    prompts = [_parse_prompt(stored) for stored in content["prompts"]]
    return JacobianSums(
        origin=Origin.model_validate(content),
        total=total,
        count=count,
        half=_parse_matrices(content.get("half_sum", {}), rows),
        half_count=content.get("n_half", 0),
        prompts={prompt.id: prompt for prompt in prompts},
        rejected=content["rejected"],
        imported=content["imported"],
    )


def _from_reference_library(content: dict[str, Any], total: Matrices, count: int) -> JacobianSums:
    """Build the sums for a file that names neither its model nor its prompts. A hash of one matrix identifies it."""
    if not total:
        raise ValueError("it has no layers")
    first_matrix = total[min(total)]
    settings = {key: content[key] for key in ("target_layer", "skip_first") if content.get(key) is not None}
    settings["source_layers"] = list(total)
    settings["d_model"] = len(first_matrix)
    digest = hashlib.sha256(first_matrix.numpy().data).hexdigest()
    return JacobianSums(Origin(settings=settings), total, count, imported=[digest])


def _check_count(count: Any) -> int:
    if not isinstance(count, int) or not 0 <= count < 2**31:
        raise ValueError(f"it counts {count!r:.20} prompts")
    return count


def _parse_prompt(stored: dict[str, Any]) -> Prompt:
    tokens = []
    if "tokens" in stored:  # a lens has none
        tokens = stored["tokens"].tolist()
    return Prompt.model_validate(stored | {"tokens": tokens})


def _parse_matrices(stored: Any, rows: int, factor: int = 1) -> Matrices:
    """Return the matrices in fp32, times `factor` and sorted by layer.

    They must be finite and of one size. A fit with --tokens has `rows` rows, and 0 means that they are square.
    """
    matrices = {int(layer): (matrix.detach().float() * factor).contiguous() for layer, matrix in stored.items()}
    width = None
    for layer, matrix in matrices.items():
        if width is None:
            width = torch.atleast_1d(matrix).shape[-1]
        if layer < 0 or matrix.shape != (rows or width, width):
            raise ValueError(f"layer {layer} has the shape {list(matrix.shape)}")
        if not matrix.isfinite().all():
            raise ValueError(f"layer {layer} has numbers that are not finite")
    return dict(sorted(matrices.items()))
