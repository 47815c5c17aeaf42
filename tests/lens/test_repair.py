"""The same command makes a fit's damaged files again."""

import shutil

import pytest

from rankwise.api import UserError, lens
from tests.lens.fits import CHECKPOINT, LENS, assert_same_fit, checkpoint, fit, read


def flip(path):
    content = bytearray(path.read_bytes())
    stored = read(path)
    matrix = (stored.get("jacobian_sum") or stored["J"])[1]
    content[content.index(bytes(matrix.untyped_storage()))] ^= 1
    path.write_bytes(content)


def cut(path):
    path.write_bytes(path.read_bytes()[:500])


@pytest.mark.parametrize(("damage", "names"), [(flip, [CHECKPOINT]), (cut, [CHECKPOINT, LENS])])
def test_damaged_files_are_set_aside_and_made_again(damage, names, model, corpus, fitted, tmp_path):
    out = shutil.copytree(fitted, tmp_path / "out")
    for name in names:
        damage(out / name)
    assert fit(model, corpus, out).prompts == 12
    assert_same_fit(out, fitted)
    assert sorted(path.name for path in out.glob("damaged-*")) == [f"damaged-{name}" for name in names]


def test_only_the_prompts_of_a_damaged_shard_are_done_again(model, corpus, fitted, tmp_path, notices):
    out = shutil.copytree(fitted, tmp_path / "out")
    fit(model, corpus, out / "shard-0", num_prompts=8)
    fit(model, corpus, out / "shard-1", num_prompts=4, offset=8)
    flip(out / "shard-1" / CHECKPOINT)
    with pytest.raises(UserError, match="run that command again"):
        lens.merge(out, tmp_path / "lens.pt")
    fit(model, corpus, out)
    assert "8 of the 12 prompts are done already" in notices()
    assert checkpoint(out)["n_done"] == 12
    assert_same_fit(out, fitted)
