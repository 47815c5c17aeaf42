"""The compile caches of a Slurm job."""

import os
import socket
import stat
import tempfile
from pathlib import Path

import pytest

from rankwise.slurm import caches
from tests.tiny import rankwise, train_words

INDUCTOR, TRITON = caches.FOLDERS
NAME = f"rankwise-cache-{os.getuid()}-{socket.gethostname()}"


@pytest.fixture(autouse=True)
def in_a_job(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in (INDUCTOR, TRITON, caches.SCRATCH):
        monkeypatch.delenv(name, raising=False)


def variables_for(folder):
    return {INDUCTOR: str(folder / "inductor"), TRITON: str(folder / "triton")}


def test_the_caches_are_private_and_the_next_job_finds_them(tmp_path):
    assert caches.cache_variables() == variables_for(tmp_path / NAME)
    assert stat.S_IMODE((tmp_path / NAME).stat().st_mode) == 0o700
    assert caches.cache_variables() == variables_for(tmp_path / NAME)


def test_nodes_that_share_the_sites_scratch_do_not_share_a_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(caches.SCRATCH, str(tmp_path / "new/scratch"))
    monkeypatch.setattr(socket, "gethostname", lambda: "n2")
    assert caches.cache_variables() == variables_for(tmp_path / f"new/scratch/rankwise-cache-{os.getuid()}-n2")


def test_a_users_own_setting_wins(tmp_path, monkeypatch):
    monkeypatch.setenv(TRITON, "/mine")
    assert caches.cache_variables() == {INDUCTOR: str(tmp_path / NAME / "inductor")}


def test_a_script_of_the_first_release_gets_a_folder_for_each_node_too(tmp_path, monkeypatch):
    for name, value in variables_for(tmp_path / "scratch/rankwise-cache").items():
        monkeypatch.setenv(name, value)
    assert caches.cache_variables() == variables_for(tmp_path / "scratch" / NAME)


@pytest.mark.parametrize("taken_by", ["a link", "a file", "an open folder", "another user"])
def test_a_name_that_is_not_ours_alone_is_avoided(taken_by, tmp_path, monkeypatch):
    if taken_by == "another user":
        other = os.getuid() + 1
        monkeypatch.setattr(os, "getuid", lambda: other)  # so that the folder seems to belong to somebody else
    taken = tmp_path / f"rankwise-cache-{os.getuid()}-{socket.gethostname()}"
    if taken_by == "a link":
        taken.symlink_to(tmp_path)
    elif taken_by == "a file":
        taken.touch()
    else:
        taken.mkdir()
        taken.chmod(0o777 if taken_by == "an open folder" else 0o700)
    folder = Path(caches.cache_variables()[TRITON]).parent
    assert folder != taken
    assert folder.parent == tmp_path
    assert stat.S_IMODE(folder.lstat().st_mode) == 0o700


def test_nothing_is_set_outside_a_job_or_where_no_folder_can_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv(caches.SCRATCH, str(tmp_path / "file/scratch"))
    assert caches.cache_variables() == {}
    monkeypatch.delenv(caches.SCRATCH)
    monkeypatch.delenv("SLURM_JOB_ID")
    assert caches.cache_variables() == {}


@pytest.mark.slow
def test_a_submitted_program_is_given_them(tmp_path):
    variables = {
        "SLURM_NODEID": "0",
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_STEP_NUM_TASKS": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",
        caches.SCRATCH: str(tmp_path),
    }
    words = ["_job", "rank", 1, "watch", "--out", tmp_path / "run", "--", "printenv", INDUCTOR, TRITON]
    done = rankwise(*words, env=variables)
    assert done.out.splitlines() == list(variables_for(tmp_path / NAME).values())


@pytest.mark.slow
def test_torch_in_our_own_ranks_uses_them(tokens, tmp_path):
    # FSDP's ranks import torch's compiler, which creates its cache folder.
    words = train_words(tokens, tmp_path / "run", "train.steps=1", "train.parallel=fsdp", "--ranks", 2)
    rankwise(*words, env={caches.SCRATCH: str(tmp_path)})
    assert (tmp_path / NAME / "inductor").is_dir()
