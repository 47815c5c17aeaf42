import os
import shutil

import pytest
import torch

from rankwise.api import UserError, lens
from tests.lens.fits import CHECKPOINT, LENS, checkpoint, fit, read, write_reference_lens
from tests.lens.models import distance

EYE = torch.eye(24)


def test_fits_at_adjoining_offsets_merge_into_the_complete_fit(model, corpus, fitted, tmp_path):
    fit(model, corpus, tmp_path / "a", num_prompts=3)
    fit(model, corpus, tmp_path / "b", num_prompts=9, offset=3)
    merged = lens.merge([tmp_path / "a/fit-checkpoint-fp32.pt", tmp_path / "b"], tmp_path / "lens.pt")
    actual = read(merged.path)
    expected = read(fitted / LENS)
    torch.testing.assert_close(actual["J"], expected["J"])
    assert actual["prompts"] == expected["prompts"]
    assert actual["model"] == expected["model"]
    assert merged.errors == pytest.approx(expected["split_half_error"], rel=1e-4)
    with pytest.raises(UserError, match="3 of the same prompts"):
        lens.merge([merged.path, tmp_path / "a"], tmp_path / "again.pt")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offset": 11}, "1 of the same prompts, such as text.jsonl:"),
        ({"max_seq_len": 20}, "--max-seq-len 20, and .* with --max-seq-len 128"),
        ({"target_layer": 2}, "--target-layer 2"),
    ],
)
def test_overlaps_and_other_settings_are_refused(options, message, model, corpus, fitted, tmp_path):
    fit(model, corpus, tmp_path / "b", **{"num_prompts": 1, "offset": 12} | options)
    with pytest.raises(UserError, match=message):
        lens.merge([fitted, tmp_path / "b"], tmp_path / "lens.pt")
    assert not (tmp_path / "lens.pt").exists()


def test_a_fit_of_another_model_is_refused(other_model, corpus, fitted, tmp_path):
    fit(other_model, corpus, tmp_path / "b", num_prompts=1, offset=12)
    with pytest.raises(UserError, match="the model other"):
        lens.merge([fitted, tmp_path / "b"], tmp_path / "lens.pt")


def test_the_output_never_replaces_a_checkpoint(fitted, tmp_path):
    for output in (fitted / CHECKPOINT, fitted / "fit-plan.json"):
        with pytest.raises(UserError, match="would be lost"):
            lens.merge(write_reference_lens(tmp_path / "a.pt", EYE), output)


def test_the_reference_librarys_files_are_read_and_weighted_by_their_prompts(model, corpus, fitted, tmp_path, notices):
    old = tmp_path / "old/fit-checkpoint-fp32.pt"
    old.parent.mkdir()
    torch.save({"jacobian_sum": dict.fromkeys(range(3), 6 * EYE), "n_done": 2, "next_idx": 3}, old)
    theirs = write_reference_lens(tmp_path / "theirs.pt", EYE.half())
    merged = lens.merge([old, theirs, fitted], tmp_path / "lens.pt")
    expected = (11 * EYE + checkpoint(fitted)["jacobian_sum"][1]) / 19
    assert distance(lens.load(merged.path, model).matrices[1], expected) < 4e-3
    assert "7 of the prompts come from another program's files" in notices()
    assert torch.equal(lens.load(old, model).matrices[0], 3 * EYE)
    with pytest.raises(UserError, match="the same fit"):
        lens.merge([merged.path, theirs], tmp_path / "again.pt")
    with pytest.raises(UserError, match="a fit by another program"):
        fit(model, corpus, old.parent)


def test_a_large_value_survives_the_cast_or_is_refused(model, tmp_path):
    lens.merge(write_reference_lens(tmp_path / "a.pt", 70000 * EYE), tmp_path / "lens.pt")
    assert lens.load(tmp_path / "lens.pt", model).matrices[0][0, 0] == pytest.approx(70000, rel=0.004)
    with pytest.raises(UserError, match="beyond the range of bf16"):
        lens.merge(write_reference_lens(tmp_path / "a.pt", 3.4e38 * EYE, 1), tmp_path / "lens.pt")


def test_a_file_that_would_run_code_is_not_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"J": Trap()}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="not safe to load"):
        lens.merge(tmp_path / "a.pt", tmp_path / "lens.pt")
    assert not (tmp_path / "sprung").exists()


def assert_unreadable(path, message):
    with pytest.raises(UserError, match=message):
        lens.merge(path, path.with_name("lens.pt"))


def test_damaged_files_are_refused(fitted, tmp_path):
    path = tmp_path / "a.pt"
    intact = (fitted / CHECKPOINT).read_bytes()
    flipped = bytearray(intact)
    flipped[intact.index(checkpoint(fitted)["jacobian_sum"][1].numpy().tobytes())] ^= 1
    for content, message in [(flipped, "checksum"), (intact[:-100], "cannot be read"), (b"", "empty")]:
        path.write_bytes(content)
        assert_unreadable(path, message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"J": {0: (70000 * EYE).half()}, "n_prompts": 5}, "not finite"),
        ({"J": {0: EYE[:3]}, "n_prompts": 5}, r"shape \[3, 24\]"),
        ({"J": {0: EYE}}, "lacks 'n_prompts'"),
        ({"jacobian_sum": {}, "n_done": 0}, "has no layers"),
        ({"weight": EYE}, "neither a lens nor"),
        ({"J": {0: EYE}, "n_prompts": 5, "format": 2}, "Upgrade rankwise"),
    ],
)
def test_files_with_wrong_contents_are_refused(content, message, tmp_path):
    torch.save(content, tmp_path / "a.pt")
    assert_unreadable(tmp_path / "a.pt", message)


def test_a_folder_stands_for_all_that_its_shards_have_saved(model, corpus, fitted, tmp_path):
    out = shutil.copytree(fitted, tmp_path / "out")
    shutil.copytree(fitted, out / "shard-0")
    fit(model, corpus, out / "shard-1", num_prompts=2, offset=12)
    assert lens.load(out, model).prompts == 14
    assert lens.merge(out, tmp_path / "lens.pt").prompts == 14
    (out / CHECKPOINT).unlink()
    assert lens.merge(out, tmp_path / "lens.pt").prompts == 14
    with pytest.raises(UserError, match="2 of the same prompts"):
        lens.merge([out, out / "shard-1"], tmp_path / "lens.pt")


def test_a_lone_lens_is_not_said_to_lack_prompts(tmp_path):
    assert (
        "needs two prompts"
        not in lens.merge(write_reference_lens(tmp_path / "a.pt", EYE), tmp_path / "lens.pt").summary()
    )


def test_dtypes_are_recorded_and_a_mix_is_reported(model, corpus, fitted, tmp_path, notices):
    out = tmp_path / "out"
    fit(model, corpus, out, num_prompts=1, offset=12, dtype="bf16")
    assert "mixes" not in notices()
    merged = lens.merge([fitted, out / LENS], tmp_path / "lens.pt")
    assert "1 in bf16 and 12 in fp32" in notices()
    assert read(merged.path)["prompts"][-1]["dtype"] == "bf16"
    fit(model, corpus, out, num_prompts=3, offset=12)
    assert "computed in bf16, and resumes in fp32" in notices()
    assert "1 in bf16 and 2 in fp32" in notices()
    assert [prompt["dtype"] for prompt in checkpoint(out)["prompts"]] == ["bf16", "fp32", "fp32"]
