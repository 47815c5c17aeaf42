"""Which files belong to a user's code, and that a copy of them runs alone. Python itself is the oracle for imports."""

import dataclasses
import inspect
import pickle
import random
import shutil
import subprocess
import sys
import traceback

import pytest
import torch

from rankwise.config import Config
from rankwise.core import sources, user_code
from rankwise.errors import UserError
from rankwise.own_code.gather import gather_code
from rankwise.own_code.kept import point_at_copy

UNUSED = {"plot.py": "raise SystemExit", "lab/unused.py": "raise SystemExit", "notes.txt": ""}
# Each has the spec of a function, and the files that it needs.
PROJECTS = {
    "transitive and inside a function": (
        "model.py:f",
        {
            "model.py": "import train as t\ndef f():\n    from late import x\n    return t.y + x",
            "train.py": "import model\nfrom deep import *\ny = z + 1",
            "deep.py": "z = 10",
            "late.py": "x = 100",
        },
    ),
    "packages": (
        "my.py:f",
        {
            "my.py": "import lab.a.b\nfrom lab import c\nfrom plain.d import d\n"
            "f = lambda: [lab.a.b.b, lab.top, c.c, d]",
            "lab/__init__.py": "top = 0",
            "lab/a/__init__.py": "",
            "lab/a/b.py": "from ..c import c\nfrom . import e\nb = c + e.e",
            "lab/a/e.py": "from lab.c import c as e",
            "lab/c.py": "c = 2",
            "plain/d.py": "d = 3",
        },
    ),
    "a file in a package": (
        "lab/net.py:f",
        {"lab/__init__.py": "", "lab/net.py": "from .a import a\nfrom b import b\nf = lambda: a + b"}
        | {"lab/a.py": "a = 1", "b.py": "b = 2"},
    ),
    "a module in the working directory": (
        "lab.net:f",
        {"lab/__init__.py": "from .a import a", "lab/net.py": "import lab\nf = lambda: lab.a", "lab/a.py": "a = 1"},
    ),
    "computed imports": (
        "my.py:f",
        {
            "my.py": "import importlib, zoo\nf = lambda: [importlib.import_module('one').x, zoo.get('cat')]",
            "one.py": "x = 1",
            "zoo/__init__.py": "from importlib import import_module\nget = lambda n: import_module(f'zoo.{n}').x",
            "zoo/cat.py": "x = 2",
        },
    ),
    "data files": (
        "my.py:f",
        {
            "my.py": "from pathlib import Path\nhere = Path(__file__).parent\n"
            "f = lambda: (here / 'a.txt').read_text() + (here / 'tables' / 'b.json').read_text()",
            "a.txt": "a",
            "tables/b.json": "b",
        },
    ),
}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def keep(spec, folder):
    """Copy the code of a spec to `folder`, and return the copy's spec."""
    config = Config.model_validate({"train": {"loss": spec}})
    code = gather_code(config, "tiny", ["train.loss"], trust_code=False)
    code.write(folder)
    return point_at_copy(config, code.describe(), folder).train.loss


def list_files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("case", PROJECTS)
def test_the_copy_has_what_is_imported_and_computes_the_same(case, tmp_path, monkeypatch):
    spec, files = PROJECTS[case]
    project = write_files(tmp_path / "project", files | UNUSED)
    module = spec.partition(":")[0].removesuffix(".py").replace("/", ".")
    command = [sys.executable, "-S", "-c", f"import {module}; print({module}.f())"]
    expected = subprocess.run(command, cwd=project, check=True, capture_output=True, text=True).stdout

    monkeypatch.chdir(project)
    kept = keep(spec, tmp_path / "code")
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(project)
    path = list(sys.path)
    assert f"{user_code.load(kept)()}\n" == expected
    assert list_files(tmp_path / "code/loss") == set(files)
    assert sys.path == path


