"""GPU metrics and profiles, with the real pynvml and nsys and a fake driver."""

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
from rankwise.watch.telemetry import MAX_INTERVAL_SECONDS
from tests.tiny import rankwise, train_words
from tests.watch.watched import job, location, warnings, watch_words

pytestmark = pytest.mark.slow


@pytest.fixture
def nsys():
    path = shutil.which("nsys")
    if path is None:
        reason = "needs nsys; .ci/run shows how to get it"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    return path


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
    longest_row = max(map(len, (tmp_path / "ranks/rank-0.jsonl").read_bytes().splitlines(keepends=True)))
    rows_per_week = 7 * 86400 / MAX_INTERVAL_SECONDS
    assert longest_row * rows_per_week < 25e6

    (fake_driver.faults / "ecc-3").touch()
    command.until(lambda: "uncorrectable ECC" in "".join(warnings(tmp_path)))
    (launcher,) = command.children()
    launcher.children()[1].kill()
    command.finish(1)
    found = api.doctor(tmp_path)
    assert found.cause == "gpu-hardware"
    assert found.rank == 0


def test_a_stuck_loader_is_found_while_nvml_blocks_on_one_gpu(fake_driver, tmp_path, start):
    (fake_driver.faults / "stuck-1").touch()
    words = watch_words(tmp_path, job("torchrun", "stuck-loader", 1, tmp_path), "--stall-after", 4)
    command = start(*words, env=fake_driver.env)
    assert command.process.wait(120) == 1
    found = api.doctor(tmp_path)
    assert found.cause == "rank-stalled"
    assert found.rank == 1
    assert location("ddp.py", "enumerate(loader)") in found.summary
    rows = RunFolder(tmp_path).newest_telemetry()
    assert "gpu" in rows[0]
    assert "gpu" not in rows[1]


def test_nsys_writes_a_report_for_each_rank_with_our_phases_in_the_chosen_steps(nsys, tokens, tmp_path):
    words = train_words(tokens, tmp_path, "train.steps=8", "--ranks", 2, "--profile", "nsys", "--profile-steps", "4-6")
    assert "Rank 0 is profiled without GPU metrics" in rankwise(*words).err
    reports = sorted((tmp_path / "profiles").iterdir())
    assert [path.name for path in reports] == ["rank-0.nsys-rep", "rank-1.nsys-rep"]
    subprocess.run([nsys, "export", "-t", "sqlite", "-o", tmp_path / "db", reports[1]], check=True, capture_output=True)
    query = "SELECT coalesce(text, value), count(*) FROM NVTX_EVENTS LEFT JOIN StringIds ON textId = id GROUP BY 1"
    ranges = dict(sqlite3.connect(tmp_path / "db").execute(query))
    assert [ranges[name] for name in ("step", "forward", "backward", "optimizer")] == [3] * 4


def write_fake_nsys(folder, flag, refusal, otherwise):
    """Write a script that answers like nsys on a node with four GPUs, but refuses their counters.

    It lists the requests for counters in `folder / "asked"`. For any other call it runs the command `otherwise`.
    """
    listing = "".join(f"\t{3 - gpu}: NVIDIA RTX A6000 PCI[0000:a{gpu}:00.0]\n" for gpu in range(4))
    (folder / "nsys").write_text(
        f"""#!/bin/bash
        case "$*" in
            *--help) echo "{flag}=" ;;
            *{flag}=help) echo "Possible {flag} values are:\n{listing}" ;;
            *--gpu-metrics*) echo $RANK $(grep -o -e '--gpu-metrics[^ ]*' <<<"$*") >>{folder}/asked
                echo "Illegal {flag} argument. {refusal}"; exit 1 ;;
            *) {otherwise} ;;
        esac"""
    )
    (folder / "nsys").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "1,3"}


def test_each_rank_asks_for_its_own_gpu_and_continues_if_refused(nsys, fake_driver, tmp_path):
    flag = "--gpu-metrics-devices"
    refusal = "Already under profiling"
    real_nsys = f'LD_PRELOAD= LD_LIBRARY_PATH= exec {nsys} "$@"'
    env = fake_driver.env | write_fake_nsys(tmp_path, flag, refusal, otherwise=real_nsys)
    run = tmp_path / "run"
    done = rankwise(*watch_words(run, job("torchrun", "none", 0, run), "--profile", "nsys"), env=env)
    assert sorted((tmp_path / "asked").read_text().splitlines()) == [f"0 {flag}=2", f"1 {flag}=0"]
    assert done.out.count("is done") == 2
    assert done.err.count(refusal) == 2
    assert sorted(path.name for path in (run / "profiles").iterdir()) == ["rank-0.nsys-rep", "rank-1.nsys-rep"]


def test_an_old_nsys_gets_its_own_flag_and_a_broken_one_does_not_end_the_job(fake_driver, tmp_path):
    flag = "--gpu-metrics-device"
    broken_nsys = f"echo $* >>{tmp_path}/tries; echo 'cannot open its library'; exit 127"
    env = fake_driver.env | write_fake_nsys(tmp_path, flag, "Insufficient privilege", otherwise=broken_nsys)
    words = watch_words(tmp_path / "run", [sys.executable, "-c", "print('ran')"], "--profile", "nsys")
    done = rankwise(*words, env=env)
    assert done.out == "ran\n"
    assert (tmp_path / "asked").read_text() == f"{flag}=2\n"
    assert "Insufficient privilege" in done.err
    assert "runs without a profile. nsys said: cannot open" in done.err
    assert (tmp_path / "tries").read_text().count("--trace") == 2  # a failure to start may be temporary


def test_torch_traces_the_chosen_ranks_of_a_third_party_job(tmp_path):
    flags = ["--profile", "torch", "--profile-ranks", "1", "--profile-steps", "3-4"]
    assert "UserWarning" not in rankwise(*watch_words(tmp_path, job("spawn", "none", 0, tmp_path), *flags)).err
    (trace,) = (tmp_path / "profiles").iterdir()
    names = [event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
    assert trace.name == "rank-1.json.gz"
    assert names.count("DistributedDataParallel.forward") == 2
