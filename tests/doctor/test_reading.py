"""Reading logs that are compressed, garbled, very long, or in another encoding."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys

import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

from rankwise.api import doctor
from rankwise.cli import main
from rankwise.doctor.causes import CAUSES
from rankwise.doctor.logs.diagnose import diagnose_blocks
from rankwise.doctor.logs.read import BLOCK_BYTES, read_lines, utf8_blocks
from rankwise.doctor.render import render
from rankwise.errors import UserError
from tests.doctor.cases import CASES, content, essence, saved

COMPOSED = [case["file"] for case in CASES if case["file"].startswith("composed")]
BAR = "".join(f"\rLoading:  {done}%|██| {done}/100 [00:01<00:02, 3.1it/s]" for done in range(1, 99)).encode()
FORMS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": zstd.compress,
    "gzip cut short": lambda data: gzip.compress(data)[:-8],
    "xz cut short": lambda data: lzma.compress(data)[:-8],
    "zstd cut short": lambda data: zstd.compress(data) + zstd.compress(b"more")[:-2],
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "byte-order mark": lambda data: b"\xef\xbb\xbf" + data,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "utf-16 unmarked": lambda data: data.decode().encode("utf-16-be"),
    "utf-32": lambda data: data.decode().encode("utf-32"),
    "utf-16 in gzip": lambda data: gzip.compress(data.decode().encode("utf-16")),
    "colours": lambda data: data.replace(b" ", b"\x1b[0m \x1b[1;31m"),
    "invalid bytes": lambda data: data.replace(b"\n", b"\xff\xc3\n\x80"),
    "zeros first": lambda data: b"\0" * 5000 + data,
    "one zero first": lambda data: b"\0" + data,
    "garbage like a byte-order mark": lambda data: b"\xff\xfe" + data,
    "a bar before each line": lambda data: b"".join(BAR[:200] + b"\r" + line for line in data.splitlines(True)),
}
OOM = b"[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB.\n"


def blocks(data):
    return utf8_blocks(io.BufferedReader(io.BytesIO(data)), "log")


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_log_changes_nothing(form, tmp_path):
    for name in COMPOSED:
        plain = doctor(saved(tmp_path, content(name)))
        assert essence(doctor(saved(tmp_path, FORMS[form](content(name))))) == essence(plain), name


@pytest.mark.parametrize("start", [b"x" * 3_000_000, BAR * 30], ids=["line", "bar"])
def test_an_enormous_first_line_changes_nothing(start, tmp_path):
    log = start + b"\n" + content("composed/slurm-427345.out")
    assert essence(doctor(saved(tmp_path, log))) == ("gpu-hardware", 13, "gpu24")


def test_a_plain_log_with_the_suffix_of_a_compressed_file_is_read(tmp_path):
    assert doctor(saved(tmp_path, OOM, "job.log.gz")).cause == "cuda-oom"


@given(st.lists(st.text(st.characters(categories=["L", "N", "P"]), min_size=1)), st.integers(1, 50))
def test_lines_do_not_depend_on_where_blocks_end(lines, size):
    data = "\n".join(lines).encode()
    pieces = (data[at : at + size] for at in range(0, len(data), size))
    assert [line for line in read_lines(pieces) if line] == lines


STARTS = [b" ", b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\xff\xfe\0", b"KeyError: \x1b"]


@given(st.binary(), st.sampled_from(STARTS))
def test_any_bytes_get_a_verdict_that_is_safe_to_print(data, start):
    found = diagnose_blocks(blocks(start + data))
    assert found.cause in CAUSES
    assert all(line.isprintable() for line in render(found).split("\n"))


@pytest.mark.parametrize(
    "filler",
    [
        lambda n: f"step {n} loss 3.1\n",
        lambda n: f"[rank{n % 8}]: recvValue failed: Connection reset by peer\n",
        lambda n: f"error in {''.join(chr(97 + int(digit)) for digit in str(n))}\n",
    ],
    ids=["steps", "errors", "distinct"],
)
def test_a_long_log_is_shortened_but_keeps_an_error_in_its_middle(filler):
    half = "".join(map(filler, range(60_000))).encode()
    lines = list(read_lines(blocks(half + OOM + half), BLOCK_BYTES))
    assert OOM.decode().strip() in lines
    assert filler(59_999).strip() in lines[-3:]
    assert len(lines) < 12_000


def test_a_repeated_warning_does_not_hide_a_later_error_in_the_middle():
    steps = b"step 1 loss 3.1\n" * 5000
    warnings = b"Warning: failed to read the GPU's temperature\n" * 64
    error = "OSError: [Errno 122] Disk quota exceeded"
    log = (steps + warnings) * 30 + error.encode() + b"\n" + steps * 5
    assert error in read_lines(blocks(log), BLOCK_BYTES)


def test_an_error_at_the_end_of_an_enormous_line_is_read():
    assert diagnose_blocks(blocks(b"1, " * 2_000_000 + OOM)).cause == "cuda-oom"


def test_an_archive_is_refused(tmp_path):
    with pytest.raises(UserError, match="not a log"):
        doctor(saved(tmp_path, b"PK\x03\x04" + bytes(100), "model.pt"))


def test_standard_input_gives_json_without_importing_torch():
    code = "import sys; from rankwise.cli import main; assert main() == 0; assert 'torch' not in sys.modules"
    log = gzip.compress(content("composed/slurm-427345.out"))
    result = subprocess.run([sys.executable, "-c", code, "doctor", "-", "--json"], input=log, capture_output=True)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["cause"] == "gpu-hardware"
    assert found["rank"] == 13
    assert found["host"] == "gpu24"
    assert found["evidence"]
    assert found["fix"]


CONTROLS = "\x1b]0;title\x07\x1b[2J\x9b1m\x08\x07\u202e\x1bP"


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.log", f"ValueError: {CONTROLS}x\n"), ("a.sbatch", f"#!/bin/sh\nls {CONTROLS}\n#SBATCH -N1\n")],
    ids=["log", "script"],
)
def test_control_characters_never_reach_the_terminal(name, text, tmp_path, capsys):
    main(["doctor", str(saved(tmp_path, text, name))])
    printed = capsys.readouterr().out
    assert printed.startswith("Cause: ")
    assert printed.replace("\n", "").isprintable()
