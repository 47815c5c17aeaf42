import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.api import doctor
from rankwise.doctor.causes import CAUSES
from rankwise.doctor.logs.diagnose import diagnose_blocks
from rankwise.doctor.logs.read import BLOCK, read_lines, utf8_blocks
from rankwise.doctor.render import render
from rankwise.errors import UserError
from tests.doctor.cases import CASES, content, essence, saved

COMPOSED = [case["file"] for case in CASES if case["file"].startswith("composed")]
BAR = "".join(f"\rLoading:  {done}%|██| {done}/100 [00:01<00:02, 3.1it/s]" for done in range(1, 99)).encode()
FORMS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "gzip cut short": lambda data: gzip.compress(data)[:-8],
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "byte-order mark": lambda data: b"\xef\xbb\xbf" + data,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "utf-16 unmarked": lambda data: data.decode().encode("utf-16-be"),
    "utf-16 in gzip": lambda data: gzip.compress(data.decode().encode("utf-16")),
    "colours": lambda data: data.replace(b" ", b"\x1b[0m \x1b[1;31m"),
    "invalid bytes": lambda data: data.replace(b"\n", b"\xff\xc3\n\x80"),
    "zeros first": lambda data: b"\0" * 5000 + data,
    "a bar before each line": lambda data: b"".join(BAR[:200] + b"\r" + line for line in data.splitlines(True)),
    "an enormous line first": lambda data: b"x" * 3_000_000 + b"\n" + data,
    "an enormous bar first": lambda data: BAR * 30 + b"\n" + data,
}
OOM = b"[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB.\n"


def blocks(data):
    return utf8_blocks(io.BufferedReader(io.BytesIO(data)), "log")


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_log_changes_nothing(form, tmp_path):
    for name in COMPOSED:
        plain = doctor(saved(tmp_path, content(name)))
        assert essence(doctor(saved(tmp_path, FORMS[form](content(name))))) == essence(plain), name


@given(st.lists(st.text(st.characters(categories=["L", "N", "P"]), min_size=1)), st.integers(1, 50))
def test_lines_do_not_depend_on_where_blocks_end(lines, size):
    data = "\n".join(lines).encode()
    pieces = (data[at : at + size] for at in range(0, len(data), size))
    assert [line for line in read_lines(pieces) if line] == lines


@given(st.binary(), st.sampled_from([b"", b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\xff\xfe\0", b"KeyError: \x1b"]))
def test_any_bytes_get_a_verdict_that_is_safe_to_print(data, start):
    found = diagnose_blocks(blocks((start or b" ") + data))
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
def test_a_long_log_is_thinned_but_keeps_an_error_in_its_middle(filler):
    half = "".join(map(filler, range(60_000))).encode()
    lines = list(read_lines(blocks(half + OOM + half), BLOCK))
    assert OOM.decode().strip() in lines
    assert filler(59_999).strip() in lines[-3:]
    assert len(lines) < 12_000


def test_an_error_at_the_end_of_an_enormous_line_is_read():
    assert diagnose_blocks(blocks(b"1, " * 2_000_000 + OOM)).cause == "cuda-oom"


def test_an_archive_is_refused(tmp_path):
    with pytest.raises(UserError, match="not a log"):
        doctor(saved(tmp_path, b"PK\x03\x04" + bytes(100), "model.pt"))


def command(*words, **options):
    code = (
        "import sys; from rankwise.cli import main; status = main(); sys.exit(9 if 'torch' in sys.modules else status)"
    )
    return subprocess.run([sys.executable, "-c", code, "doctor", *words], capture_output=True, **options)


def test_standard_input_gives_json_without_importing_torch():
    done = command("-", "--json", input=gzip.compress(content("composed/slurm-427345.out")))
    assert done.returncode == 0
    found = json.loads(done.stdout)
    assert (found["cause"], found["rank"], found["host"]) == ("gpu-hardware", 13, "gpu24")
    assert found["evidence"] and found["fix"]


def test_control_characters_never_reach_the_terminal(tmp_path):
    nasty = "\x1b]0;title\x07\x1b[2J\x9b1m\x08\x07\u202e\x1bP"
    for name, text in (("a.log", f"ValueError: {nasty}x\n"), ("a.sbatch", f"#!/bin/sh\nls {nasty}\n#SBATCH -N1\n")):
        printed = command(saved(tmp_path, text, name)).stdout.decode()
        assert printed.startswith("Cause: ")
        assert printed.replace("\n", "").isprintable()
