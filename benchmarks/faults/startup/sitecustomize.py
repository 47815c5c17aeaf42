"""Runs first in each process of a job under the campaign. It names the process, and plants a bug if asked to."""

import ctypes
import os
import sys

PR_SET_NAME = 15
WORDS = sys.orig_argv


def find_role():
    if "rankwise.train.rank" in WORDS:
        return f"rank-{os.environ['RANK']}"
    if "rankwise.train.trial.worker" in WORDS:
        return "trial"
    if "_job" not in WORDS:
        return f"launcher-{os.environ['SLURM_PROCID']}" if "SLURM_STEP_ID" in os.environ else "command"
    return WORDS[WORDS.index("_job") + 1]  # driver, task or work


def make_shards_small():
    """Give a small input several parts, each with several shards."""
    from rankwise.tokenize import plan

    plan.PART_BYTES = 2**15
    plan.SHARD_TOKENS = 2**13


def skip_syncs():
    os.fsync = lambda descriptor: None


def skip_checksums():
    from rankwise.store import checkpoints

    checkpoints._verify_checksum = lambda path, expected: None


def prune_first():
    from rankwise.store.checkpoints import Checkpoints

    commit = Checkpoints.commit

    def prune_and_commit(checkpoints, *arguments):
        for step in checkpoints.steps():
            checkpoints.path(step).rename(checkpoints.partial(step))
        commit(checkpoints, *arguments)

    Checkpoints.commit = prune_and_commit


def repeat_metrics():
    from rankwise.store.run import RunFolder

    RunFolder.roll_back = lambda run, step: run.checkpoints.roll_back(step)


BUGS = {"no-sync": skip_syncs, "no-checksum": skip_checksums, "prune-first": prune_first, "no-undo": repeat_metrics}

if __name__ == "sitecustomize" and any(word.partition(".")[0] == "rankwise" for word in WORDS[:4]):
    if "tokenize" in WORDS:
        make_shards_small()
    if "FAULTS_BUG" in os.environ:
        BUGS[os.environ["FAULTS_BUG"]]()
    ctypes.CDLL(None).prctl(PR_SET_NAME, f"job:{find_role()}".encode())
