"""What the probe sees of other threads, and when it starts and stops a profile."""

import json
import os
import subprocess
import sys

import nvtx
import pytest
import torch

from rankwise.watch import stalls
from rankwise.watch.probe import hooks, reporter, window
from rankwise.watch.ranks import RankState

# A thread stays in the given file forever. The main thread waits for it, or hangs by itself.
PROGRAM = """
import json, os, sys, threading, time
from rankwise.watch.probe import shared_state, reporter

folder, file, how = sys.argv[1:]

def show_a_post_and_exit():
    time.sleep(0.1)
    while (shared_state.read(shared_state.path(folder, os.getpid())) or {}).get("samples", 0) < 3:
        time.sleep(0.1)
    print(json.dumps(shared_state.read(shared_state.path(folder, os.getpid()))), flush=True)
    os._exit(0)

threading.Thread(target=threading.Event().wait).start()
worker = threading.Thread(target=exec, args=(compile("import time; time.sleep(999)", file, "exec"), {}))
worker.start()
reporter.Reporter(folder, (0, 0))
threading.Thread(target=show_a_post_and_exit).start()
worker.join() if how == "joins" else time.sleep(999)
"""
INDUCTOR = "/venv/site-packages/torch/_inductor/compile_fx.py"


@pytest.mark.parametrize(
    ("file", "how", "patience"),
    [(INDUCTOR, "joins", stalls.COMPILING_SECONDS), (INDUCTOR, "hangs", 0), ("/home/me/upload.py", "joins", 0)],
)
def test_another_thread_excuses_a_rank_only_if_it_compiles_and_is_waited_for(file, how, patience, tmp_path):
    words = [sys.executable, "-c", PROGRAM, tmp_path, file, how]
    posted = subprocess.check_output(words, env=os.environ | {reporter.PATIENCE: "30"}, timeout=120)
    assert stalls.min_patience_seconds(RankState.of(json.loads(posted) | {"host": "n1", "pid": 1})) == patience


@pytest.mark.parametrize(
    ("on_gpu", "expected"),
    [(True, [1, "wait", "start", 2, 3, "wait", "end", 4]), (False, [1, "start", 2, 3, "end", 4])],
)
def test_an_nsys_range_begins_and_ends_with_the_gpu_idle(on_gpu, expected, monkeypatch):
    calls = []
    monkeypatch.setenv(hooks.PROFILE, json.dumps({"tool": "nsys", "folder": "unused", "steps": [2, 3]}))
    monkeypatch.setattr(nvtx, "start_range", lambda name: calls.append("start"))
    monkeypatch.setattr(nvtx, "end_range", lambda handle: calls.append("end"))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: on_gpu)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: calls.append("wait"))
    profiled = window.ProfileWindow(0)
    for step in range(1, 5):
        profiled.before(step)
        calls.append(step)
    assert calls == expected
