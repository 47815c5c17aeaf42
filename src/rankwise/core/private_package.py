"""Importing a user's files as a package of their own, so that their names clash with nothing else in the process.

Each root folder becomes a package called rankwise_user_DIGEST. In its files, `import layers` is compiled as
`import rankwise_user_DIGEST.layers as layers`. So sys.path stays as it is, two folders may each have a layers.py, and
torch.compile can follow an import inside a function. The files are compiled from memory, and no __pycache__ is used.
"""

import ast
import hashlib
import importlib
import importlib.abc
import linecache
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from rankwise.core import imports, sources
from rankwise.core.sources import INIT, Source

PREFIX = "rankwise_user_"
RENAME = "_rankwise_rename"  # the function that gives `import_module` the full name of a user's module


def import_file(file: Path) -> ModuleType:
    """Import a file once, or again if it has changed since."""
    source = sources.collect_file(file, search_path=False)
    package = _find_package(sources.find_root(file.resolve()), source)
    package.add(source)
    return importlib.import_module(package.name_module(source.entry))


class _Package(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Finds and loads the modules of one root folder."""

    def __init__(self, name: str, root: Path) -> None:
        self.name = name
        self.root = root
        self._sources: dict[str, tuple[str, Source]] = {}  # by module name: its file, and the source that has it

    def name_module(self, file: str) -> str:
        """Return the full name of the module in a file."""
        path = file.removesuffix(f"/{INIT}").removesuffix(".py")
        return f"{self.name}.{path.replace('.', '_').replace('/', '.')}"

    def add(self, source: Source) -> None:
        for file in source.own_imports:
            self._sources[self.name_module(file)] = (file, source)

    def agrees_with(self, source: Source) -> bool:
        """Tell whether each file that both have is the same."""
        for _, known in self._sources.values():
            if any(known.files.get(file, content) != content for file, content in source.files.items()):
                return False
        return True

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._sources:
            file, source = self._sources[name]
            spec = ModuleSpec(name, self, origin=str(source.origins[file]), is_package=file.endswith(f"/{INIT}"))
            spec.has_location = True
            if spec.submodule_search_locations is not None:
                spec.submodule_search_locations.append(str(source.origins[file].parent))
            return spec
        if any(module.startswith(f"{name}.") for module in self._sources):  # a folder without __init__.py
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ not in self._sources:
            return
        file, source = self._sources[module.__name__]
        path = str(source.origins[file])
        renamer = _ImportRenamer({top: f"{self.name}.{name}" for top, name in source.own_imports[file].items()})
        tree = ast.fix_missing_locations(renamer.visit(ast.parse(source.files[file], path)))
        linecache.checkcache(path)  # tracebacks must not show the lines of an earlier version
        setattr(module, RENAME, renamer.rename)
        exec(compile(tree, path, "exec", dont_inherit=True), vars(module))


def _find_package(root: Path, source: Source) -> _Package:
    """Return the package of a root folder, and make it if there is none."""
    packages = [finder for finder in sys.meta_path if isinstance(finder, _Package)]
    for package in packages:
        if package.root == root and package.agrees_with(source):
            return package
    # The name follows from the code alone, so torch.compile's cache knows it in every rank, attempt and trial.
    digest = hashlib.sha256(repr(sorted(source.files.items())).encode()).hexdigest()
    name = PREFIX + digest[:8]
    namesakes = [package for package in packages if package.name.startswith(name)]
    if namesakes:
        name += f"_{len(namesakes) + 1}"
    package = _Package(name, root)
    sys.meta_path.insert(0, package)
    return package


class _ImportRenamer(ast.NodeTransformer):
    """Gives the user's own modules their full names in the imports of one file."""

    def __init__(self, full_names: dict[str, str]) -> None:
        self._full_names = full_names

    def rename(self, name: str) -> str:
        top, dot, rest = name.partition(".")
        return self._full_names.get(top, top) + dot + rest

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module and node.level == 0:
            node.module = self.rename(node.module)
        return node

    def visit_Import(self, node: ast.Import) -> ast.AST:
        node.names = [renamed for alias in node.names for renamed in self._rename_alias(alias)]
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if imports.is_import_call(node):
            node.args[0] = ast.copy_location(ast.Call(ast.Name(RENAME, ast.Load()), [node.args[0]], []), node)
        return self.generic_visit(node)

    def _rename_alias(self, alias: ast.alias) -> list[ast.alias]:
        top = alias.name.partition(".")[0]
        if top not in self._full_names:
            return [alias]
        renamed = [ast.alias(self.rename(alias.name), alias.asname or top)]
        if alias.asname is None and alias.name != top:  # `import a.b` binds the name a to the package
            renamed.append(ast.alias(self.rename(top), top))
        return renamed
