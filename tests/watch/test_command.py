"""`watch` runs a command without the command or its caller noticing a difference."""

import os
import pty
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest

from rankwise import api, cli
from tests.tiny import rankwise
from tests.watch.watched import survivors, watch_words

SLEEPER = [sys.executable, "-c", "import time; print('up'); time.sleep(99)"]


def python(code):
    return [sys.executable, "-c", code]


def test_input_output_and_status_pass_through(tmp_path):
    (tmp_path / "in").write_bytes(b"caf\xe9\r50%\r\x1b[31m")
    code = "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read()); sys.stderr.write('note\\n'); sys.exit(7)"
    with (tmp_path / "in").open("rb") as given, (tmp_path / "out").open("wb") as got:
        done = rankwise(*watch_words(tmp_path / "run", python(code)), stdin=given, stdout=got, status=7)
    assert (tmp_path / "out").read_bytes() == (tmp_path / "in").read_bytes()
    assert "note\n" in done.err


def test_a_terminal_stays_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    rankwise(*watch_words(tmp_path, python("import sys; print(sys.stdout.isatty())")), stdout=theirs)
    assert os.read(ours, 100) == b"True\r\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_the_command(number, tmp_path, start):
    code = f"import signal, sys, time; signal.signal({number}, lambda *_: sys.exit(3)); print('up'); time.sleep(99)"
    command = start(*watch_words(tmp_path, python(code)))
    command.until(lambda: command.out).process.send_signal(number)
    assert "Cause:" not in command.finish(3).err
    assert api.status(tmp_path)[0].state == "stopped"


def test_a_real_fault_after_the_time_warning_is_still_named(tmp_path, start):
    fail = "def fail(*_): raise OSError(28, 'No space left on device')"
    code = f"import signal, time\n{fail}\nsignal.signal(signal.SIGUSR1, fail); print('up'); time.sleep(99)"
    command = start(*watch_words(tmp_path, python(code)))
    command.until(lambda: command.out).process.send_signal(signal.SIGUSR1)
    assert "Cause: disk-full" in command.finish(1).err


@pytest.mark.slow
def test_a_watcher_opens_no_port_and_stop_ends_its_job(tmp_path, start):
    command = start(*watch_words(tmp_path, SLEEPER))
    command.until(lambda: command.out)
    assert psutil.Process(command.process.pid).net_connections("inet") == []
    assert api.stop(tmp_path)
    command.finish(128 + signal.SIGTERM)
    assert api.status(tmp_path)[0].state == "stopped"


@pytest.mark.slow
def test_a_process_that_has_left_its_parent_is_not_left_behind(tmp_path):
    rankwise(*watch_words(tmp_path, ["bash", "-c", "(trap '' TERM; setsid sleep 999 &); sleep 0.2"]))
    assert survivors(tmp_path) == []


@pytest.mark.slow
def test_a_killed_watcher_takes_its_command_along_and_is_not_called_running(tmp_path, start):
    command = start(*watch_words(tmp_path, SLEEPER))
    children = command.until(lambda: command.out).children()
    command.process.kill()
    command.process.wait()
    psutil.wait_procs(children, timeout=5)
    assert survivors(tmp_path) == []
    assert api.status(tmp_path)[0].state == "failed"
    assert api.doctor(tmp_path).cause == "unknown"


@pytest.mark.slow
def test_another_environment_keeps_its_own_sitecustomize_and_gains_nothing_else(tmp_path):
    venv.create(tmp_path / "venv")
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "sitecustomize.py").write_text("MARK = 'theirs'")
    (packages / "torch").mkdir()  # a torch in which nothing is where the probe expects it
    (packages / "torch/__init__.py").write_text("import torch.distributed")
    (packages / "torch/distributed.py").write_text("import sys; sys.modules['torch.distributed.distributed_c10d'] = 1")
    code = "import sitecustomize, sys, time, torch; time.sleep(1); print(sitecustomize.MARK, 'psutil' in sys.modules)"
    done = rankwise(*watch_words(tmp_path / "run", [tmp_path / "venv/bin/python", "-c", code]))
    assert done.out == "theirs False\n"
    assert "Traceback" not in done.err


@pytest.mark.slow
def test_a_run_folder_that_vanishes_does_not_end_the_job(tmp_path):
    code = f"import shutil, time; shutil.rmtree({str(tmp_path / 'run')!r}); time.sleep(3); print('done')"
    done = rankwise(*watch_words(tmp_path / "run", python(code)))
    assert done.out == "done\n"
    assert done.err.count("the job continues") == 1


def test_no_argument_is_written_to_the_run_folder(tmp_path):
    rankwise("watch", "--out", tmp_path, "--", "true", "--password=opensesame")
    assert subprocess.run(["grep", "-r", "opensesame", tmp_path]).returncode == 1


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "There is no command"),
        (["--", "no-such-program"], "Check PATH"),
        (["--", Path(__file__)], "Write: python"),
        (["--", "srun", "python"], "Put srun first"),
        (["--memory-limit", "64", "--", "true"], "such as 64G"),
        (["--gpu-metrics-nodes", "node1", "--", "true"], "such as 0,2"),
        (["--gpu-metrics-nodes", "0-99999999", "--", "true"], "highest possible index"),
        (["--profile-steps", "3-5", "--", "true"], "need a profiler"),
    ],
)
def test_bad_input_gets_one_message(words, said, tmp_path, capsys):
    assert cli.main(["watch", "--out", str(tmp_path / "run"), *map(str, words)]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert said in message
    assert not (tmp_path / "run").exists()


SAVING = """
import signal, sys, time, torch.nn
def save(*_):
    time.sleep(6)
    print("saved")
    sys.exit(1)
signal.signal(signal.SIGTERM, save)
time.sleep(2)
print("up")
time.sleep(99)
"""


@pytest.mark.slow
def test_a_rank_behind_a_shell_gets_a_signal_that_it_handles_and_time_to_save(tmp_path, start):
    command = start(*watch_words(tmp_path, ["bash", "-c", '"$@"; echo never', "-", *python(SAVING)]))
    command.until(lambda: command.out).process.send_signal(signal.SIGUSR1)
    assert command.finish(128 + signal.SIGTERM).out == "up\nsaved\n"
    assert api.status(tmp_path)[0].state == "stopped"


@pytest.mark.slow
def test_a_training_run_is_not_taken_over(finished_run):
    with pytest.raises(api.UserError, match="is a training run"):
        api.watch(["true"], out=finished_run)
