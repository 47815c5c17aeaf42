"""Given one log, doctor also reads the job's other log and its script."""

import os
import time

import pytest

from rankwise.api import doctor
from tests.doctor.cases import SHELL, saved, traceback

STEPS = "2026-03-02 21:12:00 step 100 loss 5.0\n2026-03-02 21:13:00 step 200 loss 4.5\n"
BUG = traceback("KeyError: 'dev'")
LIMIT = "slurmstepd: error: *** JOB 4711 ON n1 CANCELLED AT 2026-03-02T21:14:09 DUE TO TIME LIMIT ***\n"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.mark.parametrize(
    ("output", "errors"),
    [
        ("job.out", "job.err"),
        ("lm-4711_3.out", "lm-4711_3.err"),
        ("lm.o4711", "lm.e4711"),
        ("lm-4711.o", "lm-4711.e"),
        ("job.stdout", "job.stderr"),
        ("job.log", "job.error"),
        ("output_4711.txt", "error_4711.txt"),
        ("output_a.out", "errors_a.err"),
        ("4711_0_log.out", "4711_0_log.err"),
        ("train-4711.out", "slurm-4711.err"),
        ("out/4711.txt", "err/4711.txt"),
        ("job.out.gz", "job.err.gz"),
    ],
)
def test_either_stream_finds_the_other(output, errors, tmp_path):
    output_path = saved(tmp_path, STEPS, output)
    errors_path = saved(tmp_path, BUG, errors)
    found = doctor(output_path)
    assert found.cause == "user-exception"
    assert found.evidence[-1].endswith(errors)
    assert doctor(errors_path).evidence[-1].endswith(output)


@pytest.mark.parametrize("other", ["lm-4712_1.err", "lm-4711_2.err", "lm.err", "plot.err", "lm-4711_1.err.py"])
def test_the_log_of_another_job_is_not_read(other, tmp_path):
    saved(tmp_path, BUG, other)
    assert doctor(saved(tmp_path, STEPS, "lm-4711_1.out")).cause == "healthy"


def test_another_stream_that_is_no_log_is_left_out(tmp_path):
    saved(tmp_path, b"PK\x03\x04" + bytes(100), "job.err")
    assert doctor(saved(tmp_path, STEPS, "job.out")).cause == "healthy"


def test_steps_in_the_other_stream_show_that_the_job_survived_an_error(tmp_path):
    output = saved(tmp_path, STEPS, "job.out")
    saved(tmp_path, f"{SHELL}module: command not found\n", "job.err")
    assert doctor(output).cause == "healthy"
    saved(tmp_path, f"[rank0]: ValueError: row 3 is empty\n{LIMIT}", "job.err")
    assert doctor(output).cause == "time-limit"


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("| reward | 3.5 |\n| total_steps | 1e+04 |\n" * 3, "time-limit"),
        ("| 0 NVIDIA A100 | 00000000:31:00.0 Off | 0 |\n" * 6, "user-exception"),
        (STEPS.replace(" 21:", " 11:") * 3, "user-exception"),
    ],
)
def test_an_exception_before_the_limit_is_the_cause_unless_other_work_may_follow_it(output, cause, tmp_path):
    saved(tmp_path, BUG + LIMIT, "job.err")
    found = doctor(saved(tmp_path, output, "job.out"))
    assert found.cause == cause
    assert "KeyError" in f"{found.summary} {found.symptoms}"


def test_an_unknown_error_in_the_other_stream_is_quoted(tmp_path):
    saved(tmp_path, "ERROR: the licence has expired\n", "job.err")
    found = doctor(saved(tmp_path, "State: FAILED (exit code 2)\n", "job.out"))
    assert "ERROR: the licence has expired" in found.evidence


def test_the_script_names_the_other_stream(tmp_path):
    saved(tmp_path, "#!/bin/bash\n#SBATCH -o logs/first.out\n#SBATCH -e logs/second.err\npython fit.py\n", "a.sh")
    saved(tmp_path, BUG, "logs/second.err")
    assert doctor(saved(tmp_path, STEPS, "logs/first.out")).cause == "user-exception"


def test_the_line_that_lost_its_backslash_is_quoted(tmp_path):
    script = "#!/bin/bash\n#SBATCH -J lm\n#SBATCH -o %x-%j.out\n" + "\n" * 7 + "python fit.py --steps 3\n  --lr 0.1\n"
    saved(tmp_path, script, "a.sbatch")
    found = doctor(saved(tmp_path, f"{SHELL}--lr: command not found\n", "lm-4711.out"))
    assert found.evidence[-2:] == ["a.sbatch, line 11: python fit.py --steps 3", "a.sbatch, line 12: --lr 0.1"]


@pytest.mark.parametrize(
    ("lines", "cause", "quoted"),
    [
        ("#SBATCH --time=1:00:00\nset -e", "time-limit", "line 3: #SBATCH --time=1:00:00"),
        ("set -e\n#SBATCH --time=1:00:00", "sbatch-directive-ignored", "line 4: #SBATCH --time=1:00:00"),
        ("set -e\n#SBATCH --mail-type=END", "time-limit", "no #SBATCH line for --time"),
    ],
)
def test_the_directive_for_what_the_job_lacked_is_checked(lines, cause, quoted, tmp_path):
    saved(tmp_path, f"#!/bin/bash\n#SBATCH -N 1\n{lines}\n", "a.sbatch")
    found = doctor(saved(tmp_path, LIMIT, "slurm-4711.out"))
    assert found.cause == cause
    assert any(quoted in line for line in found.evidence)


def test_a_script_that_may_not_be_the_one_that_ran_is_left_out(tmp_path):
    script = "#!/bin/bash\n#SBATCH -N 1\nset -e\n#SBATCH --time=1:00:00\n"
    log = saved(tmp_path, LIMIT, "slurm-4711.out")
    later = time.time() + 3600
    os.utime(saved(tmp_path, script, "a.sbatch"), (later, later))
    assert doctor(log).cause == "time-limit"
    saved(tmp_path, script, "a.sbatch")
    saved(tmp_path, script, "b.sbatch")
    assert doctor(log).cause == "time-limit"
