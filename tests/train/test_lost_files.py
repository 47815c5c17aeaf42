"""A checkpoint knows its run. So it is usable without the run's other files, and in no other run."""

import json
import shutil

import pytest

from rankwise import api
from rankwise.errors import UserError
from rankwise.store import checkpoints
from rankwise.store.run import RunFolder
from tests.tiny import saved_steps, snapshot
from tests.train.test_prepare import prepared

FILES = ["run.json", "config.toml", "attempts.jsonl"]


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def rewrite_manifest(checkpoint, change):
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    change(manifest)
    manifest["sha256"] = checkpoints._checksum(manifest)
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("lose", [lambda path: path.unlink(), lambda path: path.write_text("")], ids=["gone", "empty"])
@pytest.mark.parametrize("names", [*([name] for name in FILES), FILES], ids="+".join)
def test_a_run_is_shown_used_and_resumed_without_its_records(names, lose, run, finished_run):
    for name in names:
        lose(run / name)
    (status,) = api.status(run)
    assert (status.state, status.step, status.steps) == ("finished", 40, 40)
    assert api.generate(run, "the", max_tokens=2, temperature=0) == api.generate(
        finished_run, "the", max_tokens=2, temperature=0
    )
    with pytest.raises(UserError, match=r"started with train\.seed=1, not 2"):
        prepared(run, {"train.seed": 2}, recipe=None)
    assert api.train(out=run).step == 40
    for name in FILES[:2]:
        assert (run / name).read_text() == (finished_run / name).read_text()
    assert prepared(run, {"train.steps": 50}, recipe=None).resume.step == 40


def test_the_run_json_of_an_earlier_version_is_made_again_from_config_toml(run, finished_run):
    for step in saved_steps(run):
        rewrite_manifest(run / f"checkpoints/step-{step}", lambda manifest: manifest.pop("run"))
    (run / "run.json").unlink()
    with pytest.raises(UserError, match="rankwise train --out"):
        api.export(run, out=run.parent / "model")
    assert api.train(out=run).step == 40
    original = RunFolder(finished_run).manifest()
    assert RunFolder(run).manifest().model_copy(update={"id": original.id}) == original


def test_the_checkpoint_of_another_run_is_neither_used_nor_pruned(run):
    rewrite_manifest(run / "checkpoints/step-40", lambda manifest: manifest["run"].update(id="another"))
    before = snapshot(run)
    for command in (lambda: api.train(out=run), lambda: api.export(run, out=run.parent / "model")):
        with pytest.raises(UserError, match="step-40 belongs to another run"):
            command()
    RunFolder(run).checkpoints.prune(keep=1)
    assert snapshot(run) == before
