import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from rankwise import api
from rankwise.cli import make_parsers
from rankwise.recipe import KEYS
from tests.tiny import REPOSITORY, SETTINGS, free_port, rankwise, write_corpus

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
SMALL = SETTINGS | {"train.steps": 4, "data.seq_len": 32, "train.precision": "fp32"}
del SMALL["optim.muon_lr"]  # the README sweeps it
SMALL_WORDS = " ".join(f"{key}={value}" for key, value in SMALL.items())
FILE_SUFFIXES = (".py", ".job", ".out", ".err", ".log", ".bin", ".safetensors")
LOOPBACK = 'rendezvous_host = "127.0.0.1"'
# The commands run as they are typed, with settings added that make the work small and keep it on this machine.
# The branch forks at step 2 instead of 500.
PRELUDE = f"""
set -e
rankwise() {{
    case $1 in
        train | sweep) command rankwise "${{@/%500/2}}" {SMALL_WORDS} ;;
        site) command rankwise "$@" && sed -i 's/^cpus_per_gpu.*/cpus_per_gpu = 1\\n{LOOPBACK}/' site.toml ;;
        *) command rankwise "$@" ;;
    esac
}}
"""


def shell_blocks(page):
    return re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.hub
def test_the_readmes_commands_run(slurm, published, tmp_path):
    """Run all blocks but the first, which has `make demo` and `make test`. test_commands.py runs the demo."""
    published("openai-community/gpt2")
    write_corpus(tmp_path / "corpus.jsonl", 300)
    (tmp_path / "train.py").write_text("print('training')")
    shutil.copy(REPOSITORY / "tests/doctor/logs/recorded/disk-full.log", tmp_path / "slurm-123456.out")
    first, *others = shell_blocks(PAGES[0])
    assert re.findall(r"^make \w+", first, re.MULTILINE) == ["make demo", "make test"]
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port())}
    shown = rankwise(program=["bash", "-c", PRELUDE + "".join(others)], cwd=tmp_path, env=env).out
    assert LOOPBACK in (tmp_path / "site.toml").read_text()
    assert "bits per byte" in shown
    assert "run@2" in shown
    assert "Cause: disk-full" in shown
    states = {each.path.name: each.state for each in api.status(tmp_path)}
    assert states.pop("big") in ("stopped", "finished")
    assert states == dict.fromkeys(["lens", "mine", "run", "branch", "muon_lr-0.01", "muon_lr-0.02"], "finished")
    assert all((tmp_path / name).exists() for name in ("model/model.safetensors", "run/report.html", "lens.html"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_only_real_commands_and_flags(page):
    _, parsers = make_parsers()
    for line in "".join(shell_blocks(page)).replace("\\\n", "").splitlines():
        if line.lstrip().startswith("rankwise "):
            own_part, _, _ = line.partition(" -- ")
            _, command, *words = shlex.split(own_part, comments=True)
            _, unknown = parsers[command].parse_known_args(words)
            assert [word for word in unknown if word.startswith("-")] == [], line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_only_real_keys(page):
    words = re.findall(r"[` ]((?:model|data|train|optim|checkpoint|eval|log)\.\w+)[`=]", page.read_text())
    keys = {word for word in words if not word.endswith(FILE_SUFFIXES)}
    assert keys - {*KEYS, "model.args", "optim.args"} == set()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_only_real_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            assert anchor in anchors(target), target
