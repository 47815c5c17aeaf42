"""Collecting a user's Python file with the user's own modules that it imports. Nothing here runs any of them.

The files get names within one folder, their root. A module is written as the parts of its name within that root.
"""

import ast
import importlib.util
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from rankwise.core import imports
from rankwise.core.console import format_bytes
from rankwise.core.imports import Import
from rankwise.errors import UserError, ignore

MAX_FILES = 500
MAX_BYTES = 16 * 2**20
MAX_PYTHON_BYTES = 2**20  # of one file, which has to be parsed
INIT = "__init__.py"
LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
# rankwise imports these itself, so the user's code must get the same ones, however they are installed.
SHARED_LIBRARIES = {"rankwise", "torch", "triton", "transformers", "numpy"}

Parts = tuple[str, ...]


@dataclass(frozen=True)
class Source:
    """The content of a file and of all that belongs to it, by name within the root."""

    entry: str  # the file that the user named
    files: dict[str, bytes] = field(default_factory=dict)
    origins: dict[str, Path] = field(default_factory=dict)  # where each file was read
    # For each Python file, the top-level names in its imports that mean the user's own modules, and their full names.
    own_imports: dict[str, dict[str, str]] = field(default_factory=dict)


def find_root(file: Path) -> Path:
    """Return the file's folder or, if the file is in a package, the folder that holds the package."""
    root = file.parent
    while (root / INIT).is_file() and root.name.isidentifier():
        root = root.parent
    return root


def collect_file(file: Path, *, search_path: bool) -> Source:
    """Collect a file. With `search_path`, also follow imports into the user's own modules in other folders."""
    file = file.resolve()
    if not file.is_file():
        raise UserError(f"There is no file {file}. Check the path.")
    root = find_root(file)
    entry = file.relative_to(root)
    collector = _Collector(root, entry.as_posix(), search_path=search_path)
    collector.add_module(entry.parent.parts)
    collector.add_file(entry.as_posix(), file)
    return collector.finish()


def collect_module(module: str, name: str) -> Source | None:
    """Collect the module that defines `name`. Return None if it is in an installed library, or nowhere."""
    parts = tuple(module.split("."))
    wanted = Import(parts, frozenset([name.partition(".")[0]]))
    top = _choose_place(wanted, _list_places_on_path(parts[0]))
    if top is None:
        return None
    file = _find_module_file(top.joinpath(*parts[1:]))
    if file is None:
        raise UserError(f"There is no module {module} in {top.parent}. Check the name.")
    collector = _Collector(top.parent, _name_module_file(parts, file), search_path=True)
    collector.elsewhere[parts[0]] = top
    collector.add_module(parts)
    return collector.finish()


class _Collector:
    def __init__(self, root: Path, entry: str, *, search_path: bool) -> None:
        self.elsewhere: dict[str, Path] = {}  # the top-level modules that are not in the root
        self._root = root
        self._search_path = search_path
        self._source = Source(entry)
        self._unparsed: list[str] = []

    def finish(self) -> Source:
        """Follow the imports of all files so far, and of the files that those import."""
        while self._unparsed:
            self._follow(self._unparsed.pop())
        return self._source

    def add_module(self, parts: Parts) -> None:
        """Add a module and the packages above it, as far as they exist."""
        for length in range(1, len(parts) + 1):
            file = _find_module_file(self._locate(parts[:length]))
            if file:
                self.add_file(_name_module_file(parts[:length], file), file)

    def add_file(self, name: str, file: Path) -> None:
        if name in self._source.files:
            return
        self._check_size(file)
        self._source.files[name] = file.read_bytes()
        self._source.origins[name] = file
        if name.endswith(".py"):
            self._unparsed.append(name)

    def _locate(self, parts: Parts) -> Path:
        """Return the place of a module, which is its path without the suffix."""
        if parts and parts[0] in self.elsewhere:
            return self.elsewhere[parts[0]].joinpath(*parts[1:])
        return self._root.joinpath(*parts)

    def _follow(self, name: str) -> None:
        """Add what a Python file imports, and the data files that it names."""
        package = PurePosixPath(name).parent.parts
        tree = imports.parse(self._source.files[name])
        own_imports = self._source.own_imports.setdefault(name, {})
        for found in imports.list_imports(tree):
            base = self._find_base(found, name)
            if base is None:
                continue
            if found.level == 0:
                own_imports[found.parts[0]] = ".".join((*base, found.parts[0]))
            self._add_import((*base, *found.parts), found.names)
        if package and imports.has_computed_import(tree):
            own_imports.setdefault(package[0], package[0])
            self._add_package(package)
        if imports.uses_own_path(tree):
            self._add_data_files(package, self._source.origins[name].parent, tree)

    def _find_base(self, found: Import, importer: str) -> Parts | None:
        """Return the package in which an imported name starts, or None if it is not the user's own."""
        package = PurePosixPath(importer).parent.parts
        if found.level > len(package) + 1:
            return None
        if found.level > 0:
            return package[: len(package) + 1 - found.level]
        if not found.parts:
            return None

        top = found.parts[0]
        bases = {self._locate((*base, top)): base for base in (package, ())}
        places = [self._locate((top,)), self._locate((*package, top))]
        if self._search_path:
            places += _list_places_on_path(top)
        # A file called math.py that imports math does not mean itself.
        own_place = self._source.origins[importer].with_suffix("")
        place = _choose_place(found, [place for place in places if place != own_place])
        if place is None:
            return None
        if place not in bases:
            self.elsewhere[top] = place
        return bases.get(place, ())

    def _add_import(self, parts: Parts, names: frozenset[str]) -> None:
        """Add an imported module, and those of the names taken from it that are modules too."""
        self.add_module(parts)
        if "*" in names:  # a package may list its modules in __all__
            init = self._source.files.get("/".join((*parts, INIT)), b"")
            names = frozenset(imports.list_strings(imports.parse(init)))
        for name in sorted(filter(str.isidentifier, names)):
            self.add_module((*parts, name))

    def _add_package(self, package: Parts) -> None:
        folder = self._locate(package)
        for file in sorted(folder.rglob("*.py")):
            parts = file.relative_to(folder).with_suffix("").parts
            if all(map(str.isidentifier, parts)):
                self.add_file("/".join((*package, *parts)) + ".py", file)

    def _add_data_files(self, package: Parts, folder: Path, tree: ast.Module) -> None:
        """Add the files that the strings in a module name, alone or after the name of a folder."""
        paths = sorted(PurePosixPath(text) for text in imports.list_strings(tree) if _may_name_data(text))
        subfolders = [path for path in paths if os.path.isdir(folder / path)]  # noqa: PTH112 (a name may be too long)
        for path in [*paths, *(subfolder / path for subfolder in subfolders for path in paths)]:
            if os.path.isfile(folder / path):  # noqa: PTH113
                self.add_file("/".join((*package, *path.parts)), folder / path)

    def _check_size(self, file: Path) -> None:
        entry = self._source.entry
        size = file.stat().st_size
        if file.suffix == ".py" and size > MAX_PYTHON_BYTES:
            raise UserError(f"{file} is over 1 MiB, which is too large for code. Move its data to a file of its own.")
        if len(self._source.files) == MAX_FILES:
            raise UserError(
                f"{entry} needs more than {MAX_FILES} files of your own, such as {file}, and a run keeps no more. "
                "Import less, or install that package with `pip install`, without -e."
            )
        if size + sum(map(len, self._source.files.values())) > MAX_BYTES:
            raise UserError(
                f"With {file}, the files of {entry} are over the {format_bytes(MAX_BYTES)} that a run keeps. "
                "Open large files by an absolute path, which you can give in model.args."
            )


