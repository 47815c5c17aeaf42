"""docs/python.md is the reference for the Python API."""

import dataclasses
import inspect
import re

import pytest

from rankwise import api
from tests.tiny import REPOSITORY

PAGE = (REPOSITORY / "docs/python.md").read_text()
MODULES = {"api": api, "api.lens": api.lens}


@pytest.mark.parametrize("prefix", MODULES)
def test_the_page_names_every_public_member(prefix):
    names = [f"{prefix}.{name}" for name in MODULES[prefix].__all__]
    assert [name for name in names if not re.search(rf"`{re.escape(name)}[`(]", PAGE)] == []


@pytest.mark.parametrize("prefix", MODULES)
def test_the_page_names_every_argument_and_field(prefix):
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", PAGE))))
    for name in MODULES[prefix].__all__:
        member = getattr(MODULES[prefix], name)
        if inspect.isfunction(member) or dataclasses.is_dataclass(member):
            assert set(inspect.signature(member).parameters) - words == set(), name


@pytest.mark.slow
def test_the_local_examples_run(tmp_path, monkeypatch, capsys):
    first, _on_slurm, lens, _logging = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(first + lens, {})
    assert "finished at step 20" in capsys.readouterr().out
    assert api.status("lens")[0].state == "finished"
