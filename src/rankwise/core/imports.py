"""Reading what a Python file imports and defines, without running it."""

import ast
import symtable
import warnings
from dataclasses import dataclass
from typing import TypeGuard

from rankwise.errors import ignore

NOT_PYTHON = (SyntaxError, ValueError, RecursionError)  # importing the file reports these, with the line


@dataclass(frozen=True)
class Import:
    """One module that a file imports."""

    parts: tuple[str, ...]  # of the dotted name
    names: frozenset[str] = frozenset()  # what the file takes from the module
    level: int = 0  # the dots before a relative name


def parse(content: bytes) -> ast.Module:
    """Parse a file. A file with a mistake gives an empty tree."""
    with ignore(*NOT_PYTHON), warnings.catch_warnings(action="ignore"):
        return ast.parse(content)
    return ast.Module([], [])


def list_imports(tree: ast.Module) -> list[Import]:
    """List the imports anywhere in a file, with the calls of `import_module` that spell out their name."""
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                attributes = _list_attributes(tree, alias.asname or alias.name)
                imports.append(Import(tuple(alias.name.split(".")), attributes))
        elif isinstance(node, ast.ImportFrom):
            names = frozenset(alias.name for alias in node.names)
            imports.append(Import(_split(node.module or ""), names, node.level))
        elif is_import_call(node) and isinstance(node.args[0], ast.Constant):
            name = str(node.args[0].value)
            imports.append(Import(_split(name), level=len(name) - len(name.lstrip("."))))
    return imports


def is_import_call(node: ast.AST) -> TypeGuard[ast.Call]:
    """Tell whether a node is a call of `importlib.import_module`."""
    if not isinstance(node, ast.Call) or not node.args:
        return False
    return ast.unparse(node.func) in ("importlib.import_module", "import_module")


def has_computed_import(tree: ast.Module) -> bool:
    """Tell whether a file imports a module whose name is known only when the file runs."""
    return any(is_import_call(node) and not isinstance(node.args[0], ast.Constant) for node in ast.walk(tree))


def list_strings(tree: ast.Module) -> set[str]:
    """Return the string constants in a file."""
    return {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def uses_own_path(tree: ast.Module) -> bool:
    """Tell whether a file asks where it is, as it must to open a file beside itself."""
    return any(isinstance(node, ast.Name) and node.id == "__file__" for node in ast.walk(tree))


def list_definitions(content: bytes) -> set[str]:
    """Return the names that a file defines or imports at its top level."""
    with ignore(*NOT_PYTHON), warnings.catch_warnings(action="ignore"):
        table = symtable.symtable(content.decode("utf-8-sig", errors="replace"), "file", "exec")
        return {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    return set()


def _list_attributes(tree: ast.Module, name: str) -> frozenset[str]:
    """Return each X for which the file has `name.X`."""
    attributes = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == name:
            attributes.add(node.attr)
    return frozenset(attributes)


def _split(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part)
