"""What happens between a local sweep's checks and its first trial."""

import shutil

from rankwise import api
from rankwise.store.sweep import SweepManifest
from tests.tiny import SETTINGS, metrics


def sweep(tokens, out, monkeypatch, after_checks):
    real = SweepManifest.write

    def write(manifest, folder):
        real(manifest, folder)
        after_checks()

    monkeypatch.setattr(SweepManifest, "write", write)
    api.sweep("tiny", SETTINGS | {"data.path": tokens}, grid={"train.seed": [1, 2]}, out=out)


def test_a_trial_that_cannot_start_has_failed(tokens, tmp_path, monkeypatch):
    copy = shutil.copytree(tokens, tmp_path / "tokens")
    sweep(copy, tmp_path / "sweep", monkeypatch, lambda: shutil.rmtree(copy))
    assert api.ranking(tmp_path / "sweep").state == "failed"
    found = api.doctor(tmp_path / "sweep")
    assert found.summary.startswith("Trial seed-1:")
    assert str(copy) in found.summary


def test_a_stop_before_the_first_trial_is_not_lost(tokens, tmp_path, monkeypatch):
    sweep(tokens, tmp_path, monkeypatch, lambda: api.stop(tmp_path, wait=False))
    assert metrics(tmp_path / "seed-1") == []
    assert api.ranking(tmp_path).state == "stopped"
    assert api.doctor(tmp_path).cause == "healthy"
