"""The verdicts that doctor gives for logs. test_reading.py covers the forms that a log can have."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.api import doctor
from rankwise.core.console import signed
from rankwise.doctor.causes import CAUSES, verdict
from rankwise.doctor.logs.diagnose import LogFile, diagnose_logs, diagnose_text
from rankwise.doctor.logs.parse import parse_line
from rankwise.doctor.logs.patterns import all_patterns, classify
from rankwise.doctor.logs.restarts import last_attempt
from rankwise.doctor.logs.rules import RULES
from rankwise.doctor.logs.signs import Sign
from rankwise.doctor.render import render
from rankwise.errors import UserError
from rankwise.verdict import CauseId
from tests.doctor.cases import CASES, LOGS, content, diagnose_log, essence, saved
from tests.doctor.test_survival import STORIES

MANUAL = Path(__file__).parents[2] / "docs/failures.md"
EVERY_LINE = sorted({line for case in CASES for line in content(case["file"]).decode().split("\n")})
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB.\n"
LIMIT = "slurmstepd: error: *** JOB 2 ON n1 CANCELLED AT {} DUE TO TIME LIMIT ***\n"
STEPS = "step 100 loss 5.0\nstep 200 loss 4.5\n"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_each_log_gets_its_cause_rank_and_host(case, tmp_path):
    found = doctor(saved(tmp_path, content(case["file"])))
    assert found.cause == case["cause"]
    if case["rank"] != "*":
        assert found.rank == (None if case["rank"] == "-" else int(case["rank"]))
    if case["host"] != "*":
        assert found.host == (None if case["host"] == "-" else case["host"])
    assert found.evidence
    if found.cause == "unknown" and case["file"] != "written/stops-before-any-step.log":  # which gives no hint at all
        assert found.suspects


NOISE = {
    "a start-up's warnings": lambda text: (
        "collect2: error: ld returned 1 exit status\nNamespace(lora_rank=16, max_steps=9000, z_loss=0.0001)\n"
        f"Loading checkpoint shards: 100%|##| 2/2 [00:03<00:00,  1.6s/it]\n{text}"
    ),
    "W&B's summary": lambda text: f"{text}\nwandb: Run summary:\nwandb:  loss 3.21\nwandb:  step 200\n",
    "the script's last words": lambda text: f"{text}\nJob finished at Wed Jan  1 2025\n",
    "blank lines": lambda text: text.replace("\n", "\n\n"),
}


@pytest.mark.parametrize("noise", NOISE)
def test_noise_changes_no_cause(noise):
    for case in CASES:
        text = content(case["file"]).decode()
        if text.endswith("\n"):  # in the other logs, the missing end is the evidence
            assert diagnose_log(NOISE[noise](text)).cause == case["cause"], case["file"]


def test_every_log_is_labelled():
    assert {LOGS / case["file"] for case in CASES} == set(LOGS.glob("*/*"))


def test_every_cause_has_a_log_and_a_row_in_the_manual():
    assert {case["cause"] for case in CASES} == set(CAUSES) == set(CauseId)
    assert set(re.findall(r"(?m)^\| `([a-z-]+)` \|", MANUAL.read_text())) == set(CAUSES)


def deciding_rule(text, idle_seconds=0):
    lines = []
    for full_line in text.split("\n"):
        lines += parse_line(full_line)
    attempt = last_attempt(lines)
    attempt.cut_short = not text.endswith("\n")
    attempt.idle_seconds = idle_seconds
    assert attempt.topology  # building it fills in ranks
    return next(rule for rule in RULES if rule(attempt))


def test_every_rule_decides_a_log():
    deciding = {deciding_rule(content(case["file"]).decode()) for case in CASES}
    deciding.add(deciding_rule(content("written/still-advancing.log").decode(), idle_seconds=86400))
    deciding.update(deciding_rule(log) for log, _, _ in STORIES.values())
    deciding.add(deciding_rule("Saved the scores to out.json\n"))
    assert deciding == set(RULES)


def test_the_manual_lists_the_rules_in_order():
    listed = re.findall(r"(?m)^\| \d+ \| `(\w+)` \|", MANUAL.read_text())
    assert listed == [rule.__name__ for rule in RULES]


def test_skipping_patterns_by_their_phrases_changes_no_kind():
    compiled = [(kind, re.compile(pattern)) for kind, pattern in all_patterns()]
    for line in EVERY_LINE:
        kinds = (kind for kind, pattern in compiled if pattern.search(line))
        assert classify(line) == next(kinds, Sign.PLAIN), line


@settings(max_examples=50)
@given(st.data())
def test_a_line_that_matches_a_pattern_is_never_skipped(data):
    _, pattern = data.draw(st.sampled_from(all_patterns()))
    line = data.draw(st.from_regex(pattern, alphabet=st.characters(codec="ascii")))
    assert classify(line) is not Sign.PLAIN


@settings(max_examples=100)
@given(st.lists(st.sampled_from(EVERY_LINE), max_size=25))
def test_any_mixture_of_lines_gets_a_verdict(lines):
    assert diagnose_log("\n".join(lines)).cause in CAUSES
    assert diagnose_text("\n".join(lines), 1).cause in CAUSES


@pytest.mark.parametrize(
    ("request_gib", "unused_gib", "cause"),
    [(1, 8.1, "cuda-fragmentation"), (1, 7.9, "cuda-oom"), (12, 11, "cuda-oom"), (12, 13, "cuda-fragmentation")],
)
def test_fragmentation_needs_more_unused_than_the_request_and_a_tenth_of_the_card(request_gib, unused_gib, cause):
    text = (
        f"RuntimeError: CUDA out of memory. Tried to allocate {request_gib * 1024}.00 MiB. GPU 0 has a total capacity\n"
        f"of 80.00 GiB, and {unused_gib} GiB is reserved by PyTorch but unallocated. Try to avoid fragmentation."
    )
    assert diagnose_text(text).cause == cause


@pytest.mark.parametrize(
    ("stamps", "ended", "cause"),
    [
        (("2025-02-28 23:58:00", "2025-02-28 23:59:00"), "2025-03-01T00:00:10", "time-limit"),
        (("2024-02-28 23:58:00", "2024-02-28 23:59:00"), "2024-02-29T00:00:10", "time-limit"),
        (("2024-02-29 23:58:00", "2024-02-29 23:59:00"), "2024-03-01T00:00:10", "time-limit"),
        (("I0601 09:58:00.1", "I0601 09:59:00.1"), "2024-06-01T10:00:10", "time-limit"),
        (("12/31/2024 23:58:00", "12/31/2024 23:59:00"), "2025-01-01T00:00:10", "time-limit"),
        (("[23:58:00]", "[23:59:00]"), "2025-01-01T00:00:10", "time-limit"),
        (("[20:58:00]", "[20:59:00]"), "2025-01-01T00:00:10", "unknown"),
        (("Mon Mar  3 08:00:00", "Mon Mar  3 08:01:00"), "2025-03-04T08:02:00", "unknown"),
    ],
)
def test_a_time_limit_is_the_cause_only_while_steps_advance(stamps, ended, cause):
    steps = "".join(f"{stamp} step {number} loss 3.0\n" for number, stamp in enumerate(stamps))
    assert diagnose_log(steps + LIMIT.format(ended)).cause == cause


def test_a_log_that_stopped_long_ago_is_not_healthy(tmp_path):
    log = saved(tmp_path, STEPS)
    assert doctor(log).cause == "healthy"
    yesterday = time.time() - 86400
    os.utime(log, (yesterday, yesterday))
    assert doctor(log).cause == "unknown"


def test_a_healthy_verdict_names_the_warnings_to_ignore(tmp_path):
    found = doctor(saved(tmp_path, content("composed/slurm-423590.out")))
    for name in ("errno 97", "NCCL plugin", "fp16", "W&B"):
        assert name in found.symptoms


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("mylib.Oops", "user-exception"),
        ("", "user-exception"),
        ('Traceback (most recent call last):\n  File "a.py", line 1\nValueError: step 3 loss 2.0', "user-exception"),
        ("RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer", "unknown"),
        ("OSError: [Errno 28] No space left on device, not retrying", "disk-full"),
        ("OSError: [Errno 16] Device or resource busy: '/home/u/.triton/cache/tmp.pid_7'", "compile-cache"),
        ("ImportError: /c/launcher.so: cannot open shared object file: Stale file handle", "file-system-error"),
        (
            "BackendCompilerFailed: backend='inductor' raised:\nOSError: [Errno 5] Input/output error",
            "file-system-error",
        ),
        (
            "InductorError: SubprocException: An exception occurred in a subprocess:\n\nName=triton_poi_0\n"
            'Traceback (most recent call last):\n  File "cache.py", line 1\nOSError: [Errno 116] Stale file handle',
            "file-system-error",
        ),
    ],
)
def test_an_exception_that_ended_a_rank(text, cause):
    found = diagnose_text(text, 3)
    assert found.cause == cause
    if cause != "unknown":
        assert found.rank == 3


def test_a_log_is_read_from_the_given_byte_with_the_given_rank_and_host(tmp_path):
    earlier = "OSError: [Errno 122] Disk quota exceeded\n"
    log = saved(tmp_path, earlier + OOM)
    assert essence(diagnose_logs([LogFile(log, len(earlier), 5, "n2")])) == ("cuda-oom", 5, "n2")


@pytest.mark.parametrize("label", ["", "0: "])
def test_the_supervisors_verdict_is_adopted_until_the_next_attempt(label):
    printed = verdict("rank-stalled", rank=2, host="n1", summary="It waited. " * 20 + "End.", evidence=[OOM.strip()])
    lines = "".join(f"{label}{line}\n" for line in signed(f"{render(printed)}\nThe checkpoint is safe.").split("\n"))
    log = f"{STEPS}{lines}srun: error: n1: task 0: Exited with exit code 1\n"
    assert diagnose_log(log) == printed
    assert diagnose_log(f"{log}rankwise: attempt 2, job 7 on n2, 2026-01-05 10:00:00\n{STEPS}").cause == "healthy"


def test_a_folder_of_rank_logs_names_the_rank_by_its_file(tmp_path):
    saved(tmp_path, "KeyError: 'x'\n", "attempt_0/0/stderr.log")
    saved(tmp_path, STEPS, "attempt_1/0/stdout.log")
    saved(tmp_path, "RuntimeError: Connection closed by peer\n", "attempt_1/0/stderr.log")
    saved(tmp_path, OOM, "attempt_1/1/stderr.log")
    saved(tmp_path, OOM, "model.pt")
    assert essence(doctor(tmp_path)) == ("cuda-oom", 1, None)


def test_ranks_are_compared_across_their_files(tmp_path):
    lines = content("composed/slurm-410231.out").decode().splitlines(keepends=True)
    for rank in range(4):
        own = [re.sub(r"\[[Rr]ank ?\d\]:?", "", line) for line in lines if re.search(rf"\[rank ?{rank}\]", line)]
        saved(tmp_path, "".join(own), f"gpu03-rank{rank}.log")
    assert essence(doctor(tmp_path)) == ("uneven-batches", 2, "gpu03")


def test_standard_error_is_read_with_standard_output(tmp_path):
    saved(tmp_path, "2025-01-01 10:00:00 step 1 loss 3.0\n2025-01-01 10:01:00 step 2 loss 3.0\n", "lm-4711.out")
    for ended, cause in (("10:01:30", "time-limit"), ("18:00:00", "unknown"), ("07:00:00", "healthy")):
        saved(tmp_path, LIMIT.format(f"2025-01-01T{ended}"), "lm-4711.err")
        assert doctor(tmp_path).cause == cause


def test_of_several_jobs_the_failed_task_of_the_newest_is_diagnosed(tmp_path):
    saved(tmp_path, "KeyError: 'x'\n", "slurm-99.out")
    saved(tmp_path, STEPS, "slurm-100_0.out")
    saved(tmp_path, OOM, "slurm-100_1.out")
    found = doctor(tmp_path)
    assert found.cause == "cuda-oom"
    assert "slurm-100_1.out" in found.evidence[-1]
    assert found.host is None


def test_an_exception_in_a_loaders_worker_is_shown_where_it_was_raised():
    found = diagnose_log(content("recorded/user-exception.log").decode())
    assert "KeyError: 'labels'" in found.summary
    assert "in __getitem__" in found.evidence[0]


def test_a_folder_without_logs_and_a_missing_log_are_refused(tmp_path):
    with pytest.raises(UserError, match="holds no log"):
        doctor(tmp_path)
    with pytest.raises(UserError, match="rankwise doctor 4711"):
        doctor(tmp_path / "slurm-4711.out")


@pytest.mark.slow
def test_the_log_of_a_real_job(tmp_path):
    fault = "collective-mismatch"
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=3", "--standalone", "--local-addr=127.0.0.1"]
    with (tmp_path / "job.log").open("wb") as log:
        command = [sys.executable, *launch, Path(__file__).with_name("faulty.py"), fault]
        subprocess.run(command, stdout=log, stderr=log, cwd=tmp_path, timeout=200)
    found = doctor(tmp_path)
    assert found.cause == fault
    assert found.rank == 1
