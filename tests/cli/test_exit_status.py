"""Status 2 is only for a refusal, and no stored file gives a traceback."""

import errno
import json
import shutil

import pytest

from rankwise import api
from rankwise.cli import main
from rankwise.core import exit_status
from rankwise.doctor.causes import verdict
from rankwise.jobs.task import diagnose_error
from rankwise.store.events import EndEvent, EndState
from rankwise.store.run import RunFolder
from rankwise.train.supervise import verdict_of
from rankwise.verdict import parse_verdict
from tests.tiny import rankwise


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    ("error", "before_work"),
    [(api.UserError("No."), 2), (OSError(errno.EACCES, "Denied", "a"), 2), (OSError(errno.ENOSPC, "Full", "a"), 1)],
)
def test_an_error_is_a_refusal_only_before_any_work(error, before_work):
    def refuse():
        raise error

    def fail():
        exit_status.note_work_began()
        raise error

    assert exit_status.run_main(fail) == 1
    assert exit_status.run_main(refuse) == before_work


@pytest.mark.parametrize(
    "text",
    [
        f"x = {nested(5000)}",
        f"x = {nested(200)}",
        "a" + ".a" * 100_000 + " = 1",
        "x = " + "{a=" * 150 + "1" + "}" * 150,
    ],
    ids=["very deep", "deep", "dotted key", "tables"],
)
def test_deep_toml_is_refused(text, tmp_path, capsys):
    file = tmp_path / "deep.toml"
    file.write_text(text)
    for words in (["train", str(file), "--out", str(tmp_path / "run")], ["site", "show", str(file)]):
        assert main(words) == 2
        assert "nested more than 100 levels" in capsys.readouterr().err


@pytest.mark.parametrize(
    "setting",
    [f"data.path={nested(400)}", f"model.args.a={nested(150)}", "model.args" + ".a" * 3000 + "=1"],
    ids=["paths", "value", "key"],
)
def test_a_deep_setting_is_refused(setting, tmp_path, capsys):
    assert main(["train", "tiny", setting, "--out", str(tmp_path / "run")]) == 2
    assert "nested more than 50 levels" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (api.UserError("The data has changed."), "bad-input"),
        (api.JobFailed("A file has become shorter."), "bad-input"),
        (PermissionError(errno.EACCES, "Permission denied", "a"), "bad-input"),
        (OSError(errno.EFBIG, "File too large", "a"), "disk-full"),
    ],
)
def test_a_foreseen_failure_is_not_called_the_users_exception(error, cause):
    assert verdict_of(error).cause == cause
    assert diagnose_error(error).cause == cause


@pytest.mark.parametrize("depth", [600, 100_000])
@pytest.mark.parametrize(("name", "command"), [("manifest.json", "inspect"), ("sweep.json", "status")])
def test_deep_json_is_refused(name, command, depth, tmp_path, capsys):
    (tmp_path / name).write_text(f'{{"format": 1, "trials": {nested(depth)}}}')
    assert main([command, str(tmp_path)]) == 2
    assert "nested more than 100 levels" in capsys.readouterr().err


def test_rows_with_values_of_a_wrong_type_are_left_out(finished_run, tmp_path):
    run = RunFolder(shutil.copytree(finished_run, tmp_path / "run"))
    events = run.events()
    with run.attempts_file.open("a") as file:
        for row in ({"event": "checkpoint", "step": [1]}, {"event": "start", "time": "soon"}):
            print(json.dumps(row), file=file)
    run.scores_file.write_text('{"step": 40, "task": "a", "metrics": []}\n')
    with run.metrics_file.open("a") as file:
        print(json.dumps({"step": "41", "loss": []}), file=file)
    assert api.status(run.path)[0].step == 40
    assert run.events() == events
    assert list(run.scores.rows()) == []


def test_a_damaged_verdict_keeps_what_is_whole():
    found = parse_verdict({"cause": "disk-full", "summary": 3, "evidence": ["a", []], "rank": "x", "suspects": 1})
    assert (found.cause, found.summary, found.evidence, found.rank) == ("disk-full", "", ["a"], None)


def test_a_verdict_about_a_name_that_is_not_utf8_is_stored(tmp_path):
    run = RunFolder(tmp_path)
    run.record(EndEvent(state=EndState.FAILED, verdict=verdict("missing-file", summary="caf\udce9 is gone.")))
    assert run.events()[0].verdict.summary == "caf\\udce9 is gone."


def test_a_name_that_the_locale_cannot_write_gets_a_message(tmp_path):
    (tmp_path / "recipe.toml").write_text('[data]\npath = "données"\n', encoding="utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    refused = rankwise("plan", tmp_path / "recipe.toml", "--site", "snellius-a100", env=ascii_only, status=2)
    assert "Traceback" not in refused.err
    assert "donn" in refused.err


def test_an_unexpected_error_shows_a_traceback_only_if_that_can_help_the_user(capsys):
    exit_status.run_main(lambda: 0)
    with pytest.raises(AttributeError) as ours:
        verdict("unknown", summary=3)
    exit_status.report_crash(ours.value)
    (line,) = capsys.readouterr().err.splitlines()
    assert "AttributeError at verdict.py:" in line

    with pytest.raises(ValueError, match="swordfish") as theirs:
        int("password=swordfish")
    exit_status.report_crash(theirs.value)
    printed = capsys.readouterr().err
    assert printed.startswith("Traceback")
    assert "swordfish" not in printed
