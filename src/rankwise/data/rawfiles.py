"""Opening token files that have no manifest. If a file has no header either, its dtype is inferred from its ids."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rankwise.core.console import log
from rankwise.data.headers import open_by_header
from rankwise.data.stream import DTYPES, TokenFile
from rankwise.errors import UserError

DTYPE_KEY = "data.dtype="
TOKEN_SUFFIXES = (".npy", ".bin")
TEXT_SUFFIXES = (".txt", ".jsonl", ".json", ".gz", ".zst", ".parquet", ".csv", ".md")
SAMPLE_BYTES = 2**16
MIN_PAIRS = 32  # of 16-bit numbers. Fewer cannot show the dtype
SMALL_NUMBER = 32  # the upper half of a uint32 id is below this in any vocabulary of up to 2M ids


def open_token_files(
    paths: Sequence[Path], dtype: str | None, *, default_dtype: str | None = None, dtype_key: str = DTYPE_KEY
) -> list[TokenFile]:
    """Open the files, in order.

    Those without a header are read as the user's `dtype`, else as their contents show, else as `default_dtype`.
    `dtype_key` is how messages name the user's setting.
    """
    opened: dict[Path, TokenFile] = {}
    for path in paths:
        _check_suffix(path)
        file = open_by_header(path, dtype_key)
        if file:
            opened[path] = file

    headerless = [path for path in paths if path not in opened]
    if headerless:
        dtype = _choose_dtype(headerless, dtype, default_dtype, dtype_key)
        for path in headerless:
            opened[path] = _open_headerless(path, dtype, dtype_key)
    return [opened[path] for path in paths]


def _check_suffix(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in TEXT_SUFFIXES:
        raise UserError(f"{path} is not a token file. Run `rankwise tokenize` on it, and use the folder that it makes.")
    if suffix not in TOKEN_SUFFIXES:
        raise UserError(f"{path} is not a .npy or .bin file. If it does hold token ids, rename or link it to .bin.")


def _choose_dtype(paths: list[Path], given: str | None, default: str | None, dtype_key: str) -> str:
    """Choose one dtype for all the headerless files."""
    examples: dict[str, Path] = {}  # a file for each dtype that was inferred
    for path in paths:
        inferred = _infer_dtype(path)
        if inferred:
            examples[inferred] = path

    if given:
        for inferred, path in examples.items():
            if inferred != given:
                log.warning(f"Reading {path} as {dtype_key}{given}, although its contents look like {inferred}.")
        return given
    way_out = f"{dtype_key}uint16 or {dtype_key}uint32"
    if len(examples) > 1:
        raise UserError(
            f"The dtype is ambiguous: {examples['uint16']} looks like uint16 and {examples['uint32']} like uint32. "
            f"Use files of one kind, or give {way_out}."
        )
    if examples:
        (dtype,) = examples
        return dtype
    if default:
        return default
    raise UserError(
        f"The dtype of {paths[0]} is ambiguous: it has no header, and its contents do not show the width of an id. "
        f"Give {way_out}."
    )


def _infer_dtype(path: Path) -> str | None:
    """Return the dtype that a file's contents show, or None if they do not show it.

    When a uint32 file is read as uint16, every second number is small, because it is the upper half of an id.
    """
    sample = _read_sample(path)
    pairs = np.frombuffer(sample, "<u2", len(sample) // 4 * 2).reshape(-1, 2)
    if len(pairs) < MIN_PAIRS:
        return None
    if sample.isascii() and b"\0" not in sample:
        raise UserError(f"{path} holds text, not token ids. Run `rankwise tokenize` on it.")
    wide_pairs = np.frombuffer(sample, "<u4", len(sample) // 8 * 2).reshape(-1, 2)
    if not wide_pairs[:, 1].any() and wide_pairs[:, 0].max() >= SMALL_NUMBER:
        raise UserError(f"{path} looks like 64-bit ids without a header. Save the array with numpy.save instead.")

    small_lower_share, small_upper_share = (pairs < SMALL_NUMBER).mean(axis=0)
    if small_upper_share < 0.9:
        return "uint16"
    if small_upper_share > 0.99 and small_lower_share < 0.9:
        return "uint32"
    return None


def _read_sample(path: Path) -> bytes:
    """Read the beginning of a file and, if it is long, a piece from its middle."""
    size = path.stat().st_size
    with path.open("rb") as file:
        sample = file.read(SAMPLE_BYTES)
        if size > 2 * SAMPLE_BYTES:
            middle = size // 2
            file.seek(middle - middle % 8)  # at the start of an id, whatever its width
            sample += file.read(SAMPLE_BYTES)
    return sample


def _open_headerless(path: Path, dtype: str, dtype_key: str) -> TokenFile:
    size = path.stat().st_size
    tokens, remainder = divmod(size, DTYPES[dtype].itemsize)
    if remainder:
        raise UserError(
            f"{path} has {size:,} bytes, which is not a whole number of {dtype} ids. "
            f"It may be cut off. Copy it again, or check whether {dtype_key}{dtype} is right."
        )
    return TokenFile(path, DTYPES[dtype], tokens)
