import sys

import pytest

from rankwise.cli import main, make_parsers
from rankwise.core import console
from rankwise.errors import ignore
from tests.tiny import rankwise

TRACEBACK = "Traceback (most recent call last)"


@pytest.fixture(autouse=True)
def quiet_before_and_after():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(console.VERBOSE, "")
        yield
    console.show_notices()


@pytest.mark.parametrize("command", [*make_parsers()[1], "lens fit", "lens merge", "lens show", "lens eval"])
def test_every_command_has_the_flag(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    assert "--verbose" in capsys.readouterr().out


@pytest.mark.parametrize(
    "words",
    [
        "stop nowhere --verbose",
        "eval --verbose nowhere",  # this command passes all its flags on to a function
        "lens merge --checkpoints nowhere --output lens.pt --verbose",
        "lens --verbose merge --checkpoints nowhere --output lens.pt",
    ],
)
def test_the_flag_adds_the_traceback_to_an_error(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(words.replace("--verbose", "").split()) == 2
    assert TRACEBACK not in capsys.readouterr().err
    assert main(words.split()) == 2
    assert TRACEBACK in capsys.readouterr().err


def test_the_flag_shows_ignored_errors(tokens, monkeypatch, capsys):
    def stop(run, wait):
        with ignore(OSError):
            raise OSError("a small problem")

    monkeypatch.setattr("rankwise.api.stop", stop)
    assert main(["stop", str(tokens)]) == 0
    assert capsys.readouterr().err == ""
    assert main(["stop", str(tokens), "--verbose"]) == 0
    assert "Ignored OSError: a small problem" in capsys.readouterr().err


def test_child_processes_are_verbose_too(tmp_path):
    child = [sys.executable, "-m", "rankwise", "stop", tmp_path / "nowhere"]
    watched = rankwise("watch", "--out", tmp_path / "run", "--verbose", "--", *child, status=2)
    assert "in open_job" in watched.err  # a frame of the child's traceback
