"""The check that runs tests marked `gpu`."""

import re
import sys
from xml.etree import ElementTree

import pytest

from tests.gpu_check.runner import Finding
from tests.tiny import REPOSITORY


def marked_files(*places):
    """List the test files with a `gpu` mark among these files and folders. Others may import what a machine lacks."""
    found = []
    for path in sorted(REPOSITORY.glob("tests/**/test_*.py")):
        wanted = any(path.is_relative_to(REPOSITORY / place) for place in places)
        if wanted and re.search(r"\bmark\.gpu\b", path.read_text()):
            found.append(path)
    return found


class MarkedTests:
    def __init__(self, *places):
        self.files = marked_files(*places)

    def __call__(self, workspace):
        report = workspace.folder / "junit.xml"
        report.unlink(missing_ok=True)
        words = [sys.executable, "-m", "pytest", "-v", "-m", "gpu", "-p", "pytest_timeout", *self.files]
        words += [f"--basetemp={workspace.folder / 'pytest'}", f"--junit-xml={report}"]
        if workspace.rehearsal:
            words.append("--collect-only")  # they test values
        only_our_plugins = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        workspace.run(words, [only_our_plugins], allowed=(pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED))
        if workspace.rehearsal:
            return Finding("collected", "all pass", None)
        return read_report(report)


def read_report(path):
    counts = ElementTree.parse(path).find("testsuite").attrib
    total = int(counts["tests"])
    passed = total - sum(int(counts[kind]) for kind in ("failures", "errors", "skipped"))
    return Finding(f"{passed} of {total} pass", "all pass", 0 < passed == total)
