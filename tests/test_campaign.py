"""A short slice of the fault campaign. docs/fault-campaign.md describes it."""

import json
import subprocess
import sys

import pytest

from tests.tiny import REPOSITORY

pytestmark = pytest.mark.slow

SEEDS = {10: "chat", 13: "own-model", 14: "pretrain", 18: "branch", 23: "lens", 25: "tokenize"}
SEED_WITH_BUG = 1038


def test_jobs_survive_their_faults_and_a_planted_bug_is_caught(tmp_path):
    results = tmp_path / "results.jsonl"
    words = [results, "--seeds", *SEEDS, SEED_WITH_BUG, "--bug", "no-checksum", "--bug-seeds", SEED_WITH_BUG]
    command = [sys.executable, "-m", "benchmarks.faults", *map(str, words)]
    ended = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (1, ""), ended.stdout

    rows = {row["seed"]: row for row in map(json.loads, results.read_text().splitlines())}
    planted = rows.pop(SEED_WITH_BUG)
    assert {seed: (row["workload"], row["problems"]) for seed, row in rows.items()} == {
        seed: (workload, []) for seed, workload in SEEDS.items()
    }, ended.stdout
    fired = {kind for row in rows.values() for kind, _, _ in row["faults"]}
    assert fired >= {"signal", "power-cut", "io-error", "disk-full", "cut-file", "flipped-bit"}
    assert any("The result differs" in problem for problem in planted["problems"]), planted
    assert (tmp_path / f"results.failed/seed-{SEED_WITH_BUG}/transcript.txt").exists()
