"""Looking for the modules that a program imports, without importing any. The job's own Python runs this file.

So it uses only the standard library of Python 3.8 or later. Its arguments are PYTHONPATH, `file` or `module`, and the
program. It prints the first problem as JSON, or null. Only the imports at the top level of a file count, because the
others may never run. They are followed through the user's own files.
"""

from __future__ import annotations

import ast
import json
import re
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

CHANGES_IMPORTS = re.compile(
    rb"sys\.(path|modules|meta_path)|import path\b|addsitedir|__path__|rootutils|pyrootutils|autoroot|pip.{1,5}install"
)
MAX_FILES = 300
MAX_FILE_BYTES = 2**20


class Finished(Exception):
    """The search has ended. Its argument is the problem, or None if nothing more can be known."""


class Search:
    def __init__(self, own_folders: list[str]) -> None:
        self.own_folders = own_folders
        self.seen: set[str] = set()
        self.has_called = False  # a file that is being read has called something, which may have added modules

    def read_file(self, file: str, package: str) -> None:
        if file in self.seen:
            return
        self.seen.add(file)
        if len(self.seen) > MAX_FILES or Path(file).stat().st_size > MAX_FILE_BYTES:
            raise Finished(None)
        source = Path(file).read_bytes()
        try:
            tree = ast.parse(source)
        except SyntaxError as error:
            raise Finished({"file": file, "line": error.lineno, "syntax": error.msg, "certain": True}) from None
        if CHANGES_IMPORTS.search(source):
            raise Finished(None)
        had_called = self.has_called
        for node in tree.body:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self.follow(alias.name, file, node.lineno)
            elif isinstance(node, ast.ImportFrom):
                self.follow_from(node, file, package)
            elif not isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                self.has_called |= any(isinstance(part, (ast.Call, ast.Import)) for part in ast.walk(node))
        self.has_called = had_called

    def follow_from(self, node: ast.ImportFrom, file: str, package: str) -> None:
        parents = package.split(".") if package else []
        if node.level > len(parents):
            return
        parts = parents[: len(parents) - node.level + 1] if node.level else []
        name = ".".join([*parts, *filter(None, [node.module])])
        spec = self.follow(name, file, node.lineno)
        if spec and spec.submodule_search_locations:
            for alias in node.names:  # each may be a module, or only a name in the package
                if PathFinder.find_spec(alias.name, list(spec.submodule_search_locations)):
                    self.follow(f"{name}.{alias.name}", file, node.lineno)

    def follow(self, name: str, file: str, line: int) -> ModuleSpec | None:
        """Find a module and read it, if it is the user's own. Of an installed package, only find the package."""
        first, *others = name.split(".")
        if first in sys.builtin_module_names or first in ("__main__", "distutils"):  # setuptools may add distutils
            return None
        found = first
        spec = find_spec(first)
        if spec and not self.is_own(spec):
            return None
        while spec:
            folders = spec.submodule_search_locations
            if spec.origin and spec.origin.endswith(".py"):
                self.read_file(spec.origin, found if folders else found.rpartition(".")[0])
            if not others or not folders:
                return spec
            parent = list(folders)
            found += "." + others[0]
            spec = self.find_child(others.pop(0), parent)
        raise Finished({"file": file, "line": line, "missing": found, "certain": not self.has_called})

    def find_child(self, name: str, folders: list[str]) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, folders)
        if spec and not spec.origin:  # a folder without __init__.py, whose own list would look at sys.path again
            spec.submodule_search_locations = [str(Path(folder, name)) for folder in folders]
        return spec

    def is_own(self, spec: ModuleSpec) -> bool:
        places = spec.submodule_search_locations or [spec.origin or "/"]
        return all(str(Path(place).parent) in self.own_folders for place in places)


def main(python_path: str, kind: str, program: str) -> object:
    added = [str(Path(folder).absolute()) for folder in python_path.split(":") if python_path]
    first = Path.cwd() if kind == "module" else Path(program).resolve().parent
    sys.path[:1] = [str(first), *added]
    if any(PathFinder.find_spec(name, added) for name in ("sitecustomize", "usercustomize")):
        return None  # it would run at Python's start, and may add any folder
    search = Search([str(first), *(folder for folder in added if "site-packages" not in folder)])
    try:
        if kind == "module":
            spec = search.follow(program, "", 0)
            if spec and spec.submodule_search_locations:
                search.follow(f"{program}.__main__", "", 0)
        else:
            search.read_file(program, "")
    except Finished as finished:
        return finished.args[0]
    return None


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
