"""`status`, `stop` and `doctor` on a fit's folder."""

import itertools
import re
import shutil
import sys
import time

import pytest
import torch

from rankwise import api
from rankwise.api import JobFailed, Queueing, UserError, lens
from rankwise.cli import main
from rankwise.lens.estimator import Estimator
from rankwise.store.lens import LensFolder
from tests.lens.fits import assert_same_fit, fit
from tests.tiny import rankwise


def progress(folder):
    (status,) = api.status(folder)
    return status.state, status.reason, status.step, status.steps


def test_a_fit_is_followed_stopped_and_continued(model, corpus, fitted, tmp_path, monkeypatch):
    real, seen = Estimator.__call__, []

    def watched(self, window, tick):
        seen.append(progress(tmp_path))
        if len(seen) == 6:
            assert api.stop(tmp_path, wait=False)
        return real(self, window, tick)

    monkeypatch.setattr(Estimator, "__call__", watched)
    words = ["--model", model, "--data", corpus, "--out", tmp_path, "--num-prompts", 12, "--checkpoint-every", 2]
    assert main(["lens", "fit", "--device", "cpu", *map(str, words)]) == 0
    assert seen[-1] == ("running", "", 4, 12)
    assert (progress(tmp_path), api.doctor(tmp_path).cause) == (("stopped", "", 5, 12), "healthy")
    fit(model, corpus, tmp_path)
    assert (seen[6], progress(tmp_path)) == (("running", "", 5, 12), ("finished", "", 12, 12))
    assert not api.stop(tmp_path)
    assert_same_fit(tmp_path, fitted)


def test_a_fit_in_the_commands_own_process_is_ended_when_it_hangs(model, corpus, fitted, tmp_path, monkeypatch):
    real = Estimator.__call__
    calls = itertools.count(1)

    def hangs_once(self, window, tick):
        if next(calls) == 4:
            time.sleep(300)
        return real(self, window, tick)

    monkeypatch.setattr(Estimator, "__call__", hangs_once)
    with pytest.raises(JobFailed) as failure:
        fit(model, corpus, tmp_path, checkpoint_every=2, stall_after=2)
    assert failure.value.verdict.cause == "rank-stalled"
    assert "in hangs_once" in api.doctor(tmp_path).evidence[0]
    assert progress(tmp_path) == ("failed", "rank-stalled", 2, 12)
    fit(model, corpus, tmp_path)
    assert_same_fit(tmp_path, fitted)


def test_status_finds_a_fit_without_torch(fitted):
    program = "import sys; from rankwise.cli import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    shown = rankwise("status", fitted.parent, program=[sys.executable, "-c", program]).out
    assert re.search(rf"^{re.escape(str(fitted))} +finished +12/12\b.*\nFalse\n\Z", shown, re.MULTILINE)


def test_a_fit_that_runs_out_of_memory_keeps_the_cause(model, corpus, tmp_path, monkeypatch):
    def cramped(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Estimator, "_compute", cramped)
    with pytest.raises(UserError, match="does not fit"):
        fit(model, corpus, tmp_path)
    assert progress(tmp_path) == ("failed", "host-oom", 0, 12)
    assert "--skip-longer-than" in api.doctor(tmp_path).summary


def test_a_shard_is_judged_by_its_own_log_of_the_last_attempt(tmp_path):
    folder = LensFolder(tmp_path)
    (tmp_path / "logs").mkdir()
    folder.task("1").log.write_text("slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.\n")
    folder.record_start(10, [5, 5])
    folder.record_saved(0, 5)
    with folder.task("1").log.open("a") as log:
        log.write("Traceback (most recent call last):\n")
        log.write("RuntimeError: CUDA error: uncorrectable ECC error encountered\n")
    found = api.doctor(tmp_path)
    assert (found.cause, found.rank, progress(tmp_path)) == ("gpu-hardware", 1, ("failed", "killed", 5, 10))


@pytest.mark.slow
@pytest.mark.slurm
def test_a_fit_and_tokenizing_leave_the_queue_but_not_through_a_copy(model, corpus, slurm, tmp_path, monkeypatch):
    site, work = tmp_path / "site.toml", tmp_path / "work"
    site.write_text('partition = "gpu"\ngpus_per_node = 2\ncpus_per_gpu = 1\nsbatch = "--hold"')
    lens.submit(model, corpus, work / "lens", lens.Options(ranks=2, device="cpu"), queueing=Queueing(site))
    api.submit_tokenizing(corpus, tokenizer="bytes", out=work / "tokens", workers=1, queueing=Queueing(site))
    assert not any(map(api.stop, shutil.copytree(work, tmp_path / "copy").iterdir()))
    found = [(status.kind, status.state, status.reason) for status in api.status(work)]
    assert found == [("lens", "queued", "JobHeldUser"), ("tokens", "queued", "JobHeldUser")]
    assert all("scontrol release" in api.doctor(work / name).fix for name in ("lens", "tokens"))
    with monkeypatch.context() as elsewhere, pytest.raises(UserError, match="squeue is not on PATH"):
        elsewhere.setenv("PATH", str(tmp_path))
        api.stop(work / "tokens")

    assert [api.stop(work / name) for name in ("lens", "tokens", "lens", "tokens")] == [True, True, False, False]
    assert [status.state for status in api.status(work)] == ["stopped", "stopped"]
    assert all("stopped by `rankwise stop`" in api.doctor(work / name).summary for name in ("lens", "tokens"))
    api.tokenize(corpus, tokenizer="bytes", out=work / "tokens")
    assert ([status.kind for status in api.status(work)], progress(work / "tokens")[0]) == (["lens"], "finished")
