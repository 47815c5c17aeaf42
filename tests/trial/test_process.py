"""The trial's own process: what it survives, and when it is not started at all."""

import json
import logging

import psutil
import pytest

from rankwise.errors import UserError
from rankwise.own_code.gather import gather_code
from rankwise.train.trial import launch
from rankwise.train.trial.measure import measure
from tests.trial.code import configure, place_of
from tests.trial.test_mistakes import add, before_return

NOISE = "import os\nos.write(1, b'\\x80 noise')\nprint('noise')\n"


def try_out(trials, config, stored=None):
    return trials.try_out(config, gather_code(config, "tiny", [], trust_code=False), stored)


def test_one_process_tries_each_model_once_and_survives_all_but_a_crash(tmp_path, capfd, caplog):
    counting = f"{NOISE}print(os.getpid(), file=open({str(tmp_path / 'pids')!r}, 'a'), flush=True)\nimport torch\n"
    changes = {"import torch\n": counting} | add("self.calls = 0") | before_return("self.calls += 1")
    file = tmp_path / "mine.py"
    with launch.Trials() as trials, caplog.at_level(logging.WARNING):
        first = try_out(trials, configure(tmp_path, changes))
        assert try_out(trials, configure(tmp_path, changes, settings={"train.seed": 7, "optim.lr": 1})) == first
        wider = try_out(trials, configure(tmp_path, changes, settings={"model.args.width": 16}))
        assert wider.model.parameters > first.model.parameters
        assert first.model.warnings[0].startswith(place_of(file, "forward(self, ids)"))
        (pid,) = (tmp_path / "pids").read_text().split()

        config = configure(tmp_path, {"import torch\n": "import torch, ctypes\nctypes.string_at(0)\n"})
        with pytest.raises(UserError, match=f"^{file}:2: .* was killed by SIGSEGV"):
            try_out(trials, config)
    assert not psutil.pid_exists(int(pid))
    assert "noise" not in "".join(capfd.readouterr())


def test_a_hang_ends_at_the_time_limit_with_all_that_it_has_started(tmp_path, monkeypatch):
    pid_file = tmp_path / "pid"
    start = f"print(subprocess.Popen(['sleep', '600']).pid, file=open({str(pid_file)!r}, 'w'), flush=True)"
    config = configure(tmp_path, {"import torch\n": f"import subprocess, time\n{start}\ntime.sleep(600)\n"})

    class Clock:
        """Time is up as soon as the code hangs."""

        @staticmethod
        def monotonic():
            return 301 if pid_file.exists() and pid_file.read_text() else 0

    monkeypatch.setattr(launch, "time", Clock)
    with launch.Trials() as trials, pytest.raises(UserError, match=r"mine.py:3: .* not finished after 300 seconds"):
        try_out(trials, config)
    assert not any(
        each.pid == int(pid_file.read_text()) and each.status() != psutil.STATUS_ZOMBIE
        for each in psutil.process_iter()
    )


@pytest.fixture
def asked(monkeypatch):
    """Run the trials in this process, and list their settings."""
    configs = []

    def ask(self, config):
        configs.append(config)
        return measure(config)

    monkeypatch.setattr(launch.processes, "start", lambda *args, **options: None)
    monkeypatch.setattr(launch._TrialProcess, "ask", ask)
    monkeypatch.setattr(launch._TrialProcess, "_end", lambda self: None)
    return configs


def test_a_stored_result_is_used_while_it_holds_and_a_lost_one_comes_back_the_same(tmp_path, asked):
    stored = tmp_path / "trial.json"
    config = configure(tmp_path, {})
    first = try_out(launch, config, stored)
    first.write(stored)
    assert try_out(launch, config.with_train(steps=99, parallel="fsdp"), stored) == first
    assert len(asked) == 1

    for damaged in ("{", "[]", json.dumps({"format": 1, "key": first.key, "model": {"arch": 1}})):
        stored.write_text(damaged)
        assert try_out(launch, config.with_train(seed=5), stored) == first
    first.write(stored)
    assert try_out(launch, configure(tmp_path, {"width=12": "width=8"}), stored).model != first.model
