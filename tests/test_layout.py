"""Rules of the source's layout that the linters do not check."""

import ast
from collections import Counter

from tests.tiny import REPOSITORY

PACKAGE = REPOSITORY / "src/rankwise"


def test_no_two_classes_have_one_name():
    names = Counter()
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("own_code/templates/*")):
        classes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ClassDef)]
        names.update(node.name.lstrip("_") for node in classes)
    assert [name for name, count in names.items() if count > 1] == []


def test_few_modules_are_outside_a_package():
    assert len(list(PACKAGE.glob("[a-z]*.py"))) <= 6