def test_own_modules_on_the_path_are_kept_and_libraries_are_not(tmp_path, monkeypatch):
    own = write_files(tmp_path / "src", {"mylab/__init__.py": "", "mylab/net.py": "import given\nf = lambda: given.x"})
    installed = write_files(tmp_path / "target", {"given.py": "x = 1", "given-1.0.dist-info/RECORD": ""})
    write_files(tmp_path, {"my.py": "from mylab.net import f"})
    monkeypatch.syspath_prepend(own)
    monkeypatch.syspath_prepend(installed)
    by_module = keep("mylab.net:f", tmp_path / "a")
    by_file = keep(f"{tmp_path}/my.py:f", tmp_path / "b")
    (own / "mylab/net.py").write_text("f = lambda: 'edited'")
    assert user_code.load(by_module)() == user_code.load(by_file)() == 1
    assert list_files(tmp_path / "a") == {"loss/mylab/__init__.py", "loss/mylab/net.py"}
    for spec in ("torch.optim:SGD", "os:system", "given:x", "rankwise.api:train"):
        assert keep(spec, tmp_path / "c") == spec
    assert not (tmp_path / "c").exists()


def test_a_file_may_have_the_name_of_a_standard_module(tmp_path):
    files = {
        "math.py": "import math, random, torch\nfrom queue import mine\nf = lambda: (math.pi, random, torch.nn, mine)",
        "queue.py": "import math\nmine = math.floor(1.5)",
        "random.py": "raise SystemExit",
        "torch.py": "raise SystemExit",
    }
    kept = keep(f"{write_files(tmp_path / 'project', files)}/math.py:f", tmp_path / "code")
    assert user_code.load(kept)() == (3.141592653589793, random, torch.nn, 1)
    assert list_files(tmp_path / "code/loss") == {"math.py", "queue.py"}


def test_one_process_tells_folders_and_versions_apart(tmp_path):
    def load(folder, value):
        write_files(tmp_path / folder, {"my.py": "def f():\n    import util\n    return util", "util.py": value})
        return user_code.load(f"{tmp_path / folder}/my.py:f")

    loaded = [load("a", "x = 1"), load("b", "x = 2"), load("a", "x = 3"), load("c", "x = 1")]
    assert [function().x for function in loaded] == [1, 2, 3, 1]
    assert loaded[0]() is not loaded[3]()
    assert load("b", "x = 2") is loaded[1]
    assert not list(tmp_path.rglob("__pycache__"))


def test_the_module_works_as_any_other(tmp_path):
    text = """from __future__ import annotations
from dataclasses import dataclass
@dataclass
class Settings:
    size: int = 1
def f(x):
    import twice
    return twice.twice(x)
"""
    write_files(tmp_path, {"my file.v2.py": text, "twice.py": "def twice(x):\n    return x + x"})
    settings = user_code.load(f"{tmp_path}/my file.v2.py:Settings")
    function = user_code.load(f"{tmp_path}/my file.v2.py:f")
    assert dataclasses.asdict(pickle.loads(pickle.dumps(settings()))) == {"size": 1}
    assert inspect.getsource(settings).startswith("@dataclass")
    with pytest.raises(TypeError) as caught:
        function(None)
    assert f'{tmp_path}/twice.py", line 2, in twice\n    return x + x' in "".join(traceback.format_tb(caught.tb))
    assert torch.compile(function, backend="eager", fullgraph=True)(torch.ones(())) == 2

    copy = shutil.copytree(tmp_path, tmp_path / "copy")
    program = f"from rankwise.core.user_code import load; print(load('{copy}/my file.v2.py:f').__module__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == function.__module__


def test_too_much_is_refused(tmp_path, monkeypatch):
    write_files(tmp_path, {"my.py": "import a\nopen(__file__[:-5] + 'big.bin')", "a.py": "import b", "b.py": ""})
    with (tmp_path / "big.bin").open("wb") as file:
        file.truncate(2**34)
    with pytest.raises(UserError, match=r"big.bin, the files of my.py are over the 16 MiB"):
        keep(f"{tmp_path}/my.py:f", tmp_path / "code")
    monkeypatch.setattr(sources, "MAX_FILES", 1)
    with pytest.raises(UserError, match="more than 1 files"):
        keep(f"{tmp_path}/a.py:f", tmp_path / "code")
