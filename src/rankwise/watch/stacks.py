"""Reading the user's source to say where a rank stands: at which line, in or after which loop, under which `if`."""

import ast
import linecache
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache

from rankwise.watch.probe.compiling import is_compiler
from rankwise.watch.ranks import Frame

Stack = list[Frame]
INSTALLED = re.compile(r"^<|/lib(64)?/python3[.\d]*t?/|/(site|dist)-packages/|/bin/[\w-]+$")
FRAMEWORK = re.compile(
    r"^<|/python3[.\d]*t?/(?!site-|dist-)|/(torch|tqdm|\w*lightning\w*|accelerate|deepspeed|transformers)/"
)
ABOUT_RANK = re.compile(r"rank|master|main_proc|is_main|global_zero|leader|primary", re.IGNORECASE)
Loop = ast.For | ast.While


def users_frames(stack: Stack) -> Stack:
    """The user's own files; for an installed program, its frames outside Python, torch and the training libraries."""
    own = [frame for frame in stack if not INSTALLED.search(frame.file)]
    return own or [frame for frame in stack if not FRAMEWORK.search(frame.file)]


def line_of(stack: Stack) -> str:
    if not stack:
        return "the end of its program"
    frame = (users_frames(stack) or stack)[-1]
    return f"{frame.file}:{frame.line} in {frame.function}"


def describe(stack: Stack) -> str:
    """The user's line with its source, and the library function that it has called."""
    if not stack:
        return line_of(stack)
    frame = (users_frames(stack) or stack)[-1]
    source = linecache.getline(frame.file, frame.line).strip()
    inner = stack[-1]
    within = "" if inner == frame else f" (within {inner.function} in {inner.file.rpartition('-packages/')[2]})"
    return f"{line_of(stack)}{f': {source:.160}' if source else ''}{within}"


def is_compiling(stack: Stack) -> bool:
    return any(is_compiler(frame.file, frame.function) for frame in stack)


def is_importing(stack: Stack) -> bool:
    return bool(stack) and any("importlib" in frame.file for frame in stack) and bool(INSTALLED.search(stack[-1].file))


def in_loop(stack: Stack) -> bool:
    return any(_loops(frame) for frame in users_frames(stack))


def for_some_ranks(stack: Stack, others: Stack) -> bool:
    """Whether it stands under a condition on the rank that `others` does not stand under."""
    shared = {(frame.file, branch) for frame in users_frames(others) for branch in _rank_branches(frame)}
    ours = {(frame.file, branch) for frame in users_frames(stack) for branch in _rank_branches(frame)}
    return bool(ours - shared) or any("rank_zero" in frame.file for frame in stack)


def strays(stack: Stack, others: Stack) -> bool:
    """Whether the user's code made this call, while `others` follow the routine of autograd or of a framework."""
    ours, theirs = users_frames(stack), users_frames(others)
    in_backward = [any("/torch/autograd/" in frame.file for frame in each) for each in (stack, others)]
    if any(in_backward):
        return not in_backward[0]
    return len(ours) > len(theirs) and ours[: len(theirs)] == theirs


def has_left_loop(ahead: Stack, behind: Stack, *, for_good: bool = False) -> bool:
    """Whether `ahead` stands after a loop that `behind` is still in; `for_good`: and in no loop around that one."""
    ahead, behind = users_frames(ahead), users_frames(behind)
    for depth, (one, other) in enumerate(zip(ahead, behind, strict=False)):
        if one == other:
            continue
        if (one.file, one.function) != (other.file, other.function) or one.line < other.line:
            return False
        ours, theirs = _loops(one), _loops(other)
        if for_good and (in_loop(ahead[:depth]) or ours & theirs):
            return False
        return bool(theirs - ours) or in_loop(behind[depth + 1 :])
    return False


def _loops(frame: Frame) -> set[int]:
    return {node.lineno for node in _around(frame) if isinstance(node, Loop)}


def _rank_branches(frame: Frame) -> Iterator[tuple[int, bool]]:
    for node in _around(frame):
        if isinstance(node, ast.If) and ABOUT_RANK.search(ast.unparse(node.test)):
            yield node.lineno, bool(node.orelse) and frame.line >= node.orelse[0].lineno


def _around(frame: Frame) -> list[ast.stmt]:
    """The statements that hold the frame's line, inside its function."""
    around = [node for node in _statements(frame.file) if node.lineno <= frame.line <= (node.end_lineno or 0)]
    start = max((node.lineno for node in around if isinstance(node, ast.FunctionDef)), default=0)
    return [node for node in around if node.lineno > start]


@lru_cache(64)
def _statements(file: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):  # written for a newer Python, or edited since
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
