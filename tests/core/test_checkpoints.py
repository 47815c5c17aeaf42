import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.errors import UserError
from rankwise.store import checkpoints
from rankwise.store.checkpoints import Checkpoints


@pytest.fixture(scope="module")
def store(finished_run, tmp_path_factory):
    """A copy of the checkpoints of steps 30 and 40."""
    copy = tmp_path_factory.mktemp("copy") / "checkpoints"
    shutil.copytree(finished_run / "checkpoints", copy)
    return Checkpoints(copy)


FILES = st.sampled_from(["manifest.json", "rank-00000.safetensors"])
POSITIONS = st.floats(0, 1, exclude_max=True)  # as a fraction of the file's size


def newest_step_with(store, path, damaged_content):
    """Return the step that would be resumed while the file has this content."""
    original = path.read_bytes()
    path.write_bytes(damaged_content)
    try:
        return store.newest().step
    finally:
        path.write_bytes(original)


def test_the_newest_checkpoint_is_chosen(store):
    assert store.newest().step == 40


@given(FILES, POSITIONS, st.integers(0, 7))
def test_any_flipped_bit_is_noticed(store, name, position, bit):
    path = store.path(40) / name
    content = bytearray(path.read_bytes())
    content[int(position * len(content))] ^= 1 << bit
    assert newest_step_with(store, path, content) == 30


@settings(max_examples=10)
@given(FILES, POSITIONS)
def test_a_truncated_file_is_noticed(store, name, position):
    path = store.path(40) / name
    content = path.read_bytes()
    assert newest_step_with(store, path, content[: int(position * len(content))]) == 30


def test_with_no_complete_checkpoint_left_a_run_does_not_silently_start_again(store, tmp_path):
    copy = Checkpoints(shutil.copytree(store.folder, tmp_path / "checkpoints"))
    (copy.path(40) / "manifest.json").unlink()
    (copy.path(30) / "rank-00000.safetensors").unlink()
    with pytest.raises(UserError, match=r"step-40 is damaged.*step-30 is damaged.*No complete checkpoint"):
        copy.newest()


def test_a_newer_format_is_refused_and_not_taken_for_damage(store, tmp_path):
    copy = Checkpoints(shutil.copytree(store.folder, tmp_path / "checkpoints"))
    manifest = json.loads((copy.path(40) / "manifest.json").read_text()) | {"format": 99}
    manifest["sha256"] = checkpoints._checksum(manifest)
    (copy.path(40) / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        copy.newest()


def test_pruning_a_linked_checkpoint_leaves_its_target(store, tmp_path):
    linked = Checkpoints(tmp_path)
    for step in (30, 40):
        linked.path(step).symlink_to(store.path(step))
    linked.prune(keep=1)
    assert list(tmp_path.iterdir()) == [linked.path(40)]
    assert store.at(30).step == 30


def test_a_part_that_rank_0_cannot_see_is_not_committed(tmp_path):
    Checkpoints(tmp_path).partial(5).mkdir()
    with pytest.raises(FileNotFoundError):
        Checkpoints(tmp_path).commit(5, [checkpoints.RankFile("rank-00001.safetensors", 1, "", {})])
    assert Checkpoints(tmp_path).steps() == []
