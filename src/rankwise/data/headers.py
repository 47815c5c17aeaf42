"""Opening token files that state their own dtype and length: .npy arrays, llm.c's shards, and Megatron's pairs."""

import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rankwise.data.stream import DTYPES, TokenFile
from rankwise.errors import UserError

NUMPY_SIGNATURE = b"\x93NUMPY"

LLMC_HEADER_BYTES = 1024
LLMC_FIELDS = struct.Struct("<3I")  # a magic number, a version and the number of tokens. The rest is zeros
LLMC_DTYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}  # by magic number and version: GPT-2 and Llama 3
LLMC_MAGIC_NUMBERS = {magic for magic, _ in LLMC_DTYPES}

MEGATRON_SIGNATURE = b"MMIDIDX\0\0"
MEGATRON_FIELDS = struct.Struct("<9sQBQQ")  # signature, version, the dtype's code, sequences and documents
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
MEGATRON_BYTES_PER_SEQUENCE = 12  # a length and an offset
LENGTHS_PER_READ = 2**20


def open_by_header(path: Path, dtype_key: str) -> TokenFile | None:
    """Open a token file by its header or its index. Returns None if it has neither."""
    with path.open("rb") as file:
        head = file.read(LLMC_FIELDS.size)
    if head.startswith(NUMPY_SIGNATURE):
        return _open_npy(path)
    if path.suffix.lower() == ".bin" and path.with_suffix(".idx").is_file():
        return _open_megatron(path, dtype_key)
    return _open_llmc(path, head)


def _open_npy(path: Path) -> TokenFile:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # a damaged header can fail in any of several parsers
        raise UserError(f"{path} is cut off or holds no plain array ({error}). Copy or save it again.") from None
    way_out = "Token files hold integers, in C order. Save it again that way."
    if not array.flags.c_contiguous:
        raise UserError(f"{path} holds an array in Fortran order. {way_out}")
    if array.dtype.kind not in "iu":
        raise UserError(f"{path} holds {array.dtype} values. {way_out}")
    return TokenFile(path, array.dtype, array.size, array.offset)


def _open_llmc(path: Path, head: bytes) -> TokenFile | None:
    magic, version, tokens = LLMC_FIELDS.unpack(head.ljust(LLMC_FIELDS.size, b"\0"))
    if magic not in LLMC_MAGIC_NUMBERS:
        return None
    if (magic, version) not in LLMC_DTYPES:
        raise UserError(
            f"{path} is an llm.c shard of the unknown version {version}. Strip its header with `tail -c +1025`."
        )
    dtype = DTYPES[LLMC_DTYPES[magic, version]]
    file = TokenFile(path, dtype, tokens, LLMC_HEADER_BYTES)
    _check_size(file, stated_by="its llm.c header")
    return file


def _open_megatron(path: Path, dtype_key: str) -> TokenFile:
    """Open a .bin by its .idx. The sequences lie end to end, so the index only supplies the dtype and the length."""
    index = path.with_suffix(".idx")
    with index.open("rb") as index_file:
        head = index_file.read(MEGATRON_FIELDS.size)
        signature, version, dtype_code, sequences, _ = MEGATRON_FIELDS.unpack(head.ljust(MEGATRON_FIELDS.size, b"\0"))
        if signature != MEGATRON_SIGNATURE or version != 1 or dtype_code not in MEGATRON_DTYPES:
            raise UserError(
                f"{index} is not a Megatron index of token ids in the mmap format: it begins with {head[:18]!r}. "
                f"Copy it again, or move it away and give {dtype_key}uint16 or uint32 to read {path.name} alone."
            )
        if index.stat().st_size < MEGATRON_FIELDS.size + MEGATRON_BYTES_PER_SEQUENCE * sequences:
            raise UserError(f"{index} is too short for its {sequences:,} sequences. Copy it again.")
        tokens = _sum_lengths(index_file, sequences)
    dtype: np.dtype[Any] = np.dtype(MEGATRON_DTYPES[dtype_code])
    file = TokenFile(path, dtype, tokens)
    _check_size(file, stated_by=index.name)
    return file


def _sum_lengths(index_file: BinaryIO, sequences: int) -> int:
    """Add up the sequences' lengths, which follow the index's header as int32."""
    tokens = 0
    for first in range(0, sequences, LENGTHS_PER_READ):
        count = min(LENGTHS_PER_READ, sequences - first)
        lengths = np.frombuffer(index_file.read(4 * count), "<i4")
        tokens += int(lengths.sum(dtype=np.int64))
    return tokens


def _check_size(file: TokenFile, stated_by: str) -> None:
    size = file.path.stat().st_size
    expected = file.offset + file.tokens * file.dtype.itemsize
    if size != expected:
        raise UserError(
            f"{file.path} has {size:,} bytes, but according to {stated_by} it has {file.tokens:,} {file.dtype.name} "
            f"ids in {expected:,} bytes. Copy or download it again."
        )
