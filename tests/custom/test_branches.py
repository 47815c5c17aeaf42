"""Branches of runs that have their own code, a transformers model or LoRA."""

import shutil

import pytest

from rankwise import api
from rankwise.errors import UserError
from rankwise.store.run import RunFolder
from rankwise.train import validation
from tests.custom.models import OWN, try_out_here
from tests.tiny import assert_identical, curve, state
from tests.train.forked_ranks import run_on_ranks
from tests.train.test_branches import check, make

KINDS = ["own", "gpt2", "llama", "lora", "lora on a run", "lora on own"]


def branch_all(runs, folder):
    validation.try_out = try_out_here
    for kind in KINDS:
        parent = shutil.copytree(runs / kind, folder / "parent", symlinks=True)
        make(folder / kind, parent, 1)
        shutil.rmtree(parent)
        api.train(out=folder / kind)


@pytest.mark.slow
def test_each_kind_of_branch_equals_its_parent_and_outlives_it(runs, tmp_path):
    run_on_ranks(1, branch_all, runs, tmp_path)
    for kind in KINDS:
        assert_identical(state(tmp_path / kind), state(runs / kind))
        assert curve(tmp_path / kind) == curve(runs / kind)[1:]
    assert api.generate(tmp_path / "lora on own", "a", max_tokens=1, device="cpu")


@pytest.mark.slow
def test_a_branch_has_the_parents_code_and_needs_trust_for_it(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "try_out", try_out_here)
    branch = tmp_path / "branch"
    edited = shutil.copytree(OWN.parent, tmp_path / "code") / OWN.name
    assert check(branch, runs / "own", 1, {"model.code": f"{edited}:Model"}).manifest.fork.step == 1
    edited.write_text(edited.read_text().replace("1.5", "2.5"))
    for settings, message in (
        ({"model.code": f"{edited}:Model"}, r"(?s)2\.5.*goes on with the parent's code"),
        ({"model.args.width": 16}, "cannot change model.args.width"),
        ({"data.seq_len": 8}, "cannot change data.seq_len"),
    ):
        with pytest.raises(UserError, match=message):
            check(branch, runs / "own", 1, settings)
    with pytest.raises(UserError, match=r"cannot change lora\.rank"):
        check(branch, runs / "lora", 1, {"lora.rank": 4})

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another home"))
    queueing = api.Queueing("snellius-h100", dry_run=True)
    for kind in ("own", "gpt2", "lora on own"):
        with pytest.raises(UserError, match="--trust-code"):
            api.submit_training(out=branch, queueing=queueing, from_run=runs / kind, from_step=1)
    assert api.submit_training(out=branch, queueing=queueing, from_run=runs / "own", from_step=1, trust_code=True)
    assert not RunFolder(branch).is_training_run()
