"""The GPU check's own logic. Its checks need a GPU, so small commands stand in for them."""

import sys

import psutil
import pytest

from tests.gpu_check import __main__ as gpu_check
from tests.gpu_check.machine import Machine
from tests.gpu_check.marked import MarkedTests, marked_files, read_report
from tests.gpu_check.parts import PARTS
from tests.gpu_check.runner import Finding

H100 = Machine("NVIDIA H100 80GB HBM3", gpus=1, driver="580.1")


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs the given parts, and returns the exit status and the table's Result column."""

    def check(parts, *words, machine=H100):
        monkeypatch.setattr(gpu_check, "PARTS", parts)
        monkeypatch.setattr(gpu_check, "find_machine", lambda: machine)
        status = gpu_check.main(["--out", str(tmp_path), *words])
        rows = (tmp_path / "table.md").read_text().splitlines()[4:]
        return status, [row.split(" | ")[2] for row in rows]

    return check


def passes(workspace):
    workspace.run(["true"])
    return Finding("50% MFU", "45%", True)


def misses(workspace):
    return Finding("40% MFU", "45%", False)


def crashes(workspace):
    """One rank fails, and the other would wait for it for ever."""
    program = 'if [ "$RANK" = 0 ]; then exec sleep 9999; fi; echo "rank $RANK broke"; exit 3'
    workspace.run(["sh", "-c", program], [{"RANK": "0"}, {"RANK": "1"}])


def test_every_gpu_test_belongs_to_one_part():
    checks = [check for part in PARTS.values() for check in part.values() if isinstance(check, MarkedTests)]
    assert all(check.files for check in checks)
    expected = set(marked_files("tests")) - set(marked_files("tests/null_gpu"))  # which tests that they are refused
    assert sorted(file for check in checks for file in check.files) == sorted(expected)


def test_a_failure_stops_nothing_else_and_sets_the_status(check, tmp_path, capsys):
    parts = {"one": {"a": crashes, "b": misses}, "two": {"c": passes}}
    assert check(parts) == (1, ["ERROR", "FAIL", "pass"])
    assert "rank 1 broke" in (tmp_path / "one.log").read_text()
    assert "1 x NVIDIA H100 80GB HBM3, driver 580.1, torch" in capsys.readouterr().out
    assert check(parts, "two") == (0, ["pass"])


def test_a_part_that_hangs_is_ended_with_its_ranks(check, tmp_path, monkeypatch):
    """The clock jumps past the limit once the rank has started."""
    pid_file = tmp_path / "pid"
    launcher = (
        "import pathlib, subprocess, sys; rank = subprocess.Popen(['sleep', '9999'], start_new_session=True); "
        "pathlib.Path(sys.argv[1]).symlink_to(str(rank.pid)); rank.wait()"
    )

    def hangs(workspace):
        workspace.run([sys.executable, "-c", launcher, pid_file])

    monkeypatch.setattr("time.monotonic", lambda: 1000 if pid_file.is_symlink() else 0)
    assert check({"one": {"a": hangs, "b": passes}, "two": {"c": passes}}) == (1, ["TIMED OUT", "TIMED OUT", "pass"])
    rank = int(str(pid_file.readlink()))
    assert not psutil.pid_exists(rank) or psutil.Process(rank).status() == psutil.STATUS_ZOMBIE


def test_a_gpu_that_does_not_compute_never_passes(check):
    parts = {"one": {"a": passes, "b": misses}}
    null_gpu = Machine("NVIDIA H100", gpus=1, problem="this one gives zeros")
    with pytest.raises(SystemExit, match="needs a working GPU, and this one gives zeros"):
        check(parts, machine=null_gpu)
    assert check(parts, "--rehearse", machine=null_gpu) == (0, ["rehearsed", "rehearsed"])


@pytest.mark.parametrize(
    ("tests", "failures", "skipped", "passed"), [(3, 0, 0, True), (3, 1, 0, False), (3, 0, 1, False), (0, 0, 0, False)]
)
def test_a_skipped_test_is_not_a_pass(tests, failures, skipped, passed, tmp_path):
    counts = f'tests="{tests}" failures="{failures}" skipped="{skipped}" errors="0"'
    (tmp_path / "junit.xml").write_text(f"<testsuites><testsuite {counts}/></testsuites>")
    assert read_report(tmp_path / "junit.xml").passed == passed
