import os
import subprocess
import sys
from pathlib import Path

import pytest

from rankwise import __version__
from tests.tiny import rankwise

PRESS_TAB = """
eval "$(rankwise completion bash)"
compopt() { :; }  # which works only at a prompt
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
def test_bash_completes(typed, offered, tmp_path):
    (tmp_path / "tokens").mkdir()
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    words = ["bash", "-c", PRESS_TAB, "bash", f"rankwise {typed}"]
    assert set(subprocess.check_output(words, cwd=tmp_path, env=env, text=True).split()) == offered


def test_version():
    assert rankwise("--version").out == f"rankwise {__version__}\n"
