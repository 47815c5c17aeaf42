import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.errors import UserError
from rankwise.store import checkpoints
from rankwise.store.checkpoints import Checkpoints


@pytest.fixture(scope="module")
def store(finished_run, tmp_path_factory):
    return Checkpoints(shutil.copytree(finished_run / "checkpoints", tmp_path_factory.mktemp("copy") / "checkpoints"))


@given(
    st.sampled_from(["manifest.json", "rank-00000.safetensors"]), st.floats(0, 1, exclude_max=True), st.integers(0, 8)
)
def test_any_flipped_bit_or_cut_is_noticed(store, name, place, bit):
    path = store.path(40) / name
    whole = path.read_bytes()
    at = int(place * len(whole))
    path.write_bytes(whole[:at] if bit == 8 else whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :])
    try:
        assert store.newest().step == 30
    finally:
        path.write_bytes(whole)
    assert store.newest().step == 40


def test_with_no_whole_checkpoint_left_nothing_starts_over_silently(store, tmp_path):
    copy = Checkpoints(shutil.copytree(store.folder, tmp_path / "checkpoints"))
    (copy.path(40) / "manifest.json").unlink()
    (copy.path(30) / "rank-00000.safetensors").unlink()
    with pytest.raises(UserError, match=r"step-40 is damaged.*step-30 is damaged.*No whole checkpoint"):
        copy.newest()


def test_a_newer_format_is_refused_and_not_taken_for_damage(store, tmp_path):
    copy = Checkpoints(shutil.copytree(store.folder, tmp_path / "checkpoints"))
    manifest = json.loads((copy.path(40) / "manifest.json").read_text()) | {"format": 99}
    del manifest["sha256"]
    (copy.path(40) / "manifest.json").write_text(json.dumps(manifest | {"sha256": checkpoints._checksum(manifest)}))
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
        Checkpoints(tmp_path).commit(5, [checkpoints.Part("rank-00001.safetensors", 1, "", {})])
    assert Checkpoints(tmp_path).steps() == []
