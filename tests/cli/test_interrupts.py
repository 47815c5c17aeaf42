"""Ctrl-C at the moments when no command is there to catch it."""

import subprocess
import sys

import pytest

RUN = "import runpy; runpy.run_module('rankwise', run_name='__main__')"
DURING_THE_IMPORTS = """
import signal, sys
sys.addaudithook(lambda event, words: event == "import" and words[0] == "argparse" and signal.raise_signal(2))
"""
TWICE = """
import signal
from rankwise.cli import status
from rankwise.core import exit_status
status.run = exit_status.signed = lambda _: signal.raise_signal(2)
"""


@pytest.mark.parametrize("moment", [DURING_THE_IMPORTS, TWICE], ids=["imports", "twice"])
def test_ctrl_c_gives_no_traceback(moment):
    listen = "import signal; signal.signal(2, signal.default_int_handler)"  # a job in the background ignores it
    ended = subprocess.run([sys.executable, "-c", f"{listen}\n{moment}\n{RUN}", "status"], capture_output=True)
    assert (ended.returncode, ended.stderr) == (130, b"")