def _choose_place(wanted: Import, places: list[Path]) -> Path | None:
    """Return the place of the user's module that an import means, or None if it means a library.

    A file such as random.py hides the library of that name only if it has something that the import asks for.
    """
    names = set(wanted.parts[1:2]) or set(wanted.names)
    for place in places:
        if _offers_any(place, names):
            return place
    modules = [place for place in places if _find_module_file(place)]
    if modules and not _is_library(wanted.parts[0]):
        return modules[0]
    return None


def _offers_any(place: Path, names: set[str]) -> bool:
    """Tell whether the module or the folder at `place` has one of these names."""
    if any(_find_module_file(place / name) for name in names):
        return True
    file = _find_module_file(place)
    if file is None:
        return any((place / name).is_dir() for name in names) and not _is_library(place.name)
    with file.open("rb") as stream:
        content = stream.read(MAX_PYTHON_BYTES)
    return "*" in names or not names.isdisjoint(imports.list_definitions(content))


def _list_places_on_path(name: str) -> list[Path]:
    """List where the user's own top-level module may be: in the working directory, or where Python finds it."""
    places = [Path.cwd() / name]
    installed = _find_on_path(name)
    if installed and not _is_library(name):
        places.append(installed)
    return places


def _is_library(name: str) -> bool:
    """Tell whether a top-level name is that of a standard module or of an installed library."""
    if name in sys.stdlib_module_names or name in SHARED_LIBRARIES:
        return True
    place = _find_on_path(name)
    if place is None:
        return False
    was_installed = not LIBRARY_FOLDERS.isdisjoint(place.parts) or any(place.parent.glob("*.dist-info"))
    return was_installed or any(place.rglob("*.so"))  # a compiled extension does not work under another name


def _find_on_path(name: str) -> Path | None:
    """Return the place of the top-level module that Python would import. Looking does not import it."""
    with ignore(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations:
            return Path(next(iter(spec.submodule_search_locations))).absolute()
        if spec and spec.origin and spec.has_location:
            return Path(spec.origin).absolute().with_name(name)
    return None


def _find_module_file(place: Path) -> Path | None:
    for file in (place / INIT, place.with_name(f"{place.name}.py")):
        if file.is_file():
            return file
    return None


def _name_module_file(parts: Parts, file: Path) -> str:
    if file.name == INIT:
        return "/".join((*parts, INIT))
    return "/".join(parts) + ".py"


def _may_name_data(text: str) -> bool:
    """Tell whether a string may be a path below a folder. Hidden files do not count, as they may hold secrets."""
    path = PurePosixPath(text)
    is_hidden = any(part.startswith(".") for part in path.parts)
    return bool(path.parts) and not path.is_absolute() and not is_hidden and path.suffix != ".py"
