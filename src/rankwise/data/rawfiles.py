"""Token files that come without a manifest: those with a header, and bare ids whose width must be worked out."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rankwise.core.console import log
from rankwise.data.headers import open_llmc, open_megatron
from rankwise.data.stream import DTYPES, TokenFile
from rankwise.errors import UserError

SUFFIXES = (".npy", ".bin")
NUMPY_SIGNATURE = b"\x93NUMPY"
SAMPLE_BYTES = 2**16
MIN_EVIDENCE = 32  # pairs of numbers


def open_token_files(paths: Sequence[Path], dtype: str | None, usual: str | None = None) -> list[TokenFile]:
    """`dtype` is the user's word on headerless files; `usual` is what their kind of folder has if nothing shows."""
    described = {path: file for path in paths if (file := _open_by_header(path))}
    headerless = {path: _evident_dtype(path) for path in paths if path not in described}
    if not headerless:
        return [described[path] for path in paths]
    evidence = {found: path for path, found in headerless.items() if found}
    if dtype is None:
        if len(evidence) > 1:
            raise UserError(
                f"The dtype is ambiguous: {evidence['uint16']} looks like uint16 and {evidence['uint32']} like uint32. "
                "Use files of one kind, or set data.dtype."
            )
        dtype = next(iter(evidence), usual)
    if dtype is None:
        raise UserError(
            f"The dtype of {next(iter(headerless))} is ambiguous: it has no header, and its contents do not show the "
            "width of an id. Set data.dtype=uint16 or data.dtype=uint32."
        )
    for found, path in evidence.items():
        if found != dtype:
            log.warning(f"Reading {path} as data.dtype={dtype}, although its contents look like {found}.")
    return [_open_headerless(path, dtype) if path in headerless else described[path] for path in paths]


def _open_by_header(path: Path) -> TokenFile | None:
    if path.suffix.lower() in (".txt", ".jsonl", ".json", ".gz", ".zst", ".parquet", ".csv", ".md"):
        raise UserError(f"{path} is not a token file. Run `rankwise tokenize` on it, and give that --out as data.path.")
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path} is not a .npy or .bin file. If it does hold token ids, rename or link it to .bin.")
    with path.open("rb") as file:
        head = file.read(len(NUMPY_SIGNATURE))
    return _open_npy(path) if head == NUMPY_SIGNATURE else open_megatron(path) or open_llmc(path)


def _evident_dtype(path: Path) -> str | None:
    """Read as uint16, a uint32 file has a tiny number in every second place: the high half of each id."""
    size = path.stat().st_size
    with path.open("rb") as file:
        sample = file.read(SAMPLE_BYTES)
        if size > 2 * SAMPLE_BYTES:
            file.seek(size // 16 * 8)
            sample += file.read(SAMPLE_BYTES)
    pairs = np.frombuffer(sample, "<u2", len(sample) // 4 * 2).reshape(-1, 2)
    if len(pairs) < MIN_EVIDENCE:
        return None
    if sample.isascii() and b"\0" not in sample:
        raise UserError(f"{path} holds text, not token ids. Run `rankwise tokenize` on it.")
    wide = np.frombuffer(sample, "<u4", len(sample) // 8 * 2)
    if not wide[1::2].any() and wide[::2].max() >= 32:
        raise UserError(f"{path} looks like 64-bit ids without a header. Save the array with numpy.save instead.")
    tiny_low, tiny_high = (pairs < 32).mean(axis=0)  # 32 high halves allow for 2M ids, beyond any vocabulary
    if tiny_high < 0.9:
        return "uint16"
    return "uint32" if tiny_high > 0.99 and tiny_low < 0.9 else None


def _open_headerless(path: Path, dtype: str) -> TokenFile:
    size = path.stat().st_size
    tokens, rest = divmod(size, DTYPES[dtype].itemsize)
    if rest:
        raise UserError(
            f"{path} has {size:,} bytes, which is not a whole number of {dtype} ids. "
            "It may be cut short: copy it again, or check data.dtype."
        )
    return TokenFile(path, DTYPES[dtype], tokens)


def _open_npy(path: Path) -> TokenFile:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # a damaged header fails in whichever parser meets it first
        raise UserError(f"{path} is cut short or holds no plain array ({error}). Copy or save it again.") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        found = f"{array.dtype} values" if array.flags.c_contiguous else "an array in Fortran order"
        raise UserError(f"{path} holds {found}. Token files hold integers, in C order: save it again that way.")
    return TokenFile(path, array.dtype, array.size, array.offset)
