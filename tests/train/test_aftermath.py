"""What the fault campaign has found in a run's folder after a kill or after damage."""

import shutil

import pytest

from rankwise import api
from rankwise.model.parent import find_parent
from rankwise.store.run import RunFolder
from tests.train.test_prepare import prepared

DAMAGES = {
    "lost": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:20]),
    "flipped": lambda path: path.write_bytes(path.read_bytes().replace(b'"a":97', b'"a":96')),
}


@pytest.fixture
def run(finished_run, tmp_path):
    return RunFolder(shutil.copytree(finished_run, tmp_path / "run"))


def test_a_run_that_was_killed_after_its_last_checkpoint_has_finished(run):
    *events, _ = run.attempts_file.read_text().splitlines(keepends=True)
    run.attempts_file.write_text("".join(events))
    (status,) = api.status(run.path)
    assert (status.state, status.reason, status.attempts) == ("finished", "", ["killed"])

    shutil.rmtree(run.checkpoints.path(40))
    (status,) = api.status(run.path)
    assert (status.state, status.reason) == ("failed", "killed")


def test_the_copy_of_a_parent_is_not_shown_as_a_job(run, tmp_path):
    child = RunFolder(tmp_path / "child")
    child.path.mkdir()
    find_parent(str(run.path), child).keep_copy(child)
    assert [status.path for status in api.status(tmp_path)] == [run.path]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_resume_restores_the_copy_of_the_tokenizer(run, damage):
    definition = run.tokenizer / "tokenizer.json"
    intact = definition.read_bytes()
    DAMAGES[damage](definition)
    prepared(run.path, {"train.steps": 41}, recipe=None)
    assert definition.read_bytes() == intact
    assert (run.path / "damaged-tokenizer/tokenizer_config.json").exists()


def test_a_resume_keeps_the_settings_of_the_tokenizer_unless_they_are_unreadable(run):
    settings = run.tokenizer / "tokenizer_config.json"
    intact = settings.read_bytes()
    settings.write_text('{"chat_template": "mine"}')
    prepared(run.path, {"train.steps": 41}, recipe=None)
    assert settings.read_text() == '{"chat_template": "mine"}'

    DAMAGES["cut"](settings)
    prepared(run.path, {"train.steps": 41}, recipe=None)
    assert settings.read_bytes() == intact


@pytest.mark.parametrize(
    ("intact", "damaged"),
    [
        ('"keep_gradients":false', '"keepOgradients":false'),
        ('"ranks":1', '"rankr":1'),
        ('"shards":1', '"shards":0'),
        ('"shards":1', '"shards":3'),
        ('"parallel":"ddp"', '"parallel":"ddq"'),
    ],
)
def test_a_damaged_record_of_the_layout_is_passed_over(run, intact, damaged):
    expected = prepared(run.path, {"train.steps": 50}, recipe=None).layout
    events = run.attempts_file.read_text()
    assert intact in events
    run.attempts_file.write_text(events.replace(intact, damaged))
    assert api.report(run.path).exists()
    assert prepared(run.path, {"train.steps": 50}, recipe=None).layout == expected
