import os
import subprocess
import sys
from pathlib import Path

import pytest

from rankwise.cli import main

PRESS_TAB = """
compopt() { :; }  # the real one works only at a prompt
COMP_LINE=$1 COMP_POINT=${#1} COMP_TYPE=9 COMP_WORDBREAKS=' ='
read -ra registered < <(complete -p rankwise)
"${registered[-2]}" rankwise
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("st", {"status", "stop"}),
        ("lens fit --num", {"--num-prompts"}),
        ("train olmo2-", {"olmo2-1b", "olmo2-7b"}),
        ("sweep tiny optim.muon_l", {"optim.muon_lr="}),
        ("plan tiny data.path=to", {"tokens/"}),
        ("plan --site snellius-h", {"snellius-h100"}),
    ],
)
def test_bash_completes(typed, offered, tmp_path, capsys):
    assert main(["completion", "bash"]) == 0
    script = capsys.readouterr().out
    (tmp_path / "tokens").mkdir()
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    words = ["bash", "-c", script + PRESS_TAB, "bash", f"rankwise {typed}"]
    assert set(subprocess.check_output(words, cwd=tmp_path, env=env, text=True).split()) == offered
