"""GPU metrics and profiles, with the real pynvml and nsys and a stand-in for the driver."""

import gzip
import json
import os
import shutil
import sqlite3
import subprocess
import sys

import pytest

from rankwise import api
from rankwise.store.run import RunFolder
from rankwise.watch.telemetry import LONGEST_SECONDS
from tests.tiny import rankwise, train_words
from tests.watch.watched import job, warnings, watch_words

pytestmark = pytest.mark.slow


@pytest.fixture
def nsys():
    if not shutil.which("nsys"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs nsys; .ci/run shows how to get it")
    return shutil.which("nsys")


def test_each_rank_samples_its_own_gpu_and_a_fault_in_one_is_the_verdict(fake_driver, tmp_path, start):
    def gpus():
        return {rank: row["gpu"] for rank, row in RunFolder(tmp_path).newest_telemetry().items() if "gpu" in row}

    env = fake_driver.env | {"CUDA_VISIBLE_DEVICES": "3,1"}
    command = start(*watch_words(tmp_path, job("torchrun", "endless", 0, tmp_path)), env=env)
    command.until(lambda: len(gpus()) == 2)
    shared = {"memory_total": 48 * 2**30, "power": 250.5, "temperature": 60, "throttled": []}
    uuid = "GPU-33333333-3333-3333-3333-333333333333"
    assert gpus() == {
        0: shared | {"uuid": uuid, "utilisation": 93, "memory": 4 * 2**30, "ecc_corrected": 7, "ecc_uncorrected": 0},
        1: shared | {"uuid": uuid.replace("3", "1"), "utilisation": 91, "memory": 2 * 2**30},
    }
    row = max(map(len, (tmp_path / "ranks/rank-0.jsonl").read_bytes().splitlines(keepends=True)))
    assert row * 7 * 86400 / LONGEST_SECONDS < 25e6  # a week
    (fake_driver.faults / "ecc-3").touch()
    command.until(lambda: "uncorrectable ECC" in "".join(warnings(tmp_path)))
    (launcher,) = command.children()
    launcher.children()[1].kill()
    command.finish(1)
    assert (api.doctor(tmp_path).cause, api.doctor(tmp_path).rank) == ("gpu-hardware", 0)


def test_a_stall_is_found_while_nvml_blocks_on_one_gpu(fake_driver, tmp_path, start):
    (fake_driver.faults / "stuck-1").touch()
    words = watch_words(tmp_path, job("torchrun", "stall", 1, tmp_path), "--stall-after", 4)
    command = start(*words, env=fake_driver.env)
    assert command.process.wait(120) == 1
    assert (api.doctor(tmp_path).cause, api.doctor(tmp_path).rank) == ("rank-stalled", 1)
    assert {rank: "gpu" in row for rank, row in RunFolder(tmp_path).newest_telemetry().items()} == {0: True, 1: False}


def test_nsys_writes_a_report_a_rank_with_our_phases_in_the_chosen_steps(nsys, tokens, tmp_path):
    words = train_words(tokens, tmp_path, "train.steps=8", "--ranks", 2, "--profile", "nsys", "--profile-steps", "4-6")
    assert "Rank 0 is profiled without GPU metrics" in rankwise(*words).err
    reports = sorted((tmp_path / "profiles").iterdir())
    assert [path.name for path in reports] == ["rank-0.nsys-rep", "rank-1.nsys-rep"]
    subprocess.run([nsys, "export", "-t", "sqlite", "-o", tmp_path / "db", reports[1]], check=True, capture_output=True)
    query = "SELECT coalesce(text, value), count(*) FROM NVTX_EVENTS LEFT JOIN StringIds ON textId = id GROUP BY 1"
    ranges = dict(sqlite3.connect(tmp_path / "db").execute(query))
    assert [ranges[name] for name in ("step", "forward", "backward", "optimizer")] == [3] * 4


@pytest.mark.parametrize(
    ("flag", "refusal"),
    [
        ("--gpu-metrics-devices", "Already under profiling"),
        pytest.param("--gpu-metrics-device", "Insufficient privilege", marks=pytest.mark.exhaustive),
    ],
)
def test_each_rank_asks_for_its_own_gpu_and_goes_on_if_refused(flag, refusal, nsys, fake_driver, tmp_path):
    """The real nsys, behind a script that answers for the GPUs which this machine lacks."""
    listing = "".join(f"\t{3 - gpu}: NVIDIA RTX A6000 PCI[0000:a{gpu}:00.0]\n" for gpu in range(4))
    (tmp_path / "nsys").write_text(
        f"""#!/bin/bash
        case "$*" in
            *--help) echo "{flag}=" ;;
            *{flag}=help) echo "Possible {flag} values are:\n{listing}" ;;
            *--gpu-metrics*) echo $RANK $(grep -o -e '--gpu-metrics[^ ]*' <<<"$*") >>{tmp_path}/asked
                echo "Illegal {flag} argument. {refusal}"; exit 1 ;;
            *) LD_PRELOAD= LD_LIBRARY_PATH= exec {nsys} "$@" ;;
        esac"""
    )
    (tmp_path / "nsys").chmod(0o755)
    env = fake_driver.env | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "1,3"}
    run = tmp_path / "run"
    done = rankwise(*watch_words(run, job("torchrun", "none", 0, run), "--profile", "nsys"), env=env)
    assert sorted((tmp_path / "asked").read_text().splitlines()) == [f"0 {flag}=2", f"1 {flag}=0"]
    assert (done.out.count("is done"), done.err.count(refusal)) == (2, 2)
    assert sorted(path.name for path in (run / "profiles").iterdir()) == ["rank-0.nsys-rep", "rank-1.nsys-rep"]


def test_a_broken_nsys_does_not_cost_the_job(tmp_path):
    (tmp_path / "nsys").write_text(f"#!/bin/sh\necho $* >>{tmp_path}/tries; echo 'cannot open its library'; exit 127")
    (tmp_path / "nsys").chmod(0o755)
    words = watch_words(tmp_path / "run", [sys.executable, "-c", "print('ran')"], "--profile", "nsys")
    done = rankwise(*words, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert (done.out, "runs without a profile. nsys said: cannot open" in done.err) == ("ran\n", True)
    assert (tmp_path / "tries").read_text().count("--trace") == 2  # a failure to start may be a passing one


def test_torch_traces_the_chosen_ranks_of_anybodys_job(tmp_path):
    flags = ["--profile", "torch", "--profile-ranks", "1", "--profile-steps", "3-4"]
    assert "UserWarning" not in rankwise(*watch_words(tmp_path, job("spawn", "none", 0, tmp_path), *flags)).err
    (trace,) = (tmp_path / "profiles").iterdir()
    names = [event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
    assert (trace.name, names.count("DistributedDataParallel.forward")) == ("rank-1.json.gz", 2)
